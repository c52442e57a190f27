"""The coordinator's side of finding a launch's reference. A config may hang or fault, so they run in a worker."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

from autotune.capture.folder import Consensus, LaunchFolder, NoMajority, Unreplayable
from autotune.core.devices import Device
from autotune.records import Config
from autotune.workers.device_lock import lock_path, turn
from autotune.workers.process import Crew, Worker, WorkerError, needs_triton

_FEWEST_VOTERS = 3  # when time is short
_MOST_LOST_WORKERS = 8


class Election:
    """Has a launch's listed configs vote on its right answer. `require_wanted` raises once the run has stopped."""

    def __init__(self, device: Device, timeout_s: float, require_wanted: Callable[[], None]) -> None:
        self._crew, self._device, self._timeout_s = Crew(needs_triton([device.torch_name])), device, timeout_s
        self._require_wanted = require_wanted
        self._worker = self._new_worker()

    def _new_worker(self) -> Worker:
        return Worker(self._crew, "autotune.capture.voter:Voter", self._device.torch_name)

    def hold(self, folder: LaunchFolder, configs: Sequence[Config], hurry_at: float) -> Consensus:
        """Raises Unreplayable, or NoMajority. From `hurry_at`, those that have voted decide."""
        # Shuffled, since lists are sorted: the first few configs would share a tile, and so its faults.
        self._left = random.Random(0).sample(list(configs), len(configs))
        self._may_poison, self._first_error = True, ""
        for _ in range(_MOST_LOST_WORKERS):
            if not self._worker.alive:
                self._worker = self._new_worker()
            try:
                self._worker.call("load", folder.path)
            except WorkerError as error:
                self._worker.close()
                raise Unreplayable(f"a worker can't load it: {_first_line(error)}") from error
            if (voters := self._take_votes(hurry_at)) is not None:
                if not voters:
                    raise Unreplayable(f"none of its configs runs outside the program: {self._first_error}")
                return self._count()
        raise Unreplayable(f"its configs keep ending the process that runs them: {self._first_error}")

    def _take_votes(self, hurry_at: float) -> int | None:
        """How many voted. None if the worker was lost, and the votes with it."""
        voters = 0
        for config in list(self._left):
            if voters >= _FEWEST_VOTERS and time.monotonic() > hurry_at:
                break
            if not voters and self._may_poison and not self._succeeds("find_unread", config) and not self._worker.alive:
                self._may_poison = False
                return None
            if self._succeeds("vote", config):
                voters += 1
                continue
            self._left.remove(config)  # its trial finds out what is wrong with it
            if not self._worker.alive:
                return None
        return voters

    def _succeeds(self, method: str, config: Config) -> bool:
        self._require_wanted()
        with turn(lock_path(self._device), self._require_wanted):
            try:
                self._worker.call(method, config, timeout=self._timeout_s, pause_for_builds=True)
            except WorkerError as error:
                self._first_error = self._first_error or _first_line(error)
                if not (self._worker.alive and self._is_sound()):
                    self._worker.close()
                return False
        return True

    def _is_sound(self) -> bool:
        with suppress(WorkerError):
            return self._worker.call("is_sound")
        return False

    def _count(self) -> Consensus:
        outcome: Any = self._worker.call("count")
        if isinstance(outcome, Unreplayable | NoMajority):
            raise outcome
        return outcome

    def close(self) -> None:
        with closing(self._crew):
            self._worker.close()


def _first_line(error: WorkerError) -> str:
    return str(error).partition("\n")[0]
