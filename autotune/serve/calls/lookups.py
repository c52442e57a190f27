"""Answering a function's lookups, for as long as one of its calls lasts. Capture, workers and `exec` all do it so.

A call's *config* is flat, and holds all that its lookups return. A name in a dict within a dict is `outer.inner`, and
the names of a second lookup start with `2.`.
"""

import copy
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.records import Config, Shape
from autotune.serve.calls.form import by_name, form_of, quick_key
from autotune.serve.calls.interception import Function, intercept
from autotune.spaces.space import is_storable
from autotune.tasks.library import BUILT_IN_LIBRARIES

VARIANT = "call"
GIVEN = "config"  # the argument in which a program may pass the dict itself. It then counts as a lookup of this name.
_HOOKED_AS = "__hooked_as__"


@dataclass(frozen=True)
class Question:
    """One lookup that a call has made. own: the library's answer, as a part of the call's config."""

    lookup: str
    key: Shape
    own: Config


def dict_in(result: Any) -> Mapping[Any, Any] | None:
    """A lookup may return more beside it, such as whether it was tuned."""
    parts = result if type(result) in (tuple, list) else [result]
    return next((each for each in parts if isinstance(each, Mapping)), None)


def prefix_of(number: int) -> str:
    return f"{number + 1}." if number else ""


def flattened(row: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        elif is_storable(value) and type(value).__module__ == "builtins":  # an enum stays as it is
            yield f"{prefix}{name}", value


def _with_values(row: Mapping[Any, Any], config: Config, prefix: str) -> dict[Any, Any]:
    changed = copy.copy(row) if isinstance(row, dict) else dict(row)
    for name, value in row.items():
        is_nested = isinstance(value, Mapping)
        changed[name] = (
            _with_values(value, config, f"{prefix}{name}.") if is_nested else config.get(f"{prefix}{name}", value)
        )
    return changed


def _copier(result: Any, own: Mapping[Any, Any], config: Config, prefix: str) -> Callable[[], Any]:
    """Each call gets a dict of its own, since wrappers write into it."""
    row = _with_values(own, config, prefix)
    is_flat = type(row) is dict and not any(isinstance(value, Mapping) for value in row.values())
    fresh: Callable[[], Any] = row.copy if is_flat else functools.partial(_with_values, row, {}, "")
    if result is own:
        return fresh
    place, kind = next(place for place, each in enumerate(result) if each is own), type(result)
    before, after = result[:place], result[place + 1 :]
    return lambda: kind((*before, fresh(), *after))


class Answers:
    """For the calls of one form. This one gives the library's own answers, and notes the questions.

    arguments: of one such call, by name. If they have a dict for GIVEN, and that is among the lookups, it is answered.
    """

    def __init__(self, lookups: Collection[str], arguments: Mapping[str, Any]) -> None:
        self.lookups = lookups
        is_given = GIVEN in lookups and isinstance(arguments.get(GIVEN), Mapping)
        self._given = (list(arguments).index(GIVEN), arguments[GIVEN]) if is_given else None
        self.questions: list[Question] = []
        self._numbers: dict[Any, int] = {}  # of the questions, by their quick keys
        self._configs: list[Config | None] = []
        self._remembered: dict[Any, Callable[[], Any]] = {}
        self._caches: dict[Function, Function] = {}
        self._lock = threading.RLock()

    def config_for(self, question: Question, arguments: Mapping[str, Any], own: Mapping[Any, Any]) -> Config | None:
        """The values that replace the library's, in answer to the latest of `questions`. None leaves it alone."""
        return {}

    def found_no_dict(self, lookup: str, result: Any) -> None: ...

    def give(self, lookup: str, ask: Function, args: Sequence[Any], kwargs: Mapping[str, Any], is_pure: bool) -> Any:
        """is_pure: the library's answer depends on the arguments alone, so that it need not be asked again."""
        exactly = (lookup, args, *kwargs.items()) if is_pure else None
        try:
            known = self._remembered.get(exactly)
        except TypeError:  # an argument can't be hashed
            known, is_pure = None, False
        if known:
            return known()
        outer, _thread.answering = _thread.answering, ()  # a lookup may call another
        try:
            result = ask(*args, **kwargs)
        finally:
            _thread.answering = outer
        if (own := dict_in(result)) is None:
            self.found_no_dict(lookup, result)
            return result
        with self._lock:
            number = self._numbers.setdefault((lookup, quick_key([args, kwargs])), len(self._numbers))
            values = dict(flattened(own, prefix := prefix_of(number)))
            if is_new := number == len(self.questions):
                arguments = by_name(ask, args, kwargs)
                self.questions.append(Question(lookup, form_of(arguments), values))
                self._configs.append(self.config_for(self.questions[-1], arguments, own))
        if (config := self._configs[number]) is None or values != self.questions[number].own:
            return result
        answer = _copier(result, own, config, prefix)
        if is_pure and is_new:
            self._remembered[exactly] = answer
        return answer()

    def _with_given(self, args: Sequence[Any], kwargs: Mapping[str, Any], place: int, default: Any) -> tuple[Any, Any]:
        given = args[place] if place < len(args) and GIVEN not in kwargs else kwargs.get(GIVEN, default)
        answer = self.give(GIVEN, lambda: given, (), {}, is_pure=False)
        if place < len(args) and GIVEN not in kwargs:
            return (*args[:place], answer, *args[place + 1 :]), kwargs
        return args, {**kwargs, GIVEN: answer}

    def past(self, cached: Any) -> Function:
        """A cache of its own in place of one between function and lookup, so that no other call gets its config."""
        if cached not in self._caches:
            self._caches[cached] = functools.lru_cache(maxsize=None)(cached.__wrapped__)
        return self._caches[cached]

    def during(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outer = _thread.answering
        _thread.answering = (*outer, self)
        try:
            if self._given:
                args, kwargs = self._with_given(args, kwargs, *self._given)
            return function(*args, **kwargs)
        finally:
            _thread.answering = outer


class _Thread(threading.local):
    """The calls that a thread is inside, outermost first."""

    answering: tuple[Answers, ...] = ()


_thread = _Thread()


def is_being_answered(lookups: Collection[str]) -> bool:
    return any(name in answers.lookups for answers in _thread.answering for name in lookups)


def is_being_traced() -> bool:
    """By torch.compile, which must find the library's own code and nothing else."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling()


def hook_lookup(name: str, lookup: Function, is_a_cache: bool = False) -> None:
    """The outermost call that has this lookup answers it. With `is_a_cache`, it is an `lru_cache` on the way to one."""

    if getattr(lookup, _HOOKED_AS, None) == name:
        return
    is_pure = hasattr(lookup, "cache_info") or name.partition(".")[0] in BUILT_IN_LIBRARIES

    def make_hook(original: Function) -> Function:
        def hook(*args: Any, **kwargs: Any) -> Any:
            for answers in () if is_being_traced() else _thread.answering:
                if name in answers.lookups:
                    return (
                        answers.past(original)(*args, **kwargs)
                        if is_a_cache
                        else answers.give(name, original, args, kwargs, is_pure)
                    )
            return original(*args, **kwargs)

        return hook

    setattr(intercept(lookup, make_hook), _HOOKED_AS, name)


def form_of_call(arguments: Mapping[str, Any]) -> Shape:
    """The dict that the program passes is the config, and no part of the form."""
    return form_of({**arguments, GIVEN: "given"} if isinstance(arguments.get(GIVEN), Mapping) else arguments)
