"""From a capture's launches to the keys that are tuned: grouped, weighed, and cut down to each kernel's share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from autotune.capture.folder import DEFAULT_KEYS, CaptureFolder, LaunchCounts
from autotune.capture.judge import Witness
from autotune.capture.kernel_jobs import KernelOutcome
from autotune.core.toolchain import base_versions
from autotune.serve.evidence import for_any
from autotune.tasks.triton_kernel import family_of


@dataclass(frozen=True)
class Dropped:
    """What a kernel or a function had beyond its share of keys."""

    name: str
    keys: int
    launches: int


def witnesses_in(folder: CaptureFolder) -> list[Witness]:
    """A launch that was saved before its seeds had shown themselves gets the key that stands for all their values."""
    counts, notes, found = folder.counts(), folder.notes(), []
    sizes = {(name, detail) for name, event, detail in notes if event == "no seed"}
    seeds = {(name, detail) for name, event, detail in notes if event == "seed"} - sizes
    for each in folder.launch_folders():
        if (captured := each.captured()) and folder.wanted.includes(captured.kernel):
            if own := [name for name in captured.possible_seeds if (captured.kernel, name) in seeds]:
                each.describe(captured := replace(captured, key=for_any(captured.key, own), seeds=own))
            found.append(Witness(each, captured, counts.get(each.name, LaunchCounts())))
    return found


def outcome_of_each_key(
    witnesses: Sequence[Witness], folder: CaptureFolder
) -> tuple[list[KernelOutcome], list[Dropped]]:
    """The heaviest first. A key is tuned on the witness whose like took the most time."""
    counts = folder.counts()
    total_us = sum(each.total_us for each in counts.values()) or 1.0
    by_key: dict[object, list[Witness]] = {}
    for witness in witnesses:
        captured = witness.captured
        by_key.setdefault((captured.kernel, captured.key, captured.device.key), []).append(witness)
    outcomes = []
    for saved in by_key.values():
        saved = sorted(saved, key=partial(_heaviness, saved), reverse=True)
        usable = [witness for witness in saved if not why_skipped(witness)]
        used = sum((witness.counts for witness in saved), LaunchCounts())
        weight = sum(witness.counts.total_us for witness in saved) / total_us
        outcomes.append(KernelOutcome(usable or saved, used, weight, "" if usable else why_skipped(saved[0])))
    return _within_shares(sorted(outcomes, key=lambda outcome: -outcome.weight), folder, counts)


def _within_shares(
    outcomes: Sequence[KernelOutcome], folder: CaptureFolder, counts: Mapping[str, LaunchCounts]
) -> tuple[list[KernelOutcome], list[Dropped]]:
    kept, taken, keys, launches = [], Counter[str](), Counter[str](), Counter[str]()
    for name, _, place in (note for note in folder.notes() if note.event == "dropped"):
        found = counts.get(place, LaunchCounts())
        keys[name], launches[name] = found.keys, found.launches
    for outcome in outcomes:
        name = family_of(outcome.captured.kernel)
        taken[name] += not outcome.remark
        if outcome.remark or taken[name] <= (folder.wanted.keys or DEFAULT_KEYS):
            kept.append(outcome)
        else:
            keys[name], launches[name] = keys[name] + 1, launches[name] + outcome.counts.launches
    wanted = filter(folder.wanted.includes, sorted(+launches))
    return kept, [Dropped(name, keys[name], launches[name]) for name in wanted]


def _heaviness(kin: Sequence[Witness], witness: Witness) -> tuple[float, int]:
    """A first launch may be slow to start, so none counts as slower than one with larger tensors."""
    size = witness.captured.tensor_bytes
    timed = [
        each.counts for each in kin if each.counts.timed and (each is witness or each.captured.tensor_bytes > size)
    ]
    return witness.counts.launches * min((each.timed_us / each.timed for each in timed), default=0), size


def why_skipped(witness: Witness) -> str:
    if witness.captured.skipped or not witness.folder.is_whole():
        return f"skipped: {witness.captured.skipped or 'the program ended while it was being saved'}"
    if witness.captured.versions != base_versions():
        return "skipped: the program has another torch or Triton; install autotune beside them, and run it from there"
    return ""


def with_other_seeds(witness: Witness, capture: CaptureFolder) -> Iterator[Witness]:
    """The same launch with values that the program has not used: a small and round one, and a large and odd one."""
    given = {name: witness.captured.possible_seeds[name] for name in witness.captured.seeds}
    for other in (48, 2**30 - 35) if given else ():
        # Triton types an integer by its size, so a wide one keeps its upper half.
        values = {name: value >> 32 << 32 | other if abs(value) >> 32 else other for name, value in given.items()}
        folder, captured = capture.launch_folder(witness.folder.name, other), replace(witness.captured, drawn=values)
        folder.claim()
        for path in (witness.folder.recipe, *witness.folder.storages()):
            (folder.path / path.name).symlink_to(path.resolve())
        folder.describe(captured)
        folder.note_config(witness.folder.config() or {})
        yield Witness(folder, captured, LaunchCounts())
