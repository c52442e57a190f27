"""Parses a leaderboard's result in each of its forms, as the bot, popcorn-cli, the runner or the server gives it."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.core.files import MOST_NESTING, LimitError, parse_json
from autotune.leaderboard.file_results import BENCHMARK, RANKED, UNLABELLED
from autotune.records import Status

_UNITS_US = {"ns": 1e-3, "µs": 1.0, "μs": 1.0, "us": 1.0, "ms": 1e3, "s": 1e6}
_PAIR = r"[A-Za-z_]\w{0,40}: *[\w.+-]{1,40}"
_SPEC = re.compile(rf"\b{_PAIR}(?: *; *{_PAIR})+|\b{_PAIR}(?=\s{{0,9}}⏱| failed testing)")
_UNIT = r"\s{0,9}(ns|µs|μs|us|ms|s)\b"
_MEAN = re.compile(rf"⏱\s{{0,9}}([^\s±]{{1,40}}?)(?:\s{{0,9}}±\s{{0,9}}(\S{{1,40}}?))?{_UNIT}")
_MEAN_WITHOUT_WATCH = re.compile(rf"(?<![\w.,])([0-9.]{{1,40}})\s{{0,9}}±\s{{0,9}}([0-9.]{{1,40}}){_UNIT}")
_RAW_LINE = re.compile(r"^[ \t>]*((?:benchmark|test)\.[0-9]+\.\w+|check)[ \t]*:(.*)$", re.MULTILINE)
_GEOMEAN = re.compile(r"Geomean score \(public\) on (\w+): *(\S+) s")
_MOST_FALSE_STARTS = 1000  # of lines that open like JSON and are not
# What copying from a chat, or from inside a JSON string, makes of a report.
_RESPELT = {
    **{":stopwatch:": "⏱", ":x:": "❌", ":white_check_mark:": "✅", "\ufe0f": "", "+/-": "±", "\xa0": " ", "**": ""},
    **{"\\n": "\n", "\\u23f1": "⏱", "\\u274c": "❌", "\\u2705": "✅", "\\u00b1": "±", "\\u00b5": "µ", "Â": ""},
}

_TEST, _OUTPUT = "test", "output"
_MODES = {"test": _TEST, "benchmark": BENCHMARK, "leaderboard": RANKED}
_HEADINGS = {
    "Ranked Benchmark": RANKED,
    r"Benchmarks(?! missing)": BENCHMARK,
    r"Passed [0-9]+/[0-9]+ tests|Test log": _TEST,
    r"Program std(?:err|out)": _OUTPUT,
}

_TIMED_OUT, _RUNNERS_OWN_CODES = 114, (111, 113)  # exit codes; with the last two it never came to the file
_STEP = "Running (?:tests |benchmarks |leaderboard )?|Compilation |Testing |Benchmarking |Leaderboard run "
_FAILED_RUN = re.compile(rf"(?:❌ |# |^[> ]{{0,9}})({_STEP})failed", re.MULTILINE)
_EXIT_CODE = re.compile(r"(?:exited with error code|internal error) (-?[0-9]{1,9})")
_TIMEOUT = re.compile(r"timed out after|\(timeout\)|Submission [0-9]+ timed_out|^[> ]{0,9}Timeout Error:", re.MULTILINE)
_FAILED_SERVICE = re.compile(
    r"❌ failure\s*.*|"
    r"(?:Submission [0-9]+ (?:failed|hacked):|Server returned status|Timed out waiting for submission).*"
)
_BROKEN_RUNNER = re.compile(r"NVCC could not be found|No (?:HIP|CUDA) GPUs are available|No space left on device")
_ERROR_LINE = re.compile(r"\b\w{0,60}(?:Error|OutOfResources): .*|Memory access fault.*")
# Every result has one of these.
_SIGNS = re.compile(r"\.spec|[⏱❌±]|\\u23f1|\\u274c|:stopwatch:|score|pass|fail|false|imed.out|status|hacked")


@dataclass(frozen=True)
class ShapeTiming:
    """What a result says of one shape. With no status, it is named, but what became of it can't be read.

    spec: the shape as the leaderboard prints it, such as `m: 4; n: 2880; k: 512`.
    noise_us: the standard error of its time.
    """

    spec: str
    status: Status | None
    kind: str = UNLABELLED
    time_us: float | None = None
    noise_us: float = 0.0
    error: str = ""

    @property
    def dims(self) -> dict[str, str]:
        pairs = (part.partition(":") for part in self.spec.split(";"))
        return {name.strip(): value.strip() for name, _, value in pairs}


@dataclass
class BoardResult:
    """What the leaderboard reports for one submission. It is false for text that is no result.

    failure: how a run of the file ended, if it did not pass.
    outage: what went wrong with the service, if it never judged the file.
    passed, failed: the modes of the runs that are said to have ended so.
    """

    timings: list[ShapeTiming] = field(default_factory=list)
    geomean_us: float | None = None
    failure: str = ""
    outage: str = ""
    passed: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    gpu: str | None = None
    file_name: str | None = None

    def __bool__(self) -> bool:
        rows = any(timing.status or "seed" in timing.dims for timing in self.timings)
        return bool(rows or self.geomean_us or self.failure or self.outage or self.passed)

    @property
    def only_tests(self) -> bool:
        has_times = self.geomean_us or any(timing.time_us for timing in self.timings)
        return _TEST in self.failed or (self.passed == {_TEST} and not self.failed and not has_times)

    def fail(self, mode: str, exit_code: Any, log: str) -> None:
        broken = _BROKEN_RUNNER.search(log)
        if broken or exit_code in _RUNNERS_OWN_CODES:
            self.outage = broken[0] if broken else f"the runner exited with code {exit_code}"
            return
        how = "timed out" if exit_code == _TIMED_OUT else "failed" if exit_code in (None, 0, 112) else "crashed"
        errors = _ERROR_LINE.findall(log)
        self.failure = self.failure or how + (f" ({errors[-1].partition('```')[0].strip()[:200]})" if errors else "")
        self.failed.add(mode)


def parse_result(text: str, path: Path = Path("the result")) -> BoardResult:
    """ValueError for a result with a bad number."""
    result = BoardResult()
    if not _SIGNS.search(text):
        return result
    documents = list(_json_documents(text.strip(), path))
    objects = [found for document in documents for found in _objects(document, UNLABELLED)]
    for mode, entries in objects:
        _read_object(result, mode, entries)
    if not result.timings:
        _read_raw(result, UNLABELLED, {key: value.strip() for key, value in _RAW_LINE.findall(text)})
    if not result.timings:
        strings = [value for _, entries in objects for value in entries.values() if isinstance(value, str)]
        for report in ("\n".join([*strings, *(each for each in documents if isinstance(each, str))]), text):
            if not result.timings:
                _read_text(result, report)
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


def _objects(value: Any, mode: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each with the mode of the run that it is part of."""
    if isinstance(value, dict):
        mode = _MODES.get(str(value.get("mode")), mode)
        yield mode, value
        for key, child in value.items():
            yield from _objects(child, _MODES.get(key, mode))
    elif isinstance(value, list):
        for child in value:
            yield from _objects(child, mode)


