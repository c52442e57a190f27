"""`get_best_config`: the stored answer at the cost of a dict read. Standard library only."""

import os
from typing import Any

from autotune.core.devices import Device, local_gpus, named_device
from autotune.db.location import StorePath
from autotune.errors import UnusableConfigWarning
from autotune.records import FrozenDict
from autotune.serve.catalogue import BestConfig, Catalogue
from autotune.serve.memo import MOST_ANSWERS, lock, new_memo, reload, typed_key, warn_of
from autotune.tasks.load import BUILT_IN
from autotune.tasks.task import Task

__all__ = ["BestConfig", "UnusableConfigWarning", "get_best_config", "reload"]

_answers: dict[Any, BestConfig] = new_memo()
_plain_answers: dict[Any, dict[Any, BestConfig]] = new_memo()  # by task, then shape: the path with no options


def get_best_config(
    task: Task | str | os.PathLike[str],
    shape: Any,
    variant: str | None = None,
    device: Any = None,
    timing: str | None = None,
    lossy: bool | None = None,
    db: StorePath = None,
    strict: bool = False,
) -> BestConfig:
    """The winner for this shape; else that of the nearest tuned shape that may lend it; else the default.

    A winner is lent where its space's `legal` rule allows it, or it has passed at awkward sizes on both sides. One
    whose code has changed is never the answer, nor is a config that has failed here. With none left, LookupError.

    variant: only this variant. By default, the best of any.
    device: `cpu`, `cuda:N`, or a name such as `mi355x`. By default, torch's current device.
    timing: only this timing mode. By default `cold`, if there is such a winner.
    lossy: False bars lossy variants; True also admits the opt-in ones.
    strict: raise LookupError unless the match is exact, known to be fresh, and not borrowed from another GPU model.

    Answers are remembered until `reload()`. The options are not keyword-only because that would slow every call.
    """
    try:
        if variant is device is timing is lossy is db is None and not strict:
            return _plain_answers[task][shape]
        return _answers[task, shape, variant, device, timing, lossy, db, strict]
    except KeyError:
        pass
    except TypeError:
        if isinstance(shape, list | dict):
            hashable = tuple(shape) if isinstance(shape, list) else FrozenDict(shape)
            return get_best_config(task, hashable, variant, device, timing, lossy, db, strict)
        raise

    with lock:
        catalogue = Catalogue(task, device, variant, timing, lossy, db)
        best = catalogue.best(shape, strict)
        warn_of(best.passed_over)
        if _is_steady(device):
            if len(_answers) >= MOST_ANSWERS:
                _answers.clear()
                _plain_answers.clear()
            key = shape if catalogue.name in BUILT_IN else typed_key(shape, catalogue.has_float_dims)
            _answers[task, key, variant, device, timing, lossy, db, strict] = best
            if variant is device is timing is lossy is db is None:
                _plain_answers.setdefault(task, {})[key] = best
    return best


def _is_steady(device: Any) -> bool:
    """False if `device` follows torch's current GPU on a machine with unlike GPUs."""
    if isinstance(device, Device) or named_device(str(device)) or ":" in str(device):
        return True
    return len({gpu.key for gpu in local_gpus()}) <= 1
