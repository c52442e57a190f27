"""Whose fault a failure is: the config's, an earlier config's in the same process, or another program's."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from autotune.errors import Cause, InputError
from autotune.records import Candidate, Revised, Status, Trial, Unjudged
from autotune.workers.measuring_worker import Assignment, MeasuringWorker, NoMemory
from autotune.workers.transport import Loaded, Workload

_MEMORY_WAIT_S = 3600
_LONGEST_PAUSE_S = 1.0

Attempt = Callable[[], Trial]


class BlameFinder:
    """Runs configs on a measuring worker. Configs that have passed are the witnesses against those that fail."""

    def __init__(self, worker: MeasuringWorker) -> None:
        self.worker = worker
        self._fitted: set[Workload] = set()
        self._good: dict[Assignment, None] = {}
        self._unexplained: set[Assignment] = set()
        self._revised: list[tuple[Workload, Trial]] = []

    def load(self, workload: Workload, good: Iterable[Candidate] = ()) -> Loaded:
        """`good` holds configs that passed, best first."""
        self._good |= dict.fromkeys(Assignment(workload, candidate) for candidate in good)
        since = time.monotonic()
        while True:
            try:
                loaded = self.worker.load(workload)
            except NoMemory:
                if workload not in self._fitted:
                    raise
                self._pause(since)
            else:
                self._fitted.add(workload)
                return loaded

    def release(self, workload: Workload) -> None:
        self._good = {good: None for good in self._good if good.workload != workload}
        self.worker.release(workload)

    def take_revisions(self) -> list[tuple[Workload, Trial]]:
        """Configs that had passed, and have since been found to break their process."""
        taken, self._revised = self._revised, []
        return taken

    def measure(self, accused: Assignment, race_round: int | None = None, slow_us: float = math.inf) -> Trial:
        if race_round is None:
            self.worker.close_if_bloated()
        else:
            self._good[accused] = None
        self._build_with_a_witness(accused)
        attempt, previous = partial(self._with_memory, accused, race_round, slow_us), self.worker.last
        trial = attempt()
        if previous and trial.status not in (Status.OK, Status.COMPILE_FAILED) and trial.cause != Cause.NO_MEMORY:
            trial = self._after_company(accused, trial, previous, attempt)
        elif trial.status == Status.WRONG_RESULT:  # with no witness, nothing shows that the process is still sound
            self.worker.close()
        if trial.status == Status.OK:
            self._good[accused] = None
        else:
            self._good.pop(accused, None)
        if trial.status == Status.RUN_FAILED:
            self.worker.close()
        return trial

    def _with_memory(self, accused: Assignment, race_round: int | None, slow_us: float) -> Trial:
        attempt = partial(self.worker.attempt, accused, race_round, slow_us)
        trial = attempt()
        return self._after_no_memory(accused, attempt) if trial.cause == Cause.NO_MEMORY else trial

    def _witnesses(self, accused: Assignment) -> Iterator[Assignment]:
        return (good for good in self._good if good.workload == accused.workload)

    def _build_with_a_witness(self, accused: Assignment) -> None:
        """So that a config which hangs is not given the time of a build."""
        if accused not in self._good and self.worker.may_build(accused):
            witnesses = (good for good in self._witnesses(accused) if good.variant == accused.variant)
            if witness := next(witnesses, None):
                self._passes(witness)

    def _passes(self, witness: Assignment) -> bool:
        return self.worker.attempt(witness, slow_us=0).status == Status.OK

    def _alone(self, accused: Assignment, attempt: Attempt) -> Trial:
        self.worker.close()
        self._build_with_a_witness(accused)
        return attempt()

    def _after_company(self, accused: Assignment, trial: Trial, previous: Assignment, attempt: Attempt) -> Trial:
        is_wrong = trial.status == Status.WRONG_RESULT
        # A retry could pass a config that is only sometimes wrong, so first the process is tested with a good one.
        others = (good for good in self._witnesses(accused) if good not in (accused, previous))
        witness = next(others, None) if is_wrong else None
        if witness and self._passes(witness):
            return trial
        for retry in (partial(self._alone, accused, attempt), attempt, attempt):
            if (alone := retry()).status != Status.OK:
                self.worker.close()
                return alone
        if previous != accused and self._breaks(previous, attempt):
            if previous in self._good:
                del self._good[previous]
                workload, culprit = previous
                error = f"it breaks later calls in its process: {trial.error}"
                self._revised.append(
                    (workload, Revised(culprit.variant, culprit.config, Status.RUN_FAILED, error=error))
                )
            return alone
        if accused in self._unexplained or (is_wrong and witness is None):
            return trial
        self._unexplained.add(accused)
        return alone

    def _breaks(self, suspect: Assignment, victim: Attempt) -> bool:
        """Twice, so that a victim which sometimes fails by itself does not bring a good config down."""
        try:
            for _ in range(2):
                self.worker.close()
                self.worker.attempt(suspect)
                if (trial := victim()).status == Status.OK or trial.cause == Cause.NO_MEMORY:
                    return False
            return True
        finally:
            self.worker.close()

    def _after_no_memory(self, accused: Assignment, attempt: Attempt) -> Trial:
        """It is the config's fault only if a good one fits both before and after it, on a device that is ours."""
        since = time.monotonic()
        witness = accused if accused in self._good else next(self._witnesses(accused), None)
        while True:
            while witness and witness != accused and not self._fits(witness):
                self._pause(since)
            trial = self._alone(accused, attempt)
            if trial.cause != Cause.NO_MEMORY:
                return trial
            if witness == accused:
                self._pause(since)
            elif witness is None or self.worker.is_crowded():
                return Unjudged.of(trial)
            elif self._fits(witness):
                return trial

    def _fits(self, witness: Assignment) -> bool:
        self.worker.close()
        return self.worker.attempt(witness, slow_us=0).cause != Cause.NO_MEMORY

    def _pause(self, since: float) -> None:
        self.worker.close()
        if time.monotonic() - since > _MEMORY_WAIT_S:
            raise InputError(
                f"another program has held the memory of {self.worker.environment.device} for an hour; "
                "no config was blamed for it, and repeating the command resumes"
            )
        time.sleep(min(time.monotonic() - since + 0.01, _LONGEST_PAUSE_S))
