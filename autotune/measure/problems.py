"""Inputs with their right answers, made fresh as often as their cost allows."""

import random
import time
from collections.abc import Callable
from typing import Any

import torch

from autotune.measure.check import Expected, checksums
from autotune.records import Shape
from autotune.tasks.task import MakeInputs, Task

_SHARE_OF_TIME = 0.15  # at most this much of a search goes into making inputs


class Problem:
    def __init__(self, make: MakeInputs, shape: Shape, device: torch.device, seed: int) -> None:
        self.inputs = make(shape, device, seed)
        if not isinstance(self.inputs, tuple | list):
            raise TypeError(f"make_inputs must return a tuple, not {type(self.inputs).__name__}")
        self._checksums = checksums(self.inputs)
        self._expected: dict[Callable[..., Any], Expected] = {}

    def expected(self, reference: Callable[..., Any]) -> Expected:
        if reference not in self._expected:
            self._expected[reference] = Expected(reference(*self.inputs))
            if not self.intact():
                raise ValueError("the reference changed its inputs")
        return self._expected[reference]

    def intact(self) -> bool:
        now = checksums(self.inputs)
        return len(now) == len(self._checksums) and all(map(torch.equal, now, self._checksums))


class Problems:
    """The problems of one shape. Two trials in a row never get the same one."""

    def __init__(self, task: Task, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        self._task, self._device = task, device
        self._seeds = random.Random()
        self._recent: list[Problem] = []
        self._check_only: list[Problem] = []
        self._next_fresh_at = 0.0
        self._cheapest_s = float("inf")  # the first ones also pay for loading the device's code
        self._round: int | None = None

    def _make(self, make: MakeInputs) -> Problem:
        return Problem(make, self.shape, self._device, self._seeds.randrange(2**31))

    def next(self, race_round: int | None = None) -> Problem:
        """A round of a race has one new problem for all its entrants."""
        same_round = race_round is not None and race_round == self._round and self._recent
        if not same_round:
            if race_round is not None or len(self._recent) < 2 or time.monotonic() >= self._next_fresh_at:
                self._add_fresh()
            else:
                self._recent.reverse()
        self._round = race_round
        return self._recent[-1]

    def _add_fresh(self) -> None:
        started = time.monotonic()
        del self._recent[:-1]
        self._recent.append(self._make(self._task.make_inputs))
        self._recent[-1].expected(self._task.reference)
        self._cheapest_s = min(self._cheapest_s, time.monotonic() - started)
        self._next_fresh_at = 0.0 if self._cheapest_s < 0.01 else started + self._cheapest_s / _SHARE_OF_TIME

    def check_only(self) -> list[Problem]:
        self._check_only = self._check_only or [self._make(make) for make in self._task.check_inputs]
        return self._check_only

    def discard(self) -> None:
        self._recent, self._check_only = [], []
