"""One launch of a Triton kernel, and which configs may run it."""

import copy
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.core.devices import Device
from autotune.records import Config, Shape, Winner, encode_config
from autotune.serve.triton_kernel import TritonKernel, is_autotuner, layers
from autotune.serve.triton_values import encode, text_of, tiles_of


@dataclass
class Launch:
    kernel: TritonKernel
    args: Sequence[Any]
    kwargs: Mapping[str, Any]  # with `grid` and `warmup`
    allowed: Sequence[Any] = ()  # what the autotuner's pruner returned for these arguments

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return self.kernel.arguments(self.args, self.kwargs)

    @cached_property
    def key(self) -> Shape:
        return self.kernel.key(self.args, self.kwargs)

    @cached_property
    def device(self) -> Device:
        return self.kernel.device(self.args, self.kwargs)

    @cached_property
    def positional(self) -> dict[str, Any]:
        return dict(zip(self.kernel.launched.arg_names, self.args, strict=False))

    @cached_property
    def allowed_texts(self) -> set[str]:
        return set(map(text_of, self.allowed))

    def pruned(self, configs: Sequence[Any]) -> list[Any]:
        """What `early_config_prune` makes of some configs. It gets copies, since some pruners write into them."""
        prune = self.kernel.launched.early_config_prune
        if not prune:
            return list(configs)
        copies = [copy.copy(config) for config in configs]
        for each in copies:
            each.kwargs = dict(each.kwargs)
        unchanged = {text_of(config): config for config in configs}
        return [
            unchanged.get(text_of(kept), kept) for kept in prune(copies, dict(self.positional), **self.kwargs) or ()
        ]

    def captured_config(self, winner: Winner) -> Any | None:
        """The winner as a `triton.Config`, unless the list or its pruner now leaves it out.

        Tiles beyond the list are only for the key that they were checked with.
        """
        config = self.kernel.decode(winner.config, also=self.allowed)
        if config is None or text_of(config) in self.allowed_texts:
            return config
        if text_of(config) in map(text_of, self.kernel.configs):
            return None
        if _tiles(winner.config) in (_tiles(encode(each)) for each in self.allowed):
            return config
        return config if winner.widened and winner.series.shape == self.key and self._keeps(config) else None

    def _keeps(self, config: Any) -> bool:
        """Whether the pruner keeps a config that is put among the listed ones."""
        return text_of(config) in map(text_of, self.pruned([*self.kernel.configs, config]))

    def run(self, config: Any) -> Any:
        """As the autotuner does once it has a config."""
        self._call_hook(config)
        return self.kernel.launched.fn.run(*self.args, **self.kwargs, **config.all_kwargs())

    def _call_hook(self, config: Any) -> None:
        if config.pre_hook:
            config.pre_hook({**self.arguments, **self.kwargs, **config.all_kwargs()})

    def fits(self, config: Any) -> bool:
        """Whether it compiles and loads for these arguments. Nothing is launched."""
        inner = self.kernel.launched.fn
        if any(map(is_autotuner, layers(inner))):
            return True  # that one would time the compiles
        # A hook may change tensors, so it is called only where it may have to give descriptors their block shape.
        if any(hasattr(value, "block_shape") for value in self.arguments.values()):
            self._call_hook(config)
        return loads(lambda: inner.run(*self.args, **{**self.kwargs, "warmup": True}, **config.all_kwargs()))


def _tiles(stored: Config) -> str:
    return encode_config(tiles_of(stored))


def loads(compile_kernel: Callable[[], Any]) -> bool:
    try:
        if compiled := compile_kernel():  # the interpreter has none
            compiled[1, 1, 1]  # loading is what finds that it needs too much shared memory
    except Exception as error:
        if not is_misfit(error):
            raise
        return False
    return True


def is_misfit(error: BaseException) -> bool:
    """Whether Triton refused a config before it ran: for resources, a `static_assert` or the like."""
    if any(cls.__name__ in ("CompilationError", "OutOfResources", "PTXASError") for cls in type(error).__mro__):
        return True
    while error.__cause__:  # the interpreter wraps what it raises, once for each call level
        error = error.__cause__
    raised_in = [frame for frame in traceback.extract_tb(error.__traceback__)[-1:] if "/triton/" in frame.filename]
    return any("static_assert" in frame.name or frame.filename.endswith("/compiler.py") for frame in raised_in)
