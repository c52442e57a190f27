"""A decorated kernel as a variant: each trial calls the user's launching function."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import triton

from autotune.core.devices import Device
from autotune.errors import Cause, CircumstanceError
from autotune.records import Config, Shape
from autotune.serve.kernel_configs import Listed, Spanned
from autotune.serve.kernel_results import KERNEL, KEY, PRUNED
from autotune.serve.triton_kernel import VARIANT, identify
from autotune.serve.triton_launch import Launch
from autotune.serve.triton_values import encode
from autotune.tasks.availability import needs_gpu
from autotune.tasks.fingerprint import fingerprint
from autotune.tasks.task import Variant


def variant_of(tuned: Any, launch: Callable[..., Any]) -> Variant:
    kernel, code, choices = identify(tuned), fingerprint(launch, tuned), tuned.choices
    pruner = fingerprint(tuned.own_pruner).digest[:8] if tuned.own_pruner else ""
    return Variant(
        VARIANT,
        space=choices.space,
        prepare=partial(KernelTrial, tuned, kernel.name, choices, launch),
        unavailable=_needs_gpu_or_interpreter,
        # The kernel's own digest comes first, so that a launch can tell its winners without the task.
        source=replace(code, digest=f"{kernel.source}-{code.digest}{pruner}", code_only=True),
    )


def _needs_gpu_or_interpreter(device: Device) -> str | None:
    reason = needs_gpu(device)
    return f"{reason}, or TRITON_INTERPRET=1" if reason and not triton.knobs.runtime.interpret else None


class KernelTrial:
    """The launching function, with the kernel held to one config."""

    def __init__(
        self, kernel: Any, name: str, choices: Listed | Spanned, launch: Callable[..., Any],
        shape: Shape, device: Any, config: Config,
    ) -> None:  # fmt: skip
        self._kernel, self._choices, self._launch = kernel, choices, launch
        self._asked, self._labels = config, {KERNEL: name}
        self.cache: dict[tuple[Any, ...], Any] = {}  # so that a timed call costs what a served one does

    def resolve(self, key: tuple[Any, ...], launch: Launch) -> Any:
        launch.allowed = launch.pruned(self._kernel.configs)
        if (config := self._choices.resolve(self._asked, launch)) is None:
            raise CircumstanceError(PRUNED, Cause.PRUNED)
        self._labels.setdefault(KEY, launch.key.key)
        self.cache[key] = config
        return config

    def __call__(self, *inputs: Any) -> Any:
        self._kernel.trial = self
        try:
            output = self._launch(*inputs)
        finally:
            self._kernel.trial = None
        if not self.cache:
            raise ValueError(f"the launching function never launched {self._kernel.name}")
        return output

    def what_ran(self) -> Config:
        return {**self._asked, **encode(next(iter(self.cache.values()))), **self._labels}
