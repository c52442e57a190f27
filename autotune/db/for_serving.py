"""The part of a store that decides what is served, which `db dump --winners` writes."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from autotune.db.codec import Contents, Row, spelt_out
from autotune.db.tables import SERIES_OF, SPELT_OUT
from autotune.records import Origin, Shape, Status, encode_config
from autotune.tasks.load import BUILT_IN, load_task
from autotune.tasks.source import Source
from autotune.tasks.triton_kernel import family_of

_LONGEST_REASON = 200  # as in a refusal
_ROUND = 16  # a multiple of it is no awkward size


def _family(device: str) -> str:
    """A model's key is its family's, a hyphen and a word."""
    return "-".join(device.split("-")[:2])


def narrowed(contents: Contents, tasks: Collection[str], family: str | None) -> Contents:
    """Serving also reads a sister model's results, and those of the kernels that were made of the same function."""
    wanted = set(map(family_of, tasks))

    def is_wanted(row: Row) -> bool:
        row = spelt_out(row)
        return (not tasks or family_of(row["task"]) in wanted) and family in (None, _family(row["device"]))

    return {table: list(filter(is_wanted, rows)) for table, rows in contents.items()} if tasks or family else contents


def for_serving(contents: Contents) -> Contents:
    """The winners and ranges, the verdicts that bar a config or lift a bar, and the passes on which one is lent."""
    trials = [row for row in contents["trials"] if row["origin"] != Origin.IMPORTED]
    failed = {judged(row) for row in trials if row["status"] != Status.OK}
    vouching = set(map(id, _vouching(contents["winners"] + contents["ranges"], trials)))
    return {table: [] for table in SPELT_OUT} | {
        "trials": [_verdict(row) for row in trials if judged(row) in failed or id(row) in vouching],
        "winners": list(map(_without_own_path, contents["winners"])),
        "ranges": list(map(_without_own_path, contents["ranges"])),
    }


def judged(row: Row) -> tuple[str, ...]:
    """Which verdicts are weighed against each other. Which of them stands depends on the reader's machine and code."""
    return row["task"], _family(row["device"]), row["shape"], row["variant"], row["config"]


def _verdict(trial: Row) -> Row:
    reason = trial["error"].partition("\n")[0][:_LONGEST_REASON]
    return trial | {"samples_us": "[]", "error": reason, "compile_s": 0.0}


def _evidence(winner: Row) -> dict[str, Any]:
    return json.loads(winner["evidence"] or "{}")


def _without_own_path(winner: Row) -> Row:
    """A program is served by the digest of a captured kernel. Only an export, with no program, looks at its file."""
    if not (file := (evidence := _evidence(winner)).get("file")) or not Path(file).is_absolute():
        return winner
    within = Path(file).relative_to(Path.cwd()) if Path(file).is_relative_to(Path.cwd()) else ""
    return winner | {"evidence": encode_config(evidence | {"file": str(within)}), "defined_in": ""}


def _code(row: Row) -> tuple[Any, ...]:
    return row["task"], _family(row["device"]), row["variant"], Source.parse(row["source"]).of_trials


@cache
def _is_built_in(task: str, variant: str) -> bool:
    return task in BUILT_IN and load_task(task).find_variant(variant) is not None


def _vouching(winners: Iterable[Row], trials: Iterable[Row]) -> Iterator[Row]:
    """The passes of each winner's config that may let it serve another shape than its own."""
    tried: dict[Any, dict[Any, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))  # by code, series and config
    for row in trials:
        if row["origin"] == Origin.MEASURED:
            tried[_code(row)][SERIES_OF(row)][row["config"]] = row
    lenders: dict[Any, dict[str, list[Row]]] = defaultdict(dict)  # by code and config
    for row in winners:  # a built-in kernel is lent without them, and a function's config never
        if not (_is_built_in(row["task"], row["variant"]) or "lookups" in _evidence(row)):
            lenders[_code(row)].setdefault(row["config"], []).append(row)
    for code, configs in lenders.items():
        searched = _surely_searched(tried[code].values())
        alike: dict[str, list[Row]] = defaultdict(list)
        for row in (row for series in tried[code].values() for row in series.values() if row["status"] == Status.OK):
            alike[_part(row["config"], searched)].append(row)
        for config, won in configs.items():
            # In a series that has the very config, no other differs from it only in derived parameters.
            near = alike[_part(config, searched)]
            passes = [row for row in near if tried[code][SERIES_OF(row)].get(config, row) is row]
            if all("file" in _evidence(row) for row in won):
                yield from _in_pairs(passes)
            elif len({row["shape"] for row in (*won, *passes)}) > 1:
                yield from passes


def _part(config: str, names: Iterable[str]) -> str:
    values = json.loads(config)
    return encode_config({name: values.get(name) for name in names})


def _surely_searched(every_series: Iterable[Iterable[str]]) -> set[str]:
    """The store does not say which parameters are derived. One in which alone two configs of a shape differ is not."""
    found: set[str] = set()
    for series in every_series:
        configs = list(map(json.loads, series))
        for name in {name for config in configs for name in config} - found:
            if len({encode_config(config | {name: None}) for config in configs}) < len(configs):
                found.add(name)
    return found


def _in_pairs(passes: Sequence[Row]) -> Iterator[Row]:
    """A captured kernel's winner is lent only between two keys that differ in nothing but awkward sizes."""
    lines: dict[str, list[Row]] = defaultdict(list)
    for row in passes:
        shape = Shape.from_key(row["shape"])
        lines[
            Shape({dim: 1 if type(size) is int and size % _ROUND else size for dim, size in shape.items()}).key
        ].append(row)
    return (row for rows in lines.values() if len({row["shape"] for row in rows}) > 1 for row in rows)
