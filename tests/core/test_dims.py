"""Dims that are not positive sizes: zero, flags, floats and text."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import InputError, Space, Task, Variant, get_best_config
from autotune.core.shapes import distance, parse_shape
from autotune.db.store import Store
from autotune.records import Series, Shape, Winner

DIMS = st.one_of(st.integers(-(2**64), 2**64), st.floats(), st.booleans(), st.none(), st.text(), st.just("True"))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(DIMS, DIMS)
def test_any_dim_survives_its_key_and_has_a_distance(one, other):
    shape, flipped = Shape(a=one, b=other), Shape(a=other, b=one)
    assert " " not in shape.key
    assert repr(Shape.from_key(shape.key)) == repr(shape)
    assert {shape: 1}[Shape.from_key(shape.key)]
    assert parse_shape(shape, ("a", "b")) == parse_shape(shape.key, ("a", "b")) == shape
    assert distance(shape, shape) == 0 <= distance(shape, flipped) == distance(flipped, shape)
    assert len(sorted([shape, flipped], key=lambda s: s.order)) == 2


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("False", False),
        ("TRUE", True),
        ("0", 0),
        ("-1", -1),
        ("1e-5", 1e-5),
        ("1.", 1.0),
        ("None", None),
        ("none", "none"),
    ],
)
def test_a_typed_dim_gets_its_type(text, value):
    assert repr(parse_shape(f"128,{text}", ("a", "b"))["b"]) == repr(value)


@pytest.mark.parametrize("huge", ["1" * 5000, (10**5000,), ("1" * 5000,)], ids=["text", "int", "str"])
def test_a_number_of_thousands_of_digits_is_refused_briefly(huge):
    with pytest.raises(InputError, match=r"^.{10,100}n is too large"):
        parse_shape(huge, ["n"])


def test_a_flag_has_no_neighbours_but_zero_has():
    assert distance(Shape(a=True), Shape(a=False)) == distance(Shape(a=True), Shape(a=1)) == math.inf
    assert distance(Shape(a=0), Shape(a=1)) < distance(Shape(a=0), Shape(a=8)) < math.inf


@pytest.mark.parametrize("form", [lambda v: v, lambda v: (v,), lambda v: [v], lambda v: {"n": v}])
def test_equal_numbers_of_different_types_have_their_own_winners(form):
    values = [1, True, 1.0, 0, False, 2, 2.0]
    task = Task("typed", ("n",), print, print, [Variant("v", print, Space({"place": range(9)}))])
    with Store().writing() as writer:
        for place, value in enumerate(values):
            writer.put_winner(
                Winner(Series("typed", Shape(n=value), "cpu", "cold", "v", toolchain="{}"), {"place": place})
            )
    for _ in range(2):
        assert [get_best_config(task, form(v), device="cpu")["place"] for v in values] == list(range(7))
