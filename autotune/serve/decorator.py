"""`@autotune`: in place of `@triton.autotune`, it serves stored winners and never tunes inside a launch."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotune.db.location import StorePath
from autotune.errors import InputError
from autotune.spaces.space import Space

_PRUNING = ("early_config_prune", "perf_model", "top_k")


def autotune(
    configs: Sequence[Any] | Space,
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    *for_triton: Any,
    name: str | None = None,
    db: StorePath = None,
    **more_for_triton: Any,
) -> Callable[[Any], Any]:
    """Takes the arguments of `triton.autotune`, and makes a Triton `Autotuner` that has a method `task`.

    configs: `triton.Config`s, or a Space of constants and launch options.
    name: the task's in the store; by default, the kernel's.
    db: a store to read after the user's, for a library that ships its winners.

    A config's own `pre_hook` and `early_config_prune` work as in Triton. What Triton uses only while it tunes, such as
    `reset_to_zero` and `restore_value`, is kept for `torch.compile` and for `autotune run -- COMMAND`.
    """
    from autotune.serve.tuned_kernel import TunedKernel

    options = _triton_options(prune_configs_by, for_triton, more_for_triton)
    return lambda fn: TunedKernel(fn, configs, key, name, db, options)


def _triton_options(
    pruning: Mapping[str, Any] | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The options of `triton.autotune` after `key`, by name."""
    from autotune.launches.autotuner import TRITONS_OPTIONS as names

    if len(args) > len(names):
        raise InputError(f"autotune takes at most {len(names) + 3} arguments by position")
    for given, known in ((kwargs, [*names, "name", "db"]), (pruning or (), _PRUNING)):
        if unknown := [name for name in given if name not in known]:
            guess = difflib.get_close_matches(unknown[0], known, 1)
            hint = f"did you mean {guess[0]!r}?" if guess else f"it has {', '.join(known)}"
            raise UnknownOptionError(f"autotune has no option {unknown[0]!r}; {hint}")
    options = {"reset_to_zero": None, "restore_value": None, "prune_configs_by": pruning}
    return options | dict(zip(names, args, strict=False)) | dict(kwargs)


class UnknownOptionError(InputError, TypeError):
    """Triton raises TypeError."""
