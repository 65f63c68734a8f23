import numpy as np
import pytest

import ckw

AXPY = """// y += a * x, größer
kernel void axpy(global const float *x, global float *y, float a, int n)
{
    for (int i = get_global_id(0) * STEP, end = min(i + STEP, n); i < end; i++)
        y[i] += a * x[i];
}
"""
VECTOR = ckw.TensorInfo(np.float32, "n")


def axpy(source=AXPY, name="axpy", **changes):
    described = {
        "arguments": {"x": VECTOR, "y": VECTOR, "a": np.float32, "n": np.int32},
        "updates": ["y"],
        "grid": lambda n, STEP: ckw.cdiv(n, STEP),
        "choices": {"STEP": (4, 1, 16)},
    }
    return ckw.SourceKernel(source, name, **described | changes)


def check(kernel, size=37, **keywords):
    x, y = np.arange(size, dtype=np.float32), np.ones(size, np.float32)
    kernel(x, y, 2, size, **keywords)
    np.testing.assert_array_equal(y, 1 + 2 * x)


@pytest.mark.memory
def test_one_build_serves_every_shape_and_view(fresh):
    kernel = axpy()
    for size in (37, 37, 37, 5, 0):
        check(kernel, size)
    x, y = np.arange(8, dtype=np.float32), ckw.to_device(np.ones(8, np.float32))
    kernel(x[::-2], y[4:], a=1, n=4)
    assert y.get().tolist() == [1, 1, 1, 1, 8, 6, 4, 2]
    assert sum("axpy" in key[0] for key in fresh._programs) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_files_as_editors_save_them(tmp_path, encoding):
    (path := tmp_path / "axpy.cl").write_text(
        AXPY.replace("größer", "größer" * (encoding == "cp1252")), encoding, newline="\r\n"
    )
    check(axpy(path))


def test_choices_and_constants_as_template_values():
    source = AXPY.replace("STEP", "{{ STEP }}").replace("+=", "{{ operator }}")
    kernel = axpy(source, template=True, constants={"operator": "-="})
    check(kernel, STEP=16, operator="+=")
    x = np.ones(3, np.float32)
    assert "* 4, end" in kernel.source(x, x, 1, 3)
    assert "-= a" in kernel.source(x, x, 1, 3)


@pytest.mark.memory
def test_a_grid_is_padded_only_where_the_source_allows_it():
    source = "kernel void axpy(global const float *x, global float *y, float a, int n) { y[0] = get_global_size(0); }"
    x, y = np.zeros((2, 1), np.float32)

    def size(**changes):
        keywords = changes.pop("keywords", {})
        guarded = source.replace("y[0]", "if (!get_global_id(0)) y[0]")
        axpy(guarded, choices={}, grid=lambda n: n, **changes)(x, y, 0, 63, **keywords)
        return y[0]

    assert (size(), size(padded=True, keywords={"work_group": 2}), size(items=4)) == (63, 64, 64)
    with pytest.raises(ckw.LimitError, match="does not divide"):
        size(keywords={"work_group": 2})


def test_a_requirement_makes_the_default_give_way():
    kernel, x = axpy(require=lambda n, STEP: n % STEP == 0), np.ones(37, np.float32)
    check(kernel)
    with pytest.raises(ckw.RequirementError):
        kernel(x, x, 1, 37, STEP=4)


def test_a_failed_build_shows_the_log_beside_the_line():
    with pytest.raises(ckw.BuildError, match=r"(?s)undeclared identifier 'b'.*\d+ \| +y\[i\] \+= b \* x\[i\];"):
        check(axpy(AXPY.replace("a * x[i]", "b * x[i]")))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: axpy("axpy.cl"), "pass a pathlib.Path"),
        (lambda: axpy(name="saxpy"), "no kernel 'saxpy'"),
        (lambda: axpy(name="a b"), "not a name"),
        (lambda: axpy(updates=()), "must name the arrays"),
        (lambda: axpy(outputs=["a"]), "must name the arrays"),
        (lambda: axpy(grid=lambda size: size), "takes 'size'"),
        (lambda: axpy(grid=(1, 1, 1, 1)), "one to three"),
        (lambda: axpy(items=(2, 2)), "items="),
        (lambda: axpy(choices={"STEP": ()}), "no values"),
        (lambda: axpy(constants={"NOTE": "1\n#error"}), "cannot be a define"),
        (lambda: axpy(constants={"n": 1}), "more than one"),
        (lambda: axpy("{{ missing }}", template=True), "'missing' is undefined"),
        (lambda: axpy("{% if %}", template=True), "line 1 of the template"),
        (lambda: axpy(AXPY.replace("int n)", "int n, int m)")), "5 parameters, but 4"),
        (lambda: axpy(arguments={"x": VECTOR, "y": VECTOR, "a": float, "n": np.int32}), "dtype of its C parameter"),
        (lambda: axpy(arguments={"x": ckw.TensorInfo("int32", 37), "y": VECTOR, "a": "f4", "n": "i4"}), "dtype int32"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ckw.Error, match=message):
        check(make())


