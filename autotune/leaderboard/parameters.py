"""A submission's tunable parameters: their kinds, the values worth trying, and what changing one does to launches."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any

from autotune.kernels.aiter_names import asm_symbol
from autotune.launches.launch import EXTENSION, Launch
from autotune.leaderboard.literals import ASSEMBLY_KERNEL
from autotune.records import Config, Shape
from autotune.spaces.aiter_files import FAMILIES
from autotune.spaces.aiter_gemm import tiles_by_prior

ONLY_ONCE = "It launches kernels in its first call alone, and only later calls are tuned."
_ASSEMBLY_TILES = 8
# These say what is computed, however much they look like a tile: a quantiser's block, a head's width, a page.
_MEANING = re.compile(
    r"(quant|scale|mx|fp4)\w*(block|group)(_size)?$|"
    r"head|(?<!nonk)dim|page|pad|rope|lora|rank|stride|seq_?len|_d[a-z]{0,5}$|splitk_block",
    re.IGNORECASE,
)
_SHARE = re.compile(r"split|iter|step", re.IGNORECASE)
Argument = tuple[int, str]  # a launch's place in a call of `custom_kernel`, and the name of one of its values


@dataclass(frozen=True)
class Kind:
    """A sort of parameter, such as a tile size or a count of warps, recognised by a pattern in its name.

    values: `values(own, shape)` are those to try around the file's own, the likeliest first.
    """

    pattern: str
    values: Callable[[Any, Shape], Sequence[Any]]


def _listed(*values: Any) -> Callable[[Any, Shape], Sequence[Any]]:
    return lambda own, shape: values


def _around(least: int) -> Callable[[Any, Shape], Sequence[Any]]:
    def values(own: int, shape: Shape) -> list[int]:
        return [size for size in (own // 2, own * 2, own // 4, own * 4) if size >= max(1, min(own, least))]

    return values


TILE = Kind(r"block|tile|chunk|(^|_)bs?_?[mnk]$", _around(8))
SPLIT = Kind(r"split", _around(1))
COUNT = Kind(r"(?!)", _around(1))  # a number looked up by shape, whatever it is called
GRANULARITY = Kind(r"granularity", _listed(16, 32, 64, 128))
CACHE = Kind(r"cache_?mod", lambda own, shape: [".cg", own if own == "" else None])
ASSEMBLY = Kind(r"^kernelName$", lambda own, shape: [*map(asm_symbol, tiles_by_prior(shape)[:_ASSEMBLY_TILES])])
_WHOLE_NUMBERS = (
    Kind(r"warps", _listed(1, 2, 4, 8)),
    Kind(r"stages", _listed(1, 2, 3, 4)),
    Kind(r"waves_per_eu", _listed(0, 1, 2, 4)),
    Kind(r"nonkdim", _listed(16, 32)),
    Kind(r"group(_size)?_m$|^gs?m$", _listed(1, 2, 4, 8)),
    GRANULARITY,
    SPLIT,
    TILE,
)


def is_about_meaning(name: str) -> bool:
    return bool(_MEANING.search(name))


@lru_cache(maxsize=4096, typed=True)
def kind_of(name: str, value: Any) -> Kind | None:
    if isinstance(value, str) and ASSEMBLY_KERNEL.fullmatch(value):
        return ASSEMBLY
    kinds = (CACHE, ASSEMBLY) if isinstance(value, str | None) else _WHOLE_NUMBERS if type(value) is int else ()
    kind = next((kind for kind in kinds if re.search(kind.pattern, name, re.IGNORECASE)), None)
    is_no_size = kind in (TILE, SPLIT) and (value < 1 or "log2" in name)
    return None if is_no_size or is_about_meaning(name) or (kind is ASSEMBLY and value) else kind


def probe_values(value: Any, kind: Kind | None) -> list[Any]:
    """Other values that show where this one goes. A size may be clamped, or too large to change the grid."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        others = (
            (value * 4 or 2, value // 2 if value > 1 else 7, value // 16 or 1)
            if kind in (TILE, SPLIT, COUNT, None)
            else (value * 2 or 2,)
        )
        return [other for other in dict.fromkeys(others) if other and other != value]
    if kind is ASSEMBLY:
        return [asm_symbol("64x128" if "32x128" in (value or "") else "32x128")]
    return [None if value else ".cg"] if kind is CACHE or value == ".cg" else []


@dataclass(frozen=True)
class Use:
    """How one shape uses a parameter: the value that it starts from, and the kernel arguments that it becomes."""

    start: Any
    arguments: Sequence[Argument] = ()


