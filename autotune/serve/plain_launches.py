"""Serving a `@triton.jit` function, which has no cache to put a winner in. Every launch pays for finding it.

So the code that finds it is written out for each *call form*: the number of positional arguments and the names of the
others. A loop over `*args` and `**kwargs` would cost two thirds of Triton's whole launch.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from keyword import iskeyword
from types import CodeType
from typing import Any, NamedTuple

from autotune.launches import hook
from autotune.launches.kernel import Kernel
from autotune.serve import memo
from autotune.serve.evidence import sizes_in
from autotune.tasks.triton_kernel import plain

_Form = tuple[int, frozenset[str]]
_ABSENT = object()
# Our names end in two underscores, to keep clear of the kernel's own.
_RUN = """
def run__({parameters}):
    if not (more__ or others__):{cases}
    return other__([{positional}*more__], {{{named}**others__}})
"""
_CASE = """
        if {has_types}:
            try:
                launch__ = choices{number}__[{key}]
            except KeyError:
                launch__ = None
            return (launch__ or choose__(choices{number}__, ({key}), [{positional}], {{{named}}}))({values})"""


class Changes(NamedTuple):
    """The arguments and options that a winner replaces in a plain launch."""

    by_position: Mapping[int, Any]
    by_name: Mapping[str, Any]


class PlainOverride:
    """Its `run` asks `choose(args, kwargs)` once for each key, and makes those changes to every launch with that key.

    by_launch: the shapes of the tensors are a part of the key.
    seeds_in: given the same as `choose`, the arguments that are no part of it.
    """

    def __init__(
        self, kernel: Kernel, run: hook.Run, by_launch: bool, choose: Callable[..., Changes],
        seeds_in: Callable[..., Collection[str]],
    ) -> None:  # fmt: skip
        self._kernel, self._inner, self._by_launch = kernel, run, by_launch
        self._choose, self._seeds_in = choose, seeds_in
        self._names: dict[str, Any] = {"__name__": __name__, "launched__": kernel.launched, "inner__": run}
        self._names |= {"absent__": _ABSENT, "choose__": self._remembered, "other__": self._run_another}
        self._names |= {"type__": type, "sizes__": sizes_in, "text__": lambda value: repr(plain(value))}
        self._forms: dict[tuple[Any, ...], _Form] = {}  # by the names and types of the arguments
        self._cases: dict[_Form, list[str]] = {}
        self._runs: dict[_Form, hook.Run] = {}
        self.run: hook.Run = lambda *args, **kwargs: self._run_another(args, kwargs)

    def _run_another(self, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """A launch that the kernel's present `run` has no case for."""
        args = [value for value in given if value is not _ABSENT]
        kwargs = {name: value for name, value in named.items() if value is not _ABSENT}
        if (kind := (*map(type, args), *kwargs, *map(type, kwargs.values()))) not in self._forms:
            if not all(map(_can_be_spelled, kwargs)):
                return self._inner(*args, **kwargs)
            with memo.lock:
                self._forms[kind] = self._add_case(args, kwargs)
        return self._runs[self._forms[kind]](*args, **kwargs)

    def _add_case(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Form:
        """For arguments of these types. The kernel's `run` becomes that of the call form with the newest case."""
        form, by_position = (len(args), frozenset(kwargs)), _variables(len(args))
        number = sum(map(len, self._cases.values()))
        values = dict(zip(by_position, args, strict=True)) | dict(kwargs)
        parameters = dict(zip(by_position, self._kernel.parameters, strict=False)) | {name: name for name in kwargs}
        self._names |= {f"type{number}_{name}__": type(value) for name, value in values.items()}
        self._names[f"choices{number}__"] = {}
        tests = {name: f"type__({name}) is type{number}_{name}__" for name in values}
        tests |= {name: f"{name} is not absent__" for name in values.keys() & {"warmup"}}  # it is no part of the key
        given = {"positional": _listed(by_position), "named": _listed(f"{name!r}: {name}" for name in kwargs)}
        seeds = self._seeds_in(args, kwargs)
        keyed = [name for name in values if parameters.get(name) not in seeds]
        case = _CASE.format(
            number=number,
            has_types=" and ".join(tests.values()) or "True",
            key="".join(self._key_part(parameters.get(n, self._kernel.variadic), n, values[n]) for n in keyed) or "()",
            values=_listed(values),
            **given,
        )
        cases = [*self._cases.get(form, ()), case]
        optional = [_listed(f"{name}=absent__" for name in names) for names in (by_position, kwargs)]
        signature = f"{optional[0]}{'/, ' * bool(args)}*more__, {optional[1]}**others__"
        exec(_compiled(_RUN.format(parameters=signature, cases="".join(cases), **given), "exec"), self._names)
        self._runs[form], self._cases[form] = self._names["run__"], cases
        if hook.replace_run(self._kernel.launched, self.run, self._runs[form]):
            self.run = self._runs[form]
        return form

    def _key_part(self, parameter: str | None, variable: str, value: Any) -> str:
        is_constant = parameter in self._kernel.constexprs or parameter not in self._kernel.parameters
        if parameter in ("grid", "warmup") or value is None or (isinstance(value, float) and not is_constant):
            return ""
        if isinstance(value, int | str | float):
            return f"{variable}, "
        if is_constant:
            return f"text__({variable}), "
        if hasattr(value, "dtype") and hasattr(value, "shape"):
            return f"{variable}.dtype, " + f"{variable}.shape, " * self._by_launch
        return f"sizes__({variable}), "

    def _remembered(self, choices: dict[Any, Any], key: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> hook.Run:
        """What makes the changed launch, from the values of the program's own."""
        by_position, by_name = self._choose(args, kwargs)
        if not all(map(_can_be_spelled, by_name)):  # a store's text must never become code
            by_position, by_name = {}, {}
        variables, new = _variables(len(args)), [*by_position.values(), *by_name.values()]
        given = dict[Any, str](enumerate(variables)) | {name: name for name in kwargs}
        given |= {place: f"new{number}__" for number, place in enumerate([*by_position, *by_name])}
        passed = _listed(name if isinstance(place, int) else f"{place}={name}" for place, name in given.items())
        call = "type__(launched__).run(launched__, " if hook.is_by_its_class(self._inner) else "inner__("
        outer, inner = _listed(f"new{number}__" for number in range(len(new))), _listed([*variables, *kwargs])
        make = eval(_compiled(f"lambda {outer}: lambda {inner}: {call}{passed})", "eval"), self._names)
        return memo.remember(choices, key, make(*new))


def _can_be_spelled(name: str) -> bool:
    return name.isidentifier() and not iskeyword(name) and not name.endswith("__")


def _variables(count: int) -> list[str]:
    return [f"value{place}__" for place in range(count)]


def _listed(parts: Iterable[str]) -> str:
    return "".join(f"{part}, " for part in parts)


@lru_cache(maxsize=256)
def _compiled(source: str, mode: str) -> CodeType:
    return compile(source, "<autotune: a served launch>", mode)
