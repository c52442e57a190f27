"""`install`: a program's own Triton kernels get the winners of `autotune run -- COMMAND`."""

import importlib
import itertools
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

from autotune.db.location import StorePath
from autotune.errors import StoreLockedError
from autotune.launches import hook
from autotune.launches.compiling import is_misfit, load
from autotune.launches.kernel import LAUNCH_OPTIONS, Kernel
from autotune.launches.launch import Launch, dtype_of
from autotune.records import Winner
from autotune.serve import memo
from autotune.serve.calls.server import serve_calls
from autotune.serve.choice import OUTDATED, Choice, choose, first_that_compiles
from autotune.serve.evidence import LaunchEvidence, sizes_in
from autotune.serve.failures import Verdict, is_fault
from autotune.serve.kernel_choice import LaunchDemand, note_launch
from autotune.serve.kernel_results import captured_names, is_served_by_launch, stored_seeds, stores_for
from autotune.serve.log import LOCKED, opened_log, why_failed
from autotune.serve.plain_launches import Changes, PlainOverride
from autotune.serve.reading import is_worth_trying, warn_once, warn_unserved
from autotune.serve.settings import serving
from autotune.serve.staleness import outdated_warning, toolchain_differs, toolchain_warning
from autotune.tasks.library import toolchain_now
from autotune.tasks.triton_kernel import (
    PLAIN,
    VARIANT,
    encode,
    identify,
    is_text_for_object,
    plain,
    stored_text,
    text_of,
    without_unset_options,
)


def install(db: StorePath = None, *, log: StorePath = None, no_benchmark: bool = False, strict: bool = False) -> None:
    """Serve stored winners to every Triton kernel and every tuned function, whether defined yet or not.

    A launch with no winner for its key and its present code, a *miss*, behaves as it would without this. So does a key
    that an autotuner has already met. Each call adds to the earlier ones.

    db: a store or a dump; by default `$AUTOTUNE_DB`, else the store in your data folder.
    log: a file that gets a line for each new key.
    no_benchmark: on a miss, Triton times nothing.
    strict: a miss raises LookupError.
    """
    with memo.lock:
        serving.add_store(db)
        serving.log = opened_log(log, serving.stores) if log else serving.log
        serving.no_benchmark, serving.strict = serving.no_benchmark or no_benchmark, serving.strict or strict
        try:
            families = [family for store in serving.stores for family in captured_names(store)]
            _server.hears_autotuners = bool(families)
            _server.hears_plain_kernels = any(family.endswith(PLAIN) for family in families)
        except StoreLockedError:
            _server.hears_autotuners = _server.hears_plain_kernels = True
    hook.listen(_server)
    _serve_lookups()


def _serve_lookups() -> None:
    serve_calls()
    _layer_serving().serve_layers()


@cache
def _layer_serving() -> ModuleType:
    """It is kept from `install`, since by the time of a launch the name `autotune` may be the program's own."""
    return importlib.import_module("autotune.libraries.runtimes.serving")


class _WinnerServer(hook.Listener):
    """Answers autotuners' misses. Kernels that never miss get a `run` of their own, but only if they have winners."""

    hears_misses = True

    def __init__(self) -> None:
        self._waiting = WeakSet[Kernel]()  # a lock has kept us from learning how they must be served

    def missed(self, launch: Launch) -> Any | None:
        if launch.triton.chooses_for_itself:
            return None
        if launch.triton in self._waiting:
            return _config_for(launch, None, launch.load)
        return _config_for(launch, lambda: LaunchDemand(launch, stores_for()), launch.load)

    def narrowed(self, launch: Launch) -> Sequence[Any]:
        """Triton checks nothing, so it must not choose a config that is known to be wrong."""
        barred = {}
        if not launch.triton.chooses_for_itself:
            with suppress(Exception):  # `missed` has warned of it
                barred = LaunchDemand(launch, stores_for()).barred
        wrong = {text for text, failure in barred.items() if is_fault(failure.trial) and not failure.trial.is_doubt}
        return [config for config in launch.allowed if text_of(config) not in wrong] or launch.allowed

    def wrap(self, kernel: Kernel, run: hook.Run) -> hook.Run:
        family, stores = identify(kernel.launched).family, serving.stores
        self._waiting.discard(kernel)
        try:
            if kernel.chooses_for_itself or not any(family in captured_names(store) for store in stores):
                return run
            by_launch = any(is_served_by_launch(store, family) for store in stores)
        except StoreLockedError:
            self._waiting.add(kernel)
            return partial(self._run_or_try_again, kernel, run)
        if kernel.is_plain:
            changes = partial(_plain_changes, kernel, run, stores, by_launch)
            return PlainOverride(kernel, run, by_launch, changes, partial(_seeds_in, kernel, stores)).run
        return _AutotunerOverride(kernel, run, stores, by_launch).run if by_launch or len(kernel.configs) == 1 else run

    def _run_or_try_again(self, kernel: Kernel, run: hook.Run, /, *args: Any, **kwargs: Any) -> Any:
        if kernel in self._waiting and all(map(is_worth_trying, serving.stores)):
            _serve_lookups()
            hook.attach(kernel.launched)
            run = run if kernel in self._waiting else kernel.launched.run
        return run(*args, **kwargs)