@dataclass(frozen=True)
class Parameter:
    """A literal, or a field of an undescribed table, that is tuned.

    name: the one that tells its kind, which may be that of the argument that it becomes.
    is_count: it is a number looked up by shape, and its name tells nothing.
    everywhere: it was not seen to be read, so any shape may use it.
    tied: the labels of other literals, which must keep the same value.
    told: the name under which `--param` gives its values.
    share: for a count of splits, the key of what each split covers. That is derived, so that their product stays.
    """

    name: str
    uses: Mapping[Shape, Use]
    is_count: bool = False
    everywhere: bool = False
    tied: Sequence[str] = ()
    told: str | None = None
    share: str | None = None

    @property
    def kind(self) -> Kind | None:
        starts = (use.start for use in self.uses.values())
        return COUNT if self.is_count else next(filter(None, (kind_of(self.name, start) for start in starts)), None)


class NotTuned(Enum):
    """Why a literal or a field is left alone, in the words that the user is given."""

    UNREAD = "no launch reads it, or changes with it"
    UNKNOWN = "its name does not say which values would be right"
    FAILS = "the file fails with any other value"
    UNTOLD = "it changes a grid or a tensor's size, and no kernel is told"
    UNFOLLOWED = "neither the grid nor a loop of the kernel follows it, so another value may give a wrong result"
    LISTED = "it goes into a list of triton.autotune, whose configs are tried only as they are"
    REPEATED = "the same count of splits is written elsewhere too, for other shapes"
    RESTATED = "it is read only where a count of splits from elsewhere is 1"
    FIXED_SHARE = "what each split covers is set elsewhere, and can't be changed with it"


@dataclass(frozen=True)
class Seen:
    """What a submission does for one shape on the stand-in GPU, in its second call: the first may warm others up.

    steps: torch's operations, any pause, and the result.
    formats: of an input that comes in several formats, those that are read.
    caveats: ways in which a real GPU may make the file act otherwise.
    sizes: those of the inputs, by the expression of `data` that gives each.
    """

    launches: tuple[Launch, ...] = ()
    steps: tuple[str, ...] = ()
    error: str = ""
    formats: frozenset[str] = field(default=frozenset(), compare=False)
    caveats: frozenset[str] = field(default=frozenset(), compare=False)
    sizes: Mapping[str, int] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class FoundParameters:
    """What opening a submission found out. It is plain data, so that workers can be sent it.

    parameters: by their keys in a config.
    own: what each shape launches as the file is written. Empty if the file was not watched.
    base: the same, once each shape has a row in the file's table. Changes are measured against it.
    unread: pairs of a table and a shape whose row in it was seen to change nothing.
    closed: the shapes that get no new row, since what one of its fields should hold is unknown.
    passed_over: the literals and fields that look tunable and are not.
    becomes: for those, the name of the argument that each becomes.
    starts: for a table that was added to the file, the row that each shape's search starts from.
    lists: for a shape and a field of that table, the configs of `triton.autotune` that it may name.
    """

    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    own: Mapping[Shape, Seen] = field(default_factory=dict)
    base: Mapping[Shape, Seen] = field(default_factory=dict)
    unread: frozenset[tuple[str, Shape]] = frozenset()
    closed: frozenset[Shape] = frozenset()
    passed_over: Mapping[str, NotTuned] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    becomes: Mapping[str, str] = field(default_factory=dict)
    starts: Mapping[Shape, Config] = field(default_factory=dict)
    lists: Mapping[tuple[Shape, str], Sequence[str]] = field(default_factory=dict)


def shapes_text(shapes: Iterable[Shape]) -> str:
    *most, last = map(str, shapes)
    return f"{'; '.join(most)} and {last}" if most else last


def value_text(value: object) -> str:
    tile = ASSEMBLY_KERNEL.fullmatch(value) if isinstance(value, str) else None
    return tile[1] if tile else repr(value)


def paired(before: Seen, after: Seen) -> Iterator[tuple[int, Launch, Launch]]:
    """Each launch with its index, and the launch of the same kernel that takes its place in `after`, if any."""
    count = Counter[str]()
    for index, launch in enumerate(before.launches):
        same_kernel = [other for other in after.launches if other.kernel == launch.kernel]
        yield from ((index, launch, other) for other in same_kernel[count[launch.kernel] :][:1])
        count[launch.kernel] += 1


