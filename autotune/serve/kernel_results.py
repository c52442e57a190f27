"""What the stores know of a Triton kernel. A store that can't be read gets one warning, and stops no launch."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from autotune.core.devices import Device
from autotune.db.location import StorePath, current_revision, shipped_path, store_path
from autotune.db.rows import select
from autotune.db.task_results import results_of
from autotune.db.upgrade import FORMAT
from autotune.errors import Cause, StoreError, UnusableConfigWarning, summarise
from autotune.launches.launch import Launch
from autotune.records import Origin, RangeWinner, Shape, Winner
from autotune.serve import memo
from autotune.serve.evidence import SERVED_BY_LAUNCH
from autotune.serve.failures import KnownFailures, Verdict
from autotune.serve.winners import best_first, in_force
from autotune.tasks.fingerprint import Fingerprint
from autotune.tasks.source import has_changed
from autotune.tasks.triton_kernel import VARIANT, KernelIdentity, family_of, identify

Found = TypeVar("Found")

_told = memo.new_memo()
_names: dict[Path, dict[str, list[str]]] = memo.new_memo()  # by store, then family
_by_launch: dict[Path, set[str]] = memo.new_memo()
_captured: dict[Any, "CapturedResults"] = memo.new_memo()
_of_tasks: dict[Any, list["TaskResults"]] = memo.new_memo()
# In a winner's `ran`: the key that the kernel was given when it was timed, and the kernel's full name.
KEY, KERNEL = "launched_with", "kernel"


def warn_once(message: str, topic: str = "") -> None:
    """Once for each `topic`, or else for each message. Never raises, even where warnings are errors."""
    if (topic or message) not in _told:
        _told[topic or message] = True
        try:
            warnings.warn_explicit(message, UnusableConfigWarning, "autotune", 0)  # no line of the program is at fault
        except UnusableConfigWarning:
            print(f"autotune: {message}", file=sys.stderr)


def read_each(stores: Iterable[Path], read: Callable[[Path], Iterable[Found]]) -> list[Found]:
    found: list[Found] = []
    for path in stores:
        if path not in _told:
            try:
                found += read(path)
            except (ValueError, KeyError, TypeError, OSError) as error:  # a damaged row may raise any of these
                reason = str(error) if isinstance(error, StoreError) else f"can't read {path}: {summarise(error)}"
                _told[path] = True
                warn_once(f"Kernels run without their stored winners: {reason}")
    return found


def stores_for(db: StorePath = None, own: StorePath = None) -> list[Path]:
    """The user's, which `db` may name, and then a library's `own`. The shipped store is read along with each."""
    stores = list(dict.fromkeys([store_path(db), *([store_path(own)] if own else [])]))
    # The user of a library that brings its winners need not have a store.
    for path in stores[-1:] if own and not os.environ.get("AUTOTUNE_DB") else stores:
        if not os.path.exists(path):
            warn_once(f"Kernels run without their stored winners: there is no store at {path}.")
    return stores


def captured_names(store: Path) -> dict[str, list[str]]:
    """The names of the kernels that have results, by family."""
    if store not in _names:
        families: dict[str, list[str]] = {}
        query = "SELECT DISTINCT task FROM winners WHERE variant = ? UNION SELECT task FROM series WHERE variant = ?"
        rows = read_each(filter(None, (store, shipped_path())), lambda path: select(path, query, VARIANT, VARIANT))
        for name in dict.fromkeys(name for (name,) in rows):
            families.setdefault(family_of(name), []).append(name)
        _names[store] = families
    return _names[store]


def families_served_by_launch(store: Path) -> set[str]:
    """Those with a winner that Triton's own cache can't hold."""
    if store not in _by_launch:
        query = "SELECT DISTINCT task FROM winners WHERE instr(evidence, ?)"
        rows = read_each(
            [store], lambda _: select(store, query, SERVED_BY_LAUNCH) if current_revision(store) == FORMAT else []
        )
        _by_launch[store] = {family_of(name) for (name,) in rows}
    return _by_launch[store]


@dataclass(frozen=True)
class CapturedResults:
    """What `autotune run -- COMMAND` found for a kernel, by the text of each key. The failures are of today's code."""

    winners: dict[str, list[Winner]]  # best first
    failures: dict[str, list[Verdict]]


def captured_results(launch: Launch, store: Path) -> CapturedResults:
    """Under the kernel's own name, and then under the others of its family."""
    identity = identify(launch.launched)
    if not (names := captured_names(store).get(identity.family)):
        return CapturedResults({}, {})
    if (place := (store, identity.name, identity.fingerprint.digest, launch.device.key)) not in _captured:
        names = sorted(names, key=lambda name: name != identity.name)
        found = read_each([store], lambda _: [_read_captured(names, identity.fingerprint, launch.device, store)])
        _captured[place] = found[0] if found else CapturedResults({}, {})
    return _captured[place]


def _read_captured(names: list[str], code: Fingerprint, device: Device, store: Path) -> CapturedResults:
    found = CapturedResults({}, {})
    for name in names:
        for shape, verdicts in KnownFailures(name, device, store).everywhere(VARIANT, code).items():
            found.failures.setdefault(shape.key, []).extend(verdicts.values())
        stored = (winner for stored in results_of(store, name) for winner in stored.at(device.family, None))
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
