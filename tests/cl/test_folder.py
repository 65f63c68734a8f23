"""Exports to one folder leave each other's files alone."""

import json

import numpy as np
import pytest

import ckw

X = ckw.TensorInfo(np.float32, 4)


def export(name, folder):
    return [path.name for path in ckw.export(ckw.KernelWriter(name).emit(), folder)]


@pytest.mark.parametrize(
    "names",
    [("平均", "合計"), ("größe", "grosse"), ("a" * 60, "a" * 61), ("max", "max_"), ("Blur", "blur"), ("a-b", "a b")],
)
def test_names_that_are_written_alike(tmp_path, names):
    files = [export(name, tmp_path) for name in names]
    assert len({path.name.lower() for path in tmp_path.iterdir()}) == 6
    assert [export(name, tmp_path) for name in names[::-1]] == files[::-1]
    assert tuple(json.loads((tmp_path / each[1]).read_text())["kernel"] for each in files) == names


def test_a_plain_name_keeps_its_files_and_replaces_an_early_export(tmp_path):
    assert export("Blur", tmp_path) == ["Blur.cl", "Blur.json", "Blur.h"]
    manifest = json.loads((tmp_path / "Blur.json").read_text())
    del manifest["kernel"]
    (tmp_path / "Blur.json").write_text(json.dumps(manifest))
    assert export("Blur", tmp_path)[0] == "Blur.cl"


def test_a_header_does_not_declare_a_type_of_opencl(tmp_path):
    assert "} cl_kernel;" not in (tmp_path / export("cl", tmp_path)[2]).read_text()


@pytest.mark.parametrize("name", ["math", "string", "stdint", "Time", "features", "xmmintrin"])
def test_a_header_does_not_hide_one_of_the_system(tmp_path, name):
    files = export(name, tmp_path)
    assert files[2].startswith(f"{name}_") and export(name, tmp_path) == files


def test_lambdas_are_named_after_their_contents(tmp_path, path):
    def scaling(by):
        return ckw.fuse(lambda x: x * by)

    functions = [ckw.fuse(lambda x: x + 1), *(scaling(np.full(4, by, np.float32)) for by in (2, 3))]
    functions += [ckw.kernel(lambda w, x: x.store(1, 0)), ckw.kernel(lambda w, x: x.store(2, 0))]
    paths = [each.export(tmp_path, X) for each in functions]
    assert sum(map(len, paths)) == len([*tmp_path.iterdir()]) == 17
    assert [each.export(tmp_path, X) for each in functions] == paths


def test_captured_arrays_of_one_name(tmp_path):
    def layer(name, value):
        bias, BIAS = np.full((2, 4), value, np.float32) * np.float32([[1], [-1]])

        def function(x):
            return x * bias + BIAS

        function.__name__ = name
        return ckw.fuse(function)

    for name, value in ("first", 1), ("second", 2), ("first", 3):
        layer(name, value).export(tmp_path, X)
    found = {}
    for name in "first", "second":
        arguments = json.loads((tmp_path / f"{name}.json").read_text())["arguments"]
        found[name] = sorted(np.fromfile(tmp_path / x["file"], np.float32)[0] for x in arguments if "file" in x)
    assert found == {"first": [-3, 3], "second": [-2, 2]}
    assert len({path.name.lower() for path in tmp_path.glob("*.bin")}) == 4
