"""An `Autotuner` that is told its configs and never benchmarks. Importing this file imports Triton."""

import copyreg
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triton.runtime import autotuner

from autotune.core.devices import resolve_device
from autotune.launches import hook
from autotune.launches.compiling import is_misfit
from autotune.launches.kernel import OURS, Kernel, layers
from autotune.launches.launch import Launch, dtype_of, hides_dtype

TRITONS_OPTIONS = list(inspect.signature(autotuner.autotune).parameters)[3:]  # those after `prune_configs_by`
CacheKey = tuple[Any, ...]


class _ThreadsArguments(threading.local):
    """The positional arguments of the launch that a thread is making."""

    nargs: dict[str, Any] | None = None


class ChoosingAutotuner(autotuner.Autotuner):
    """A warm launch is a read of `cache`, as in Triton. A subclass says what happens with a new key."""

    chooses_for_itself = True
    early_config_prune: Any
    best_config: Any = None  # of the last launch
    # While it is set, it gives every launch its config, and neither `cache` nor another config is tried.
    held_to: Callable[[CacheKey, Sequence[Any], dict[str, Any]], Any] | None = None
    not_pickled: tuple[str, ...] = ("_thread", "held_to", "_device_marks", "do_bench", "run")

    def __init__(self, fn: Any, configs: Sequence[Any], key: Sequence[str], options: Mapping[str, Any]) -> None:
        super().__init__(fn, fn.arg_names, configs, list(key), **options)
        self._defaults = Kernel(fn).defaults
        self.start_afresh()

    def start_afresh(self) -> None:
        """Make the state that belongs to one object in one process."""
        self._thread = _ThreadsArguments()
        self._device_marks: dict[Any, tuple[str, ...]] = {None: ()}
        self._first_device: str | None = None
        self._holders: tuple[str, ...] = ()  # arguments with tensors inside, whose dtypes Triton's own key leaves out

    def has_current_cache(self) -> bool:
        raise NotImplementedError

    def run_new_key(self, key: CacheKey, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Launch with some config, and put that in `cache`."""
        raise NotImplementedError

    @property
    def nargs(self) -> dict[str, Any] | None:
        """Triton keeps a launch's arguments on the autotuner, where another thread would change them."""
        return self._thread.nargs

    @nargs.setter
    def nargs(self, value: dict[str, Any] | None) -> None:
        self._thread.nargs = value

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = {**self._defaults, **dict(zip(self.arg_names, args)), **kwargs}  # noqa: B905
        tensors: list[Any] = [each for name in self.arg_names if hasattr(each := given.get(name), "dtype")]
        place = getattr(tensors[0], "device", None) if tensors else None
        if (mark := self._device_marks.get(place)) is None:
            mark = self._mark(place)
        key = (*[given[name] for name in self.keys if name in given], *[str(each.dtype) for each in tensors], *mark)
        for name in self._holders:
            key += (dtype_of(given.get(name)),)
        if held_to := self.held_to:
            config = held_to(key, args, kwargs)
        elif not self.has_current_cache() or (config := self.cache.get(key)) is None:
            if new := [name for name, value in given.items() if hides_dtype(value) and name not in self._holders]:
                self._holders += tuple(new)
                return self.run(*args, **kwargs)
            return self.run_new_key(key, args, kwargs)
        self.best_config, options = config, config.all_kwargs()
        try:
            if config.pre_hook:
                config.pre_hook(given | options)
            return self.fn.run(*args, **kwargs, **options)
        except Exception as error:
            if held_to or not is_misfit(error):  # a constant outside the key can rule a config out
                raise
        self.cache.pop(key, None)
        return self.run_new_key(key, args, kwargs)

    def _mark(self, place: Any) -> tuple[str, ...]:
        """Ends a cache key. It is empty, as in Triton, but for a device of another kind than the first."""
        device = resolve_device(place).key if getattr(place, "type", None) in ("cpu", "cuda") else str(place)
        self._first_device = self._first_device or device
        return self._device_marks.setdefault(place, () if device == self._first_device else (device,))

    def pruned_launch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Launch:
        """With the configs that the pruner allows. The hook's listeners hear of the miss, and may leave only one."""
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        launch = Launch.of(self, args, kwargs, self.prune_configs(kwargs))
        self.nargs = None
        return launch

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Any]:
        """`perf_model` is not asked: it only spares benchmarks, and a measured winner is better than its guess."""
        return Launch.of(self, tuple((self.nargs or {}).values()), kwargs).pruned(self.configs)

    def __reduce__(self) -> tuple[Any, ...]:
        """By name where a worker can import it, since the launching function there launches the module's own."""
        module = sys.modules.get(self.base_fn.__module__)
        if getattr(module, "__spec__", None) and self.base_fn.__module__ not in ("__main__", "__mp_main__"):
            for name, value in vars(module).items():
                for depth, layer in enumerate(layers(value)):
                    if layer is self:
                        return pkgutil.resolve_name, (f"{self.base_fn.__module__}:{name}" + ".fn" * depth,)
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def __copy__(self) -> "ChoosingAutotuner":
        made = object.__new__(type(self))
        made.__setstate__(self.__getstate__())
        return made

    def __getstate__(self) -> dict[str, Any]:
        kept = (name for name in vars(self) if name not in self.not_pickled and not name.startswith(OURS))
        return {name: vars(self)[name] for name in kept} | {"cache": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.start_afresh()
        hook.attach(self)
