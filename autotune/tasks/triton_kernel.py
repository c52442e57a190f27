"""A Triton kernel as the store knows it: its name, its code's digest, a launch's key, and its configs as plain rows."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from types import FunctionType
from typing import Any

from autotune.launches.flow import value_only
from autotune.launches.kernel import (
    CONFIG_FIELDS,
    LAUNCH_OPTIONS,
    OURS,
    PRE_HOOK,
    Kernel,
    config_values,
    config_with,
    is_autotuner,
    layers,
)
from autotune.launches.launch import NOT_OPTIONS, dtype_of
from autotune.records import Config, Shape, encode_config
from autotune.spaces.space import is_storable
from autotune.tasks.fingerprint import Fingerprint, fingerprint

VARIANT = "triton"
PLAIN = "#jit"
_UNSET_BY_NONE = {*LAUNCH_OPTIONS, *CONFIG_FIELDS, PRE_HOOK}
_PLAIN_TYPES = (bool, int, float, str, type(None))
_digests: dict[int, tuple[Any, str]] = {}  # they are slow to find; each function is held, so that its id is not reused


def identify(launched: Any) -> "KernelIdentity":
    """Of an `Autotuner`, or of a `@triton.jit` function that is launched with none. It is made once."""
    known, kernel = vars(launched).get(f"{OURS}identity"), Kernel.of(launched)
    if known is None or known.kernel is not kernel:
        known = vars(launched)[f"{OURS}identity"] = KernelIdentity(kernel)
    return known


def family_of(name: str) -> str:
    """A kernel's name without the part that tells it from others made of the same function."""
    return re.sub("#[0-9a-f]+$", "", name)


class KernelIdentity:
    """What tells one kernel, and one of its launches, from all others in any process."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self._function = kernel, kernel.function

    @cached_property
    def family(self) -> str:
        return f"{_module_name(self._function)}.{self._function.__qualname__}".replace(".<locals>", "") + (
            PLAIN if self.kernel.is_plain else ""
        )

    @cached_property
    def name(self) -> str:
        """The task's name in the store: `module.function`, with `#jit` after it for a plain launch.

        Where the function's name is not the kernel's in its module, there may be several such kernels: a factory's, or
        autotuners around one function. Then `#` follows, and a digest of what may tell them apart.
        """
        if self._is_defined_once():
            return self.family
        captured = [cell.cell_contents for cell in self._function.__closure__ or ()]
        made_of = fingerprint(*captured, self._function.__defaults__, *self._heuristics).digest
        return f"{self.family}#{Fingerprint.of(repr((made_of, sorted(map(text_of, self.kernel.configs))))).digest[:6]}"

    def _is_defined_once(self) -> bool:
        first, *rest = self._function.__qualname__.split(".")
        found = self._function.__globals__.get(first)
        for part in rest:
            found = getattr(found, part, None)
        outside = list(takewhile(lambda layer: layer is not self.kernel.launched, layers(found)))
        return any(layer is self.kernel.launched for layer in layers(found)) and not any(map(is_autotuner, outside))

    @property
    def _heuristics(self) -> list[Any]:
        return [tuple(each.items()) for each in self.kernel.heuristics]

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Of its code, its callees and the heuristics inside the autotuner; not of its configs."""
        return fingerprint(self.kernel.jit, *self._heuristics)

    def key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Shape:
        """The autotuner's key values, then `dtypes`. For a plain launch: all constants, integers and options."""
        arguments = self.kernel.arguments(args, kwargs)
        dtypes = {name: dtype for name, value in arguments.items() if (dtype := dtype_of(value))}
        if self.kernel.is_plain:
            values = {
                n: value for n, value in arguments.items() if n in self.kernel.constexprs or isinstance(value, int)
            }
            values |= {n: kwargs[n] for n in sorted(kwargs) if n not in arguments and n not in NOT_OPTIONS}
        else:
            values = {name: arguments[name] for name in self.kernel.key_names if name in arguments}
        dims = {name: _as_dim(value) for name, value in values.items() if name not in dtypes}
        return Shape(dims | {"dtypes_" if "dtypes" in dims else "dtypes": _grouped(dtypes)})

    def possible_seeds(self, arguments: Mapping[str, Any]) -> list[str]:
        """The integers among a launch's arguments that, by its code, can't be sizes."""
        return [name for name, value in arguments.items() if type(value) is int and name in self._value_only]

    @cached_property
    def _value_only(self) -> frozenset[str]:
        rules = (rule for rules in self.kernel.heuristics for rule in rules.values())
        read = {each for rule in rules for each in getattr(getattr(rule, "__code__", None), "co_consts", ())}
        return value_only(self._function) - read - set(self.kernel.constexprs)

    def decode(self, stored: Config, also: Iterable[Any] = ()) -> Any | None:
        """The listed `triton.Config` itself, or a new one. None if it names a hook or an object that is gone.

        also: more configs to take hooks and objects from, such as a pruner's.
        """
        values, model = without_unset_options(stored), None
        text, wanted = encode_config(values), {name for name, value in values.items() if is_text_for_object(value)}
        for model in [*also, *self.kernel.configs]:
            if encode_config(encoded := encode(model)) == text:
                return model
            for name in [name for name in wanted if repr(encoded.get(name)) == repr(stored[name])]:
                values[name] = config_values(model)[name]
                wanted.remove(name)
        return None if wanted else config_with(values, model)


