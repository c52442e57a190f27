"""Makes a submission a `Variant` that the tuner can search: its space, its seeds, and how a config is run."""

import ast
import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.formats.table import Table
from autotune.launches.launch import Launch
from autotune.leaderboard.boards import board_of, problem_of
from autotune.leaderboard.harness import aiter_view, load_custom_kernel, scratch_for
from autotune.leaderboard.listing import require_parameters
from autotune.leaderboard.literals import ASSEMBLY_KERNEL
from autotune.leaderboard.opening import Opened
from autotune.leaderboard.parameters import (
    ASSEMBLY,
    GRANULARITY,
    SPLIT,
    TILE,
    Parameter,
    Use,
    built_in_of,
    kind_of,
)
from autotune.leaderboard.request import Request
from autotune.leaderboard.submission import TABLE, Submission
from autotune.records import Config, Shape
from autotune.spaces.aiter_gemm import why_tile_is_wrong
from autotune.spaces.launch import next_power_of_two
from autotune.spaces.space import Space
from autotune.tasks.load import RECIPES
from autotune.tasks.task import Task, Variant

_LEAST_USEFUL_TILE = 16
_MOST_SPLITS = 64
_NEIGHBOURS = 2
_STEPS_FROM_OWN = 4


def _letter(name: str) -> str:
    """The dim that a tile is named for: m, n, k, or none."""
    found = re.search(r"(?:_|(?:^|_)bs?)([mnk])$", name.lower())
    return found[1] if found else ""


