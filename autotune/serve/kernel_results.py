"""What the stores know of a Triton kernel. Each function here may raise StoreLockedError."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.core.devices import Device
from autotune.db.location import StorePath, current_revision, shipped_path, store_path
from autotune.db.rows import read_task_names, select
from autotune.db.task_results import results_of
from autotune.db.upgrade import FORMAT
from autotune.errors import Cause
from autotune.launches.launch import Launch
from autotune.records import Origin, RangeWinner, Shape, Winner
from autotune.serve import memo
from autotune.serve.evidence import SERVED_BY_LAUNCH
from autotune.serve.failures import KnownFailures, Verdict
from autotune.serve.log import NO_WINNER
from autotune.serve.reading import read_each, warn_once, why_unread
from autotune.serve.settings import serving
from autotune.serve.winners import best_first, in_force
from autotune.tasks.fingerprint import Fingerprint
from autotune.tasks.source import has_changed
from autotune.tasks.triton_kernel import VARIANT, KernelIdentity, family_of, identify

_SEEDS_QUERY = """SELECT DISTINCT json_extract(evidence, '$.seeds') FROM winners
                  WHERE task = ? AND source = ? AND instr(evidence, '"seeds":["')"""
_names: dict[Path, dict[str, list[str]]] = memo.new_memo()  # by store, then family
_by_launch: dict[tuple[Path, str], bool] = memo.new_memo()
_seeds: dict[tuple[Path, str, str], set[str]] = memo.new_memo()  # by store, family and code
_captured: dict[Any, "CapturedResults"] = memo.new_memo()
_keys: dict[tuple[Path, str, str], set[str] | None] = memo.new_memo()  # by store, family and device; None for many
_of_tasks: dict[Any, list["TaskResults"]] = memo.new_memo()
# In a winner's `ran`: the key that the kernel was given when it was timed, and the kernel's full name.
KEY, KERNEL = "launched_with", "kernel"


def stores_for(own: StorePath = None, users_too: bool = False) -> list[Path]:
    """Those that are served, and then a library's `own`. The shipped store is read along with each."""
    stores = list(dict.fromkeys([*serving.users_stores * users_too, *serving.stores, *[store_path(own)] * bool(own)]))
    # The user of a library that brings its winners need not have a store.
    is_optional = len(stores) > 1 and not os.environ.get("AUTOTUNE_DB")
    for path in stores:
        if not (os.path.exists(path) or (is_optional and path == store_path(None))):
            warn_once(f"Kernels run without their stored winners: there is no store at {path}.")
    return stores


def captured_names(store: Path) -> dict[str, list[str]]:
    """The names of the kernels that have results, by family."""
    if store not in _names:
        families: dict[str, list[str]] = {}
        for name in dict.fromkeys(read_each(filter(None, (store, shipped_path())), read_task_names)):
            if "." in name and ":" not in name.rpartition(".")[2]:  # `module.kernel`, and not `module:function`
                families.setdefault(family_of(name), []).append(name)
        _names[store] = families
    return _names[store]


def is_served_by_launch(store: Path, family: str) -> bool:
    """Whether it has a winner that Triton's own cache can't hold."""
    if (store, family) not in _by_launch:
        query = "SELECT 1 FROM winners WHERE task = ? AND instr(evidence, ?) LIMIT 1"
        _by_launch[store, family] = bool(_select_for(store, family, query, SERVED_BY_LAUNCH))
    return _by_launch[store, family]


def stored_seeds(launch: Launch, stores: Sequence[Path]) -> frozenset[str]:
    """The arguments that a run has found to be no sizes, in today's code."""
    identity, found = identify(launch.launched), set[str]()
    for store in (each for each in stores if identity.family in captured_names(each)):
        if possible := identity.possible_seeds(launch.arguments):
            if (place := (store, identity.family, identity.fingerprint.digest)) not in _seeds:
                rows = _select_for(store, identity.family, _SEEDS_QUERY, place[-1])
                _seeds[place] = {name for (names,) in rows for name in json.loads(names)}
            found |= _seeds[place].intersection(possible)
    return frozenset(found)


def _select_for(store: Path, family: str, query: str, value: str) -> list[Any]:
    def read(store: Path) -> list[Any]:
        names = captured_names(store).get(family, []) if current_revision(store) == FORMAT else []
        return [row for name in names for row in select(store, query, name, value)]

    return read_each([store], read)


def why_no_winner(launch: Launch, stores: Sequence[Path]) -> str:
    """Where the stores have none for a launch's key."""
    family = identify(launch.launched).family
    if having := [store for store in stores if family in captured_names(store)]:
        has_keys = any(_keys_if_few(store, family, launch.device) != set() for store in having)
        return NO_WINNER if has_keys else "this kernel has winners only for other GPUs"
    families, own = (name for store in stores for name in captured_names(store)), family.rpartition(".")[2]
    if namesake := next((name for name in families if name.rpartition(".")[2] == own), None):
        return f"this kernel has no winners, though {namesake} has: it may be a copy in another module"
    return why_unread(stores) or "this kernel has no winners"


@dataclass(frozen=True)
class CapturedResults:
    """What `autotune run -- COMMAND` found for a kernel, by the text of each key. The failures are of today's code."""

    winners: dict[str, list[Winner]]  # best first
    failures: dict[str, list[Verdict]]


