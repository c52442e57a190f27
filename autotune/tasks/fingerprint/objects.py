"""Reading live objects for the fingerprint: which parts of a value decide what code that uses it computes.

For a partial these are its function and arguments, for an instance its attributes, for a path to a CUDA file that
file's contents. What Triton's objects consist of is in `launches/code.py`.
"""

import dataclasses
import hashlib
import numbers
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cached_property, partial, partialmethod
from pathlib import Path
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from autotune.launches.code import is_instance_of, triton_parts
from autotune.spaces.space import Space
from autotune.tasks.library import BUILT_IN_LIBRARIES
from autotune.tasks.packages import GENERAL_PACKAGES, KERNEL_FILES

CONTAINERS = (dict, list, set, deque, bytearray)  # those that can be filled
_VALUE_TYPES = ("dtype", "range", "slice", "Pattern", "finfo", "iinfo", "memory_format", "layout", "itemgetter")
_WRAPPED = ("__wrapped__", "fn", "func", "_orig_mod", "_torchdynamo_orig_callable", "_torchdynamo_inline")
_OF_A_CUSTOM_OP = ("_init_fn", "_backend_fns", "_backward_fn", "_setup_context_fn")
_LARGEST_HASHED = 64 << 20
UNHOOKED = "__unhooked__"  # on a function that a hook of ours has taken over: the function as it was
_NAMED_ONLY = GENERAL_PACKAGES | {*BUILT_IN_LIBRARIES}


def unhooked(value: Any) -> Any:
    return vars(value).get(UNHOOKED, value) if isinstance(value, FunctionType) else value


def counts_as_code(module_name: str | None) -> bool:
    """False for torch, the standard library and the like, whose functions and classes count by their names alone."""
    name = module_name or ""
    is_built_in = name.startswith(("autotune.kernels", "autotune.spaces.")) and name != "autotune.spaces.space"
    return is_built_in or name.partition(".")[0] not in _NAMED_ONLY


def file_digest(path: Path) -> str:
    try:
        size = path.stat().st_size
        return hashlib.sha256(path.read_bytes()).hexdigest() if size <= _LARGEST_HASHED else str(size)
    except OSError:
        return ""


def plain_text(value: Any) -> str | None:
    """The text of a value that refers to no other, such as a number or a dtype; None for any other value."""
    if isinstance(value, Enum):
        return None
    if isinstance(value, Path) or (isinstance(value, str) and os.path.isabs(value) and "\0" not in value):
        # A project may lie anywhere. A kernel's source beside it counts by its contents.
        return Path(value).name + (file_digest(Path(value)) if Path(value).suffix in KERNEL_FILES else "")
    if isinstance(value, str | bytes | int | float | None) or value is Ellipsis:
        return repr(value)
    if isinstance(value, numbers.Number) or type(value).__name__ in _VALUE_TYPES:
        return str(value)
    return value.type if is_instance_of(value, "torch", "device") else None  # each rank has another index


def is_tuned_table(value: Mapping[Any, Any]) -> bool:
    """Whether a dict looks like a table of tuned configs: keyed by shapes, or of dicts and keyed by sizes."""
    return all(
        (isinstance(key, tuple) and any(type(part) is int for part in key))
        or (type(key) is int and isinstance(item, Mapping))
        for key, item in value.items()
    )


