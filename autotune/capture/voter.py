"""Inside a worker: running a launch's configs on one set of inputs, and finding the answer on which most agree."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autotune.capture.ballot import Answer, Ballot
from autotune.capture.calls.replay import CallReplay, replay_of
from autotune.capture.calls.survey import Surveyor
from autotune.capture.draws import holds_indices, is_constant, is_drawn, places_in_order, sampled_numbers
from autotune.capture.folder import Consensus, Dissent, Draw, NoMajority, Unreplayable
from autotune.capture.replay import POISON, Replay, as_integers, has_same_bits, view
from autotune.check.closeness import default_tolerance
from autotune.check.tensors import as_bits, as_numbers
from autotune.core.devices import resolve_device
from autotune.records import Config
from autotune.tasks.triton_kernel import tile_of

_MOST_REPEATS = 16  # of a finalist, as far as they fit in this time:
_REPEATS_S = 0.1
_FEWEST_REPEATS = 2
_LEAST_TOLERANCE = 1e-4  # another order of summation, in float32
_LEAST_COARSE_TOLERANCE = 1e-3  # the same where values are rounded to TF32 or 16 bits on the way
_LOOKED_AT = 1 << 20  # elements of an output
_SPARE = 1 / 16  # of a GPU's memory
_MOST_PROBED = 3  # dissenting tiles
UNCHANGED = "it changes none of its arguments, so nothing shows whether a config is right"

Changes = dict[int, torch.Tensor]  # by the tensor's number


class _Vote(NamedTuple):
    """A config that has run. Its tile is None if it is not in the kernel's list, and so has no say."""

    config: Config
    tile: str | None
    time_us: float


