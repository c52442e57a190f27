"""Parses a leaderboard's result in each of its forms, and stores it against the configs of the submitted file."""

import contextlib
import hashlib
import json
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.core.devices import Device, device_in_name, named_device
from autotune.core.files import MOST_NESTING, LimitError, parse_json
from autotune.core.text import time_text
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.format import Importing
from autotune.leaderboard.boards import BOARDS, header
from autotune.leaderboard.literals import SUBMITTED
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.probing import assumed_parameters
from autotune.leaderboard.request import Request, task_of
from autotune.leaderboard.submission import Submission
from autotune.records import Config, FileScore, Origin, Series, Shape, Status, Trial, Winner

_UNITS_US = {"ns": 1e-3, "µs": 1.0, "μs": 1.0, "us": 1.0, "ms": 1e3, "s": 1e6}
_DIM_NAMES = {theirs: ours for board in BOARDS for theirs, ours in board.result_dims.items()}
_SPEC = re.compile(r"\b\w{1,40}: *[0-9]{1,18}(?: *; *\w{1,40}: *[0-9]{1,18})+")
_MEAN = re.compile(r"⏱\ufe0f?\s*(\S{1,40}?)\s{0,9}(?:±\s{0,9}\S{1,40}?\s{0,9})?(ns|µs|μs|us|ms|s)\b")
_RAW_LINE = re.compile(r"^[ \t]*((?:benchmark|test)\.[0-9]+\.\w+)[ \t]*:(.*)$", re.MULTILINE)
_SIGNS = (".spec", "⏱", "❌", "\\u23f1", "\\u274c", "Geomean", '"score"')  # every result has one
_MOST_FALSE_STARTS = 1000  # of lines that open like JSON and are not
_GEOMEAN = re.compile(r"Geomean score \(public\) on (\w+): *(\S+) s")


@dataclass(frozen=True)
class ShapeTiming:
    """One shape's time or failure. spec: the shape as the leaderboard prints it, such as `m: 4; n: 2880; k: 512`."""

    spec: str
    status: Status
    time_us: float | None = None
    error: str = ""

    @property
    def dims(self) -> dict[str, int]:
        pairs = re.findall(r"\b(\w{1,40}): *([0-9]{1,18})", self.spec)
        return {_DIM_NAMES.get(name, name): int(value) for name, value in pairs}


@dataclass
class BoardResult:
    """What the leaderboard reports for one submission: times by shape, or only their geometric mean."""

    timings: list[ShapeTiming] = field(default_factory=list)  # a ranked run's come after the others
    geomean_us: float | None = None
    gpu: str | None = None


def parse_result(text: str, path: Path = Path("the result")) -> BoardResult:
    """Empty for text that is no result. ValueError for one with a bad number."""
    result = BoardResult()
    if not any(sign in text for sign in _SIGNS):
        return result
    documents = list(_json_documents(text.strip(), path))
    objects = sorted((found for document in documents for found in _objects(document, False)), key=lambda pair: pair[0])
    for _, entries in objects:
        result.timings += _raw_timings(entries)
        if entries.get("mode") == "leaderboard" and entries.get("score") and not entries.get("secret"):
            result.geomean_us = _positive(entries["score"], "score") * 1e6
        if isinstance(entries.get("runner"), str):
            result.gpu = entries["runner"]
    if not result.timings:
        result.timings = _raw_timings({key: value.strip() for key, value in _RAW_LINE.findall(text)})
    if not result.timings:
        strings = [value for _, entries in objects for value in _strings(entries)] + [
            d for d in documents if isinstance(d, str)
        ]
        result.timings = list(_text_timings("\n".join(strings))) or list(_text_timings(text))
    if match := _GEOMEAN.search(text):
        result.gpu, result.geomean_us = match[1], _positive(match[2], "the geometric mean") * 1e6
    return result