@dataclass
class Effect:
    """What changing one literal does to one shape's launches, gathered over a few other values.

    changes: anything differs. runs: the file ran with at least one of the values.
    recuts: there are more or fewer launches or operations, or an extension is built from other text.
    changes_list: `triton.autotune` has other configs to choose from.
    arguments: the kernel arguments that the value becomes.
    regridded: the launches whose grid changes with it.
    moved: the other whole numbers that change with it.
    """

    base: Seen
    kind: Kind | None = None  # by the literal's own name
    changes: bool = False
    runs: bool = False
    recuts: bool = False
    changes_launch: bool = False
    changes_list: bool = False
    arguments: dict[Argument, None] = field(default_factory=dict)
    regridded: set[int] = field(default_factory=set)
    moved: set[Argument] = field(default_factory=set)

    def add(self, old: Any, new: Any, seen: Seen) -> None:
        if seen.error:
            return
        self.runs, self.changes = True, self.changes or seen != self.base
        self.recuts |= len(seen.steps) != len(self.base.steps) or len(seen.launches) != len(self.base.launches)
        self.changes_launch |= seen.launches != self.base.launches
        for index, before, after in paired(self.base, seen):
            changed = {name: value for name, value in after.values.items() if value != before.values.get(name, value)}
            # It may arrive rounded. But a count that is computed from a tile is no tile, even if the two are equal.
            kinds = {name: kind_of(name, old) or (SPLIT if "split" in name.lower() else None) for name in changed}
            alike = (name for name in changed if not self.kind or kinds[name] in (None, self.kind))
            became = [name for name in alike if changed[name] == new or before.values[name] == old]
            self.recuts |= EXTENSION in changed
            self.changes_list |= before.allowed != after.allowed
            self.arguments |= dict.fromkeys((index, name) for name in became)
            self.regridded |= {index} if after.grid != before.grid else set()
            self.moved |= {(index, name) for name in changed.keys() - became if type(changed[name]) is int}

    def shares(self, splits: int, shape: Shape) -> Iterator[tuple[Argument, bool]]:
        """For a count of splits: the loop bounds that stay as it changes, though with it they just cover a size.

        Such a bound may be the steps or the length of each split. With each comes whether nothing else explains it.
        """
        sizes = {size // per_byte for size in shape.values() for per_byte in (1, 2)}
        for index in self.regridded if type(splits) is int else ():
            launch = self.base.launches[index]
            loops = {(index, name) for name in launch.loops_by or ()}
            is_told = bool(loops & self.arguments.keys())  # then the kernel may work the share out for itself
            for argument in sorted(loops - self.arguments.keys()) if not loops & self.moved else ():
                value = launch.values.get(name := argument[1])
                if type(value) is not int or value < 1 or not (_SHARE.search(name) or not is_told):
                    continue
                is_tile = kind_of(name, value) is TILE
                # The tile that a step covers may be written in the kernel.
                spans = [value] if is_tile else [value << power for power in range(13)]
                if any((splits - 1) * span < size <= splits * span for span in spans for size in sizes):
                    is_exact = splits > 1 and any(splits * span in sizes for span in spans)
                    yield argument, is_exact and not (is_told or is_tile or is_about_meaning(name))

    @property
    def is_use(self) -> bool:
        return self.changes or not self.runs

    def why_unsafe(self, kind: Kind | None) -> NotTuned | None:
        """A size that nothing follows is repeated elsewhere in the file, or is the size of the problem itself."""
        if self.changes_list:
            return NotTuned.LISTED
        if not self.runs:
            return NotTuned.FAILS
        if kind not in (TILE, SPLIT):
            return None
        if not (self.arguments or self.recuts) and (kind is TILE or self.changes_launch):
            return NotTuned.UNTOLD
        followed = self.regridded | {index for index, _ in self.moved}
        followed |= {index for index, launch in enumerate(self.base.launches) if built_in_of(launch)}
        launches = [(i, name, self.base.launches[i].loops_by) for i, name in self.arguments]
        fits = [loops is None or i in followed or (kind is TILE and name in loops) for i, name, loops in launches]
        # A count of splits also goes to the kernel that sums them, whose grid stays.
        if fits and not (all if kind is TILE else any)(fits):
            return NotTuned.UNFOLLOWED
        return None


def built_in_of(launch: Launch) -> str | None:
    """The name of the built-in variant that runs the same kernel of aiter's."""
    function = launch.kernel.strip("_").removesuffix("_kernel")
    return next((family.variant for family in FAMILIES if family.function == function), None)