class ValueRules:
    """Which values of an undescribed parameter are safe to try. Without a GPU, a wrong one wastes a submission."""

    def __init__(self, submission: Submission) -> None:
        self._submission, self._base = submission, submission.findings.base
        self._parameters = submission.findings.parameters
        board = board_of(submission.task.name)
        self._tiled_dims = board.tiled_dims if board else ()
        # A search asks about tens of thousands of configs.
        self._uses_at, self._launch_at = cache(self._find_uses), cache(self._find_launch)
        self.derived = {each.share: key for key, each in self._parameters.items() if each.share}

    def values(self, key: str, shape: Shape, start: Any) -> list[Any]:
        """The values worth trying for a parameter, each as far as it can be judged alone."""
        parameter = self._parameters[key]
        if listed_by_file := self._submission.findings.lists.get((shape, key)):
            return list(listed_by_file)
        if parameter.kind is None or (kind_of(parameter.name, start) is not parameter.kind and not parameter.is_count):
            return []
        is_literal = key in self._submission.literals
        if is_literal:  # every shape that shares it must have the same values
            shape = next(iter(parameter.uses))
        if parameter.share:
            return [count for count in range(1, _MOST_SPLITS + 1) if self._share(parameter.share, shape, count)]
        spaces = (self._space_of(launch, shape) for launch in self._launches(parameter, shape))
        built_in = next((space for space in spaces if space), None)
        names = [name for _, name in parameter.uses[shape].arguments] if shape in parameter.uses else []
        if built_in and (listed := next((built_in.params[name] for name in names if name in built_in.params), None)):
            return list(listed)
        others = [] if is_literal else [use.start for use in parameter.uses.values()]
        values = [*parameter.kind.values(start, shape), *others]
        if parameter.kind is not TILE:
            return values
        return [
            value for value in values if self._tile_fits(parameter, [*parameter.uses] if is_literal else [shape], value)
        ]

    def _share(self, key: str, shape: Shape, splits: Any) -> int | None:
        """What each of so many splits must cover, for all to cover as much as before. It must be whole tiles still."""
        share, count = self._parameters[key], self._parameters[self.derived[key]]
        old = share.uses[shape].start
        if type(splits) is not int or splits < 1 or old * count.uses[shape].start % splits:
            return None
        new = old * count.uses[shape].start // splits
        values = (launch.values.items() for launch in self._launches(share, shape))
        tiles = (v for items in values for name, v in items if kind_of(name, v) is TILE and name != share.name)
        is_whole = all(old % tile or not new % tile for tile in tiles)
        return new if is_whole and (share.kind is not TILE or new == next_power_of_two(new)) else None

    def with_derived(self, config: Config, shape: Shape) -> dict[str, Any] | None:
        """None if a count of splits does not divide what they cover."""
        keys = (key for key, count in self.derived.items() if count in config and shape in self._parameters[key].uses)
        derived = {key: self._share(key, shape, config[self.derived[key]]) for key in keys}
        return {**config, **derived} if all(derived.values()) else None

    def _launches(self, parameter: Parameter, shape: Shape) -> Iterator[Launch]:
        if shape in parameter.uses:
            yield from (self._base[shape].launches[index] for index, _ in parameter.uses[shape].arguments)

    def _find_launch(self, index: int, shape: Shape) -> tuple[Config, Space | None]:
        launch = self._base[shape].launches[index]
        return launch.values, self._space_of(launch, shape)

    def _space_of(self, launch: Launch, shape: Shape) -> Space | None:
        """aiter's own rules, where they agree that what the file launches is legal."""
        variant = self._submission.task.find_variant(built_in_of(launch) or "")
        space = variant.space if variant and isinstance(variant.space, Space) else None
        if space is None or not space.params.keys() <= launch.values.keys():
            return None
        return space if space.fit({name: launch.values[name] for name in space.params}, shape) else None

    def _tile_fits(self, parameter: Parameter, shapes: list[Shape], value: int) -> bool:
        """A kernel may have no masks, so a size that the tile has always divided must stay divided."""
        sizes = self._sizes_cut_by(parameter)
        for size in sizes:
            always_divided = all(size(shape) % use.start == 0 for shape, use in parameter.uses.items())
            if always_divided and any(size(shape) % value for shape in shapes):
                return False
        largest = max((size(shape) for size in sizes for shape in shapes), default=value)
        return value <= max(_LEAST_USEFUL_TILE, next_power_of_two(largest))

    def _sizes_cut_by(self, parameter: Parameter) -> list[Callable[[Shape], int]]:
        letter = _letter(parameter.name)

        def named_size(shape: Shape) -> int:
            """A quantiser's N is the GEMM's K. A K may be given in bytes, so there the shape is believed."""
            passed = (launch.values.get(letter.upper()) for launch in self._launches(parameter, shape))
            return next((size for size in passed if type(size) is int and letter != "k"), shape[letter])

        if letter in self._tiled_dims:
            return [named_size]
        return [lambda shape, dim=dim: shape[dim] for dim in self._tiled_dims]  # type: ignore[misc]

    def allow(self, config: Config, shape: Shape) -> bool:
        """Whether the values suit each other, for this shape and for every other that shares one of them."""
        uses = self._uses_at(shape)
        changed = {key: value for key, value in config.items() if key in uses and value != uses[key].start}
        shared = {key: value for key, value in changed.items() if key in self._submission.literals}
        if not changed or shape not in self._base:
            return True
        others = {other for key in shared for other in self._parameters[key].uses} - {shape}
        return self._allow_for(changed, shape, True) and all(self._allow_for(shared, other, False) for other in others)

    def _find_uses(self, shape: Shape) -> dict[str, Use]:
        """With only the arguments that are of the parameter's own kind."""
        uses = {}
        for key, each in self._parameters.items():
            if use := each.uses.get(shape):
                uses[key] = Use(use.start, [at for at in use.arguments if kind_of(at[1], use.start) is each.kind])
        return uses

    def _allow_for(self, config: Config, shape: Shape, is_tuned: bool) -> bool:
        changes: dict[int, dict[str, Any]] = defaultdict(dict)
        uses = self._uses_at(shape)
        for key, value in config.items():
            for index, name in uses[key].arguments if key in uses else ():
                changes[index][name] = value
        return all(self._launch_allows(index, new, shape, is_tuned) for index, new in changes.items())

    def _launch_allows(self, index: int, changes: Mapping[str, Any], shape: Shape, is_tuned: bool) -> bool:
        old, space = self._launch_at(index, shape)
        new = {**old, **changes}
        if space:
            was, config = ({name: values[name] for name in space.params} for values in (old, new))
            if space.fit(config, shape) is None or not is_tuned:
                return space.fit(config, shape) is not None
            runs = space.what_runs(config, shape)
            is_kept = all(
                runs[name] == value for name, value in config.items() if name in changes or name != "GROUP_SIZE_M"
            )
            return is_kept and bool(space.canonical(config, shape) or not space.canonical(was, shape))
        if tile := ASSEMBLY_KERNEL.fullmatch(str(changes.get("kernelName"))):
            return not why_tile_is_wrong(tile[1], shape)
        if any(
            kind_of(name, value) is GRANULARITY and value < new.get("page_size", 1) for name, value in changes.items()
        ):
            return False
        summed = shape[self._tiled_dims[-1]] if self._tiled_dims else 0
        return bool(summed % self._step(old)) or not summed % self._step(new)

    def _step(self, values: Mapping[str, Any]) -> int:
        """How much of the summed dim one step of all the splits covers."""
        others = set(self._tiled_dims[:-1])
        splits = [value for name, value in values.items() if kind_of(name, value) is SPLIT]
        tiles = [
            value for name, value in values.items() if kind_of(name, value) is TILE and _letter(name) not in others
        ]
        return math.prod([*splits[:1], *tiles[:1]]) if splits else 1


