"""`Table`, which describes a dict or constant of configs in a submission, for import, tuning and export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from autotune.records import Config, Shape
from autotune.spaces.space import Space, is_storable


@dataclass(frozen=True, eq=False)
class Table:
    """A module-level name in a submission that holds configs.

    fields: the names of a tuple's parts, or one name for rows that are single values. None for rows that are dicts.
    space: the values to search, what is legal, and the derived fields. Without it, values are guessed from the rows.
    key: the dims of a row's key. By default all of them; () for a constant, which serves every shape.
    feeds: the built-in variant that is this table's kernel. Its timed configs may be exported into the table.
    like: a built-in variant with similar parameters. Rows are imported as its configs, but never the reverse.
    rename, fixed: that variant's names for the fields, and the values that the file fixes for its other parameters.
    convert: `convert(config, shape)` has the last word on import, and returns the variant and its config.
    sound: `sound(row, shape)` says whether a row's derived fields are safe. By default they must be as computed.
    flags: for a boolean parameter, the set of shapes in the file that turns it on.
    seeds: a table of lists of rows, which only start the search.
    applies: `applies(shape)` is false where the file ignores this table.
    chain: tables that are looked up in this order, so that a shape's row picks its kernel.
    """

    name: str
    fields: Sequence[str] | str | None = None
    space: Space | None = None
    _: KW_ONLY
    task: str | None = None
    key: Sequence[str] | None = None
    feeds: str | None = None
    like: str | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    fixed: Config = field(default_factory=dict)
    convert: Callable[[dict[str, Any], Shape], tuple[str, Config]] | None = None
    sound: Callable[[Config, Shape], bool] | None = None
    flags: Mapping[str, str] = field(default_factory=dict)
    seeds: str | None = None
    applies: Callable[[Shape], bool] = lambda shape: True
    chain: Sequence[str] = ()

    def key_of(self, shape: Shape) -> tuple[Any, ...]:
        return tuple(shape[dim] for dim in (shape if self.key is None else self.key))

    def from_row(self, row: Any) -> dict[str, Any]:
        if self.fields is None:
            if not isinstance(row, dict) or not all(isinstance(name, str) for name in row):
                raise ValueError("it must be a dict with names as keys")
            config = dict(row)
        elif isinstance(self.fields, str):
            config = {self.fields: row}
        elif isinstance(row, tuple | list) and len(row) == len(self.fields):
            config = dict(zip(self.fields, row, strict=True))
        else:
            raise ValueError(f"it must be a tuple of {len(self.fields)}: ({', '.join(self.fields)})")
        for name, value in config.items():
            if not is_storable(value):
                raise ValueError(f"{name} is {value!r}, but must be a number, a word, a boolean or None")
        return config

    def to_row(self, config: Config) -> Any:
        if self.fields is None:
            return {name: value for name, value in config.items() if name not in self.flags}
        return config[self.fields] if isinstance(self.fields, str) else tuple(config[name] for name in self.fields)

    def check(self, config: Config, shape: Shape) -> None:
        """Raise ValueError for a row that its kernel can't run correctly."""
        if self.space is None:
            return
        known = self.space.params.keys() | self.space.derived.keys()
        if wrong := sorted(config.keys() - known) or sorted(self.space.params.keys() - config.keys()):
            raise ValueError(f"{wrong[0]} is {'unknown' if wrong[0] in config else 'missing'}")
        for name, values in self.space.params.items():
            if all(type(value) is int for value in values) and type(config[name]) is not int:
                raise ValueError(f"{name} must be a whole number, not {config[name]!r}")
        fitted = self.space.fit(config, shape)
        if fitted is None:
            raise ValueError(f"its kernel can't run these values on shape {shape}")
        if not (self.sound(config, shape) if self.sound else config.items() <= fitted.items()):
            right = ", ".join(f"{name}={fitted[name]}" for name in self.space.derived if fitted[name] != config[name])
            raise ValueError(f"its derived fields are wrong for shape {shape}: they should be {right}")

    def as_built_in(self, config: Config, shape: Shape) -> tuple[str, Config] | None:
        variant = self.feeds or self.like
        if variant is None:
            return None
        converted = {**self.fixed, **{self.rename.get(name, name): value for name, value in config.items()}}
        return self.convert(converted, shape) if self.convert else (variant, converted)

    def from_built_in(self, config: Config) -> dict[str, Any] | None:
        """None where the file fixes a parameter at another value, so that no row could say this config."""
        if not self.fixed.items() <= config.items():
            return None
        back = {theirs: ours for ours, theirs in self.rename.items()}
        return {back.get(name, name): value for name, value in config.items() if name not in self.fixed}
