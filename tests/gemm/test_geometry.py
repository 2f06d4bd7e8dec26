import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpbook import Geometry

UPSTREAM = "tC0_tA1_tB1_colMaj0_m400_n500_k600_lda1002_ldb1004_ldc1008_ws0_f32"


def test_reads_and_writes_upstreams_form():
    expected = Geometry(
        400, 500, 600, transpose_a=True, transpose_b=True, column_major=False, lda=1002, ldb=1004, ldc=1008
    )
    assert Geometry.parse(UPSTREAM) == expected
    assert str(expected) == UPSTREAM
    assert {Geometry.parse("_".join(reversed(UPSTREAM.split("_"))) + "\r\n")} == {expected}


def test_leading_dimensions_default_to_the_smallest():
    assert str(Geometry(2, 3, 5, transpose_b=True, dtype="f8")) == "tC0_tA0_tB1_colMaj1_m2_n3_k5_lda2_ldb3_ldc2_ws0_f64"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lda1002", "lda399", "lda is 399; it must be at least 400"),
        ("ldb1004", "ldb599", "ldb is 599; it must be at least 600"),
        ("ldc1008", "ldc499", "ldc is 499; it must be at least 500"),
        ("tA1", "tA2", "transpose_a is 2"),
        ("f32", "f16", "f is 16"),
        ("m400", "m-4", "'m-4' is not a field"),
        ("m400", "m٤", "is not a field"),
        ("m400", "m" + "9" * 5000, "is not a field"),
        ("n500", "m400", "m is given twice"),
        ("_ws0", "", "ws must be given"),
    ],
)
def test_mistakes(old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Geometry.parse(UPSTREAM.replace(old, new))


@st.composite
def damaged(draw):
    start = draw(st.integers(0, len(UPSTREAM)))
    patch = draw(st.text("0123456789_mnkf -", max_size=3) | st.text(max_size=3))
    return UPSTREAM[:start] + patch + UPSTREAM[start + draw(st.integers(0, 3)) :]


@settings(max_examples=500)
@given(damaged() | st.text() | st.binary().map(lambda data: data.decode("latin-1")))
def test_any_text_gives_a_geometry_or_a_value_error(text):
    try:
        geometry = Geometry.parse(text)
    except ValueError as error:
        assert str(error).startswith("in the geometry")
    else:
        assert Geometry.parse(str(geometry)) == geometry
