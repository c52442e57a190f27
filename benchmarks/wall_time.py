"""How soon each tuner has how fast a kernel, from an empty Triton cache, with start-up on every clock.

python benchmarks/wall_time.py results.json ours triton long race    # on the GPU; each step adds to the file
python benchmarks/wall_time.py results.json report --plot wall-time.png
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from autotune.db.store import Store

SHAPES = {"mla": "32,8192", "mxfp4": "64,7168,2048"}
SEEDS = range(5)
# Helion 1.4.0's best bf16 kernel at 32,8192, and when it reached it. Measured apart, on the same kind of machine.
HELION_US, HELION_S = 131.0, 275
AS_FAST = 1.005  # one config, raced twice, differs by about this much
PEERS = Path(__file__).with_name("peers.py")

Results = dict[str, dict[str, Any]]


def empty_caches(folder: str) -> dict[str, str]:
    caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "TORCH_EXTENSIONS_DIR": f"{folder}/extensions"}
    return os.environ | caches | {"AUTOTUNE_SHIPPED": ""}


def best_so_far(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    curve: list[tuple[float, float]] = []
    for seconds, time_us in sorted(points):
        if not curve or time_us < curve[-1][1]:
            curve.append((round(seconds, 2), time_us))
    return curve


def run_ours(task: str, *options: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["run", "--task", task, "--shape", SHAPES[task], "--db", f"{folder}/db", "--json", *map(str, options)]
        started = time.time()
        output = subprocess.check_output([sys.executable, "-m", "autotune", *command], env=empty_caches(folder))
        seconds = time.time() - started
        trials = [trial for _, trial in Store(f"{folder}/db").trials()]
    winner = json.loads(output)["shapes"][0]["winner"]
    curve = best_so_far([(trial.created_at - started, trial.time_us) for trial in trials if trial.time_us])
    return {"seconds": seconds, "trials": len(trials), "curve": curve, **{k: winner[k] for k in ("variant", "config")}}


def ours(results: Results) -> None:
    for task in SHAPES:
        results[task] |= {f"seed {seed}": run_ours(task, "--seed", seed) for seed in SEEDS}
    results["mla"]["no lossy"] = run_ours("mla", "--no-lossy")


@contextmanager
def beside(peer: str, results: Results) -> Iterator[None]:
    """Run a peer on each task, with a core of its own that nothing started in the block may use."""
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        running = {
            task: subprocess.Popen(
                [sys.executable, PEERS, peer, task, shape, str(time.time())],
                env=empty_caches(f"{folder}/{task}"),
                stdout=subprocess.PIPE,
                preexec_fn=partial(os.sched_setaffinity, 0, [core]),
            )
            for (task, shape), core in zip(SHAPES.items(), cores, strict=False)
        }
        os.sched_setaffinity(0, cores[len(running) :])
        try:
            yield
        finally:
            os.sched_setaffinity(0, cores)
            for task, process in running.items():
                if output := process.communicate()[0]:
                    found = json.loads(output)
                    results[task][peer] = found | {"curve": best_so_far(found["curve"])}


def triton(results: Results) -> None:
    with beside("triton", results):
        pass


def long(results: Results) -> None:
    """The Optuna loops take as long and need a core each, so they run meanwhile. All take turns on the GPU."""
    with beside("optuna", results):
        for task, runs in results.items():
            seconds = 10 * statistics.median(runs[f"seed {seed}"]["seconds"] for seed in SEEDS)
            runs["long"] = run_ours(task, "--seed", 100, "--seconds", round(seconds)) | {
                "asked_seconds": round(seconds)
            }


def race(results: Results) -> None:
    """Every winner again, interleaved in this one process."""
    import torch
    from leaderboard import interleaved_us

    from autotune.tasks.load import load_task

    device = torch.device("cuda")
    for name, runs in results.items():
        task = load_task(name)
        shape = task.shape(SHAPES[name])
        inputs = task.make_inputs(shape, device, 0)
        calls = {
            label: partial(task.variant(run["variant"]).bind(shape, device, run["config"]), *inputs)
            for label, run in runs.items()
            if "config" in run
        }
        for label, time_us in interleaved_us(calls, rounds=30).items():
            runs[label]["raced_us"] = time_us


def reached(run: dict[str, Any], time_us: float) -> float:
    return next((seconds for seconds, best_us in run["curve"] if best_us <= time_us), math.inf)


def report(results: Results) -> None:
    for task, runs in results.items():
        print(f"{task} {SHAPES[task]}")
        for label, run in runs.items():
            rest = f"{run['variant']} {run['raced_us']:.2f} µs" if "raced_us" in run else run.get("remark", "")
            print(f"  {label:9}{run['seconds']:7.1f} s {run['trials']:5} trials  {rest}")
        seeded = [runs[f"seed {seed}"] for seed in SEEDS]
        times = [run["raced_us"] for run in seeded]
        print(f"  slowest winner / fastest winner: {max(times) / min(times):.3f}")
        if "long" in runs:
            print("  winner / long search's:", *(f"{time_us / runs['long']['raced_us']:.3f}" for time_us in times))
        if peer := runs.get("optuna"):
            # Trials in different processes differ by 2-3%, so each run is held to its own time for its winner.
            goals = [run["curve"][-1][1] * peer["raced_us"] * AS_FAST / run["raced_us"] for run in seeded]
            waits = list(map(reached, seeded, goals))
            print(
                "  seconds to Optuna's kernel:",
                *waits,
                f"(median {statistics.median(waits) / peer['seconds']:.3f} of its time)",
            )
        if "no lossy" in runs:
            print(f"  seconds to {HELION_US} µs with no lossy variant: {reached(runs['no lossy'], HELION_US)}")


def plot(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    styles = {
        "seed": ("autotune, five seeds", "tab:blue"),
        "long": ("autotune, ten times as long", "tab:green"),
        "no": ("autotune --no-lossy", "tab:cyan"),
        "optuna": ("serial Optuna TPE, 300 trials", "tab:orange"),
        "triton": ("triton.autotune, a sample; mla without its merge", "tab:red"),
    }
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    for axes, (task, runs) in zip(panels, results.items(), strict=True):
        for label, run in runs.items():
            name, colour = styles[label.split()[0]]
            seconds, times = zip(*run["curve"], (run["seconds"], run["curve"][-1][1]), strict=True)
            shown = name if label == "seed 0" or not label.startswith("seed") else None
            axes.step(seconds, times, where="post", color=colour, label=shown, marker="o", markevery=[-1], ms=4, lw=1.2)
        if task == "mla":
            axes.plot(HELION_S, HELION_US, "k*", label="Helion 1.4.0 (bf16, measured apart)")
        best = min(run["curve"][-1][1] for run in runs.values())
        axes.set(xscale="log", ylim=(0.95 * best, 2.2 * best), title=f"{task} {SHAPES[task]} on an H100")
        axes.set(xlabel="seconds from the command's start", ylabel="best time so far, µs")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    steps = {step.__name__: step for step in (ours, triton, long, race, report)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("steps", nargs="+", choices=steps)
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {task: {} for task in SHAPES}
    for step in arguments.steps:
        try:
            steps[step](results)
        finally:
            arguments.results.write_text(json.dumps(results) + "\n")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