class Voter:
    """For each launch: `load`. Then for each set of inputs: `prepare`, a `vote` for each config, and `count`."""

    def __init__(self, device_name: str) -> None:
        described = resolve_device(device_name)
        self._device, self._spare_bytes = torch.device(described.torch_name), (described.memory_bytes or 0) * _SPARE
        self._kept: dict[Path, tuple[Replay, list[torch.Tensor]]] = {}
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.zeros(1, device=self._device)  # the context is made now, while the first configs compile

    def load(self, path: Path) -> None:
        self.release()
        if path not in self._kept:
            replay = replay_of(path)
            self._kept[path] = replay, replay.load_storages(self._device)
        self._replay, self._as_saved = self._kept[path] = self._kept.pop(path)
        self._captured = self._replay.captured
        if self._captured.call:  # it has one for each of many sizes, and memory must not grow with those
            del self._kept[path]
        self._originals, self._storages = (
            [torch.empty_like(each, pin_memory=each.is_pinned()) for each in self._as_saved] for _ in range(2)
        )
        self._own = len(self._replay.recipe.tensors)
        self._saved = self._replay.saved_tensors(range(len(self._storages)))
        self._tensors = [view(saved, self._storages) for saved in self._saved]
        self._before = [view(saved, self._originals) for saved in self._saved]
        self._may_overflow = False

    def release(self) -> None:
        """The measuring worker needs the memory. The latest launches are kept, since their winners will be back."""
        while sum(len(each) for _, storages in self._kept.values() for each in storages) > self._spare_bytes:
            del self._kept[next(iter(self._kept))]
        self._as_saved, self._originals, self._storages, self._tensors, self._before = [], [], [], [], []
        self._ballots: dict[int, Ballot] = {}
        if self._device.type == "cuda" and torch.cuda.memory_reserved() > 2 * self._spare_bytes:
            torch.cuda.empty_cache()

    def is_sound(self) -> bool:
        """Raises after a fault, which no later launch in this process survives."""
        self._wait()
        return True

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _restore(self) -> None:
        for storage, original in zip(self._storages, self._originals, strict=True):
            storage.copy_(original)

    def _call(self, config: Config) -> float:
        """Roughly how many microseconds it took."""
        call, tensors = self._replay.bind(config, self._device), self._tensors[: self._own]
        self._wait()
        started = time.perf_counter()
        call(*tensors)
        self._wait()
        return (time.perf_counter() - started) * 1e6

    def _run(self, config: Config) -> Changes:
        self._restore()
        self._call(config)
        return self._changes()

    def _is_changed(self, number: int) -> bool:
        tensor = self._tensors[number]
        is_expanded = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return not is_expanded and not has_same_bits(tensor, self._before[number])

    def _changes(self) -> Changes:
        """The tensors that the last call changed. A whole storage counts only if it was written outside them."""
        found = {}
        for number, (storage, original) in enumerate(zip(self._storages, self._originals, strict=True)):
            if not torch.equal(storage, original):
                explained = [original.clone()] * len(self._storages)
                for own in range(self._own):
                    if self._saved[own].storage == number and self._is_changed(own):
                        found[own] = self._tensors[own].clone()
                        as_integers(view(self._saved[own], explained)).copy_(as_integers(found[own]))
                if not torch.equal(explained[0], storage):
                    found[self._own + number] = self._tensors[self._own + number].clone()
        return found

    def _new_ballot(self, number: int) -> Ballot:
        """A wide output is only as exact as the narrow values that it is computed from."""
        dtype = self._tensors[number].dtype
        if not (own := default_tolerance(dtype)):
            return Ballot(self._before[number], None)
        floats = {
            each.dtype if each.itemsize > 1 else torch.bfloat16 for each in self._tensors if each.is_floating_point()
        }
        is_coarse = self._captured.rounds_coarsely
        least = max(_LEAST_COARSE_TOLERANCE if is_coarse else _LEAST_TOLERANCE, *(torch.finfo(d).eps for d in floats))
        tolerance = max(own, *map(default_tolerance, floats))
        return Ballot(self._before[number], tolerance, least if dtype.itemsize > 2 else math.inf)

    def survey(self, method: str, *args: Any) -> Any:
        """Ask a `Surveyor` about the call that is loaded."""
        assert isinstance(self._replay, CallReplay)

        def tensors() -> list[torch.Tensor]:
            self._fill(None)
            self._restore()
            return self._tensors[: self._own]

        return getattr(Surveyor(self._replay, tensors), method)(*args)

    def try_out(self, config: Config) -> None:
        self._fill(None)
        self._restore()
        self._call(config)

    def _fill(self, draw: Draw | None) -> None:
        for original, saved in zip(self._originals, self._as_saved, strict=True):
            original.copy_(saved)
        if draw:
            self._replay.draw(self._before, draw)

    def prepare(self, draw: Draw | None, pilot: Config, may_poison: bool) -> str:
        """Make the saved inputs ready, or fresh ones. Returns why they can't tell configs apart, if so."""
        self._ballots, self._votes = {}, list[_Vote]()
        self._fill(draw)
        changes = self._run(pilot)
        self._unread = list(self._find_unread(pilot, changes, bool(draw))) if may_poison else []
        if draw:  # an output that held one value was prepared for the kernel: another config may add to it
            written = self._unread if may_poison else [number for number in changes if number < self._own]
            draw = replace(
                draw, kept=[n for n in written if self._is_prepared(n, view(self._saved[n], self._as_saved))]
            )
            self._unread = [number for number in self._unread if number not in draw.kept]
            if draw.kept:
                self._fill(draw)
        for number in self._unread:
            as_integers(self._before[number]).fill_(POISON)
        self._draw, changes = draw, self._run(pilot)
        outputs = {*changes, *self._replay.recipe.zeroed, *(draw.kept if draw else ())}
        inputs = {n: each for n, each in enumerate(self._before[: self._own]) if n not in outputs and each.numel()}
        self._dull = {
            self._saved[number].name: is_drawn(each)
            for number, each in inputs.items()
            if (is_constant(each) and ((is_drawn(each) and not draw) or holds_indices(each)))
            or places_in_order(self._saved[number].name, each) is not None
        }
        return self._why_uninformative(changes, list(inputs.values()))

    def _find_unread(self, config: Config, plain: Changes, is_fresh: bool) -> Iterator[int]:
        """The outputs whose earlier contents make no difference. They may hold an earlier call's answer.

        One that holds a single value, such as zero, was prepared for the kernel. Another config may add to it.
        """
        for number, before in enumerate(self._before[: self._own]):
            is_prepared = not is_fresh and self._is_prepared(number, before)
            if not before.is_floating_point() or 0 in before.stride() or not before.numel() or is_prepared:
                continue
            self._restore()
            as_integers(self._tensors[number]).fill_(POISON)
            self._call(config)
            now, expected = self._tensors[number], plain.get(number, before)
            written = as_integers(now) != POISON
            if not written.any():
                continue
            filled = torch.where(written, as_integers(now), as_integers(before)).view(now.dtype)
            pairs = [(number, filled, expected), *((n, self._tensors[n], v) for n, v in plain.items() if n != number)]
            if all(self._new_ballot(n).distance(found, wanted) <= 1 for n, found, wanted in pairs):
                yield number

    def _is_prepared(self, number: int, tensor: torch.Tensor) -> bool:
        """Not an argument of a function: its callers have only the library's own config in mind."""
        call = self._captured.call
        return _is_one_value(tensor) and (call is None or number in call.results)

    def _why_uninformative(self, changes: Changes, inputs: Sequence[torch.Tensor]) -> str:
        if not changes:
            return UNCHANGED
        written = [_written_numbers(values, self._before[number]) for number, values in changes.items()]
        finite = [numbers[numbers.isfinite()] for numbers in written]
        is_varied = any(len(numbers) and numbers.min() < numbers.max() for numbers in finite)
        overflows = any(not (numbers < math.inf).all() for numbers in written)  # minus infinity is a usual mask
        if overflows and is_varied and not self._draw:  # from finite inputs, it may be the kernel's way to pad
            self._may_overflow = all((sampled_numbers(each) < math.inf).all() for each in inputs)
        if (overflows and not self._may_overflow) or not any(map(len, finite)):
            return "its results are not finite, even on inputs drawn afresh"
        if not is_varied and any(map(is_constant, inputs)):
            return "its inputs are constant, so they can't tell a wrong config from a right one"
        return ""

    def vote(self, config: Config, is_finalist: bool) -> None:
        first, started = self._run(config), time.monotonic()
        again = first
        for done in range(_MOST_REPEATS if is_finalist else 1):
            self._restore()
            time_us = self._call(config)
            if not all(has_same_bits(self._tensors[n], v) for n, v in first.items()):
                now = self._changes()
                again = {n: first[n] if n in first and has_same_bits(first[n], v) else v for n, v in now.items()}
                break
            if done >= _FEWEST_REPEATS and time.monotonic() > started + _REPEATS_S:
                break
        for number in {*first, *again} - self._ballots.keys():
            ballot = self._ballots[number] = self._new_ballot(number)
            for earlier, vote in enumerate(self._votes):
                ballot.add(earlier, vote.tile, None, None)
        tile = tile_of(config) if config in self._captured.listed else None
        for number, ballot in self._ballots.items():
            ballot.add(len(self._votes), tile, first.get(number), again.get(number))
        self._votes.append(_Vote(config, tile, time_us))

    def _names(self, numbers: Sequence[int]) -> str:
        return ", ".join(dict.fromkeys(self._saved[number].name for number in numbers))

    def count(self) -> Consensus | Unreplayable | NoMajority:
        try:
            return self._count()
        except (Unreplayable, NoMajority) as outcome:
            return outcome

    def _count(self) -> Consensus:
        """Each tile has one vote, which its configs share."""
        tiles = Counter(vote.tile for vote in self._votes if vote.tile is not None)
        if not tiles:
            raise Unreplayable("none of its listed configs runs outside the program")
        weights = {n: 1 / tiles[vote.tile] / len(tiles) for n, vote in enumerate(self._votes) if vote.tile is not None}
        for ballot in self._ballots.values():
            ballot.close()
        majorities = {number: found for number, each in self._ballots.items() if (found := each.majority(weights))}
        outputs = sorted(number for number, answer in majorities.items() if answer.values is not None)
        undecided = sorted(self._ballots.keys() - majorities.keys())
        if not outputs and not undecided:
            raise Unreplayable(UNCHANGED)
        disputed = [number for number in undecided if not outputs or not self._ballots[number].is_scratch(weights)]
        dissent = {} if disputed else self._dissent(majorities, weights)
        if disputed or not (agreeing := weights.keys() - dissent.keys()):
            is_unsteady = any(self._ballots[number].is_unsteady for number in disputed)
            if is_unsteady and self._draw:  # such as writes to one place, which hardly matter while all are zero
                raise Unreplayable("on inputs drawn afresh, its results change between repeats of one config")
            how = "changes between repeats of one config" if is_unsteady else "differs between its configs"
            raise NoMajority(f"no majority: {self._names(disputed or outputs)} {how}")
        reference = self._votes[chosen := min(agreeing, key=lambda voter: self._votes[voter].time_us)].config
        self._weigh_reads(dissent, reference, outputs)
        wholes = [number for number in [*outputs, *undecided] if number >= self._own]

        def place(number: int) -> int:
            return number if number < self._own else self._own + wholes.index(number)

        return Consensus(
            reference=reference,
            draw=self._draw,
            whole_storages=[number - self._own for number in wholes],
            tolerances={place(number): self._ballots[number].tolerance for number in outputs},
            scratch={place(number): self._saved[number].name for number in undecided},
            unread=[number for number in self._unread if number in outputs],
            fastest_first=[vote.config for vote in sorted(self._votes, key=lambda vote: vote.time_us)],
            dissent=list(dissent.values()),
            dull=self._dull,
            is_repeatable=not any(chosen in ballot.unrepeatable for ballot in self._ballots.values()),
        )

    def _dissent(self, majorities: Mapping[int, Answer], weights: Mapping[int, float]) -> dict[int, Dissent]:
        """By voter. NoMajority if a listed config writes what the majority leaves out: either may be the fault."""
        found: dict[int, Dissent] = {}
        may_vary = self._captured.has_atomics and len(self._captured.listed) > 1
        for number, right in majorities.items():
            ballot, name = self._ballots[number], self._saved[number].name
            for answer in (answer for answer in ballot.answers if answer is not right):
                is_inside = number < self._own and right.values is not None
                if is_inside and weights.keys() & answer.voters and ballot.is_part_of(right, answer):
                    raise NoMajority(f"no majority: most of its configs leave unwritten what another writes in {name}")
                error, is_sure = f"in {name}, {ballot.mismatch(answer, right)}", ballot.is_part_of(answer, right)
                for voter in answer.voters:
                    found.setdefault(voter, Dissent(self._votes[voter].config, error, is_sure or not is_inside))
            if not may_vary and sum(weights.get(voter, 0) for voter in ballot.unrepeatable) <= 0.5:
                for voter in ballot.unrepeatable:
                    error = f"{name} changes between calls on the same inputs, where other configs repeat themselves"
                    found[voter] = Dissent(self._votes[voter].config, error, is_sure=True)
        for number in self._ballots.keys() - majorities.keys():
            error = f"its partial sums in {self._saved[number].name} add up to another total"
            for voter in self._ballots[number].off_in_total(weights):
                found.setdefault(voter, Dissent(self._votes[voter].config, error, is_sure=False))
        return found

    def _weigh_reads(self, dissent: dict[int, Dissent], reference: Config, outputs: Sequence[int]) -> None:
        """Tiles that drop the end of a sum may all agree. So a config that heeds more of its inputs is not outvoted."""
        unsure = {self._votes[voter].tile: voter for voter, each in dissent.items() if not each.is_sure}
        probed = [(tile, voter) for tile, voter in unsure.items() if tile is not None][:_MOST_PROBED]
        by_majority = self._heeded_ends(reference, outputs) if probed else set()
        for tile, voter in probed:
            heeded = self._heeded_ends(self._votes[voter].config, outputs)
            for number, _ in heeded - by_majority:
                name = self._saved[number].name
                raise NoMajority(f"no majority: most of its configs ignore a part of {name} that another reads")
            if heeded != by_majority:
                dissent |= {
                    n: each._replace(is_sure=True) for n, each in dissent.items() if self._votes[n].tile == tile
                }

    def _heeded_ends(self, config: Config, outputs: Sequence[int]) -> set[tuple[int, int]]:
        """Each input and dim whose last elements make a difference to the outputs."""
        plain, found = self._run(config), set()
        for number, tensor in enumerate(self._tensors[: self._own]):
            if number in plain or not is_drawn(tensor) or 0 in tensor.stride() or not tensor.numel():
                continue
            large = min(torch.finfo(tensor.dtype).max, 100 * (1 + float(sampled_numbers(tensor).nan_to_num(0).max())))
            for dim in (dim for dim, length in enumerate(tensor.shape) if length > 1):
                self._restore()
                as_bits(tensor).select(dim, -1).copy_(as_bits(torch.tensor(abs(large)).to(tensor.dtype)))
                self._call(config)
                if any(self._ballots[n].distance(self._tensors[n], plain.get(n, self._before[n])) > 1 for n in outputs):
                    found.add((number, dim))
        return found


def _is_one_value(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 or is_constant(tensor)


def _written_numbers(values: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """Of a large tensor, an even sample."""
    bits, is_written = as_bits(values).flatten(), (as_integers(values) != as_integers(before)).flatten()
    step = int(is_written.sum()) // _LOOKED_AT | 1
    return as_numbers(bits[::step][is_written[::step]], values.dtype).flatten()