_server = _WinnerServer()


def _winners(demand: LaunchDemand) -> Iterator[Choice]:
    """The configs to serve, best first. A program hears once that code has changed, and once that the toolchain has."""
    name, is_outdated = demand.identity.family, False
    for choice in choose(demand, ["exact"]):
        is_outdated = is_outdated or choice.reason == OUTDATED
        if choice.winner and choice.fitted is not None:
            if toolchain_differs(choice.winner.series, None, toolchain_now):
                warn_once(toolchain_warning(name, _renewal(demand)), topic="toolchain")
            yield choice
    if is_outdated:
        warn_once(outdated_warning(name, _renewal(demand)), topic="code")


def _renewal(demand: LaunchDemand) -> str:
    options = [*serving.db_option, *(["--widen"] * demand.launch.triton.is_plain)]
    return f"run `{shlex.join(['autotune', 'run', *options, '--', *sys.orig_argv])}`"


def _config_for(launch: Launch, demanded: Callable[[], LaunchDemand] | None, load: Callable[[Any], None]) -> Any | None:
    """The winner for a new key. On a miss None, unless Triton must not benchmark. demanded: None for a locked store."""
    found, key, why = None, None, "" if demanded else LOCKED
    try:
        if demanded:
            demand = demanded()
            key, found = demand.stored_key, _first_that_loads(_winners(demand), load)
            why = demand.why_missed() if serving.is_watched and not found else ""
    except Exception as error:  # if it is the program's own, Triton is about to meet it too
        warn_unserved(identify(launch.launched).family, error)
        why = why_failed(error)
    if not found and serving.no_benchmark and not launch.triton.is_plain and launch.allowed:
        found = _untimed_choice(launch)
    if serving.is_watched:
        note_launch(launch, key, None if not found else found.config if found.winner else encode(found.config), why)
    return found and found.fitted


def _first_that_loads(choices: Iterable[Choice], load: Callable[[Any], None]) -> Choice | None:
    try:
        found = first_that_compiles(choices, lambda each: load(each.fitted), lambda each: str(each.fitted))
    except Exception as error:
        if is_misfit(error):
            return None
        raise
    return found and found[0]


def _untimed_choice(launch: Launch) -> Choice:
    """A winner that may be lent to it, else the first listed config that fits. No clock has a say in it."""
    listed = [Choice("default", VARIANT, config, fitted=config) for config in _server.narrowed(launch)]
    choices: Iterable[Choice] = listed
    with suppress(Exception):  # a store that can't be read has had its warning
        offered = choose(LaunchDemand(launch, stores_for(), reads_every_key=True), ["nearest", "default"])
        choices = itertools.chain((each for each in offered if each.fitted is not None), listed)
    with suppress(Exception):  # the launch is about to meet it too
        return _first_that_loads(choices, launch.load) or listed[0]
    return listed[0]


