"""Runs every Python block of the manual, top to bottom, each page in a namespace of its own."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def runs_here(page):
    """`make pytorch` runs its own."""
    return blocks(page, "python") and page.name != "pytorch.md"


def example(page):
    tunes = page.name in ("operators.md", "testing.md", "tuning.md")
    return pytest.param(page, id=page.name, marks=[pytest.mark.thorough] * tunes)


@pytest.mark.slow
@pytest.mark.parametrize("page", [example(page) for page in PAGES if runs_here(page)])
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    script = tmp_path / "example.py"
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ckw.runtime.device.context._process.default", None)  # As in a new process.
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert [shown for shown in blocks(page, "opencl") + blocks(page, "output") if shown not in printed] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
