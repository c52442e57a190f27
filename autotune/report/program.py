"""What `autotune run -- COMMAND` prints."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console

from autotune.capture.kernel_jobs import KernelOutcome
from autotune.capture.tune_program import ProgramResult
from autotune.core.text import config_text, time_text
from autotune.report.calls import line_data, print_lines
from autotune.report.layout import gain_text, table
from autotune.report.runs import winner_data
from autotune.serve.evidence import LaunchEvidence

_MOST_KEYS = 8  # of one kernel; its others share a row
_MOST_ROWS = 60
_MOST_WRONG = 5  # named under one row
_LONGEST_NAME = 48
_LONGEST_KEY = 60


def _before_us(kernels: Sequence[KernelOutcome]) -> float:
    """With the best of each list, and not with the config that the program was given to get on with."""
    return sum(kernel.total_us(kernel.list_best or kernel.winner) for kernel in kernels)


def _after_us(kernels: Sequence[KernelOutcome]) -> float:
    return sum(kernel.total_us(kernel.winner or kernel.list_best) for kernel in kernels)


def _by_share(result: ProgramResult) -> dict[KernelOutcome, float]:
    """The largest first."""
    times, total_us = {kernel: _after_us([kernel]) for kernel in result.kernels}, _after_us(result.kernels) or 1
    return {kernel: times[kernel] / total_us for kernel in sorted(times, key=lambda kernel: -times[kernel])}


def _kernel_data(kernel: KernelOutcome, share: float) -> dict[str, Any]:
    best = kernel.list_best
    return {
        "kernel": kernel.captured.kernel,
        "key": kernel.captured.key,
        "device": kernel.captured.device.key,
        "launches": kernel.counts.launches,
        "share": share,
        "list_best": best and {"config": best.config, "time_us": best.time_us},
        "winner": kernel.winner and winner_data(kernel.winner),
        "wrong": [{"config": trial.config, "error": trial.error} for trial in kernel.wrong],
        "not_compared": list(kernel.not_compared),
        "listed": kernel.listed,
        "listed_tried": kernel.listed_tried,
        "trials": kernel.trials,
        "new_trials": kernel.new_trials,
        "remark": kernel.remark,
    }


def program_data(result: ProgramResult) -> dict[str, Any]:
    return {
        "status": result.ending.status,
        "timing": result.timing,
        "store": str(result.store),
        "total_us": {"before": _before_us(result.kernels), "after": _after_us(result.kernels)},
        "kernels": [_kernel_data(*pair) for pair in _by_share(result).items()],
        "functions": list(map(line_data, result.lines)),
        "left_alone": list(result.left_alone),
        "dropped": list(map(asdict, result.dropped)),
    }


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}"


def _short_names(names: set[str]) -> dict[str, str]:
    """A long name loses its modules, as far as it still differs from the others."""
    found = {}
    for name in names:
        parts = name.split(".")
        while len(".".join(parts)) > _LONGEST_NAME and len(parts) > 1:
            if any(other != name and other.endswith("." + ".".join(parts[1:])) for other in names):
                break
            del parts[0]
        found[name] = ".".join(parts) if len(parts) > 1 else _cut(parts[0], _LONGEST_NAME)
    return found


def _rows(kernels: Sequence[KernelOutcome]) -> list[tuple[str, list[KernelOutcome]]]:
    """Each row's label, and its kernels. A key's label has the parts that differ from its kernel's other keys."""
    names = _short_names({kernel.captured.kernel for kernel in kernels})
    keys = Counter(kernel.captured.kernel for kernel in kernels)
    shared = Counter((each.captured.kernel, repr(item)) for each in kernels for item in each.captured.key.items())
    rows, seen, others = [], Counter[str](), dict[str, list[KernelOutcome]]()
    for kernel in kernels:
        name, items = kernel.captured.kernel, kernel.captured.key.items()
        seen[name] += 1
        if seen[name] > _MOST_KEYS and keys[name] > _MOST_KEYS + 1:
            others.setdefault(name, []).append(kernel)
        else:
            own = " ".join(f"{dim}={value}" for dim, value in items if shared[name, repr((dim, value))] < keys[name])
            rows.append((f"{names[name]} {_cut(own, _LONGEST_KEY)}".strip(), [kernel]))
    rows += [(f"{names[name]}, {len(group)} more keys", group) for name, group in others.items()]
    if len(rows) > _MOST_ROWS + 1:
        rest = [kernel for _, group in rows[_MOST_ROWS:] for kernel in group]
        rows[_MOST_ROWS:] = [(f"{len(rest)} more", rest)]
    return rows


