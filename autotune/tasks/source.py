"""The `source` of a series: which code was measured, under which check, and among which values."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from autotune.records import Config, Series
from autotune.spaces.space import Space
from autotune.tasks.fingerprint import Fingerprint, fingerprint
from autotune.tasks.fingerprint.objects import counts_as_code
from autotune.tasks.load import BUILT_IN, FILES, LAYER_TASKS, forget_task_files
from autotune.tasks.packages import forget_packages
from autotune.tasks.task import Task, Variant

LOADABLE = "::task"  # after the path of a file that may be executed to get its `task`

# Every other field of a Task is a part of its check. A Variant's field of the same name replaces the task's.
_NOT_OF_THE_CHECK = {
    *("name", "dims", "variants", "validate", "footprint"),
    *("shape_sets", "optional_dims", "baseline", "work", "has_fixed_inputs"),
}

_sources: WeakKeyDictionary[Task, dict[str, Sequence[Fingerprint]]] = WeakKeyDictionary()


class Source(NamedTuple):
    """The digests of a variant's code, of its task's check, and of its space's values. Some have only the first."""

    code: str
    check: str = ""
    values: str = ""

    @classmethod
    def parse(cls, text: str) -> "Source":
        return cls(*text.split("/", 2))

    @property
    def of_trials(self) -> tuple[str, str]:
        """A trial's verdict and time hold whatever other values the space has."""
        return self.code, self.check


def fingerprints_of(task: Task, variant: Variant) -> Sequence[Fingerprint]:
    """Today's, one for each part of the variant's Source."""
    known = _sources.setdefault(task, {})
    if variant.source and not variant.source.code_only:
        return [variant.source]
    if not known:
        forget_packages()  # one may have been edited since the last task
    if variant.name not in known:
        code = variant.renew_fingerprint()
        known[variant.name] = code, fingerprint(_check_of(task, variant)), fingerprint(variant.space)
    return known[variant.name]


def source_of(task: Task, variant: Variant) -> str:
    return "/".join(part.digest for part in fingerprints_of(task, variant))


def has_changed(stored: str, migrated: bool | None, today: Sequence[Fingerprint], parts: int = 3) -> bool | None:
    """Whether a result's source differs from today's in its first `parts` digests.

    None where that can't be known, because the result is `migrated` and its digests can no longer be computed.
    """
    digests = stored.split("/")
    differing = [part for part, digest in zip(today[:parts], digests, strict=False) if part.digest != digest]
    if differing and migrated and (len(digests) < len(today) or all(part.is_summarised for part in differing)):
        return None
    return bool(differing)


def _check_of(task: Task, variant: Variant) -> Mapping[str, Any]:
    """Options that are not set are left out, so that a new option changes no digest."""
    names = sorted({each.name for each in fields(task)} - _NOT_OF_THE_CHECK)
    options = {name: getattr(task, name) for name in names}
    options |= {f"variant's {name}": getattr(variant, name, None) for name in names}
    return {name: value for name, value in options.items() if not _is_unset(value)}


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, tuple | list | dict) and not value)


def has_dropped_value(config: Config, then: Series, now: Series, space: Space) -> bool:
    """Whether a config that was measured `then` has a value which has since been taken out of the space."""
    if Source.parse(then.source).values in ("", Source.parse(now.source).values):
        return False  # an unlisted value came from an import or a seed
    return any(name in config and config[name] not in listed for name, listed in space.params.items())


def forget_sources() -> None:
    """A notebook may have defined a helper anew since they were computed."""
    _sources.clear()
    forget_task_files()
    forget_packages()


def defined_in(task: Task) -> str:
    """The file that defines a task, as far as that can be told; empty for a built-in one."""
    if task in FILES:
        return f"{FILES[task]}{LOADABLE}"
    if task.name in (*BUILT_IN, *LAYER_TASKS):
        return ""
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if names.get("task") is task and names.get("__file__") and not name.startswith("__"):
            return f"{names['__file__']}{LOADABLE}"
    functions = [task.make_inputs, task.reference, *(variant.run or variant.prepare for variant in task.variants)]
    scopes = (getattr(function, "__globals__", {}) for function in functions)
    return next((each["__file__"] for each in scopes if each.get("__file__") and counts_as_code(each["__name__"])), "")
