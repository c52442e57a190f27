"""Which variants work on this machine, each proven by a checked call."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from autotune.core.devices import Device, runnable_device, why_gpu_is_unseen
from autotune.errors import InputError
from autotune.measure.dispatcher import Dispatcher
from autotune.records import Candidate, Shape, Status, Trial
from autotune.tasks.task import Task, Variant
from autotune.workers.device_pool import DevicePool
from autotune.workers.transport import Environment, PackedTask, RunSpec, Workload

_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class Finding:
    """How one variant's default config did."""

    task: str
    variant: str
    shape: Shape
    trial: Trial | None  # None for a variant that is unavailable
    reason: str = ""


@dataclass(frozen=True)
class Health:
    """What `doctor` reports."""

    device: Device
    findings: Sequence[Finding]
    unseen_gpu: str | None = None  # why the CPU was examined on a machine with a GPU

    @property
    def sound(self) -> bool:
        return not self.unseen_gpu and all(each.trial.status == Status.OK for each in self.findings if each.trial)


def examine(tasks: Sequence[Task], shape: str | None, device: str | None) -> Health:
    shapes = [_shape_to_try(task, shape) for task in tasks]
    findings = []
    for task, tried in zip(tasks, shapes, strict=True):
        packed = PackedTask.of(task)
        with closing(DevicePool(RunSpec(packed, "cold", _TIMEOUT_S), [runnable_device(device)])) as devices:
            devices.next_kind()
            dispatcher = Dispatcher(devices, Workload(packed, tried))
            findings += [_try(dispatcher, devices.environment, task, variant, tried) for variant in task.variants]
    fell_back = device is None and devices.device.backend == "cpu"
    return Health(devices.device, findings, why_gpu_is_unseen() if fell_back else None)


def _shape_to_try(task: Task, given: str | None) -> Shape:
    listed = [shape for shapes in task.shape_sets.values() for shape in shapes]
    if given is None and not listed:
        raise InputError(f"task {task.name} lists no shapes; give one with --shape {','.join(task.dims)}")
    return task.shape(given or listed[0])


def _try(dispatcher: Dispatcher, environment: Environment, task: Task, variant: Variant, shape: Shape) -> Finding:
    reason = environment.unavailable.get(variant.name)
    config = None if reason else variant.space_for(environment.device).default_config(shape)
    if config is None:
        return Finding(task.name, variant.name, shape, None, reason or "no legal config for this shape")
    return Finding(task.name, variant.name, shape, dispatcher.measure(Candidate(variant.name, config)))
