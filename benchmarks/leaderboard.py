"""Tune a task's timed leaderboard shapes, then time each winner beside plain torch with the same timer.

TRITON_CACHE_DIR=$(mktemp -d) python benchmarks/leaderboard.py mxfp4 --db results.sqlite
"""

import argparse
import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from recheck import command_s

from autotune import get_best_config
from autotune.measure.timer import GpuTimer, Pace
from autotune.records import Shape
from autotune.tasks.load import BUILT_IN, load_task
from autotune.tasks.task import Task


def interleaved_us(calls: dict[str, Callable[[], Any]], rounds: int = 10) -> dict[str, float]:
    timer = GpuTimer("cold", torch.device("cuda"))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name] += timer.sample_us(call, lambda output: None, 5, Pace())
    return {name: statistics.median(values) for name, values in samples.items()}


def compare(task: Task, shape: Shape, db: str) -> dict[str, float]:
    device = torch.device("cuda")
    inputs = task.make_inputs(shape, device, 0)
    winners = {"best": get_best_config(task, shape, db=db, strict=True)}
    if task.name == "mla":
        winners |= {name: get_best_config(task, shape, f"triton_{name}", db=db) for name in ("bf16", "fp8")}
    calls = {name: task.variant(best.variant).bind(shape, device, best) for name, best in winners.items()}
    times = interleaved_us({name: partial(call, *inputs) for name, call in (calls | {"torch": task.baseline}).items()})
    line = f"{shape!s:16}{winners['best'].variant:19}" + "".join(f"{name} {us:8.2f} µs  " for name, us in times.items())
    line += f"best/torch {times['best'] / times['torch']:.3f}"
    if task.name == "mla":
        rates = {
            name: shape["batch"] * shape["kv_len"] * 576 * size / times[name] / 1e6
            for name, size in (("bf16", 2), ("fp8", 1))
        }
        line += (
            f"  bf16/fp8 {times['bf16'] / times['fp8']:.2f}  KV TB/s: bf16 {rates['bf16']:.2f}, fp8 {rates['fp8']:.2f}"
        )
    print(line, flush=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=BUILT_IN)
    parser.add_argument("--db", required=True)
    arguments = parser.parse_args()
    task = load_task(arguments.task)
    command = ["run", "--task", task.name, "--shapes", "leaderboard", "--db", arguments.db]
    os.environ["AUTOTUNE_SHIPPED"] = ""  # the shipped winners would give the search its answer
    search_s = command_s(*command)
    print(f"tuned in {search_s:.1f} s; torch {torch.__version__}")
    times = [compare(task, task.shape(size), arguments.db) for size in task.shape_sets["leaderboard"]]
    ratio = statistics.geometric_mean(row["best"] / row["torch"] for row in times)
    print(f"geometric mean of best/torch: {ratio:.3f} (torch/best: {1 / ratio:.2f})")


if __name__ == "__main__":
    main()