def _in_order(values: list[Any]) -> list[Any]:
    distinct = list({repr(value): value for value in values}.values())
    return sorted(distinct) if all(type(value) in (int, float) for value in values) else distinct


class SubmissionSpace(Space):
    """The search space of a submission: its tables' spaces, joined with the values for its literals.

    A config has the fields of one table only. The file's own config is always legal, and is the default.
    `--param` widens a described field, and replaces the guesses for anything else. `--table` holds the rest still.
    """

    def __init__(self, submission: Submission, request: Request) -> None:
        self._submission, self._rules = submission, ValueRules(submission)
        self._given, self._chosen = request.param_values(), request.table_names
        self._params, self._searched_at = cache(self._find_params), cache(self._find_searched)
        self.searched = [table for table in submission.keyed if table.name in (self._chosen or [table.name])]
        if len(self.searched) > 1 and not all(table.chain for table in self.searched):
            names = ", ".join(table.name for table in self.searched)
            raise InputError(f"{submission.path} has several tables; choose one with --table: {names}")
        parameters = submission.findings.parameters
        shown = sorted({*submission.fields, *map(submission.display_name, parameters)})
        spelled = (
            submission.spellings(each, each.name) for key, each in submission.literals.items() if key in parameters
        )
        known = [
            *shown,
            *parameters,
            *(name for names in spelled for name in names),
            *(each.told for each in parameters.values()),
        ]
        if unknown := [name for name in self._given if name not in known]:
            raise InputError(
                f"--param {unknown[0]} is neither a literal of {submission.path} that a launch reads "
                f"nor a searched field; those are {', '.join(shown) or 'none'}"
            )
        params: dict[str, list[Any]] = {}
        shapes = [*submission.timed_shapes, *(shape for each in parameters.values() for shape in each.uses)]
        for shape in dict.fromkeys([*shapes, *submission.findings.own]):
            for name, values in self._params(shape).items():
                params[name] = _in_order([*params.get(name, ()), *values])
        super().__init__(params)

    def for_shape(self, shape: Shape) -> Space:
        space = copy.copy(self)
        space.params = Space(self._params(shape)).params
        return space

    def _find_searched(self, shape: Shape) -> list[Table]:
        is_closed = shape in self._submission.findings.closed
        return [table for table in self.searched if self._submission.reads(table, shape) and not is_closed]

    def _find_params(self, shape: Shape) -> dict[str, list[Any]]:
        submission, searched = self._submission, self._searched_at(shape)
        params = {TABLE: [table.name for table in searched]} if searched and len(submission.keyed) > 1 else {}
        for table in [*searched, *submission.constants]:
            for name, values in self._table_params(table, shape).items():
                params[name] = _in_order([*params.get(name, ()), *values])
        for label in submission.labels_used_by(shape):
            literal = submission.literals[label]
            names = submission.spellings(literal, literal.name)[::-1]
            params[label] = self._values(label, literal.owner, shape, literal.value, names)
        rules, uses = self._rules, submission.findings.parameters
        return {key: each for key, each in params.items() if key not in rules.derived or shape not in uses[key].uses}

    def _table_params(self, table: Table, shape: Shape) -> dict[str, list[Any]]:
        rows = [row.config for row in self._submission.rows_near(shape, [table])]
        if table.space is None:
            return {name: self._values(name, table.name, shape, start) for name, start in (rows or [{}])[0].items()}
        params = {
            name: [*values, *self._given.get(name, ()), *(row[name] for row in rows)]
            for name, values in table.space.params.items()
        }
        if not table.key and self._chosen and table.name not in self._chosen:
            params |= {name: [rows[0][name]] for name in params if name not in self._given}
        return params | {flag: [False] for flag, name in table.flags.items() if name not in self._submission.sets}

    def _values(self, key: str, owner: str | None, shape: Shape, start: Any, names: Sequence[str] = ()) -> list[Any]:
        parameter = self._submission.findings.parameters.get(key)
        spellings = (parameter and parameter.told, key, self._submission.display_name(key), *names)
        if told := next((each for each in spellings if each in self._given), None):
            return _in_order([start, *self._given[told]])
        is_held = self._chosen and owner not in self._chosen
        if parameter is None or is_held or not (parameter.everywhere or shape in parameter.uses):
            return [start]
        return _in_order([start, *self._rules.values(key, shape, start)])

    def default_config(self, shape: Shape) -> dict[str, Any]:
        return self._submission.current(shape, self.searched)

    def fit(self, config: Config, shape: Shape) -> dict[str, Any] | None:
        return dict(config) if config == self.default_config(shape) else self._through("fit", config, shape)

    def canonical(self, config: Config, shape: Shape) -> dict[str, Any] | None:
        submission = self._submission
        if not self._searched_at(shape):  # the row stays
            own = self.default_config(shape)
            config = submission.config_of(shape, submission.table_of(own), submission.row_part(own), config)
        return self._through("canonical", config, shape)

    def _through(self, method: str, asked: Config, shape: Shape) -> dict[str, Any] | None:
        if (config := self._rules.with_derived(asked, shape)) is None:
            return None
        submission, chosen = self._submission, self._submission.table_of(config)
        if not submission.keyed and any("." in key for key in submission.row_part(config)):
            return None  # it needs an added table, which this copy of the file does not have
        parts = {label: config[label] for label in submission.labels_used_by(shape) if label in config}
        for table in filter(None, [chosen, *submission.constants]):
            names: Sequence[str] = list(table.space.params) if table.space else self._fields(table, config)
            if not set(names) <= config.keys():
                return None
            part = {name: config[name] for name in names}
            if table.space and (part := getattr(table.space, method)(part, shape)) is None:
                return None
            parts |= part
        whole = submission.config_of(shape, chosen, submission.row_part(parts), parts)
        return whole if self._rules.allow(whole, shape) else None

    def _fields(self, table: Table, config: Config) -> list[str]:
        """Rows that are dicts need not all have the same keys."""
        return [name for name in self._submission.fields_of(table) if table.fields or name in config]

    def what_runs(self, config: Config, shape: Shape) -> Config:
        submission, table = self._submission, self._submission.table_of(config)
        if table and not submission.reads(table, shape):
            return submission.config_of(shape, None, {}, config)
        return (
            {**config, **table.space.what_runs(submission.row_part(config), shape)} if table and table.space else config
        )

    def near_own(self, shape: Shape) -> list[Config]:
        """The file's config with a likely assembly kernel, or with one size halved or doubled."""
        own, params = self.default_config(shape), self._params(shape)
        if not self._submission.row_part(own):
            own = {**self._submission.findings.starts.get(shape, {}), **own}
        kinds = {key: each.kind for key, each in self._submission.findings.parameters.items() if key in own}
        return [
            self._rules.with_derived({**own, key: value}, shape) or own
            for kind, count in ((ASSEMBLY, 4), (SPLIT, 2), (TILE, 2))
            for key in (key for key in kinds if kinds[key] is kind and (kind is ASSEMBLY or own[key]))
            for value in kind.values(own[key], shape)[:count]
            if value != own[key] and value in params.get(key, ())
        ]


