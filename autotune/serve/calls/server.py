"""Serving the winners of captured calls: each function that has some is hooked as the program imports it."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.core.devices import Device, resolve_device
from autotune.db.location import current_revision
from autotune.db.rows import read_task_names, select
from autotune.db.upgrade import FORMAT
from autotune.errors import StoreLockedError, summarise
from autotune.launches.compiling import is_misfit
from autotune.records import Config, encode_config
from autotune.serve import memo
from autotune.serve.calls.choice import CallDemand, FunctionResults
from autotune.serve.calls.evidence import CallEvidence
from autotune.serve.calls.form import by_name, call_key, is_tensor, leaves_of
from autotune.serve.calls.interception import Function, intercept, module_of, when_defined
from autotune.serve.calls.lookups import (
    GIVEN,
    VARIANT,
    Answers,
    Question,
    form_of_call,
    hook_lookup,
    is_being_traced,
)
from autotune.serve.choice import OUTDATED, Choice, choose, why_refused
from autotune.serve.log import NO_WINNER, note_served, why_failed
from autotune.serve.reading import read_each, read_together, readable, warn_once, warn_unserved
from autotune.serve.settings import serving
from autotune.serve.staleness import outdated_warning, toolchain_differs, toolchain_warning
from autotune.serve.startup import CAPTURE_VARIABLE
from autotune.tasks.definitions import code_of_function
from autotune.tasks.fingerprint import Fingerprint
from autotune.tasks.library import toolchain_now

_QUERY = """SELECT DISTINCT task, json_extract(evidence, '$.lookups'), json_extract(evidence, '$.caches')
            FROM winners WHERE task = ? AND variant = ? AND json_extract(evidence, '$.lookups') IS NOT NULL"""
_hooked: set[str] = set()
_lookups_of: dict[str, set[str]] = {}  # by function, with its caches
_asked_by: dict[str, list[str]] = {}  # the same, without the caches
_read: dict[Path, bool] = memo.new_memo()


def functions_in(store: Path) -> list[tuple[str, list[str], list[str]]]:
    """Each function that has winners, with its lookups and the caches on the way to them."""
    names = read_task_names(store) if current_revision(store) == FORMAT else []
    rows = (row for name in names if ":" in name for row in select(store, _QUERY, name, VARIANT))
    return [(function, json.loads(lookups), json.loads(caches)) for function, lookups, caches in rows]


def packages_in(store: Path) -> set[str]:
    """Those that must be hooked as they are imported."""
    names = (name for function, *others in functions_in(store) for name in (function, *others[0], *others[1]))
    return {module_of(name).partition(".")[0] for name in names if name != GIVEN}


def serve_calls() -> None:
    """Nothing is imported for it."""
    if CAPTURE_VARIABLE in os.environ:  # a capture must see what the library itself does
        return
    try:
        functions = read_each(new := [store for store in serving.stores if store not in _read], functions_in)
    except StoreLockedError:
        return
    _read.update(dict.fromkeys(new, True))
    hooks: dict[str, Any] = {}
    for function, lookups, caches in functions:
        _lookups_of.setdefault(function, set()).update(lookups, caches)
        _asked_by.setdefault(function, []).extend(lookups)
        hooks[function] = lambda name, found: intercept(found, lambda original: _ServedFunction(name, original).hook())
        hooks |= {name: hook_lookup for name in lookups if name != GIVEN}
        hooks |= dict.fromkeys(caches, lambda name, found: hook_lookup(name, found, is_a_cache=True))
    hooks = {name: hook for name, hook in hooks.items() if name not in _hooked}
    _hooked.update(hooks)
    when_defined(hooks)


def device_of(arguments: Mapping[str, Any]) -> Device:
    places = [each.device for each in leaves_of(arguments).values() if is_tensor(each)]
    return resolve_device(next((place for place in places if place.type == "cuda"), "cpu"))


class _WinnersAnswers(Answers):
    """The winner is chosen at a call's first lookup."""

    def __init__(self, function: "_ServedFunction", arguments: Mapping[str, Any]) -> None:
        super().__init__(_lookups_of[function.name], arguments)
        self._function, self._form, self._device = function, form_of_call(arguments), device_of(arguments)
        self.config: Config | None = None
        self.evidence, self._size = CallEvidence(), 0

    def config_for(self, question: Question, arguments: Mapping[str, Any], own: Mapping[Any, Any]) -> Config | None:
        if number := len(self.questions) - 1:
            return self.config if self.evidence.covers(number, question, self._size) else None
        name = self._function.name
        try:
            why = self._choose(question)
        except Exception as error:
            warn_unserved(name, error)
            why = why_failed(error)
        if serving.is_watched:
            config, lookups = {**question.own, **(self.config or {})}, _asked_by[name]
            note_served("function", name, self._form, self._device, config, why, _options(name, lookups))
        return self.config

    def _choose(self, question: Question) -> str:
        """Returns why it has no winner."""
        name, refused = self._function.name, list[Choice]()
        stores = readable(serving.stores)
        results = self._function.results(self._device, stores)
        for demand in read_together(stores, lambda: CallDemand(results, self._form, question)):
            for choice in choose(demand, ["exact", "range"]):
                if choice.winner and choice.fitted is not None:
                    evidence = CallEvidence.of(choice.winner)
                    if encode_config(choice.config) != encode_config(evidence.own):  # else the library knows best
                        self.config, self.evidence, self._size = choice.fitted, evidence, demand.size_for(choice.winner)
                        if toolchain_differs(choice.winner.series, None, toolchain_now):
                            warn_once(toolchain_warning(name, _renewal(name, evidence.lookups)), topic="toolchain")
                    return ""
                refused.append(choice)
        if any(choice.reason == OUTDATED for choice in refused):
            warn_once(outdated_warning(name, _renewal(name, [question.lookup])), topic="code")
        return (
            why_refused(refused[0], "its lookup gives another answer than when it was tuned") if refused else NO_WINNER
        )