def _read_object(result: BoardResult, mode: str, entries: Mapping[str, Any]) -> None:
    _read_raw(result, mode, entries)
    if entries.get("mode") == "leaderboard" and entries.get("score") and not entries.get("secret"):
        result.geomean_us = _positive(entries["score"], "score") * 1e6
    if isinstance(entries.get("runner"), str):
        result.gpu = entries["runner"]
    if isinstance(entries.get("file_name"), str):
        result.file_name = entries["file_name"]
    has_failed = entries.get("success") is False
    if "nvcc_found" in entries and has_failed:
        result.fail(_TEST, None, str(entries.get("stderr")) if entries["nvcc_found"] else "NVCC could not be found")
    elif entries.get("passed") is False and (mode or "exit_code" in entries):
        result.fail(mode, entries.get("exit_code"), str(entries.get("stderr")))
    elif entries.get("passed") is True and mode:
        result.passed.add(mode)
    elif "error" in entries and (has_failed or entries.get("status") in ("failed", "hacked", "timed_out")):
        error = str(entries["error"] or entries.get("status") or "no reason is given")
        if entries.get("status") == "timed_out" or _TIMEOUT.search(error):
            result.fail(mode, _TIMED_OUT, "")
        else:
            result.outage = error.partition("\n")[0]


