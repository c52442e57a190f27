"""A call's arguments without their values, and the *template* that calls share if they differ only in their batch.

A *form* has a dim for each argument. A tensor is written `bfloat16.16x7168`; a whole number, a flag or a word is
itself; any other float than zero is `float`. In a template, `M` stands for the batch: `bfloat16.Mx7168`, `int.2M+1`.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from autotune.records import Dim, Shape

SIZE = "m"  # the dim for the batch, in a stored shape
Position = tuple[str, int]  # of a number in a form: the dim, and its place among that dim's numbers
_PLAIN = frozenset([int, bool, str, type(None)])
_DEEPEST = 4  # containers within containers
_NUMBER = r"(?:[0-9]*M(?:\+1)?|[0-9]+)"
_NUMBERS = re.compile(rf"(.+\.)({_NUMBER}(?:x{_NUMBER})*)")
_OF_AN_INTEGER = "int."
_tensor_types: set[type] = set()


def is_tensor(value: Any) -> bool:
    if type(value) not in _tensor_types and any(cls.__name__ == "TensorBase" for cls in type(value).__mro__):
        _tensor_types.add(type(value))
    return type(value) in _tensor_types


def needs_grad(tensor: Any) -> bool:
    return tensor.requires_grad and sys.modules["torch"].is_grad_enabled()


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Of a container or an object that may hold tensors and settings."""
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    is_opaque = isinstance(value, Enum | type) or inspect.isroutine(value) or inspect.ismodule(value)
    return None if is_opaque or is_tensor(value) or not hasattr(value, "__dict__") else vars(value).items()


def leaves_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """By the names of their dims."""

    def walk(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if (parts := _parts(value) if depth else None) is None:
            yield name + "_" * (name == SIZE), value
        for key, part in parts or ():
            yield from walk(re.sub(r"\W", "_", f"{name}_{key}"), part, depth - 1)

    return dict(pair for name, value in arguments.items() for pair in walk(name, value, _DEEPEST))


def _as_dim(value: Any) -> Dim:
    if type(value) in _PLAIN:
        return value
    if is_tensor(value):
        is_strided = value.ndim and value.shape[-1] > 1 and value.stride(-1) != 1
        words = [str(value.dtype).removeprefix("torch."), *["strided"] * is_strided, *["grad"] * needs_grad(value)]
        return ".".join([*words, "x".join(map(str, value.shape)) or "scalar"])
    if isinstance(value, float):
        return "float" if value else 0.0
    if hasattr(value, "shape") and hasattr(value, "dtype"):  # NumPy's
        return f"{value.dtype}.{'x'.join(map(str, value.shape))}" if value.shape else _as_dim(value.item())
    if isinstance(value, Enum) or type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    return getattr(value, "__name__", type(value).__name__)


def form_of(arguments: Mapping[str, Any]) -> Shape:
    return Shape({name: _as_dim(value) for name, value in leaves_of(arguments).items()})


def by_name(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults, so that it makes no difference how a call is written. TypeError if it does not fit."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def quick_key(values: Iterable[Any], depth: int = _DEEPEST) -> tuple[Any, ...]:
    """Equal only for values of the same form. Every served call pays for it."""
    return tuple(
        [
            each
            if (kind := type(each)) in _PLAIN
            else (each.shape, each.dtype, each.is_contiguous() or each.stride(), each.requires_grad, each.get_device())
            if kind in _tensor_types
            else _other_key(each, depth)
            for each in values
        ]
    )


def call_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    with_grad = "torch" in sys.modules and sys.modules["torch"].is_grad_enabled()
    return (quick_key(args), with_grad, *kwargs, quick_key(kwargs.values())) if kwargs else (quick_key(args), with_grad)


def _other_key(value: Any, depth: int) -> Any:
    if type(value) is float:
        return (not value,)
    if type(value).__name__ == "dtype":
        return value
    if is_tensor(value):
        return quick_key([value])[0]
    parts = _parts(value) if depth else None
    return _as_dim(value) if parts is None else quick_key([each for pair in parts for each in pair], depth - 1)


def _split(value: Dim) -> tuple[Any, list[str]]:
    """What is not a number, and the numbers."""
    if type(value) is int and value >= 0:
        return _OF_AN_INTEGER, [str(value)]
    found = _NUMBERS.fullmatch(value) if isinstance(value, str) else None
    return (found[1], found[2].split("x")) if found else (value, [])


def skeleton_of(form: Shape) -> str:
    """Equal for forms that differ only in their numbers."""
    return repr([(name, _split(value)[0], len(_split(value)[1])) for name, value in form.items()])


def numbers_in(form: Shape) -> dict[Position, int]:
    places = ((name, *pair) for name, value in form.items() for pair in enumerate(_split(value)[1]))
    return {(name, place): int(text) for name, place, text in places if text.isdecimal()}


def with_numbers(form: Shape, changes: Mapping[Position, object]) -> Shape:
    def changed(name: str, value: Dim) -> Dim:
        start, numbers = _split(value)
        text = "x".join(str(changes.get((name, place), each)) for place, each in enumerate(numbers))
        return value if not numbers else int(text) if start == _OF_AN_INTEGER and text.isdecimal() else start + text

    return Shape({name: changed(name, value) for name, value in form.items()})


def following(forms: Sequence[tuple[int, Shape]]) -> dict[Position, str]:
    """Among forms with one skeleton, each given with its size: the numbers that follow the size, as templates."""
    numbers, found = [(size, numbers_in(form)) for size, form in forms], {}
    (size, first), *_ = numbers
    for position, number in first.items() if any(other != size for other, _ in numbers) else ():
        for factor, more in ((number // size, 0), ((number - 1) // size, 1)):
            if factor > 0 and all(each.get(position) == factor * other + more for other, each in numbers):
                found[position] = f"{factor if factor > 1 else ''}M{'+1' * more}"
    return found


def rules_in(template: Shape) -> dict[Position, tuple[int, int]]:
    """For each number that follows the size: its factor, and what is added."""
    places = ((name, *pair) for name, value in template.items() for pair in enumerate(_split(value)[1]))
    parts = {(name, place): text.split("M") for name, place, text in places if "M" in text}
    return {position: (int(factor or 1), int(more or 0)) for position, (factor, more) in parts.items()}


def form_at(template: Shape, size: int) -> Shape:
    return with_numbers(template, {at: factor * size + more for at, (factor, more) in rules_in(template).items()})


def size_in(template: Shape, form: Shape) -> int | None:
    """The size at which a template gives this form, if there is one. Without an `M`, it gives the same at any: 0."""
    position, (factor, more) = next(iter(rules_in(template).items()), (("", 0), (1, 0)))
    size = (numbers_in(form).get(position, 0) - more) // factor
    return size if form_at(template, size) == form else None


def stored_shape(template: Shape, size: int) -> Shape:
    return Shape({SIZE: size, **template})


def template_in(shape: Shape) -> Shape:
    return Shape({name: value for name, value in shape.items() if name != SIZE})
