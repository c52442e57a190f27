"""Inside the program: aiter's ops and the functions that the user has named are hooked, and their calls are saved."""

import inspect
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from autotune.capture.folder import CaptureFolder, CountsTable, LaunchCounts, LaunchFolder, Note
from autotune.capture.guest import folder_in_use, harmless, imported
from autotune.libraries.aiter.lookups import has_ops, points_in
from autotune.records import Config, Shape
from autotune.serve.calls.form import Position, by_name, call_key, is_tensor, leaves_of, numbers_in, skeleton_of
from autotune.serve.calls.interception import Function, find, intercept, module_of, when_imported
from autotune.serve.calls.lookups import (
    GIVEN,
    Answers,
    Question,
    form_of_call,
    hook_lookup,
    is_being_answered,
    is_being_traced,
)
from autotune.serve.memo import MOST_ANSWERS
from autotune.serve.startup import under_our_name

if TYPE_CHECKING:
    from autotune.capture.calls.saving import CallSaving
    from autotune.capture.witnesses import WitnessChoice

_MOST_FORMS = 512  # of one function
_MOST_WITNESSES = 5  # of one form
_EXACT_VALUES = 16  # once a number has had more, two calls are saved for each doubling of it


@dataclass
class _MetForm:
    """A form of call that this process has made. Its calls count for the last that was saved of it."""

    form: Shape
    choice: "WitnessChoice"
    saved: list[LaunchFolder] = field(default_factory=list)
    calls: int = 0


@dataclass
class _HookedFunction:
    """lookups: those that its calls answer, with the caches on the way to them. The set grows."""

    name: str
    lookups: set[str]
    by_key: dict[Any, tuple[_MetForm | None, bool]] = field(default_factory=dict)  # with whether it is that very form
    forms: dict[Any, _MetForm] = field(default_factory=dict)
    values: dict[tuple[str, Position], set[int]] = field(default_factory=dict)
    dropped_forms: int = 0
    dropped_calls: int = 0


@cache
def start() -> None:
    """Called in each process of the program before it imports aiter, or the package of a name that was given."""
    if folder := folder_in_use():
        with harmless():
            _CallSaver(folder).watch()


def _code_of(function: Function) -> Any:
    return getattr(inspect.unwrap(function), "__code__", None)


class _NotingAnswers(Answers):
    """The library's own. On the way it finds the caches that would keep later calls from their lookup."""

    def __init__(self, saver: "_CallSaver", lookups: set[str], arguments: Mapping[str, Any]) -> None:
        super().__init__(lookups, arguments)
        self._saver, self._names = saver, lookups

    def config_for(self, question: Question, arguments: Mapping[str, Any], own: Mapping[Any, Any]) -> Config | None:
        with harmless():
            self._saver.note(question.lookup, "answered")
            frame: Any = sys._getframe()
            while frame.f_code is not Answers.during.__code__ or frame.f_locals["self"] is not self:
                cached = frame.f_globals.get(frame.f_code.co_name)
                if hasattr(cached, "cache_clear") and _code_of(cached) is frame.f_code:
                    hook_lookup(name := f"{frame.f_globals['__name__']}:{frame.f_code.co_name}", cached, True)
                    self._saver.caches.add(name)
                    self._names.add(name)
                frame = frame.f_back
        return {}

    def found_no_dict(self, lookup: str, result: Any) -> None:
        self._saver.note(lookup, "no dict", "None" if result is None else f"a {type(result).__name__}")