def names_in(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", None)
    return dict(found) if isinstance(found, Mapping) else {}


def member_of(module: ModuleType, names: Sequence[str]) -> Any:
    """Where `module.a.b` leads, as far as that is through modules. Nothing lazy is loaded."""
    found: Any = module
    for name in names:
        if isinstance(found, ModuleType):
            found = vars(found).get(name)
    return found


def parts_of(value: Any, is_root: bool) -> Any:
    """The values that stand for a partial, a method, a kernel or another kind that we know; None for any other."""
    if isinstance(value, partial | partialmethod):
        return [value.func, value.args, sorted(value.keywords.items())]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [type(value).__name__, value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, Enum):
        return [value.name, value.value]
    if isinstance(value, Space):  # its other rules are asked again at each lookup, or only steer a search
        return [{name: sorted(map(repr, values)) for name, values in sorted(value.params.items())}, value.derived]
    if is_instance_of(value, "torch", "CustomOpDef"):
        return [names_in(value).get(name) for name in _OF_A_CUSTOM_OP]
    return triton_parts(value, is_tuned_by_us=is_root)


def has_settings(value: Any) -> bool:
    """Whether its attributes count. Those of a library's object are mostly state, as in a logger or a lock."""
    is_layer = is_instance_of(value, "torch", "Module")
    return is_layer or isinstance(value, SimpleNamespace) or counts_as_code(type(value).__module__)


def attributes_of(value: Any) -> dict[str, Any]:
    """Of an instance, a class or a function, without those that Python and torch add."""
    found = names_in(value)
    if isinstance(value, type):
        return {name: member for name, member in found.items() if _is_written(value, name, member)}
    for name, member in ((name, member) for cls in type(value).__mro__ for name, member in vars(cls).items()):
        if isinstance(member, cached_property):
            found.pop(name, None)
        elif isinstance(member, MemberDescriptorType) and not name.startswith("__") and hasattr(value, name):
            found[name] = getattr(value, name)
    added = ("__", "_torchdynamo", "_dynamo", "_is_torch", "_compiled_call")
    return {name: each for name, each in found.items() if not name.startswith(added) and not name.endswith("_hooks")}


def _is_written(cls: type, name: str, member: Any) -> bool:
    """Whether a member of a class is in its source, and not made by Python, `dataclass` or torch."""
    if isinstance(member, MemberDescriptorType) or name in ("_abc_impl", "_backward_cls", *getattr(cls, "_fields", ())):
        return False
    if not (name.startswith("_") and name.endswith("_")):
        return True
    function = getattr(member, "__wrapped__", member)
    if not isinstance(function, FunctionType) or name.startswith("__annotate"):
        return False
    is_generated = function.__code__.co_filename == "<string>" or not counts_as_code(module_of(function))
    return not (is_generated and (dataclasses.is_dataclass(cls) or issubclass(cls, tuple | Enum)))


def module_of(function: FunctionType) -> str:
    """Not `__module__`, which a wrapper copies from the function inside it."""
    return function.__globals__.get("__name__", "")


def wrapped_by(value: Any, is_followed: Callable[[str], bool], depth: int = 4) -> Iterator[Any]:
    """The user's callables inside a library's wrapper, such as `functools.cache` or `torch.compile`."""
    inner = [each for name, each in names_in(value).items() if name in _WRAPPED][:1]
    if not inner and isinstance(value, FunctionType):
        inner = [each for each in cells_of(value).values() if isinstance(each, FunctionType)]
    for each in inner:
        if isinstance(each, FunctionType) and not is_followed(module_of(each)):
            yield from wrapped_by(each, is_followed, depth - 1) if depth else ()
        else:
            yield each


def cells_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return found


def methods_of(cls: type) -> Iterator[FunctionType]:
    """Those that the class itself defines, properties among them."""
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else names_in(member).get("__wrapped__", member)
        if isinstance(function, FunctionType):
            yield function


def operator_name(value: Any) -> tuple[str, str] | None:
    """The namespace and name of one of `torch.ops`."""
    if is_instance_of(value, "torch", "OpOverload") or is_instance_of(value, "torch", "OpOverloadPacket"):
        namespace, name = str(value).split(".")[:2]
        return namespace, name
    return None


def custom_op(namespace: str, name: str) -> Any:
    """The object that `torch.library.custom_op` made for it, if it did."""
    return getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}).get(f"{namespace}::{name}")


def short_name(value: Any, is_followed: Callable[[str], bool]) -> str:
    """`package.name` of a class or function, since its submodule may move. An extension adds its file's digest."""
    module = module_of(value) if isinstance(value, FunctionType) else str(getattr(value, "__module__", None) or "")
    file = getattr(sys.modules.get(module), "__file__", None) if is_followed(module) else None
    contents = file_digest(Path(file)) if file and file.endswith(".so") else ""
    return f"{module.partition('.')[0]}.{getattr(value, '__name__', '')}{contents}"