class _AutotunerOverride:
    """Serves an autotuner at each launch. Triton never tunes one with a single config, and its cache knows no sizes."""

    def __init__(self, kernel: Kernel, run: hook.Run, stores: Sequence[Path], by_launch: bool) -> None:
        self._kernel, self._run, self._stores, self._by_launch = kernel, run, stores, by_launch
        self._seeds = frozenset[str]()
        self._choices: dict[tuple[Any, ...], tuple[Any, Any, bool]] = {}
        self._configs, self._tuned_keys = kernel.configs, set[tuple[Any, ...]]()

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        kernel = self._kernel
        given = dict(zip(kernel.parameters, args), **kwargs)  # noqa: B905
        key = (*map(given.get, kernel.key_names), *[getattr(each, "dtype", None) for each in given.values()])
        place = (key, *map(dtype_of, given.values())) if self._by_launch else key
        if kernel.configs != self._configs:  # a library may cut its list down at any time
            self._configs, self._choices = kernel.configs, {}
        config, options, by_sizes = self._choices.get(place) or self._choose(place, args, kwargs)
        if by_sizes:
            place = (place, *[sizes_in(value) for name, value in given.items() if name not in self._seeds])
            config, options, _ = self._choices.get(place) or self._choose(place, args, kwargs)
        if config is None:
            return self._run(*args, **kwargs)
        if len(self._configs) > 1 and key not in self._tuned_keys:
            self._tuned_keys.add(key)
            kernel.reset(given | options)
        return kernel.run_with(config, options, given, args, kwargs)

    def _choose(self, place: tuple[Any, ...], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, bool]:
        """The config, its options, and whether other sizes may get another."""
        launch, winners = Launch.of(self._kernel.launched, args, kwargs), list[Winner]()

        def demanded() -> LaunchDemand:
            launch.allowed = launch.as_triton_prunes()
            demand = LaunchDemand(launch, self._stores, self._by_launch)
            winners.extend(demand.winners("exact"))
            self._seeds = demand.seeds
            return demand

        config = _config_for(launch, demanded, launch.load)
        by_sizes = any(LaunchEvidence.of(winner).sizes for winner in winners)
        return memo.remember(self._choices, place, (config, config and config.all_kwargs(), by_sizes))


class _PlainDemand(LaunchDemand):
    """A plain launch has no list. Other tiles fit it if they were checked at its sizes, and its grid follows."""

    def fit(self, offer: Choice) -> Changes | None:
        launch = self.launch
        given, stored = {**launch.kwargs, **launch.arguments}, without_unset_options(offer.config)
        new = {name: v for name, v in stored.items() if name not in given or repr(plain(given[name])) != repr(v)}
        may_change_tiles = offer.winner and self.may_change_tiles(offer.winner)
        if not new.keys() <= set(LAUNCH_OPTIONS) and not may_change_tiles:
            return None
        if any(map(is_text_for_object, new.values())):
            return None
        # Each option that is passed costs Triton half a microsecond at every launch.
        for name in launch.triton.options_at_default(new) - given.keys():
            del new[name]
        places = {name: place for place, name in enumerate(launch.positional)}
        return Changes({places[name]: new.pop(name) for name in list(new) if name in places}, new)

    def failure_here(self, offer: Choice, fitted: Any) -> Verdict | None:
        return self.barred.get(stored_text(offer.config))


def _plain_changes(
    kernel: Kernel,
    run: hook.Run,
    stores: Sequence[Path],
    by_launch: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Changes:
    """A winner's constants and options replace those of a `@triton.jit` launch with exactly its key."""

    def load_with(changes: Changes) -> None:
        changed = map(changes.by_position.get, range(len(args)), args)
        load(run(*changed, **{**kwargs, **changes.by_name, "warmup": True}))

    launch = Launch.of(kernel.launched, args, kwargs)
    return _config_for(launch, lambda: _PlainDemand(launch, stores, by_launch), load_with) or Changes({}, {})


def _seeds_in(kernel: Kernel, stores: Sequence[Path], args: Sequence[Any], kwargs: Mapping[str, Any]) -> frozenset[str]:
    with suppress(Exception):  # the choice that follows warns of it
        return stored_seeds(Launch.of(kernel.launched, args, kwargs), stores)
    return frozenset()