def _cells(label: str, group: Sequence[KernelOutcome], share: float) -> list[Any]:
    """A row for several keys has no one time, but it has their gain."""
    first, trials = group[0], sum(kernel.trials for kernel in group)
    bests = (first.list_best, first.winner) if len(group) == 1 else (None, None)
    times = [time_text(each.time_us) if each and each.time_us else "-" for each in bests]
    gain = gain_text(_before_us(group), _after_us(group)) if any(kernel.winner for kernel in group) else "-"
    tried, listed = sum(kernel.listed_tried for kernel in group), sum(kernel.listed for kernel in group)
    wrong = f"{sum(len(kernel.wrong) for kernel in group) or 'none'}" + f" of the {tried} tried" * (tried < listed)
    counts = [f"{trials} ({sum(kernel.new_trials for kernel in group)} new)", wrong] if trials else ["-", "-"]
    return [label, sum(kernel.counts.launches for kernel in group), f"{share:.1%}", *times, gain, *counts]


def _details(kernel: KernelOutcome) -> list[str]:
    winner, lines = kernel.winner, []
    if winner and winner.note:
        lines.append(winner.note)
    if winner and LaunchEvidence.of(winner).sizes:
        lines.append("Its tiles are beyond the list, so they are served only at the sizes that were checked.")
    if kernel.is_list_unfinished and winner:
        lines.append(f"Only {kernel.listed_tried} of its {kernel.listed} listed configs were tried.")
    if kernel.not_compared:
        lines.append(f"Not compared, since each config leaves something else there: {', '.join(kernel.not_compared)}")
    for trial in kernel.wrong[:_MOST_WRONG]:
        lines.append(f"Wrong, unlike most of its list: {config_text(trial.config)}: {trial.error.splitlines()[0]}")
    if len(kernel.wrong) > _MOST_WRONG:
        lines.append(f"{len(kernel.wrong) - _MOST_WRONG} more are wrong; `autotune show --trials` lists them.")
    return lines


def print_program(screen: Console, result: ProgramResult) -> None:
    if result.kernels:
        _print_kernels(screen, result)
    if result.lines:
        print_lines(screen, result.lines)
    has_kernels = any(kernel.winner for kernel in result.kernels)
    if has_kernels or any(bucket.winner for line in result.lines for bucket in line.buckets):
        screen.print(f"Stored in {result.store}. To use the winners: autotune exec -- COMMAND")
    if has_kernels:
        before_us, after_us = _before_us(result.kernels), _after_us(result.kernels)
        screen.print(
            f"Total of all launches: {time_text(before_us)} before, with each list's best, and "
            f"{time_text(after_us)} after ({gain_text(before_us, after_us)})."
        )


def print_captured(screen: Console, result: ProgramResult) -> None:
    """For a run that tunes nothing."""
    keys, launches, skipped = Counter[str](), Counter[str](), dict[tuple[str, str], None]()
    found = [(each.captured.kernel, each.counts.launches, each.remark) for each in result.kernels]
    found += [(line.function, sum(line.calls.values()), line.remark) for line in result.lines]
    for name, count, remark in (*found, *((layer.task, 0, "") for layer in result.layers)):
        keys[name], launches[name] = keys[name] + (not remark), launches[name] + count
        skipped |= {(name, remark): None} if remark else {}
    names = _short_names(set(keys))
    if keys:
        screen.print(
            table(("kernel", "keys kept", "launches"), ((names[n], keys[n], launches[n] or "-") for n in keys))
        )
    for name, remark in skipped:
        screen.print(f"{names[name]}: {remark}")


def _print_kernels(screen: Console, result: ProgramResult) -> None:
    shares = _by_share(result)
    rows = _rows(list(shares))
    headers = ("kernel", "launches", "share", "list's best", "ours", "gain", "trials", "configs found wrong")
    screen.print(table(headers, (_cells(label, group, sum(map(shares.__getitem__, group))) for label, group in rows)))
    for label, (kernel, *others) in rows:
        if others:
            winners = sum(bool(each.winner) for each in (kernel, *others))
            screen.print(f"{label}: {winners} have winners; --json gives each one")
            continue
        screen.print(f"{label}: {config_text(kernel.winner.config) if kernel.winner else kernel.remark}")
        for line in _details(kernel):
            screen.print(f"  {line}")
