"""The coordinator's side of a vote among a launch's configs. A config may hang or fault, so they run in a worker."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from autotune.capture.folder import Consensus, Dissent, Draw, LaunchFolder, NoMajority, NothingRuns, Unreplayable
from autotune.core.devices import Device
from autotune.errors import Cause
from autotune.records import Config, Status
from autotune.tasks.triton_kernel import tile_of
from autotune.workers.device_lock import lock_path, turn
from autotune.workers.process import Crew, Worker, WorkerError, WorkerTimeout, needs_triton

_FEWEST_VOTERS = 3  # when time is short
_MOST_PILOTS = 3
_MOST_LOST_WORKERS = 12


class Election:
    """Has a launch's listed configs vote on its right answer. `require_wanted` raises once the run has stopped."""

    def __init__(self, device: Device, timeout_s: float, require_wanted: Callable[[], None]) -> None:
        self._crew, self._device, self._timeout_s = Crew(needs_triton([device.torch_name])), device, timeout_s
        self._require_wanted = require_wanted
        self._worker, self._loaded = self._new_worker(), ""
        self._lock = threading.Lock()

    def _new_worker(self) -> Worker:
        return Worker(self._crew, "autotune.capture.voter:Voter", self._device.torch_name)

    @contextmanager
    def sitting(self) -> Iterator[None]:
        """Votes are held inside one. Each job has a thread of its own, and they share the worker."""
        with self._lock:
            try:
                yield
            finally:
                self._loaded = ""
                with suppress(WorkerError):
                    if self._worker.alive:
                        self._worker.call("release")

    def hold(
        self, folder: LaunchFolder, configs: Sequence[Config], draws: Sequence[Draw | None],
        finalist: Config | None = None, hurry_at: float = math.inf,
    ) -> Consensus:  # fmt: skip
        """On the first of `draws` that can tell configs apart. Raises Unreplayable, or NoMajority.

        finalist: it is run many times, to see whether it repeats itself.
        hurry_at: from then on, those that have voted decide.
        """
        self._folder, self._left, self._lost = folder, list(configs), 0
        self._failed: list[Dissent] = []
        why = ""
        for pilot in self._pilots():
            for draw in draws:
                while pilot in self._left and not (why := self._prepare(draw, pilot)):
                    if self._take_votes(finalist, hurry_at):
                        return self._count()
        error = self._failed and self._failed[0].error
        raise Unreplayable(why) if why else NothingRuns(f"none of its configs runs outside the program: {error}")

    def survey(self, folder: LaunchFolder, method: str, *args: Any) -> Any:
        """Ask a `Surveyor` about a saved call. Raises Unreplayable."""
        with self.sitting():
            self._folder, self._lost = folder, 0
            try:
                return self._call("survey", method, *args)
            except WorkerError as error:
                raise Unreplayable(_first_line(error).removeprefix(f"{Unreplayable.__name__}: ")) from error

    def _pilots(self) -> Iterator[Config]:
        """Configs of unlike tiles that run. Whether inputs can tell is judged by one, which may be the wrong one."""
        tiles: set[str] = set()
        for config in list(self._left):
            is_new = config in self._left and tile_of(config) not in tiles
            if is_new and len(tiles) < _MOST_PILOTS and self._runs("try_out", config):
                tiles.add(tile_of(config))
                yield config

    def _prepare(self, draw: Draw | None, pilot: Config) -> str:
        for may_poison in (True, False):
            try:
                return self._call("prepare", draw, pilot, may_poison)
            except WorkerError as error:
                why = f"it fails on inputs drawn afresh: {_first_line(error)}"
        return why

    def _take_votes(self, finalist: Config | None, hurry_at: float) -> bool:
        """False if the worker was lost, and the votes with it."""
        voters = 0
        for config in list(self._left):
            if voters >= _FEWEST_VOTERS and time.monotonic() > hurry_at:
                break
            voters += self._runs("vote", config, config == finalist)
            if not self._worker.alive:
                return False
        return True

    def _runs(self, method: str, config: Config, *more: Any) -> bool:
        try:
            self._call(method, config, *more)
        except WorkerError as error:
            self._left.remove(config)
            cause = error.cause or (None if self._is_a_fault(error) else Cause.DISPUTED)
            self._failed.append(Dissent(config, _first_line(error), True, Status.RUN_FAILED, cause))
            return False
        return True

    def _is_a_fault(self, error: WorkerError) -> bool:
        """Anything else, such as a time limit, only leaves a config unchecked."""
        return not self._worker.alive and not isinstance(error, WorkerTimeout)

    def _call(self, method: str, *args: Any) -> Any:
        self._require_wanted()
        self._load()
        with turn(lock_path(self._device), self._require_wanted):
            try:
                return self._worker.call(method, *args, timeout=self._timeout_s, pause_for_builds=True)
            except WorkerError:
                if not (self._worker.alive and self._is_sound()):
                    self._worker.close()
                    self._lost += 1
                raise

    def _load(self) -> None:
        if self._lost >= _MOST_LOST_WORKERS:
            raise Unreplayable("its configs keep ending the process that runs them")
        if not self._worker.alive:
            self._worker, self._loaded = self._new_worker(), ""
        if self._loaded != self._folder.name:
            try:
                self._worker.call("load", self._folder.path)
            except WorkerError as error:
                self._worker.close()
                raise Unreplayable(f"a worker can't load it: {_first_line(error)}") from error
            self._loaded = self._folder.name

    def _is_sound(self) -> bool:
        with suppress(WorkerError):
            return self._worker.call("is_sound")
        return False

    def _count(self) -> Consensus:
        try:
            outcome = self._call("count")
        except WorkerError as error:
            raise NoMajority(f"its configs' results can't be compared: {_first_line(error)}") from error
        if isinstance(outcome, Unreplayable | NoMajority):
            raise outcome
        return replace(outcome, dissent=[*outcome.dissent, *self._failed])

    def close(self) -> None:
        with closing(self._crew):
            self._worker.close()


def _first_line(error: WorkerError) -> str:
    return str(error).partition("\n")[0]
