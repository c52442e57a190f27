"""Task and Variant: what is computed, and the ways to compute it."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any

from autotune.core.devices import Device
from autotune.core.shapes import parse_shape
from autotune.errors import InputError
from autotune.records import Config, Shape
from autotune.spaces.space import Space
from autotune.tasks.fingerprint import Fingerprint, fingerprint
from autotune.tasks.library import BUILT_IN_LIBRARIES

MakeInputs = Callable[[Shape, Any, int], tuple[Any, ...]]
Tolerance = float | Sequence[Any] | Mapping[Any, Any] | None
Arguments = Sequence[int | str]


@dataclass(frozen=True)
class Work:
    """bytes: read and written once each. flops: of matrix products whose operands are `fp4`, `fp8` or `bf16`."""

    bytes: float
    flops: float = 0
    operands: str = "bf16"


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to compute a task.

    run: `run(*inputs, config=config)` returns the output. It changes no input but those that the task declares.
    space: a Space, or `space(device)` where the parameters depend on the device.
    prepare: in place of `run`: `prepare(shape, device, config)` returns a callable on the inputs.
        It is untimed and sees no input values, so it suits workspaces and builds. If the callable has a method
        `what_ran()`, a config that it returns is stored beside the one asked for.
    unavailable: `unavailable(device)` returns why the variant can't run there, or None if it can.
    reference, tolerance, compare: replace the task's, for a variant that computes something slightly different.
    lossy: the variant gives up precision. It is labelled, and can be barred.
    opt_in: tuned and served only when named; a lossy one also when lossy variants are asked for.
    precompile: False for a variant that launches no Triton kernel.
    build: `build(device)` makes, with no GPU, what `prepare` would otherwise build at its first call, and leaves it
        on disk. It runs beside the search, for a variant with `precompile=False`.
    preload: `preload()` does slow imports. Compile workers call it as they start, before there is a config.
    seeds: `seeds(shape)` returns configs to try early.
    libraries: installed distributions whose versions its results depend on, though its code does not import them.
    reads: of the inputs that a task offers in several forms, the names of those that it reads.
    note, file: kept with its winners. `file` is the one that it was made from, where that is not the task's.
    source: replaces the fingerprint of the variant's code, which decides when results go stale.
    """

    name: str
    run: Callable[..., Any] | None = None
    space: Space | Callable[[Device], Space] = field(default_factory=lambda: Space({}))
    _: KW_ONLY
    prepare: Callable[[Shape, Any, dict[str, Any]], Callable[..., Any]] | None = None
    unavailable: Callable[[Device], str | None] | None = None
    reference: Callable[..., Any] | None = None
    tolerance: Tolerance = None
    compare: Callable[..., Any] | None = None
    lossy: bool = False
    opt_in: bool = False
    precompile: bool = True
    build: Callable[[Device], Any] | None = None
    preload: Callable[[], Any] | None = None
    seeds: Callable[[Shape], Iterable[Config]] | None = None
    libraries: Sequence[str] = ()
    reads: Sequence[str] = ()
    note: str = ""
    file: str = ""
    source: Fingerprint | None = None

    def __post_init__(self) -> None:
        if not callable(self.prepare or self.run):
            raise InputError(f"variant {self.name!r} needs a function, as `run` or as `prepare`")
        if not isinstance(self.space, Space) and not callable(self.space):
            raise InputError(f"the space of variant {self.name!r} must be a Space, not {type(self.space).__name__}")
        for option in ("libraries", "reads"):
            if isinstance(getattr(self, option), str):
                raise InputError(f"the {option} of variant {self.name!r} must be a list of names")
        _require_check_options(self, f"variant {self.name!r}")

    def space_for(self, device: Device) -> Space:
        return self.space if isinstance(self.space, Space) else self.space(device)

    def why_unavailable(self, device: Device) -> str | None:
        return self.unavailable(device) if self.unavailable else None

    def bind(self, shape: Shape, device: Any, config: Config) -> Callable[..., Any]:
        """The callable on the inputs for one config. Kernels get copies, since some write into their config."""
        if self.prepare:
            return self.prepare(shape, device, dict(config))
        assert self.run
        return partial(_run_with_copy, self.run, config)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return self.source or fingerprint(self.run, self.prepare)

    def renew_fingerprint(self) -> Fingerprint:
        """Its helpers may have been edited or defined anew since it was last asked."""
        for remembered in ("fingerprint", "all_libraries"):
            vars(self).pop(remembered, None)
        return self.fingerprint

    @cached_property
    def all_libraries(self) -> tuple[str, ...]:
        """The libraries in its toolchain: those declared, and those that its code is seen to use."""
        built_in = self.fingerprint.imports.intersection(BUILT_IN_LIBRARIES)
        return tuple(sorted({*self.libraries, *built_in, *self.fingerprint.libraries}))


def _run_with_copy(run: Callable[..., Any], config: Config, *inputs: Any) -> Any:
    return run(*inputs, config=dict(config))