def submission_task(opened: Opened) -> Task:
    """The file's task, with the file as its only variant."""
    require_parameters(opened.submission)
    scratch = scratch_for(opened.submission.document, opened.submission.task)
    task = _as_task(opened, scratch)
    RECIPES[task] = partial(_rebuild, opened.recipe(), scratch)
    return task


def _rebuild(reopen: Callable[[], Opened], scratch: Path | None) -> Task:
    if scratch:
        aiter_view(scratch)  # before anything in this worker imports the user's aiter
    return _as_task(reopen(), scratch)


def _as_task(opened: Opened, scratch: Path | None) -> Task:
    submission, task = opened.submission, opened.submission.task
    space, board = SubmissionSpace(submission, opened.request), board_of(task.name)
    formats = _formats_read(submission)
    narrow = [limit for form, limit in board.format_tolerances.items() if form in formats] if board else []
    watched = submission.findings.base.values()
    launches_triton = any(launch.loops_by is not None for s in watched for launch in s.launches)
    variant = Variant(
        opened.variant,
        space=space,
        prepare=partial(_prepare, submission, scratch),
        seeds=partial(_seeds, submission, space),
        tolerance=max(narrow, default=None),
        lossy=bool(narrow),
        opt_in=True,
        precompile=launches_triton if watched else "triton" in submission.document.code,
        source=submission.fingerprint,
        note=str(submission.path.resolve()),
        file=str(submission.path.resolve()),
    )
    checks = [make for make in task.check_inputs if not board or getattr(make, "name", "") not in board.unused_checks]
    return replace(task, variants=[variant], check_inputs=checks)