def captured_results(launch: Launch, store: Path, key: Shape | None) -> CapturedResults:
    """Under the kernel's own name, and then under the others of its family. With no `key`, those of all."""
    identity = identify(launch.launched)
    if not (names := captured_names(store).get(identity.family)):
        return CapturedResults({}, {})
    names, code, device = sorted(names, key=lambda name: name != identity.name), identity.fingerprint, launch.device

    def read(key: Shape | None) -> CapturedResults:
        found = read_each([store], lambda _: [_read_captured(names, code, device, store, key)])
        return found[0] if found else CapturedResults({}, {})

    if key is None:
        if (place := (store, identity.name, code.digest, device.key)) not in _captured:
            _captured[place] = read(None)
        return _captured[place]
    known = _keys_if_few(store, identity.family, device)
    return read(key) if known is None or key.key in known else CapturedResults({}, {})


def _keys_if_few(store: Path, family: str, device: Device) -> set[str] | None:
    """A kernel may have a new key at each launch, and then can't afford a query for it."""
    if (place := (store, family, device.family)) not in _keys:
        every = (stored for name in captured_names(store)[family] for stored in results_of(store, name))
        found = read_each([store], lambda _: [stored.keys_if_few(device.family) for stored in every])
        _keys[place] = None if None in found else {key for keys in found for key in keys or ()}
    return _keys[place]


def _read_captured(
    names: list[str], code: Fingerprint, device: Device, store: Path, key: Shape | None
) -> CapturedResults:
    found, text = CapturedResults({}, {}), None if key is None else key.key
    for name in names:
        known = KnownFailures(name, device, store)
        failed = known.everywhere(VARIANT, code) if key is None else {key: known.at(VARIANT, key, code)}
        for shape, verdicts in failed.items():
            found.failures.setdefault(shape.key, []).extend(verdicts.values())
        stored = (winner for stored in results_of(store, name) for winner in stored.at(device.family, text))
        for winner in best_first(in_force(stored, None, source=code.digest), None, device):
            if winner.series.variant == VARIANT and winner.series.origin == Origin.MEASURED:
                found.winners.setdefault(winner.series.shape.key, []).append(winner)
    return found


@dataclass(frozen=True)
class TaskResults:
    """What a store knows of a decorated kernel's task. Tasks have bare names, so some of it may be a namesake's."""

    winners: Sequence[Winner]  # best first
    ranges: Sequence[RangeWinner]
    failures: dict[Shape, list[Verdict]]


def task_results(launch: Launch, store: Path) -> list[TaskResults]:
    """Empty if the store can't be read."""
    if (place := (store, launch.launched, launch.device.key)) not in _of_tasks:
        _of_tasks[place] = read_each([store], lambda _: [_read_task(identify(launch.launched), launch.device, store)])
    return _of_tasks[place]


def is_of_other_code(result: Winner | Verdict, identity: KernelIdentity) -> bool:
    """Whether the kernel is known to have changed since. An import does not say, and a migrated result may not."""
    series, migrated = result.series, (result if isinstance(result, Winner) else result.trial).migrated
    digest, is_of_a_task, _ = series.source.partition("-")  # a task's source starts with its kernel's digest
    is_stated = series.origin == Origin.MEASURED and (is_of_a_task or family_of(series.task) == identity.family)
    return bool(is_stated and has_changed(digest, migrated, [identity.fingerprint]))


def _read_task(identity: KernelIdentity, device: Device, store: Path) -> TaskResults:
    tuned = identity.kernel.launched
    stores = results_of(store, tuned.name)

    def is_ours(winner: Winner) -> bool:
        is_same = tuned.is_named or (winner.ran or {}).get(KERNEL) == identity.name
        return winner.series.variant == VARIANT and (is_same or not is_of_other_code(winner, identity))

    winners = [winner for stored in stores for winner in stored.at(device.family, None) if is_ours(winner)]
    ranges = [winner for stored in stores for winner in stored.ranges(device.family) if is_ours(winner)]
    # The launching function or the check may have changed since. What counts at a shape is what was tried last.
    dated: list[tuple[float, Winner | Verdict]] = [(winner.created_at, winner) for winner in winners]
    dated += [(t.created_at, Verdict(s, t)) for stored in stores for s, t in stored.disputed(device.family, None)]
    latest = {
        result.series.shape: result.series.source
        for _, result in sorted(dated, key=lambda pair: pair[0])
        if result.series.origin == Origin.MEASURED and not is_of_other_code(result, identity)
    }
    known = KnownFailures(tuned.name, device, store)
    known.everywhere(VARIANT)  # one query, in place of one for each shape
    failures = {  # that the pruner left a config out says nothing of another launch
        shape: [verdict for verdict in known.at(VARIANT, shape, source).values() if verdict.trial.cause != Cause.PRUNED]
        for shape, source in latest.items()
    }

    def staleness(winner: Winner) -> tuple[bool, ...]:
        series = winner.series
        is_outdated = series.origin == Origin.MEASURED and series.source != latest.get(series.shape)
        is_twins = (winner.ran or {}).get(KERNEL, identity.name) != identity.name
        return is_of_other_code(winner, identity), is_twins, is_outdated

    return TaskResults(sorted(best_first(winners, None, device), key=staleness), ranges, failures)