def test_export_keeps_the_source_and_its_defines(tmp_path):
    x = np.ones(8, np.float32)
    assert axpy().export(tmp_path, x, x, 1, 8)[0].read_text("utf-8") == f"#define STEP 4\n{AXPY}"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_file_in_a_wide_encoding_is_named_as_such(tmp_path, encoding):
    (path := tmp_path / "axpy.cl").write_text(AXPY, encoding)
    with pytest.raises(ckw.ArgumentError, match="UTF-16 or UTF-32.*save it as UTF-8"):
        axpy(path)
    with pytest.raises(ckw.Error, match="UTF-16 or UTF-32.*save it as UTF-8"):
        check(axpy(f'#include "{path}"'))


def putting(directive, **options):
    source = f"{directive}\nkernel void put(global int *x) {{ x[0] = VALUE; }}\n"
    return ckw.SourceKernel(source, "put", arguments={"x": ckw.TensorInfo("i4", 1)}, outputs="x", grid=1, **options)


def put(kernel):
    kernel(x := np.zeros(1, np.int32))
    return x[0]


@pytest.fixture
def inner(tmp_path):
    """A header that `outer.h` includes twice, and that includes it in turn."""
    (tmp_path / "parts").mkdir()
    (tmp_path / "outer.h").write_text('#pragma once\n#include "parts/inner.h"\n # include "parts/inner.h" // Again.\n')

    def write(value):
        text = f'#pragma once\n#include "../outer.h"\nenum {{ VALUE = {value} }}; /*\n#include NOTHING */'
        (tmp_path / "parts" / "inner.h").write_text(text, "utf-8-sig", newline="\r\n")

    return write


@pytest.mark.parametrize(
    ("directive", "options"),
    [
        ("#include <outer.h>", {}),
        ("#include HEADER", {"choices": {"HEADER": ['"outer.h"']}}),
        ('#include "{{ stem }}.h"', {"constants": {"stem": "outer"}, "template": True}),
    ],
)
def test_a_new_kernel_sees_an_edited_include(tmp_path, inner, directive, options):
    codes = []
    for value in (1, 2, 1):
        inner(value)
        kernel = putting(directive, options=["-I", str(tmp_path)], **options)
        assert put(kernel) == value
        codes.append(kernel.definition.fingerprint())
    assert codes[0] == codes[2] != codes[1]


def test_a_failed_build_shows_the_line_of_an_include(tmp_path, inner):
    inner("missing")
    with pytest.raises(ckw.BuildError, match=r"3 \| enum \{ VALUE = missing"):
        put(putting('#include "outer.h"', options=[f"-I{tmp_path}"]))


def test_an_export_carries_the_includes(tmp_path, inner):
    inner(1)
    kernel, x = putting('#include "outer.h"', options=[f"-I{tmp_path}"]), ckw.TensorInfo("i4", 1)
    exported = kernel.export(tmp_path / "out", x)[0]
    inner(2)
    assert put(ckw.SourceKernel(exported, "put", arguments={"x": x}, outputs="x", grid=1)) == 1
    with pytest.raises(ckw.ArgumentError, match="build options"):
        ckw.export(putting("", options=["-DVALUE=1"]).emit(x), tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("folder", ["kernels", "my kernels"])
def test_includes_are_found_beside_the_file_and_in_folders_with_spaces(tmp_path, folder):
    codes = set()
    for value, home in enumerate([tmp_path / folder, tmp_path / "moved" / folder, tmp_path / "edited" / folder]):
        home.mkdir(parents=True)
        (home / "value.h").write_text(f"#define VALUE {value // 2}\n")
        (path := home / "put.cl").write_text('#include "value.h"\nkernel void put(global int *x) { x[0] = VALUE; }')
        kernel = ckw.SourceKernel(path, "put", arguments={"x": ckw.TensorInfo("i4", 1)}, outputs="x", grid=1)
        assert put(kernel) == value // 2
        codes.add(kernel.definition.fingerprint())
    assert len(codes) == 2
    assert "VALUE 1" in kernel.export(tmp_path / "out", ckw.TensorInfo("i4", 1))[0].read_text()
    for options in (["-I", home], [f"-I{home}"], [f'-I "{home}" -DUNUSED']):
        assert put(putting("#include <value.h>", options=options)) == 1


def test_bytes_are_not_source():
    with pytest.raises(ckw.ArgumentError, match=r"a str or a pathlib\.Path, not bytes"):
        axpy(AXPY.encode())
