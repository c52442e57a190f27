"""The devices of a run, on this machine or on a cluster, taken one kind at a time."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from autotune.errors import InputError
from autotune.records import Candidate
from autotune.workers.compile_pool import CompilePool
from autotune.workers.local_machine import LocalMachine
from autotune.workers.measuring_worker import Abandoned
from autotune.workers.pipeline import LocalPipeline, Pipeline, PipelineLost
from autotune.workers.transport import RunSpec, Workload

LOOK_FOR_PIPELINES_S = 0.5
_REPLACEMENT_WAIT_S = 120


class Machines(Protocol):
    """This machine or a cluster."""

    @property
    def warnings(self) -> Sequence[str]: ...

    def pipelines(self) -> Sequence[Pipeline]:
        """Those that are ready now."""

    def close(self) -> None: ...


class DevicePool:
    """`device` and `environment` describe the kind whose turn it is. `pool` is as for a LocalMachine."""

    def __init__(
        self,
        spec: RunSpec,
        devices: Sequence[str | None],
        cluster: str | None = None,
        pool: CompilePool | None = None,
    ) -> None:
        self._machines: Machines
        if cluster:
            from autotune.workers.cluster import Cluster

            self._machines = Cluster(cluster, spec, devices)
        else:
            self._machines = LocalMachine(spec, devices, pool=pool)
        self.lost: set[Pipeline] = set()
        self.is_stopping = False  # set from any thread; every search then ends with Abandoned
        self._kinds_done: set[tuple[str, ...]] = set()

    @property
    def warnings(self) -> Sequence[str]:
        return self._machines.warnings

    def kinds_left(self) -> int:
        return len({pipeline.environment.kind for pipeline in self._machines.pipelines()} - self._kinds_done)

    def next_kind(self) -> bool:
        """Turn to the pipelines of a kind that has not had its turn."""
        for pipeline in self._machines.pipelines():
            if pipeline.environment.kind not in self._kinds_done:
                self._kinds_done.add(pipeline.environment.kind)
                self.environment, self.device = pipeline.environment, pipeline.environment.device
                return True
        return False

    def require_running(self) -> None:
        if self.is_stopping:
            raise Abandoned

    def pipelines(self) -> list[Pipeline]:
        """Those of the present kind. If all have gone, it waits a while for a new one."""
        since, kind = time.monotonic(), self.environment.kind
        while True:
            self.require_running()
            if found := [p for p in self._machines.pipelines() if p.environment.kind == kind and p not in self.lost]:
                return found
            if time.monotonic() - since > _REPLACEMENT_WAIT_S:
                raise InputError(f"every worker with {self.device} has gone; repeating the command resumes")
            time.sleep(LOOK_FOR_PIPELINES_S)

    @property
    def can_overlap(self) -> bool:
        """Whether anything would stand idle during a race: compile workers, or the other devices."""
        return self.device.backend != "cpu" or len(self.pipelines()) > 1

    def preview(self, workload: Workload, candidates: Sequence[Candidate] = ()) -> int:
        with suppress(PipelineLost):
            return self.pipelines()[0].preview(workload, candidates)
        return 0

    def ask(self, question: Callable[[], Any], failure: str) -> Any:
        """Call a function in a measuring worker of this machine. If it raises, an InputError starts with `failure`."""
        pipeline = self.pipelines()[0]
        assert isinstance(pipeline, LocalPipeline)
        return pipeline.ask(question, failure)

    def close(self) -> None:
        self.is_stopping = True
        self._machines.close()