def _positive(text: Any, what: str) -> float:
    with contextlib.suppress(ValueError, TypeError):
        if 0 < (number := float(text)) < math.inf:
            return number
    raise ValueError(f"{what} must be a positive number, not {text!r}")


def _noise(text: Any) -> float:
    with contextlib.suppress(ValueError):
        return _positive(text, "")
    return 0.0


def _failure(spec: str, message: str) -> ShapeTiming:
    is_wrong = re.search(r"mismatch|differ|match reference", message, re.IGNORECASE)
    return ShapeTiming(spec, Status.WRONG_RESULT if is_wrong else Status.RUN_FAILED, error=message.strip() or "failed")


def _read_raw(result: BoardResult, mode: str, entries: Mapping[str, Any]) -> None:
    rows = [(match[1], str(entries[key])) for key in entries if (match := re.fullmatch(r"(\w+\.[0-9]+)\.spec", key))]
    # The runner writes `best` after `mean`, so a last line that is a mean may have lost digits.
    cut = next(reversed(list(entries))) if any(f"{row}.best" in entries for row, _ in rows[:-1]) else None
    for row, spec in rows:
        status, mean = entries.get(f"{row}.status"), entries.get(f"{row}.mean")
        if status == "fail":
            result.timings.append(_failure(spec, str(entries.get(f"{row}.error", ""))))
        elif mean is not None and (cut != f"{row}.mean" or f"{row}.best" in entries):
            time_us, noise_us = _positive(mean, f"{row}.mean") / 1e3, _noise(entries.get(f"{row}.err")) / 1e3
            result.timings.append(
                ShapeTiming(spec, Status.OK, UNLABELLED if mode == _TEST else mode, time_us, noise_us)
            )
        elif status != "pass":
            result.timings.append(ShapeTiming(spec, None))
    if rows and not mode and entries.get("check") == "fail":
        result.fail(mode, None, "")
    elif rows and rows[-1][0].startswith("test") and entries.get("check") == "pass":
        result.passed.add(_TEST)


def _read_text(result: BoardResult, text: str) -> None:
    for spelt, meant in _RESPELT.items():
        text = text.replace(spelt, meant)
    _, *parts = re.split(f"({'|'.join(_HEADINGS)})", f"Test log{text}")
    for number, (heading, section) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
        mode = next(mode for pattern, mode in _HEADINGS.items() if re.fullmatch(pattern, heading))
        result.timings += _text_timings(section, mode if number else UNLABELLED)
        result.passed |= {_TEST} if heading.startswith("Passed") else set()
    timeout, code = _TIMEOUT.search(text), _EXIT_CODE.search(text)
    if failed := _FAILED_RUN.search(text):
        mode = _TEST if re.search("[tT]est|Compil", failed[1]) else UNLABELLED
        result.fail(mode, _TIMED_OUT if timeout else code and int(code[1]), text)
    elif timeout and not result.timings:
        result.fail(UNLABELLED, _TIMED_OUT, "")
    elif outage := _FAILED_SERVICE.search(text):
        result.outage = " ".join(outage[0].split())[:200]


def _text_timings(text: str, mode: str) -> Iterator[ShapeTiming]:
    specs = list(_SPEC.finditer(text))
    for spec, end in zip(specs, [*(each.start() for each in specs[1:]), len(text)], strict=False):
        mark = text[max(0, spec.start() - 9) : spec.start()].rstrip(" `")[-1:]
        body = text[spec.end() : end].partition("```")[0]
        if mark == "❌" or body.startswith(" failed testing"):
            yield _failure(spec[0], body.removeprefix(" failed testing:").rstrip("❌✅ \n"))
        elif match := _MEAN.search(body) or _MEAN_WITHOUT_WATCH.search(body):
            unit, kind = _UNITS_US[match[3]], mode if mode in (RANKED, BENCHMARK) else UNLABELLED
            time_us = _positive(match[1], f"the time of `{spec[0]}`") * unit
            yield ShapeTiming(spec[0], Status.OK, kind, time_us, _noise(match[2]) * unit)
        elif mark != "✅" and mode not in (_TEST, _OUTPUT):
            yield ShapeTiming(spec[0], None)