def _json_documents(text: str, path: Path) -> Iterator[Any]:
    """The whole text, or what follows a line's start or a server event's `data:`."""
    end, false_starts = 0, 0
    for match in re.finditer(r'^(?:data: *)?(?=[{\["])', text, re.MULTILINE):
        if match.end() >= end and false_starts < _MOST_FALSE_STARTS:
            try:
                end = json.JSONDecoder().raw_decode(text, match.end())[1]
            except RecursionError:
                raise LimitError(path, f"it is nested more than {MOST_NESTING} levels deep") from None
            except ValueError:
                false_starts += 1
            else:
                yield parse_json(text[match.end() : end], path)


def _objects(value: Any, ranked: bool) -> Iterator[tuple[bool, Mapping[str, Any]]]:
    if isinstance(value, dict):
        ranked = ranked or value.get("mode") == "leaderboard"
        yield ranked, value
        for key, child in value.items():
            yield from _objects(child, ranked or key == "leaderboard")
    elif isinstance(value, list):
        for child in value:
            yield from _objects(child, ranked)


def _strings(entries: Mapping[str, Any]) -> list[str]:
    return [value for value in entries.values() if isinstance(value, str)]


def _positive(text: Any, what: str) -> float:
    with contextlib.suppress(ValueError, TypeError):
        if 0 < (number := float(text)) < math.inf:
            return number
    raise ValueError(f"{what} must be a positive number, not {text!r}")


def _failure(spec: str, message: str) -> ShapeTiming:
    is_wrong = re.search(r"mismatch|differ|match reference", message, re.IGNORECASE)
    return ShapeTiming(spec, Status.WRONG_RESULT if is_wrong else Status.RUN_FAILED, error=message.strip() or "failed")


def _raw_timings(entries: Mapping[str, Any]) -> list[ShapeTiming]:
    timings = []
    for key, spec in entries.items():
        if match := re.fullmatch(r"((benchmark|test)\.[0-9]+)\.spec", key):
            if entries.get(f"{match[1]}.status") == "fail":
                timings.append(_failure(str(spec), str(entries.get(f"{match[1]}.error", ""))))
            elif match[2] == "benchmark" and (mean := entries.get(f"{match[1]}.mean")) is not None:
                timings.append(ShapeTiming(str(spec), Status.OK, _positive(mean, f"{match[1]}.mean") / 1e3))
    return timings


def _text_timings(text: str) -> Iterator[ShapeTiming]:
    lines = text.splitlines()
    starts = [(number, match[0]) for number, line in enumerate(lines) if (match := _SPEC.search(line))]
    ranked_from = next((number for number, line in enumerate(lines) if "Ranked Benchmark" in line), len(lines))
    ranked_to = next((n for n, line in enumerate(lines) if n > ranked_from and "Benchmarks" in line), len(lines))
    blocks = [
        (n, spec, lines[n + 1 : end])
        for (n, spec), (end, _) in zip(starts, [*starts[1:], (len(lines), "")], strict=False)
    ]
    for number, spec, below in sorted(blocks, key=lambda block: ranked_from <= block[0] < ranked_to):
        body = "\n".join(below).partition("```")[0]
        if "❌" in lines[number]:
            yield _failure(spec, body)
        elif match := _MEAN.search(f"{lines[number]}\n{body}"):
            yield ShapeTiming(
                spec, Status.OK, _positive(match[1], f"the time after line {number + 1}") * _UNITS_US[match[2]]
            )


if TYPE_CHECKING:
    from autotune.db.store import Writer

_WHERE_TIMES_ARE = (
    "It has no per-shape times, so the search learns nothing from it. They are in the Discord bot's report, in the "
    "output of popcorn-cli before v1.3.16, and, for a run in benchmark mode, in GET /user/submissions/<id>."
)


