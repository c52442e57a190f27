"""Inputs with their right answers, made fresh as often as their cost allows."""

import random
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from autotune.check.expected import Expected, ReferenceAnswer
from autotune.check.memory import Arguments, GuardedAllocations
from autotune.records import Shape
from autotune.tasks.task import MakeInputs, Task, Variant

_SHARE_OF_TIME = 0.03  # of a shape's trials, for making inputs. Variants' own references add to it.
_FREE_S = 0.002
_SMALL_BYTES = 64 << 20  # of inputs; with more, the dearest checks wait for the race


class Problem:
    """One set of inputs for a shape, made from a seed, with the reference's answers to it."""

    def __init__(self, task: Task, make: MakeInputs, shape: Shape, device: torch.device, seed: int) -> None:
        self._task, self.guards = task, GuardedAllocations()
        with self.guards if task.mutates or task.scratch else nullcontext():
            self.inputs = make(shape, device, seed)
        if not isinstance(self.inputs, tuple | list):
            raise TypeError(f"make_inputs must return a tuple, not {type(self.inputs).__name__}")
        written = (task.positions(each, len(self.inputs)) for each in (task.mutates, task.scratch))
        self.arguments = Arguments(self.inputs, *written)
        self.is_small = self.arguments.bytes <= _SMALL_BYTES
        self._answers: dict[Callable[..., Any], ReferenceAnswer] = {}
        self._expected: dict[tuple[Any, ...], Expected] = {}

    def answer(self, reference: Callable[..., Any]) -> ReferenceAnswer:
        if reference not in self._answers:
            self._answers[reference] = ReferenceAnswer(reference(*self.inputs), self.arguments)
            if not self.arguments.intact():
                raise ValueError("the reference changed inputs that the task does not list in `mutates` or `scratch`")
        return self._answers[reference]

    def expected(self, variant: Variant) -> Expected:
        task = self._task
        reference = variant.reference or task.reference
        tolerance = task.tolerance if variant.tolerance is None else variant.tolerance
        compare = variant.compare or task.compare
        key = reference, repr(tolerance), compare
        if key not in self._expected:
            self._expected[key] = Expected(self.answer(reference), tolerance, compare, task.argument_names)
        return self._expected[key]


class Problems:
    """Supplies the problems of one shape, so that no trial starts on the inputs of the call before it.

    If the inputs don't depend on the seed, one problem serves all trials.

    used_s: how long the shape's trials have taken. The caller adds to it, since wall time would count other shapes too.
    """

    def __init__(self, task: Task, shape: Shape, device: torch.device) -> None:
        self.shape, self.used_s = shape, 0.0
        self._task, self._device = task, device
        self._seeds = random.Random()
        self._cheapest_s = float("inf")  # the first ones also pay for loading the device's code
        self._next_fresh_at = 0.0
        self._round: int | None = None
        self.discard()

    def discard(self) -> None:
        self._recent: list[Problem] = []
        self._check_only: list[Problem] = []
        self._is_fixed = False

    def _make(self, make: MakeInputs) -> Problem:
        return Problem(self._task, make, self.shape, self._device, self._seeds.randrange(2**31))

    def next(self, race_round: int | None = None) -> Problem:
        """The problem for the next trial. All entrants in one round of a race get the same."""
        same_round = race_round is not None and race_round == self._round and self._recent
        if not same_round and not self._is_fixed:
            if self._lacks_one(race_round is not None) or self.used_s >= self._next_fresh_at:
                self._add_fresh()
            else:
                self._recent.reverse()
        self._round = race_round
        return self._recent[-1]

    def _lacks_one(self, racing: bool) -> bool:
        """Whether a problem must be made. Two alternate, so that no config passes on what another left in a buffer.

        With large inputs, the task's `check_inputs` can stand in for the second until the race.
        """
        if len(self._recent) != 1:
            return not self._recent
        (only,) = self._recent
        return racing or only.is_small or not any(only.arguments.can_hold(each.arguments) for each in self.check_only())

    def previous(self) -> Problem | None:
        return self._recent[0] if len(self._recent) == 2 else None

    def _add_fresh(self) -> None:
        started = time.monotonic()
        del self._recent[:-1]
        fresh = self._make(self._task.make_inputs)
        # Cheap inputs are made again in any case: with few possible values, two seeds may agree by chance.
        if self._recent and self._cheapest_s >= _FREE_S and fresh.arguments.equals(self._recent[0].arguments):
            self._is_fixed = True
            return
        fresh.answer(self._task.reference)
        self._recent.append(fresh)
        self._is_fixed = self._task.has_fixed_inputs
        self._cheapest_s = min(self._cheapest_s, time.monotonic() - started)
        self._next_fresh_at = 0.0 if self._cheapest_s < _FREE_S else self.used_s + self._cheapest_s / _SHARE_OF_TIME

    def check_only(self) -> list[Problem]:
        """The problems from the task's `check_inputs`, which are checked but never timed."""
        self._check_only = self._check_only or [self._make(make) for make in self._task.check_inputs]
        return self._check_only
