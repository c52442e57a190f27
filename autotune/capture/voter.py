"""Inside a worker: running each listed config once, and finding the answer on which most of them agree."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from autotune.capture.folder import Consensus, LaunchFolder, NoMajority, Unreplayable
from autotune.capture.replay import POISON, Replay, as_integers, view
from autotune.check.closeness import default_tolerance, excess
from autotune.core.devices import resolve_device
from autotune.records import Config

_MOST_KEPT = 6  # different answers for one tensor
_REPEATS = 5  # configs whose two runs are compared, to see the noise
_NOISE_MARGIN = 3
_MOST_NOISE = 3  # times the tolerance; a tensor that changes more between repeats is unsteady


@dataclass
class _Answer:
    """What some configs left in one tensor."""

    values: torch.Tensor | None  # None: the tensor was left as it was
    voters: list[int] = field(default_factory=list)
    is_open: bool = True  # False once its values have been dropped to save memory


class _Ballot:
    """The answers for one tensor."""

    def __init__(self, before: torch.Tensor, tolerance: float | None) -> None:
        self._before, self._tolerance = before, tolerance
        self._noise: list[float] = []
        self._votes = 0
        self.answers: list[_Answer] = []

    def distance(self, a: torch.Tensor | None, b: torch.Tensor | None) -> float:
        """As a multiple of the tolerance. NaN is an answer like any other here, since it marks what was not written."""
        if a is None or b is None:
            return 0 if a is b else math.inf
        if torch.equal(as_integers(a), as_integers(b)):
            return 0
        if not torch.equal(as_integers(a) == POISON, as_integers(b) == POISON) or not torch.equal(a != a, b != b):
            return math.inf
        return excess(a, b, self._tolerance, self._before)

    @property
    def noise(self) -> float:
        return statistics.median_low(self._noise)

    @property
    def tolerance(self) -> float | None:
        return self._tolerance and self._tolerance * max(1, _NOISE_MARGIN * self.noise)

    def add(self, voter: int, values: torch.Tensor | None, again: torch.Tensor | None) -> None:
        if len(self._noise) < _REPEATS:
            self._noise.append(self.distance(values, again))
        self._votes += 1
        allowed = max(1, _NOISE_MARGIN * min(self.noise, _MOST_NOISE))
        kept = sorted((answer for answer in self.answers if answer.is_open), key=lambda answer: -len(answer.voters))
        answer = next((answer for answer in kept if self.distance(values, answer.values) <= allowed), None)
        if answer is None:
            self.answers.append(answer := _Answer(values))
            if len(kept) >= _MOST_KEPT:
                kept[-1].values, kept[-1].is_open = None, False
        answer.voters.append(voter)

    @property
    def majority(self) -> _Answer | None:
        has_one = (answer for answer in self.answers if 2 * len(answer.voters) > self._votes)
        return next(has_one, None) if self.noise <= _MOST_NOISE else None

    @property
    def is_scratch(self) -> bool:
        """With no majority: whether it looks like working memory, and not like an output that half get wrong."""
        if self.noise > _MOST_NOISE or len(self.answers) > 2:
            return True
        a, b = (answer.values for answer in self.answers)
        if a is None or b is None:
            return True
        in_a, in_b = (as_integers(values) != as_integers(self._before) for values in (a, b))
        return not torch.equal(in_a, in_b) and bool((in_a & in_b & (as_integers(a) != as_integers(b))).any())


class Voter:
    """For each launch: `load`, `find_unread`, a `vote` for each config, and `count`."""

    def __init__(self, device_name: str) -> None:
        self._device = torch.device(resolve_device(device_name).torch_name)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.zeros(1, device=self._device)  # the context is made now, while the first configs compile

    def load(self, path: Path) -> None:
        self._ballots: dict[int, _Ballot] = {}
        self._voters: list[tuple[Config, float]] = []
        self._unread: list[int] = []
        self._replay = Replay(LaunchFolder(path))
        self._originals = self._replay.load_storages(self._device)
        self._storages = [each.clone().pin_memory() if each.is_pinned() else each.clone() for each in self._originals]
        self._own = len(self._replay.recipe.tensors)
        self._saved = self._replay.saved_tensors(range(len(self._storages)))
        self._tensors = [view(saved, self._storages) for saved in self._saved]
        self._before = [view(saved, self._originals) for saved in self._saved]

    def is_sound(self) -> bool:
        """Raises after a fault, which no later launch in this process survives."""
        self._wait()
        return True

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _run(self, config: Config, poisoned: int | None = None) -> float:
        """Roughly how many microseconds it took."""
        for storage, original in zip(self._storages, self._originals, strict=True):
            storage.copy_(original)
        if poisoned is not None:
            as_integers(self._tensors[poisoned]).fill_(POISON)
        call, tensors = self._replay.bind(config, self._device), self._tensors[: self._own]
        self._wait()
        started = time.perf_counter()
        call(*tensors)
        self._wait()
        return (time.perf_counter() - started) * 1e6

    def _is_changed(self, number: int) -> bool:
        tensor = self._tensors[number]
        is_expanded = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return not is_expanded and not torch.equal(as_integers(tensor), as_integers(self._before[number]))

    def _changes(self) -> dict[int, torch.Tensor]:
        """The tensors that the last run changed. A whole storage counts only if it was written outside them."""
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

    def _new_ballot(self, number: int) -> _Ballot:
        """A wide output is only as exact as the narrow values that it is computed from."""
        floats = [tensor.dtype for tensor in self._tensors if tensor.is_floating_point()]
        narrowest = max(
            (default_tolerance(dtype if dtype.itemsize > 1 else torch.bfloat16) for dtype in floats), default=0
        )
        own = default_tolerance(self._tensors[number].dtype)
        return _Ballot(self._before[number], max(own, narrowest) if own else None)

    def find_unread(self, config: Config) -> None:
        """Poison the outputs whose earlier contents make no difference: they may hold an earlier call's answer.

        One that holds a single value, such as zero, was prepared for the kernel. Another config may add to it.
        """
        self._run(config)
        plain = self._changes()
        for number, before in enumerate(self._before[: self._own]):
            bits = as_integers(before)
            if not before.is_floating_point() or 0 in before.stride() or not before.numel() or bits.min() == bits.max():
                continue
            self._run(config, poisoned=number)
            now, expected = self._tensors[number], plain.get(number, before)
            written = as_integers(now) != POISON
            if not written.any():
                continue
            filled = torch.where(written, as_integers(now), bits).view(now.dtype)
            pairs = [(number, filled, expected), *((n, self._tensors[n], v) for n, v in plain.items() if n != number)]
            if all(self._new_ballot(n).distance(found, wanted) <= 1 for n, found, wanted in pairs):
                self._unread.append(number)
        for number in self._unread:
            as_integers(self._before[number]).fill_(POISON)

    def vote(self, config: Config) -> None:
        self._run(config)
        first = self._changes()
        time_us = self._run(config)
        again = self._changes() if len(self._voters) < _REPEATS else first
        for number in {*first, *again} - self._ballots.keys():
            ballot = self._ballots[number] = self._new_ballot(number)
            for earlier in range(len(self._voters)):
                ballot.add(earlier, None, None)
        for number, ballot in self._ballots.items():
            ballot.add(len(self._voters), first.get(number), again.get(number))
        self._voters.append((config, time_us))

    def _names(self, numbers: Sequence[int]) -> str:
        return ", ".join(dict.fromkeys(self._saved[number].name for number in numbers))

    def count(self) -> Consensus | Unreplayable | NoMajority:
        majorities = {number: found for number, ballot in self._ballots.items() if (found := ballot.majority)}
        outputs = sorted(number for number, answer in majorities.items() if answer.values is not None)
        undecided = sorted(self._ballots.keys() - majorities.keys())
        if not outputs and not undecided:
            return Unreplayable("it changes none of its arguments, so nothing shows whether a config is right")
        disputed = [number for number in undecided if not outputs or not self._ballots[number].is_scratch]
        agreeing = set(range(len(self._voters))).intersection(*(answer.voters for answer in majorities.values()))
        if disputed or not agreeing:
            is_unsteady = any(self._ballots[number].noise > _MOST_NOISE for number in disputed)
            how = "changes between repeats of one config" if is_unsteady else "differs between its configs"
            return NoMajority(f"no majority: {self._names(disputed or outputs)} {how}")
        wholes = [number for number in [*outputs, *undecided] if number >= self._own]

        def place(number: int) -> int:
            return number if number < self._own else self._own + wholes.index(number)

        return Consensus(
            reference=self._voters[min(agreeing, key=lambda voter: self._voters[voter][1])][0],
            whole_storages=[number - self._own for number in wholes],
            tolerances={place(number): self._ballots[number].tolerance for number in outputs},
            scratch={place(number): self._saved[number].name for number in undecided},
            unread=[number for number in self._unread if number in outputs],
            fastest_first=[config for config, _ in sorted(self._voters, key=lambda voter: voter[1])],
        )