@dataclass(frozen=True)
class ResultImport:
    """A leaderboard result that has been matched to its submission and device, and is ready to be stored."""

    submission: Submission
    variant: str
    device: Device
    timings: Sequence[tuple[Shape, ShapeTiming]]
    geomean_us: float | None

    def store_with(self, writer: "Writer") -> list[str]:
        submission, task = self.submission, self.submission.task
        if self.geomean_us:
            names = [*(table.name for table in submission.tables), *submission.tuned_labels]
            tables = repr({name: submission.value(name) for name in names})
            digest = hashlib.sha256((submission.fingerprint.digest + tables).encode()).hexdigest()[:16]
            writer.add_file_score(
                FileScore(task.name, self.device.key, digest, submission.path.name, tables, self.geomean_us)
            )
        if not self.timings:
            kept = f"kept the geometric mean, {time_text(self.geomean_us)}, against all of {submission.path}."
            return [f"{kept} {_WHERE_TIMES_ARE}"]
        lines = []
        for shape, timing in self.timings:
            config = submission.current(shape)
            place = (task.name, shape, self.device.key, "cold")
            self._record(
                writer, Series(*place, self.variant, Origin.LEADERBOARD, submission.fingerprint.digest), config, timing
            )
            table = submission.table_of(config)
            if (
                table
                and table.feeds
                and table.applies(shape)
                and (same := table.as_built_in(submission.row_part(config), shape))
            ):
                self._record(writer, Series(*place, same[0], Origin.LEADERBOARD), same[1], timing)
            lines.append(f"{shape}: {time_text(timing.time_us) if timing.time_us else timing.status}")
        return lines

    def _record(self, writer: "Writer", series: Series, config: Config, timing: ShapeTiming) -> None:
        """A config that was submitted again gets the median of its times. One that ever failed stays failed."""
        trials = writer.trials_of(series)
        earlier = next((trial for trial in trials if trial.config == config), None)
        if earlier and (earlier.status != Status.OK or timing.time_us in earlier.samples_us):
            return
        samples = (*(earlier.samples_us if earlier else ()), timing.time_us) if timing.time_us else ()
        trial = Trial(
            series.variant,
            config,
            timing.status,
            statistics.median(samples) if samples else None,
            samples,
            error=timing.error,
        )
        writer.put_trial(series, trial)
        good = [other for other in [*trials, trial] if other is not earlier and other.time_us]
        if best := min(good, key=lambda other: other.time_us or 0, default=None):
            built_in = self.submission.task.find_variant(series.variant)
            labels = {
                "lossy": bool(built_in and built_in.lossy),
                "opt_in": not built_in,
                "note": self.submission.path.name,
            }
            writer.put_winner(Winner(series, best.config, best.time_us, rank_us=best.time_us, **labels))  # type: ignore[arg-type]
        else:
            writer.withdraw_winner(series)


def read_result(
    path: Path, result: BoardResult, submitted: Path, request: Request, importing: Importing
) -> ResultImport:
    document = Document.read(submitted)
    importing.warnings.extend(document.warnings)
    gpu = result.gpu or header(document, "gpu") or ""
    device = named_device(gpu) or device_in_name(submitted.name) or importing.device
    if device is None:
        raise InputError(f"neither {path} nor {submitted} says which device it is for; give --device mi355x")
    task = task_of(document, request)
    timings: dict[Shape, ShapeTiming] = {}
    for timing in result.timings:
        if not set(task.dims) <= timing.dims.keys():
            raise InputError(
                f"{path}: bad row `{timing.spec}`: it is no shape of task {task.name}, which {submitted} is for"
            )
        shape = task.shape({dim: timing.dims[dim] for dim in task.dims})
        if shape not in timings or timings[shape].status == Status.OK:
            timings[shape] = timing
    opened = open_submission(document, request, importing.db, list(timings), execute=Execute.NEVER)
    submission = _with_possible_parameters(opened.submission)
    return ResultImport(submission, opened.variant, device, list(timings.items()), result.geomean_us)


def _with_possible_parameters(submission: Submission) -> Submission:
    """An import can't watch which literals are parameters, so a result's config holds all that may be."""
    usual = [label for label, each in submission.literals.items() if each.is_usual and not submission.is_described]
    findings = assumed_parameters(submission, list(dict.fromkeys([*submission.tuned_labels, *usual])), ())
    return replace(submission, findings=findings, mark=SUBMITTED if usual else submission.mark)
