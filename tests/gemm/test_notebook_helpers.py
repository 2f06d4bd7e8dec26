"""The notebook's check catches what it should, its peers are called rightly, and files of shapes are read."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warpbook import Geometry, bench
from warpbook.bench.peers import gemm as blas


def case(xp=np, dtype="float32", beta=0.0, k=50, **flags):
    def draw(*shape):
        return xp.asarray(np.random.default_rng(shape).random(shape))

    inputs = blas.lay_out(xp, blas.padded(Geometry(7, 9, k, dtype=dtype), **flags), draw, alpha=2, beta=beta, odd=True)
    a, b, c, alpha, beta, *_ = inputs.values()
    hidden = {name: value for name, value in inputs.items() if name.startswith("_")}
    check = partial(blas.check, expected=blas.oracle(a, b, c, alpha, beta), a=a, c=c, **hidden)
    return inputs, hidden | {"alpha": alpha, "beta": beta}, check


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_check_catches_errors_nan_and_stray_writes(dtype):
    inputs, _, check = case(dtype=dtype)
    c, tolerance = inputs["c"], blas.TOLERANCE[dtype]
    right = 2 * inputs["a"] @ inputs["b"]
    assert check(blas.Answer(right, strict=True))["error"] < tolerance
    for wrong in (
        c,
        right + 0 * c,
        right * (1 + 100 * tolerance),
        right.T,
        blas.Answer(right * (1 + 2 * tolerance), True),
    ):
        with pytest.raises(bench.Wrong):
            check(wrong)
    inputs["_buffers"][2][blas.OFFSETS[2] + 7] = 0
    with pytest.raises(bench.Wrong, match="outside"):
        check(right)
    check(right)


def layouts():
    names = ("transpose_a", "transpose_b", "transpose_c", "column_major")
    return [dict(zip(names, flags, strict=True)) for flags in product((0, 1), repeat=4)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_cublas_peer(dtype):
    for flags in layouts():
        inputs, arguments, check = case(pytest.importorskip("cupy"), dtype, 0.5, **flags)
        blas.cublas(**arguments)()
        check(inputs["c"])


def test_the_clblast_peer():
    pytest.importorskip("pyclblast", reason="needs pyclblast and an OpenCL device")
    for flags in layouts():
        _, arguments, check = case(beta=0.5, **flags)
        check(blas.CLBlast(**arguments)().result())


def read(folder, content):
    (file := folder / "mine.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return blas.read_shapes(str(file))


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,a_t,b_t\n1760,16,2000,1,0\n",
        "\ufeffM;N;K;A_T;B_T\r\n1760;16;2e3;TRUE;FALSE\r\n;;;;\r\n",
        "k\tn\tm\ta_t\n\n2_000\t16.0\t1760\tT",
        ',m, n, k,a_t,b_t,note\n0,1760, 16, 2000,1,0,"a, b"\n',
    ],
)
def test_shapes_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == {"mine": [(1760, 16, 2000, True, False)]}


def test_shapes_are_grouped_by_set(tmp_path):
    found = read(tmp_path, "set,m,n,k\nNA,1,2,3\n<b>,4,5,6\nNA,1,2,3\n")
    assert found == {"NA": [(1, 2, 3, False, False)] * 2, "<b>": [(4, 5, 6, False, False)]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "UTF-8 CSV"),
        ("m,n,k\n1,2,3".encode("utf-16"), "UTF-8 CSV"),
        ("m,n,k\n", "no shapes"),
        ("1,2,3\n4,5,6\n", "must name the columns"),
        ("m,n,k,k\n1,2,3,4\n", "once each"),
        ("m,n,k,trans_a\n1,2,3,1\n", "column 'trans_a'"),
        ("m,n,k\n1,2,3\n\n1,7.000,3\n", "line 4: n is '7.000'"),
        ("m,n,k\n1,2\n", "line 2: k is ''"),
        ("m,n,k\n1,2,3,000\n", "Expected 3 fields"),
        ("m,n,k\n0,2,3\n", "m is '0'"),
        ("m,n,k,a_t\n1,2,3,2\n", "a_t is '2'"),
        ("set,m,n,k\nx,1,2,3\nTotal,1,2,3\n", "total"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@given(st.binary() | st.text('0123456789,;."e_\n').map("m,n,k\n1,1,1\n".__add__))
def test_any_file_gives_shapes_or_a_value_error(tmp_path, content):
    try:
        found = read(tmp_path, content)
    except ValueError as error:
        assert "mine.csv" in str(error)
    else:
        assert all(min(shape[:3]) >= 1 for shape in found["mine"])