def _options(function: str, lookups: Iterable[str]) -> list[str]:
    """Of the `autotune run` that tunes it."""
    named = (word for name in dict.fromkeys(lookups) if name != GIVEN for word in ("--lookup", name))
    return ["--function", function, *named]


def _renewal(function: str, lookups: Iterable[str]) -> str:
    options = [*serving.db_option, *_options(function, lookups)]
    return f"run `{shlex.join(['autotune', 'run', *options, '--', *sys.orig_argv])}`"


class _ServedFunction:
    """A winner is for the whole form of a call, since a lookup's key leaves out dtypes, layouts and options."""

    def __init__(self, name: str, original: Function) -> None:
        self.name, self._original = name, original
        self._calls: dict[Any, Any] = memo.new_memo()  # by their quick key: how to make them
        self._results: dict[tuple[Any, ...], FunctionResults] = memo.new_memo()

    @cached_property
    def _code(self) -> Fingerprint:
        return code_of_function(self._original)

    def results(self, device: Device, stores: Sequence[Path]) -> FunctionResults:
        with memo.lock:
            if (place := (device.key, *stores)) not in self._results:
                self._results[place] = FunctionResults(self.name, self._code, device, stores)
            return self._results[place]

    def hook(self) -> Function:
        original, calls, first = self._original, self._calls, self._first_call

        def served(*args: Any, **kwargs: Any) -> Any:
            if is_being_traced():
                return original(*args, **kwargs)
            try:
                key = call_key(args, kwargs)
                call = calls.get(key)
            except (TypeError, RuntimeError):  # symbolic sizes, or a tensor with no strides
                return original(*args, **kwargs)
            return call(original, args, kwargs) if call else first(key, args, kwargs)

        return served

    def _first_call(self, key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            answers = _WinnersAnswers(self, by_name(self._original, args, kwargs))
        except Exception:  # if the fault is the program's own, the call is about to meet it too
            return self._original(*args, **kwargs)
        if len(self._calls) >= memo.MOST_ANSWERS:
            self._calls.clear()
        try:
            result = answers.during(self._original, args, kwargs)
        except Exception as error:
            if not (answers.config and is_misfit(error)):
                raise
            self._calls[key] = _unserved
            warn_once(f"{self.name} runs without its stored winner: {summarise(error).splitlines()[0]}")
            if not answers.evidence.may_run_twice:
                raise
            return self._original(*args, **kwargs)
        self._calls[key] = answers.during if answers.config or not answers.questions else _unserved
        return result


def _unserved(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)
