import runpy
from pathlib import Path

import pytest


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "printed"), [("10_tuning", "rejected VEC=4, TAIL=False"), ("11_source_kernel", "best")]
)
def test_sample(name, printed, capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "samples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
