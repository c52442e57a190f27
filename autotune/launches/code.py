"""Which parts of Triton's objects decide what a kernel computes, for the fingerprint of code that uses them.

Objects are told by their classes' names, so that this loads with the standard library alone. Stored digests depend on
the parts and on their order.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_AUTOTUNER_OPTIONS = ("keys", "reset_to_zero", "restore_value", "early_config_prune")


def is_instance_of(value: Any, package: str, name: str | None = None) -> bool:
    """`isinstance` for a class of a package that need not be imported; with no name, for any of its classes."""
    cls: type = type(value)
    return (package, name) in _ancestry(cls)


@lru_cache(maxsize=1024)
def _ancestry(cls: type) -> set[tuple[str, str | None]]:
    return {(str(base.__module__).partition(".")[0], name) for base in cls.__mro__ for name in (base.__name__, None)}


def is_kernel(value: Any) -> bool:
    """Whether it is a `@triton.jit` function, or an autotuner (Triton's or ours) or heuristics around one."""
    return (is_instance_of(value, "triton") or is_instance_of(value, "autotune")) and "fn" in _attributes(value)


def python_function_of(kernel: Any) -> Any:
    """The function that was given to `@triton.jit`."""
    while is_kernel(kernel):
        kernel = kernel.fn
    return kernel


def triton_parts(value: Any, is_tuned_by_us: bool) -> list[Any] | None:
    """What stands for a `constexpr`, a `Config` or a kernel; None for any other object.

    All else in a kernel is filled in by launches. An autotuner's configs are left out if we choose among them.
    Otherwise its own choice is a part of the code that calls it.
    """
    if is_instance_of(value, "triton", "constexpr"):
        return [value.value]
    if is_instance_of(value, "triton", "Config"):
        return [sorted(value.all_kwargs().items()), value.pre_hook]
    if not is_kernel(value):
        return None
    names, is_tuned_by_us = _attributes(value), is_tuned_by_us or is_instance_of(value, "autotune")
    parts = [triton_parts(names["fn"], is_tuned_by_us) or names["fn"], names.get("values")]
    if (configs := names.get("configs")) is not None:
        parts += [names.get(name) for name in ("pre_hook", "post_hook") if names.get(f"user_defined_{name}")]
        parts += dict.fromkeys(config.pre_hook for config in configs if config.pre_hook)
        if not is_tuned_by_us:
            parts += [configs, *(names.get(name) for name in _AUTOTUNER_OPTIONS)]
    return parts


def _attributes(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})