@dataclass(frozen=True, eq=False)
class Task:
    """A computation to tune. The default config of its first available variant is the one to beat.

    dims: the names of a shape's parts.
    make_inputs: `make_inputs(shape, device, seed)` returns a tuple, with other values for another seed.
    reference: `reference(*inputs)` returns the right output: tensors and scalars, alone or in tuples, lists and dicts.
        NaN marks elements that may hold anything.
    mutates: the arguments that a call writes, by position or by the name of the reference's parameter. They are
        restored before each call, and compared after it with what the reference leaves in them.
    scratch: arguments that a call may write, which are restored but never compared.
    tolerance: the largest relative error of an output row. The default, None, suits the output's dtype. For one each,
        give a list (what is returned, then what is mutated) or a dict by position or name. Indices are always exact.
    compare: `compare(output, expected)` or `compare(output, expected, *inputs)` says whether the output is right, in
        place of the tolerance. It returns a bool, or asserts.
    accept: `accept(output, expected)` is an extra test on ordinary inputs, against the task's own reference.
    repeatable: True if a config must give the same bits whenever it is called on the same inputs.
    has_fixed_inputs: True if `make_inputs` ignores its seed, which saves finding that out.
    check_inputs: more functions like `make_inputs`, whose inputs are checked but never timed.
    validate: `validate(shape)` raises ValueError for a shape that the task can't take.
    footprint: `footprint(shape)` is roughly the bytes that tuning needs, so that too large a shape is refused.
    shape_sets: lists of shapes by name, for `--shapes NAME`.
    optional_dims: trailing dims that a lookup may omit, with the value assumed where nothing is tuned.
    baseline: `baseline(*inputs)` is what one would run without these kernels. It is timed, never checked or served.
    work: `work(shape, variant_name)` returns the least Work that one call must do, for the report.
    """

    name: str
    dims: Sequence[str]
    make_inputs: MakeInputs
    reference: Callable[..., Any]
    variants: Sequence[Variant]
    _: KW_ONLY
    mutates: Arguments = ()
    scratch: Arguments = ()
    tolerance: Tolerance = None
    compare: Callable[..., Any] | None = None
    accept: Callable[[Any, Any], Any] | None = None
    repeatable: bool | None = None
    has_fixed_inputs: bool = False
    check_inputs: Sequence[MakeInputs] = ()
    validate: Callable[[Shape], None] | None = None
    footprint: Callable[[Shape], int] | None = None
    shape_sets: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    optional_dims: Mapping[str, int] = field(default_factory=dict)
    baseline: Callable[..., Any] | None = None
    work: Callable[[Shape, str], Work] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.dims, str) or not self.dims or not all(str(dim).isidentifier() for dim in self.dims):
            raise InputError(f"the dims of task {self.name!r} must be a tuple of names, such as ('n',)")
        names = [variant.name for variant in self.variants]
        if not names or not all(names) or len(set(names)) != len(names):
            raise InputError(f"task {self.name!r} needs at least one variant, each with its own name")
        _require_check_options(self, f"task {self.name!r}")
        for option in ("mutates", "scratch"):
            object.__setattr__(self, option, self._as_arguments(option, getattr(self, option)))

    def _as_arguments(self, option: str, given: Any) -> Arguments:
        if isinstance(given, set | frozenset):
            given = sorted(given, key=str)
        arguments = tuple(given) if isinstance(given, list | tuple | range) else () if given is None else (given,)
        if not all(type(argument) in (int, str) for argument in arguments):
            raise InputError(f"`{option}` of task {self.name!r} takes positions or names of arguments, not {given!r}")
        for name in arguments:
            if isinstance(name, str) and name not in self.argument_names:
                raise InputError(
                    f"`{option}` of task {self.name!r} names {name!r}, but the reference's parameters are "
                    f"({', '.join(self.argument_names)}); a position, from 0, works too"
                )
        return arguments

    @cached_property
    def argument_names(self) -> tuple[str, ...]:
        try:
            parameters = inspect.signature(self.reference).parameters.values()
        except (TypeError, ValueError):  # a built-in function has no signature
            return ()
        return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)

    def positions(self, arguments: Arguments, count: int) -> list[int]:
        """Where `mutates` or `scratch` lie among `count` inputs."""
        found = [self.argument_names.index(each) if isinstance(each, str) else each for each in arguments]
        for argument, position in zip(arguments, found, strict=True):
            if not -count <= position < count:
                raise InputError(f"task {self.name} writes argument {argument!r}, but has only {count} input(s)")
        return list(dict.fromkeys(position % count for position in found))

    def shape(self, given: Any) -> Shape:
        shape = parse_shape(given, self.dims)
        try:
            if self.validate:
                self.validate(shape)
        except ValueError as error:
            raise InputError(f"shape {shape} does not suit task {self.name}: {error}") from error
        return shape

    def find_variant(self, name: str) -> Variant | None:
        return next((variant for variant in self.variants if variant.name == name), None)

    def variant(self, name: str) -> Variant:
        if variant := self.find_variant(name):
            return variant
        names = ", ".join(variant.name for variant in self.variants)
        raise InputError(f"task {self.name} has no variant {name!r}; it has {names}")


def _is_tolerance(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_tolerance, value.values() if isinstance(value, Mapping) else value))
    return value is None or (hasattr(value, "__float__") and value >= 0)


def _require_check_options(owner: Task | Variant, label: str) -> None:
    if not _is_tolerance(owner.tolerance):
        raise InputError(
            f"the tolerance of {label} must be a number from 0 up, or a list or dict of them, not {owner.tolerance!r}"
        )
    if owner.compare is not None and not callable(owner.compare):
        raise InputError(f"`compare` of {label} must be a function of (output, expected)")


def is_wanted(is_lossy: bool, is_opt_in: bool, named: bool, lossy: bool | None) -> bool:
    """The one rule for which variants a run, a lookup or an export considers."""
    if is_lossy and lossy is not None:
        return lossy
    return named or not is_opt_in
