"""The one record of a kernel launch, and what can be done with a launch before it is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from autotune.core.devices import Device, resolve_device
from autotune.launches.compiling import load
from autotune.launches.kernel import Kernel, config_values, config_with, is_autotuner, layers

NOT_OPTIONS = ("grid", "warmup")
EXTENSION = "extension"  # among the values of an unbuilt extension's function: a hash of its text and flags


@dataclass
class Launch:
    """One call of a kernel.

    kernel: the function's name.
    kwargs: with `grid`, `warmup` and launch options such as `num_warps`.
    launched: Triton's object. A launch that the stand-in GPU has recorded has none, and plain data for arguments, so
        that it can be compared and sent to another process. It may be of any function that needs the device.
    allowed: the configs that the autotuner's pruner leaves for these arguments, where it has been asked. A recorded
        launch has a text for each.
    compiled: Triton's metadata of the compiled kernel, where the stand-in GPU was handed one.
    loops_by: in a recorded launch of a Triton kernel, the names that the bounds of its loops depend on.
    """

    kernel: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    launched: Any = field(default=None, compare=False)
    allowed: Sequence[Any] = field(default=(), compare=False)
    compiled: Any = field(default=None, compare=False)
    loops_by: frozenset[str] | None = None

    @classmethod
    def of(cls, launched: Any, args: Sequence[Any], kwargs: Mapping[str, Any], allowed: Sequence[Any] = ()) -> "Launch":
        return cls(Kernel.of(launched).function.__name__, args, kwargs, launched, allowed)

    @property
    def triton(self) -> Kernel:
        return Kernel.of(self.launched)

    @property
    def grid(self) -> Any:
        return self.kwargs.get("grid", ())

    @cached_property
    def values(self) -> dict[str, Any]:
        """The arguments and options that were given by name. A recorded launch has all but its tensors there."""
        return {name: value for name, value in self.kwargs.items() if name not in NOT_OPTIONS}

    @cached_property
    def positional(self) -> dict[str, Any]:
        return dict(zip(self.triton.parameters, self.args, strict=False))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Every argument of the kernel that has a value, by name."""
        return self.triton.arguments(self.args, self.kwargs)

    @cached_property
    def device(self) -> Device:
        """That of its tensors. A kernel on a GPU may also read the host's pinned memory."""
        tensors = (getattr(each, "base", each) for each in self.arguments.values())
        places = [each.device for each in tensors if hasattr(getattr(each, "device", None), "type")]
        gpus = [place for place in places if place.type == "cuda"]
        return resolve_device(gpus[0] if gpus else "cpu" if places else None)

    def as_triton_prunes(self) -> list[Any]:
        """The configs that the autotuner would time. Without `warmup` among the arguments, the hook stays out."""
        if len(configs := self.triton.configs) == 1:
            return configs
        self.launched.nargs = dict(self.positional)
        return list(self.launched.prune_configs({name: self.kwargs[name] for name in self.kwargs if name != "warmup"}))

    def pruned(self, configs: Sequence[Any]) -> list[Any]:
        """What `early_config_prune` makes of some configs. It gets copies, since some pruners write into them."""
        if not (prune := self.launched.early_config_prune):
            return list(configs)
        unchanged = {_contents(config): config for config in configs}
        copies = [config_with(config_values(config), config) for config in configs]
        return [unchanged.get(_contents(c), c) for c in prune(copies, dict(self.positional), **self.kwargs) or ()]

    def run(self, config: Any) -> Any:
        """As the autotuner does once it has a config."""
        return self.triton.run_with(
            config, config.all_kwargs(), {**self.arguments, **self.kwargs}, self.args, self.kwargs
        )

    def load(self, config: Any) -> None:
        """Compile the kernel for a config and load it, with no launch. Triton raises if the config does not fit."""
        inner = self.launched.fn
        if any(map(is_autotuner, layers(inner))):
            return  # that one would time the compiles
        # A pre-hook may change tensors, so it is called only where it may have to give descriptors their block shape.
        if config.pre_hook and any(hasattr(value, "block_shape") for value in self.arguments.values()):
            config.pre_hook({**self.arguments, **self.kwargs, **config.all_kwargs()})
        load(inner.run(*self.args, **{**self.kwargs, "warmup": True}, **config.all_kwargs()))


def _contents(config: Any) -> str:
    """Triton's own comparison takes 1, 1.0 and True for one value."""
    return repr(sorted(config_values(config).items()))


def dtype_of(value: Any) -> str:
    """Of a tensor, a tensor descriptor, or a tuple with some of these. Empty for anything else."""
    if isinstance(value, tuple):
        return "-".join(filter(None, map(dtype_of, value)))
    if hasattr(value, "block_shape"):
        value = value.base
    return str(value.dtype).removeprefix("torch.") if hasattr(value, "data_ptr") and hasattr(value, "dtype") else ""


def hides_dtype(value: Any) -> bool:
    """Whether it holds tensors that an autotuner's own key does not see."""
    return not hasattr(value, "dtype") and bool(dtype_of(value))