def _formats_read(submission: Submission) -> set[str]:
    """The formats of an input that the file is seen to read or, if it was not watched, looks up by name."""
    if watched := submission.findings.own.values():
        return {form for seen in watched for form in seen.formats}
    subscripts = (node.slice for node in ast.walk(submission.document.tree) if isinstance(node, ast.Subscript))
    return {str(key.value) for key in subscripts if isinstance(key, ast.Constant)}


def _prepare(
    submission: Submission, scratch: Path | None, shape: Shape, device: Any, config: Config
) -> Callable[..., Any]:
    is_own = config == submission.current(shape)  # then the rows that an earlier table shadows stay as well
    replacements = {} if is_own else submission.replacements(submission.edits(config, shape))
    if getattr(device, "type", None) == "meta":
        from autotune.leaderboard.watcher import to_be_compiled

        return to_be_compiled(submission.document, replacements, scratch, submission.task.name, shape)
    problem = problem_of(submission.task)
    custom_kernel = load_custom_kernel(submission.document, replacements, scratch, problem)
    return custom_kernel if problem else lambda *inputs: custom_kernel(inputs)


def _seeds(submission: Submission, space: SubmissionSpace, shape: Shape) -> list[Config]:
    """The rows for this shape and its neighbours, the seeds of the kernel that they feed, and small steps."""
    rows = submission.rows_near(shape, space.searched)
    own = sum(row.key == row.table.key_of(shape) for row in rows)
    from_rows = [submission.config_of(shape, row.table, row.config) for row in rows[: own + _NEIGHBOURS]]
    for table in space.searched:
        fed = submission.task.find_variant(table.feeds or "")
        its_rows = map(table.from_built_in, fed.seeds(shape) if fed and fed.seeds else ())
        from_rows += [submission.config_of(shape, table, row) for row in its_rows if row]
    steps = [config for config in space.near_own(shape) if space.fit(config, shape)]
    return [*from_rows, *steps[:_STEPS_FROM_OWN]]
