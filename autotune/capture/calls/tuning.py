"""The calls that a program has saved, from its notes and folders to their winners."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from autotune.capture.calls.line import CallLine, CallTools
from autotune.capture.calls.sizes import by_template
from autotune.capture.calls.space import last_part
from autotune.capture.compiles import EarlyCompiles
from autotune.capture.election import Election
from autotune.capture.folder import CaptureFolder, Wanted, short_name
from autotune.capture.judge import Witness
from autotune.errors import InputError
from autotune.serve.calls.interception import module_of
from autotune.serve.calls.lookups import GIVEN
from autotune.tuning.running import Run

_MOST_LINES = 32  # of one function


def require_well_named(wanted: Wanted) -> None:
    for name in wanted.names:
        module, _, path = name.partition(":")
        if not all(part.isidentifier() for part in (*module.split("."), *path.split("."))):
            raise InputError(f"{name!r} must read MODULE:NAME, as in mylib.ops:matmul")
        if module == "__main__":
            raise InputError(f"{name} is in the script itself, which a worker can't import; move it into a module")
    if wanted.lookups and not wanted.functions:
        raise InputError("--lookup needs --function, which names the function that calls it")
    if both := set(wanted.functions) & set(wanted.lookups):
        raise InputError(f"{both.pop()} is given as both the function and its lookup")


def require_none_missing(folder: CaptureFolder) -> None:
    """While the program runs, so that a wrong name does not cost its whole run."""
    for name, event, detail in folder.notes():
        if event == "missing":
            raise InputError(f"there is no function {name}: {detail}")


def mistakes_in(folder: CaptureFolder, saved: Sequence[Witness]) -> Iterator[str]:
    """Why what the user has named gives nothing to tune."""
    wanted, events = folder.wanted, {(name, event): detail for name, event, detail in folder.notes()}
    captured = {each.captured.kernel for each in saved}
    for name in wanted.names:
        if (name, "found") not in events:
            yield f"the program never imported {module_of(name)}, the module of {name}; its own script does not count"
        elif name in wanted.functions and (name, "called") not in events:
            yield f"the program never called {name}"
        elif name in wanted.lookups and (name, "answered") not in events:
            if (name, "no dict") in events:
                yield f"the lookup {name} returned {events[name, 'no dict']}, and no dict"
            elif any((each, "called") in events for each in wanted.functions):
                yield f"the lookup {name} was never called from within {' or '.join(wanted.functions)}"
        elif name in wanted.functions and name not in captured:
            if not wanted.lookups:
                yield f"{name} was given no dict as {GIVEN}=; --lookup names the function that it gets one from"
            elif all((each, "answered") in events for each in wanted.lookups):
                yield f"{name} called none of the lookups"


def require_known_params(wanted: Wanted, saved: Sequence[Witness]) -> None:
    known = {name for each in saved for own in each.captured.listed for full in own for name in (full, last_part(full))}
    # With no call saved, there is more to say about the function or the lookup.
    if (known or not wanted.names) and (unknown := [name for name in wanted.params if name not in known]):
        found = f"the lookups' dicts have {', '.join(sorted(known))}" if known else "the program has called no lookup"
        raise InputError(f"--param names {unknown[0]}, but {found}")


def left_alone(folder: CaptureFolder) -> list[str]:
    return sorted(name for name, event, _ in folder.notes() if event == "given")


def lines_of(saved: Sequence[Witness], folder: CaptureFolder) -> list[CallLine]:
    """The heaviest first."""
    roughly = {name for name, event, _ in folder.notes() if event == "more sizes"}
    lines = (
        CallLine(calls, next(iter(calls.by_size.values()))[0].captured.kernel in roughly)
        for calls in by_template(saved)
    )
    found, counts = sorted(lines, key=lambda line: -line.weight), Counter[str]()
    for line in found:
        counts[line.function] += 1
        if counts[line.function] > _MOST_LINES:
            line.remark = f"skipped: only the {_MOST_LINES} heaviest forms of {short_name(line.function)} are tuned"
    return found


def tune_lines(
    lines: Sequence[CallLine],
    folder: CaptureFolder,
    run: Run,
    compiles: EarlyCompiles,
    election: Election,
    deadline: float,
) -> None:
    from autotune.tuning.buckets import BucketRun

    background = ThreadPoolExecutor(1, "sizes")
    tools = CallTools(folder, run, compiles, election, background)
    plans = [background.submit(line.plan, tools) for line in lines]

    def planned() -> Iterator[CallLine]:
        for line, plan in zip(lines, plans, strict=True):
            plan.result()
            yield from () if line.remark else [line]

    try:
        BucketRun(run, deadline).tune(planned(), len(lines))
    finally:
        background.shutdown(wait=False, cancel_futures=True)
    for line in lines:
        if not (line.remark or any(bucket.winner for bucket in line.buckets)):
            line.remark = f"skipped: {line.errors[0]}" if line.errors else "time ran out"
