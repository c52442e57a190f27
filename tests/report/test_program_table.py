"""The table of `autotune run -- COMMAND`."""

import io
from pathlib import Path

import pytest
from rich.console import Console

from autotune.capture.folder import CapturedKernel, LaunchCounts, LaunchFolder
from autotune.capture.judge import Witness
from autotune.capture.kernel_jobs import KernelOutcome
from autotune.capture.program import Ending
from autotune.capture.tune_program import ProgramResult
from autotune.core.devices import CPU
from autotune.records import Series, Shape, Status, Trial, Winner
from autotune.report.program import print_program, program_data

LISTED = [{"B": size} for size in (16, 32, 64)]


def outcome(name, n, in_program_us, list_us, ours_us, tried=3):
    captured, counts = CapturedKernel(name, Shape(n=n), CPU, listed=LISTED), LaunchCounts(10, 1, in_program_us)
    return KernelOutcome(
        [Witness(LaunchFolder(Path()), captured, counts)],
        counts,
        weight=0,
        winner=Winner(Series(name, captured.key, "cpu", "hot", "triton"), LISTED[0], ours_us),
        list_best=Trial("triton", LISTED[0], Status.OK, list_us),
        trials=tried,
        listed_tried=tried,
        is_list_unfinished=tried < 3,
    )


def result_of(*kernels):
    return ProgramResult(Ending(0, False), "hot", Path("store"), kernels)


def lines_of(*kernels):
    screen = Console(file=io.StringIO(), width=1000, markup=False)
    print_program(screen, result_of(*kernels))
    return screen.file.getvalue().splitlines()


def test_shares_and_totals_are_of_good_configs_and_not_of_the_one_that_the_program_was_given():
    kernels = outcome("a.slow_at_first", 1, 900, 20, 10), outcome("a.heavy", 1, 30, 30, 30)
    data = program_data(result_of(*kernels))
    assert [(row["kernel"], row["share"]) for row in data["kernels"]] == [("a.heavy", 0.75), ("a.slow_at_first", 0.25)]
    assert data["total_us"] == pytest.approx({"before": 500, "after": 400})
    assert all(text in lines_of(*kernels)[-1] for text in ("500.0 µs before", "400.0 µs after", "1.25x"))


def test_a_list_that_was_tried_in_part_is_not_called_whole():
    text = "\n".join(lines_of(outcome("a.k", 1, 5, 5, 5, tried=1)))
    assert ("none of the 1 tried" in text, "Only 1 of its 3 listed configs" in text) == (True, True)


def test_a_thousand_sizes_and_long_names_stay_short_and_distinct():
    names = [f"library.model_executor.layers.very.deep.down.{part}.ops.scan_kernel" for part in ("mamba", "delta")]
    lines = lines_of(*(outcome(name, n, 5, 5, 5) for name in names for n in range(500)))
    assert (len(lines) < 45, max(map(len, lines)) < 170) == (True, True)
    assert all(any(f"{part}.ops.scan_kernel, 492 more keys" in line for line in lines) for part in ("mamba", "delta"))
    assert not any("library" in line for line in lines)
