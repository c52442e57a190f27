"""What `autotune run -- COMMAND` prints of the functions that it has tuned."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console

from autotune.capture.calls.line import CallLine
from autotune.capture.folder import short_name
from autotune.core.text import config_text, time_text
from autotune.records import Status
from autotune.report.layout import gain_text, table
from autotune.report.runs import winner_data
from autotune.serve.calls.evidence import CallEvidence
from autotune.serve.calls.form import SIZE
from autotune.tuning.buckets import Bucket

_MOST_DETAILED = 20  # forms of call whose buckets are listed
_LONGEST_LABEL = 70


def _wrong(line: CallLine) -> int:
    trials = (trial for trials in line.trials.values() for trial in trials.values())
    return len({trial.candidate for trial in trials if trial.status == Status.WRONG_RESULT})


def _served(bucket: Bucket) -> list[tuple[int, int]]:
    spans = [(each.low, each.series.shape[SIZE]) for each in bucket.ranges]
    is_covered = any(low <= bucket.timed <= high for low, high in spans)
    return sorted(spans + [(bucket.timed, bucket.timed)] * (not is_covered))


def _is_the_librarys(bucket: Bucket) -> bool:
    return not bucket.winner or bucket.winner.config == CallEvidence.of(bucket.winner).own


def line_data(line: CallLine) -> dict[str, Any]:
    return {
        "function": line.function,
        "arguments": line.template,
        "device": line.device.key,
        "calls": line.calls,
        "space": line.values,
        "held": line.held,
        "buckets": [
            {
                "low": bucket.low,
                "high": bucket.high,
                "timed": bucket.timed,
                "winner": bucket.winner and winner_data(bucket.winner),
                "served": [] if _is_the_librarys(bucket) else _served(bucket),
            }
            for bucket in line.buckets
        ],
        "wrong": _wrong(line),
        "trials": sum(map(len, line.trials.values())),
        "new_trials": line.new_trials,
        "remark": line.remark,
    }


def _labels(lines: Sequence[CallLine]) -> Iterator[str]:
    """The function's name, with the arguments in which it differs from its other forms."""
    forms = Counter(line.function for line in lines)
    shared = Counter((line.function, repr(item)) for line in lines for item in line.template.items())
    for line in lines:
        own = (item for item in line.template.items() if shared[line.function, repr(item)] < forms[line.function])
        label = " ".join([short_name(line.function), *(f"{name}={value}" for name, value in own)])
        yield label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"


def _span_text(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}..{high}"


def _cells(label: str, line: CallLine) -> list[Any]:
    """A bucket's calls count as of the size at which it was timed."""
    won = [(sum(bucket.calls.values()), bucket.winner) for bucket in line.buckets if bucket.winner]
    before = sum(calls * (winner.default_us or winner.time_us or 0) for calls, winner in won)
    after = sum(calls * (winner.time_us or 0) for calls, winner in won)
    times = [time_text(before), time_text(after), gain_text(before, after)] if after else ["-"] * 3
    trials = sum(map(len, line.trials.values()))
    counts = [f"{trials} ({line.new_trials} new)", _wrong(line) or "none"] if trials else ["-", "-"]
    return [label, _span_text(min(line.calls), max(line.calls)), sum(line.calls.values()), *times, *counts]


def _details(line: CallLine) -> Iterator[str]:
    if line.held:
        yield f"Held at the library's value, since it changes what the call returns: {', '.join(line.held)}"
    for bucket in line.buckets:
        if (winner := bucket.winner) and not _is_the_librarys(bucket):
            sizes = ", ".join(_span_text(*span) for span in _served(bucket))
            tuned = config_text({name: value for name, value in winner.config.items() if name in line.values})
            gain = gain_text(winner.default_us, winner.time_us)
            yield f"{sizes}: {time_text(winner.time_us)} at {bucket.timed}, {gain}: {tuned}"
    if kept := [_span_text(each.low, each.high) for each in line.buckets if _is_the_librarys(each)]:
        yield f"The library's own config stays for {', '.join(kept)}."
    yield from (f"Not tuned at some sizes: {error}" for error in line.errors[:1])


def print_lines(screen: Console, lines: Sequence[CallLine]) -> None:
    labelled = list(zip(_labels(lines), lines, strict=True))
    headers = ("function", "sizes", "calls", "library's", "ours", "gain", "trials", "configs found wrong")
    screen.print(table(headers, (_cells(*pair) for pair in labelled)))
    for label, line in labelled[:_MOST_DETAILED]:
        screen.print(f"{label}: {line.remark}".strip())
        for text in () if line.remark else _details(line):
            screen.print(f"  {text}")
    if len(lines) > _MOST_DETAILED:
        screen.print(f"--json gives the configs of the other {len(lines) - _MOST_DETAILED} too.")
