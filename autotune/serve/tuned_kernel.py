"""The kernel that `@autotune` makes: it serves stored winners at a launch, and can be tuned as a task."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import triton

from autotune.core.devices import Device
from autotune.db.location import StorePath, store_path
from autotune.errors import Cause, CircumstanceError, InputError, StoreLockedError, UnusableConfigWarning
from autotune.launches import hook
from autotune.launches.autotuner import CacheKey, ChoosingAutotuner
from autotune.launches.kernel import Kernel, is_interpreting
from autotune.launches.launch import Launch
from autotune.records import Config, Shape, Winner
from autotune.serve import memo
from autotune.serve.choice import OUTDATED, Choice, choose, first_that_compiles
from autotune.serve.decorated_choice import DecoratedDemand
from autotune.serve.kernel_choice import note_launch
from autotune.serve.kernel_configs import ListedConfigs, SpaceConfigs
from autotune.serve.kernel_results import KERNEL, KEY, stores_for
from autotune.serve.log import LOCKED
from autotune.serve.reading import warn_once
from autotune.serve.settings import serving
from autotune.serve.staleness import is_our_choice, outdated_warning, renewal, toolchain_differs, toolchain_warning
from autotune.spaces.space import Space
from autotune.tasks.availability import needs_gpu
from autotune.tasks.fingerprint import fingerprint
from autotune.tasks.task import MakeInputs, Task, Variant
from autotune.tasks.triton_kernel import VARIANT, encode, identify, text_of

_since_reload: dict["TunedKernel", object] = memo.new_memo()  # the kernels that have launched since the last `reload`


class TunedKernel(ChoosingAutotuner):
    """A launch with a new key gets the first config that `choose` allows and that Triton can compile and load."""

    not_pickled = (*ChoosingAutotuner.not_pickled, "tasks")

    def __init__(
        self, fn: Any, configs: Any, key: Sequence[str], name: str | None, db: StorePath, options: Mapping[str, Any]
    ) -> None:
        if not hasattr(fn, "run"):
            raise InputError("@autotune goes above @triton.jit")
        inner = Kernel(fn)
        for option, names in ({"the key": key} | {n: options[n] for n in ("reset_to_zero", "restore_value")}).items():
            if unknown := [each for each in names or () if each not in inner.parameters]:
                known = ", ".join(inner.parameters)
                raise InputError(f"{option} names {unknown[0]!r}, but {inner.function.__name__} has only {known}")
        self._space = SpaceConfigs(configs, inner.defaults) if isinstance(configs, Space) else None
        listed = list(self._space.configs) if self._space else list(configs or ())
        super().__init__(fn, listed or [triton.Config({})], key or (), options)
        self.own_pruner = self.early_config_prune
        if self._space:
            self.early_config_prune = self._space.pruner(self.own_pruner)
        self.name, self.is_named, self.db = name or inner.function.__name__, bool(name), db and store_path(db)

    def start_afresh(self) -> None:
        super().start_afresh()
        self.tasks: list[Task] = []
        self._filled: set[CacheKey] = set()  # the keys of `cache` that `reload` takes back

    @property
    def choices(self) -> ListedConfigs | SpaceConfigs:
        return self._space or ListedConfigs(self.configs)

    def has_current_cache(self) -> bool:
        return self in _since_reload

    def run_new_key(self, key: CacheKey, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with memo.lock:
            while self._filled and self not in _since_reload:
                self.cache.pop(self._filled.pop(), None)
            period = _since_reload.setdefault(self, object())
        if key in self.cache:  # put there by the program, or by another thread
            return self.run(*args, **kwargs)
        launch = self.pruned_launch(args, kwargs)
        if not launch.allowed:
            raise InputError(f"early_config_prune leaves {self.name} no config")
        # On meta tensors another kernel is being compiled for tuning.
        is_settled = hook.was_answered(self) or any(getattr(v, "is_meta", False) for v in launch.arguments.values())
        listed, demand = [Choice("default", VARIANT, config, fitted=config) for config in launch.allowed], None
        try:
            demand = None if is_settled else DecoratedDemand(launch, stores_for(self.db, users_too=True))
        except StoreLockedError:  # the choice is not kept, since the store may know it to be wrong
            period = object()

        def note(choice: Choice) -> None:
            if serving.is_watched and not is_settled:
                why = "" if _is_hit(choice) else demand.why_missed() if demand else LOCKED
                note_launch(launch, demand.stored_key if demand else None, encode(choice.fitted), why)

        def run(choice: Choice) -> Any:
            if serving.strict and not _is_hit(choice):
                note(choice)
            return launch.run(choice.fitted)

        found = first_that_compiles(self._chosen(demand) if demand else listed, run, lambda each: text_of(each.fitted))
        assert found
        note(found[0])
        with memo.lock:
            if _since_reload.get(self) is period:  # else there was a reload meanwhile
                if len(self._filled) >= memo.MOST_ANSWERS:
                    self.cache.pop(self._filled.pop(), None)
                self._filled.add(key)
                self.cache[key] = found[0].fitted
        return found[1]

    def _chosen(self, demand: DecoratedDemand) -> Iterator[Choice]:
        """The configs that may be launched, best first, with the warnings that go with them."""
        launch, has_any, has_warned = demand.launch, False, False

        def how_to_renew(winner: Winner) -> str:
            if not demand.is_of_its_task(winner):
                return "repeat the `autotune run -- COMMAND` that tuned it"
            return renewal(winner, self.tasks[0] if self.tasks else None, demand.store_of(winner), launch.device)

        for choice in choose(demand):
            winner = choice.winner
            if winner and choice.reason == OUTDATED:
                if not has_warned and winner.series.task in (self.name, demand.identity.name):  # not a sibling's
                    warn_once(outdated_warning(self.name, how_to_renew(winner)))
                    has_warned = True
            elif choice.fitted is not None:
                if winner and is_our_choice(winner) and toolchain_differs(winner.series, None):
                    warn_once(toolchain_warning(self.name, how_to_renew(winner)))
                has_any = True
                yield choice
            elif winner and demand.is_of_its_task(winner) and choice.match == "exact" and choice.reason:
                message = f"The stored config of {self.name} for {winner.series.shape} is not used: {choice.reason}."
                warnings.warn(message, UnusableConfigWarning, stacklevel=2)
        if not has_any:
            _, trial = next(iter(demand.barred.values()))
            raise LookupError(
                f"every config of {self.name} has failed for {demand.key.key}; one of them with "
                f"{trial.status}: {trial.error}. Mend the kernel, or tune it again with --retry-failed"
            )

    def task(
        self,
        launch: Callable[..., Any],
        make_inputs: MakeInputs,
        reference: Callable[..., Any],
        dims: Sequence[str] | None = None,
        **options: Any,
    ) -> Task:
        """The task that tunes this kernel, with `Task`'s options.

        launch: `launch(*inputs)` allocates the output, launches this kernel, and returns the output.
        dims: what `make_inputs` needs to know; by default, the key.
        """
        identity, code, choices = identify(self), fingerprint(launch, self), self.choices
        pruner = fingerprint(self.own_pruner).digest[:8] if self.own_pruner else ""
        variant = Variant(
            VARIANT,
            space=choices.space,
            prepare=partial(_HeldLaunch, self, identity.name, choices, launch),
            unavailable=_needs_gpu_or_interpreter,
            # The kernel's own digest comes first, so that a launch can tell its winners without the task.
            source=replace(code, digest=f"{identity.fingerprint.digest}-{code.digest}{pruner}", code_only=True),
        )
        self.tasks.append(Task(self.name, dims or self.keys, make_inputs, reference, [variant], **options))
        return self.tasks[-1]


def _is_hit(choice: Choice) -> bool:
    return choice.match in ("exact", "range")


def _needs_gpu_or_interpreter(device: Device) -> str | None:
    reason = needs_gpu(device)
    return f"{reason}, or TRITON_INTERPRET=1" if reason and not is_interpreting() else None


class _HeldLaunch:
    """What a trial calls: the user's launching function, with the kernel held to one config."""

    def __init__(
        self, kernel: TunedKernel, name: str, choices: ListedConfigs | SpaceConfigs, launch: Callable[..., Any],
        shape: Shape, device: Any, config: Config,
    ) -> None:  # fmt: skip
        self._kernel, self._choices, self._launch = kernel, choices, launch
        self._asked, self._labels = config, {KERNEL: name}
        self._cache: dict[CacheKey, Any] = {}  # so that a timed call costs what a served one does

    def _config_for(self, key: CacheKey, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if key not in self._cache:
            launch = Launch.of(self._kernel, args, kwargs)
            launch.allowed = launch.pruned(self._kernel.configs)
            if (config := self._choices.resolve(self._asked, launch)) is None:
                raise CircumstanceError("early_config_prune leaves this config out", Cause.PRUNED)
            self._labels.setdefault(KEY, identify(self._kernel).key(args, kwargs).key)
            self._cache[key] = config
        return self._cache[key]

    def __call__(self, *inputs: Any) -> Any:
        self._kernel.held_to = self._config_for
        try:
            output = self._launch(*inputs)
        finally:
            self._kernel.held_to = None
        if not self._cache:
            raise ValueError(f"the launching function never launched {self._kernel.name}")
        return output

    def what_ran(self) -> Config:
        return {**self._asked, **encode(next(iter(self._cache.values()))), **self._labels}
