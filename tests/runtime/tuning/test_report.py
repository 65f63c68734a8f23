import json

import matplotlib.figure
import pytest

from ckw.runtime.tuning.report import Report, Trial


@pytest.fixture
def report():
    default, best = (
        Trial({"VEC": vec, "work_group": (1, 8)}, "ok", seconds, "") for vec, seconds in [(4, 3e-3), (8, 1e-3)]
    )
    rejected = Trial({"VEC": "[/b]<i>"}, "build", None, "<script>[red]$x")
    return Report("<k>$^$", "device", "normal", best, default, (default, rejected, best), 3, 1.0, None, ())


def test_the_table(report):
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert "best VEC=8, work_group=(1, 8) 1 ms 3.00x" in lines
    assert "default VEC=4, work_group=(1, 8) 3 ms 1.00x" in lines
    assert lines[-2:] == ["rejected VEC=[/b]<i>", "build: <script>[red]$x"]
    assert dict(**report.best) == {"VEC": 8, "work_group": (1, 8)}


def test_text_stays_text_in_a_notebook(report):
    html = report._repr_html_()
    assert "&lt;script&gt;[red]" in html
    assert "<script>" not in html


def test_the_plot(report, tmp_path):
    axes = report.plot(matplotlib.figure.Figure().subplots())
    axes.figure.savefig(tmp_path / "plot.png")
    assert axes.lines[0].get_xydata().tolist() == [[1, 3], [3, 1]]


def test_t4(report, tmp_path):
    data = report.to_t4(tmp_path / "t4.json")
    assert json.loads((tmp_path / "t4.json").read_text()) == data
    assert [(each["invalidity"], each["correctness"]) for each in data["results"]] == [
        ("correct", 1),
        ("compile", 0),
        ("correct", 1),
    ]
    assert data["results"][2]["measurements"] == [{"name": "time", "value": 1.0, "unit": "ms"}]
