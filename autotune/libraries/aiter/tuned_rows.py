"""What the winners of captured calls make of the rows of aiter's files.

A row knows less than a call: not its op, its dtypes or its options, and for attention not even its size. So a row gets
only a config that was cleared for every call that is known to read it.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.core.devices import Device, resolve_device
from autotune.db.location import store_path
from autotune.db.task_results import results_of
from autotune.formats.format import Exporting
from autotune.libraries.aiter.places import package_around
from autotune.libraries.aiter.rows import FileRow, GemmRow, Row
from autotune.records import Config, Winner, encode_config
from autotune.serve.calls.evidence import CallEvidence
from autotune.serve.calls.form import SIZE, template_in
from autotune.serve.calls.lookups import VARIANT, prefix_of
from autotune.serve.calls.server import functions_in
from autotune.serve.failures import KnownFailures
from autotune.serve.staleness import is_outdated
from autotune.serve.winners import best_first
from autotune.tasks.definitions import has_definitions

_CLEAR_GAIN = 0.98


def tuned_rows(exporting: Exporting) -> dict[Row, Config] | None:
    """For each row that is to change, the parameters to set, also in its inner dicts. None if nothing is tuned."""
    device, groups = resolve_device(exporting.wanted["device"]), dict[tuple[Row, ...], list[Winner]]()
    for winner in _winners(exporting, device):
        if rows := tuple(map(_as_row, CallEvidence.of(winner).rows)):
            groups.setdefault(rows, []).append(winner)
    if not any(_is_asked_for(winner, exporting) for winners in groups.values() for winner in winners):
        return None
    wishes: dict[Row, list[Config | None]] = {}
    for rows, winners in groups.items():
        is_asked = any(_is_asked_for(winner, exporting) for winner in winners)
        config = _for_all(winners, rows[0], exporting, device) if is_asked else None
        for number, row in enumerate(rows):
            wishes.setdefault(row, []).append(config and _part(config, number, len(rows)))
    found = {row: first for row, (first, *others) in wishes.items() if first and all(each == first for each in others)}
    for name in sorted({row.file for row in found if isinstance(row, FileRow)}):
        exporting.warnings.append(f"The rows of {name} also serve sizes and options that no tuned program has used.")
    if others := sorted({row.arch for row in found if isinstance(row, GemmRow)} - {device.arch}):
        exporting.warnings.append(f"The files for {', '.join(others)} get configs that were measured on {device}.")
    return found


def _as_row(stored: Mapping[str, Any]) -> Row:
    values: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in stored.items()}
    return FileRow(**values) if "file" in values else GemmRow(**values)


def _is_asked_for(winner: Winner, exporting: Exporting) -> bool:
    function = winner.series.task
    is_named = exporting.task in (None, function, function.partition(":")[2], function.partition(":")[2].rstrip("_"))
    return is_named and exporting.wanted["variant"] in (None, VARIANT)


def _winners(exporting: Exporting, device: Device) -> Iterator[Winner]:
    """One for each shape, of the code that is there to read them."""
    store, package = store_path(exporting.wanted["db"]), exporting.output and package_around(exporting.output)
    for function in dict.fromkeys(name for name, _, _ in functions_in(store)):
        stored = [each for each in results_of(store, function)[0].at(device.family, None) if CallEvidence.of(each).rows]
        stored = [each for each in stored if exporting.wanted["timing"] in (None, each.series.timing)]
        newest = sorted({each.series.source: each for each in sorted(stored, key=_age)}.values(), key=_age)[::-1]
        if source := next((each.series.source for each in newest if _has_its_code(each, package)), None):
            ranked = best_first((each for each in stored if each.series.source == source), None, device)
            yield from {winner.series.shape: winner for winner in reversed(ranked)}.values()
        elif stored:
            exporting.warnings.append(f"{function} was tuned with other code than is there now, so it is left out.")


def _age(winner: Winner) -> float:
    return winner.created_at


def _has_its_code(winner: Winner, package: Path | None) -> bool:
    """In the checkout that is written to, unless that has only config files. Else where it was tuned."""
    if not (package and any(package.glob("ops/triton/*.py"))):
        return not is_outdated(winner, None)
    files = ((Path(*module.split(".")[1:]), names) for module, names in CallEvidence.of(winner).code.items())
    return all(
        any(has_definitions(package / each, names) for each in (f"{file}.py", file / "__init__.py"))
        for file, names in files
    )


def _for_all(winners: Sequence[Winner], row: Row, exporting: Exporting, device: Device) -> Config | None:
    """The config for calls that share their rows. None leaves the rows as they are."""
    evidence = list(map(CallEvidence.of, winners))
    won = {encode_config(w.config) for w, each in zip(winners, evidence, strict=True)} - {
        encode_config(each.own) for each in evidence
    }
    ratios = [{encode_config(config): ratio for config, ratio in each.cleared} for each in evidence]
    configs = {encode_config(config): config for config, _ in evidence[0].cleared}
    common = [text for text in configs if all(text in each for each in ratios)]
    gains = {text: statistics.geometric_mean(each[text] for each in ratios) for text in common}
    for text in sorted(common, key=lambda text: (won != {text}, gains[text])) if won else ():
        if (won == {text} or gains[text] < _CLEAR_GAIN) and not any(
            _has_failed(configs[text], each, row, exporting, device) for each in winners
        ):
            return configs[text]
    if won:
        place = (
            row.file
            if isinstance(row, FileRow)
            else f"{row.name} for M={row.low}..{row.high or ''}, N={row.n}, K={row.k}"
        )
        exporting.warnings.append(
            f"Can't express the winners of {place}: none is known to be right and no slower in the whole row. "
            "`autotune exec` serves them."
        )
    return None


def _has_failed(config: Config, winner: Winner, row: Row, exporting: Exporting, device: Device) -> bool:
    """At any size of the row, as a later run may have found."""
    series, text = winner.series, encode_config(config)
    failures = KnownFailures(series.task, device, exporting.wanted["db"]).everywhere(VARIANT, series.source)
    sizes = (
        shape[SIZE]
        for shape, failed in failures.items()
        if text in failed and template_in(shape) == template_in(series.shape)
    )
    return any(isinstance(row, FileRow) or row.low <= size <= (row.high or size) for size in sizes)


def _part(config: Config, number: int, count: int) -> dict[str, Any]:
    """One lookup's part of a call's config, with its dicts within dicts."""
    found: dict[str, Any] = {}
    later = tuple(map(prefix_of, range(1, count)))
    for name, value in config.items():
        if name.startswith(prefix_of(number)) if number else not name.startswith(later):
            *outer, last = name.removeprefix(prefix_of(number)).split(".")
            inner = found
            for key in outer:
                inner = inner.setdefault(key, {})
            inner[last] = value
    return found