def _module_name(function: FunctionType) -> str:
    """The name under which it would be imported, also where it was run as a script or loaded as a task file."""
    spec, file = function.__globals__.get("__spec__"), function.__globals__.get("__file__")
    if spec and spec.name not in ("__main__", "__mp_main__"):
        return spec.name
    if not file:
        return function.__module__
    path = Path(file).resolve()
    packages = takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents)
    return ".".join([*reversed([folder.name for folder in packages]), path.stem])


def _grouped(dtypes: Mapping[str, str]) -> str:
    """Such as `a.b.float16+c.float32`. The names show which optional tensors were given."""
    kinds = dict.fromkeys(dtypes.values())
    return "+".join(".".join([*(name for name in dtypes if dtypes[name] == kind), kind]) for kind in kinds) or "none"


def _as_dim(value: Any) -> Any:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # NumPy's scalars
        value = value.item()
    stored = plain(value)
    return repr(stored) if isinstance(stored, tuple) else stored


def dims_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's scalar arguments and `dtype`. `operator.index` makes `torch.compile` settle on a size's value."""
    scalars = {
        name: value if isinstance(value, (bool, float, str)) or value is None else operator.index(value)
        for name, value in arguments.items()
        if isinstance(value, (int, float, str)) or value is None
    }
    dtypes = [dtype_of(value) for name, value in arguments.items() if name not in scalars]
    return {"dtype": next((dtype for dtype in dtypes if dtype), None), **scalars}


def plain(value: Any) -> Any:
    """The value itself if the store gives it back with its type; else `<text>` that is the same in every process."""
    if type(value) is tuple:
        return tuple(map(plain, value))
    return value if type(value) in _PLAIN_TYPES and is_storable(value) else f"<{_text(value)}>"


def _text(value: Any) -> str:
    kind = type(value).__name__
    if isinstance(value, Enum):
        return f"{kind}.{value.name or value.value}"
    if kind == "constexpr":
        return f"constexpr({_text(value.value)})"
    if isinstance(value, list | tuple):
        return f"{kind}({', '.join(map(_text, value))})"
    if isinstance(value, set | frozenset):
        return f"{kind}({', '.join(sorted(map(_text, value)))})"
    if isinstance(value, dict):
        return f"{kind}({', '.join(sorted(f'{_text(name)}: {_text(item)}' for name, item in value.items()))})"
    if callable(value):  # lambdas and closures share their names
        if id(value) not in _digests:
            _digests[id(value)] = value, fingerprint(value).digest[:8]
        return f"{getattr(value, '__name__', kind).strip('<>')}#{_digests[id(value)][1]}"
    if type(value).__repr__ is object.__repr__:  # which gives an address
        return f"{kind}:{_text(getattr(value, '__dict__', {}))}"
    return repr(value)


def encode(config: Any) -> dict[str, Any]:
    """A `triton.Config` as it is stored. Compare two by `text_of`, since in a dict 1 equals 1.0 and True."""
    return {name: plain(value) for name, value in config_values(config).items()}


def text_of(config: Any) -> str:
    """Equal for configs that are the same. Triton's own comparison takes 1, 1.0 and True for one value."""
    return encode_config(encode(config))


def is_text_for_object(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(is_text_for_object, value))
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def without_unset_options(stored: Config) -> dict[str, Any]:
    """A search space gives every config every parameter, so it holds None for an option that is not set."""
    return {name: value for name, value in stored.items() if value is not None or name not in _UNSET_BY_NONE}


def stored_text(stored: Config) -> str:
    """The `text_of` the config that it stands for."""
    return encode_config(without_unset_options(stored))


def tiles_of(stored: Config) -> dict[str, Any]:
    """All of a config but its launch options."""
    return {name: value for name, value in without_unset_options(stored).items() if name not in LAUNCH_OPTIONS}


def tile_of(stored: Config) -> str:
    """Equal for configs that differ only in their launch options."""
    return encode_config(tiles_of(stored))
