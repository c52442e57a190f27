"""What `doctor` and `screen` print. That of `doctor` is plain text, to be pasted into a bug report."""

import importlib.metadata
import os
import platform
from collections import Counter
from fnmatch import fnmatch
from typing import Any

from rich.console import Console

from autotune.core.text import config_text, time_text
from autotune.records import Shape, Status
from autotune.report.layout import left_out_lines, table
from autotune.tasks.library import BUILT_IN_LIBRARIES, versions
from autotune.tuning.doctor import Health
from autotune.tuning.screen import Screened, ScreenResult

# The leaderboard's image: a pattern for each version, and what to call it. Its Triton is the one that its torch brings.
_LEADERBOARD = {
    "gpu": ("gfx950-256", "MI355X (gfx950-256)"),
    "torch": ("2.10.0+rocm7.1*", "2.10.0+rocm7.1"),
    "hip": ("7.1.*", "ROCm 7.1"),
    "triton": ("3.6.*", "3.6"),
    "aiter": ("312e90b00a", "commit f3be04a"),  # the hash of its sources that tasks/aiter.py takes
}
_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET")


def differences_from_leaderboard(found: dict[str, str]) -> list[str]:
    return [
        f"{name}: {found.get(name, 'none')} here, {label} on the leaderboard"
        for name, (pattern, label) in _LEADERBOARD.items()
        if not fnmatch(found.get(name, ""), pattern)
    ]


def health_data(health: Health) -> dict[str, Any]:
    installed = importlib.metadata.distributions(name="gpu-kernel-autotune")
    machine = {
        "autotune": next((distribution.version for distribution in installed), "not installed"),
        "python": platform.python_version(),
        "system": platform.platform(),
        "device": str(health.device),
        **versions(BUILT_IN_LIBRARIES),
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    variants = [
        {"task": finding.task, "variant": finding.variant, "shape": finding.shape}
        | (
            {"status": trial.status, "config": trial.config, "time_us": trial.time_us, "reason": trial.error}
            if (trial := finding.trial)
            else {"status": "unavailable", "config": None, "time_us": None, "reason": finding.reason}
        )
        for finding in health.findings
    ]
    differences = differences_from_leaderboard(machine | {"gpu": health.device.key})
    return {"machine": machine, "unseen_gpu": health.unseen_gpu, "differences": differences, "variants": variants}


def print_health(screen: Console, health: Health) -> None:
    data = health_data(health)
    for name, value in data["machine"].items():
        screen.print(f"{name}: {value}")
    if health.unseen_gpu:
        screen.print(f"\nOnly the CPU was examined: {health.unseen_gpu}.")
    screen.print("\nDiffers from the leaderboard:" if data["differences"] else "\nMatches the leaderboard's toolchain.")
    for difference in data["differences"]:
        screen.print(f"  {difference}")
    screen.print("Our times are medians. The leaderboard ranks by the mean, after a much longer cache flush.\n")
    rows = [
        [
            row["task"],
            row["shape"],
            row["variant"],
            row["status"],
            *(row["reason"].splitlines()[:1] or [time_text(row["time_us"])]),
        ]
        for row in data["variants"]
    ]
    screen.print(table(("task", "shape", "variant", "status", "default config's time, or reason"), rows))
    for row in data["variants"]:
        if row["status"] not in ("ok", "unavailable"):
            screen.print(f"\n{row['variant']} with {config_text(row['config'])}:\n{row['reason']}")


def _row_data(shape: Shape, row: Screened) -> dict[str, Any]:
    """One screened config. If it launches several kernels, each figure is that of the one that needs most."""
    compiled = row.compiled

    def across(pick: Any, name: str) -> int | None:
        return pick((v for kernel in compiled.kernels if (v := getattr(kernel, name)) is not None), default=None)

    return {
        "shape": shape,
        "variant": compiled.candidate.variant,
        "config": compiled.candidate.config,
        "ran": compiled.ran,
        "status": compiled.status or "not_screened",
        "duplicate_of": row.duplicate_of,
        "registers": across(max, "registers"),
        "spills": across(max, "spills"),
        "lds_bytes": across(max, "shared_bytes"),
        "occupancy": across(min, "occupancy"),
        "kernels": [vars(kernel) for kernel in compiled.kernels],
        "error": "" if compiled.status == Status.OK else compiled.error,
        "is_right": row.verdict and row.verdict.status and row.verdict.status == Status.OK,
        "on_cpu": row.verdict and str(row.verdict),
    }


def screen_data(result: ScreenResult) -> list[dict[str, Any]]:
    return [_row_data(shape, row) for shape, rows in result.shapes.items() for row in rows]


def _cells(index: int, data: dict[str, Any]) -> list[Any]:
    rewritten = {name: value for name, value in (data["ran"] or {}).items() if value != data["config"][name]}
    notes = [
        data["duplicate_of"] is not None and f"duplicate of {data['duplicate_of']}",
        rewritten and f"runs as {config_text(rewritten)}",
        *data["error"].splitlines()[: data["is_right"] is not False],
        data["on_cpu"],
    ]
    figures = [data[name] for name in ("variant", "status", "registers", "spills", "lds_bytes", "occupancy")]
    return [index, *figures, config_text(data["config"]), "; ".join(str(note) for note in notes if note)]


def print_screen(screen: Console, result: ScreenResult) -> None:
    headers = ("#", "variant", "status", "registers", "spills", "LDS bytes", "occupancy", "config", "note")
    for shape, rows in result.shapes.items():
        data = [_row_data(shape, row) for row in rows]
        screen.print(f"{shape}, compiled for {result.device}; nothing was timed")
        screen.print(table(headers, (_cells(*pair) for pair in enumerate(data))))
        kinds = Counter(row["status"] if row["duplicate_of"] is None else "duplicates" for row in data)
        spills = [row["spills"] for row in data if row["spills"] is not None and row["duplicate_of"] is None]
        spilling = f"{sum(map(bool, spills))} with spills" if spills else "spills not known"
        screen.print(
            f"{len(data)} configs: {kinds['ok']} fit ({spilling}), {kinds['duplicates']} duplicates, "
            f"{kinds['compile_failed'] + kinds['timeout']} failures, {kinds['not_screened']} could not be screened"
        )
        answers = Counter(row["is_right"] for row in data if row["on_cpu"])
        ran = f"On the CPU: {answers[True]} right, {answers[False]} wrong, {answers[None]} not run"
        screen.print(f"{ran if answers else 'None was run'}\n")
    for line in left_out_lines(result.left_out):
        screen.print(line)
    screen.print("This is the whole space." if result.whole else "This is a random sample; --trials takes more.")
    screen.print(f"Stored in {result.store}")