class _CallSaver:
    """Saves a few calls of each form, and counts them all."""

    def __init__(self, folder: CaptureFolder) -> None:
        self._folder, self._wanted = folder, folder.wanted
        self._aiters: set[str] = set()
        self._named = {*self._wanted.lookups, GIVEN}
        self._functions: list[_HookedFunction] = []
        self._noted: set[Note] = set()
        self.caches: set[str] = set()
        self._start_counting()
        os.register_at_fork(after_in_child=self._start_counting)

    def _start_counting(self) -> None:
        self._table, self._lock = CountsTable(self._folder), threading.RLock()
        for function in self._functions:
            function.by_key, function.forms, function.dropped_forms, function.dropped_calls = {}, {}, 0, 0

    def note(self, name: str, event: Any, detail: str = "") -> None:
        if (note := Note(name, event, detail)) not in self._noted:
            self._noted.add(note)
            with harmless(), under_our_name():
                self._folder.note(note)

    def watch(self) -> None:
        modules = set(map(module_of, self._wanted.names))
        when_imported(lambda name: name in modules or has_ops(name), self._hook_all_in)

    def _hook_all_in(self, module: ModuleType) -> None:
        with harmless():
            ops, lookups = points_in(module) if has_ops(module.__name__) else ([], [])
            self._aiters.update(lookups)
            for function in self._functions:
                function.lookups.update(lookups if has_ops(function.name) else ())
            named = [name for name in self._wanted.names if module_of(name) == module.__name__]
            for name in dict.fromkeys([*named, *lookups, *filter(self._wanted.includes, ops)]):
                try:
                    found = find(module, name)
                except AttributeError as error:
                    self.note(name, "missing", str(error))
                    continue
                if name in named:
                    self.note(name, "found")
                if name in (*lookups, *self._wanted.lookups):
                    hook_lookup(name, found)
                else:
                    own = (self._named if name in named else set()) | (self._aiters if has_ops(name) else set())
                    self._functions.append(function := _HookedFunction(name, own))
                    intercept(found, partial(self._hook, function))

    def _hook(self, function: _HookedFunction, original: Function) -> Function:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            saving = None
            if is_being_traced() or is_being_answered(function.lookups - {GIVEN}):
                return original(*args, **kwargs)
            with harmless():
                saving = self._meet(function, original, args, kwargs)
            if saving:
                return saving.run(original, args, kwargs)
            return _Unanswered(function.lookups).during(original, args, kwargs)

        return recorded

    def _meet(
        self, function: _HookedFunction, original: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "CallSaving | None":
        """Count a call, and start to save it if it may show what the others do not."""
        try:
            arguments = by_name(original, args, kwargs)
        except TypeError:  # the call is about to say so
            return None
        tensors = {name: value for name, value in leaves_of(arguments).items() if is_tensor(value)}
        saving = imported("calls.saving")
        if saving.is_a_trace(tensors.values()) or not self._is_ours_to_tune(function, arguments):
            return None
        with self._lock:
            if (key := call_key(args, kwargs)) not in function.by_key:
                if len(function.by_key) >= MOST_ANSWERS:
                    function.by_key.clear()
                function.by_key[key] = self._most_alike(function, form_of_call(arguments))
            met, is_its_own = function.by_key[key]
            if met is None:
                function.dropped_calls += 1
                self._table.put_dropped(function.name, function.dropped_calls, function.dropped_forms)
                return None
            met.calls += 1
            in_graph = saving.is_in_a_graph(tensors.values())
            is_witness = is_its_own and not in_graph and met.choice.wants(None, tensors, not met.saved)
            if is_new := is_witness or not met.saved:
                met.saved.append(self._folder.launch_folder(function.name, met.form.key, len(met.saved), in_graph))
            self._table.put(met.saved[-1], LaunchCounts(met.calls), under=met.saved[0].name)
        if not (is_new and met.saved[-1].claim()):
            return None
        answers = _NotingAnswers(self, function.lookups, arguments)
        return saving.CallSaving(self._folder, met.saved[-1], function.name, arguments, answers, self.caches)

    def _is_ours_to_tune(self, function: _HookedFunction, arguments: Mapping[str, Any]) -> bool:
        is_named, given = function.name in self._wanted.functions, arguments.get(GIVEN)
        if is_named:
            self.note(function.name, "called")
        elif given is not None:
            # A custom op's body takes it as text, from a function that has its name but for the last underscore.
            module, _, public = function.name.rstrip("_").partition(":")
            self.note(f"{module}:{public}" if hasattr(sys.modules[module], public) else function.name, "given")
        return is_named or given is None

    def _most_alike(self, function: _HookedFunction, form: Shape) -> tuple[_MetForm | None, bool]:
        skeleton, rough = skeleton_of(form), []
        for position, number in numbers_in(form).items():
            exact = function.values.setdefault((skeleton, position), set())
            if len(exact) < (self._wanted.keys or _EXACT_VALUES):
                exact.add(number)
            rough.append(number if number in exact else ((number - 1).bit_length(), number % 16 == 0))
        if (key := (skeleton, *rough)) not in function.forms:
            if len(function.forms) >= _MOST_FORMS:
                function.dropped_forms += 1
                return None, False
            function.forms[key] = _MetForm(form, imported("witnesses").WitnessChoice(_MOST_WITNESSES))
        if not (is_its_own := function.forms[key].form == form):
            self.note(function.name, "more sizes")
        return function.forms[key], is_its_own


class _Unanswered(Answers):
    """For a call that is not saved. The ops that it calls in turn are a part of it all the same."""

    def __init__(self, lookups: set[str]) -> None:
        super().__init__(lookups, {})

    def give(self, lookup: str, ask: Function, args: Sequence[Any], kwargs: Mapping[str, Any], is_pure: bool) -> Any:
        return ask(*args, **kwargs)

    def past(self, cached: Any) -> Function:
        return cached
