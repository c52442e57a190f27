"""What a trial costs, here and in another checkout: its wall time, and its launches and waits for the device.

python benchmarks/check_cost.py --against CHECKOUT [--device cuda:0]

Each checkout times the same compiled config again and again, in a process of its own, so all that differs is the
check. A clear loser, as most trials are, takes fewer samples than a contender.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

CASES = {
    "cuda": [("mxfp4", (64, 7168, 2048), "triton_fused"), ("mla", (32, 1024), "triton_bf16")],
    "cpu": [("mxfp4", (8, 256, 256), "torch_blocked"), ("mla", (2, 128), "torch_bmm")],
}
COUNTED = {"launches": ("Launch", "Memcpy", "Memset"), "waits": ("Synchronize",)}


def trial_runner(task, shape, device):
    import torch

    try:
        from autotune.measure.trial import TrialRunner
    except ImportError:  # the first release
        from autotune.measure.bench import Bench

        from autotune.workers.transport import pack

        bench = Bench(pack(task), device, "cold")
        described = bench.open()
        bench.load(shape)
        return bench, described
    from autotune.core.devices import resolve_device
    from autotune.measure.timer import make_timer

    described = resolve_device(device)
    device = torch.device(described.torch_name)
    return TrialRunner(task, shape, device, make_timer("cold", device)), described


def trials_of(name, size, variant, device):
    """A function that runs one trial, and returns the milliseconds of making its inputs and of the rest."""
    from autotune.records import Candidate
    from autotune.tasks.load import load_task

    task = load_task(name)
    shape = task.shape(size)
    runner, described = trial_runner(task, shape, device)
    candidate = Candidate(variant, task.variant(variant).space_for(described).default_config(shape))

    def trial(slow_us, while_measuring=lambda measure: measure()):
        started = time.perf_counter()
        runner.set_problem(variant, None)
        made = time.perf_counter()
        runner._entrants.clear()  # as for a config that it has not met
        runner.prepare(candidate)
        result = while_measuring(lambda: runner.measure(candidate, False, slow_us))
        assert not result.error, result.error
        return {
            "inputs ms": (made - started) * 1e3,
            "trial ms": (time.perf_counter() - made) * 1e3,
            "µs": result.time_us,
        }

    return trial


def count_calls(trial, slow_us):
    from torch.profiler import profile

    counts = {}

    def counting(measure):
        with profile() as profiler:
            result = measure()
        events = profiler.events()
        counts["torch calls"] = sum(e.name.startswith("aten::") and e.cpu_parent is None for e in events)
        driver = [event.name for event in events if event.name.startswith(("cu", "hip"))]
        counts.update({kind: sum(any(w in name for w in words) for name in driver) for kind, words in COUNTED.items()})
        return result

    trial(slow_us, counting)
    return counts


def measure_here(device, trials):
    runs, rows = {}, {}
    for name, size, variant in CASES[device.partition(":")[0]]:
        trial = trials_of(name, size, variant, device)
        for kind, slow_us in [("contender", math.inf), ("loser", 1e-3)]:
            label = f"{name} {kind}"
            runs[label], found = (trial, slow_us), [trial(slow_us) for _ in range(trials + 3)][3:]
            rows[label] = {key: statistics.median(each[key] for each in found) for key in found[0]}
            rows[label]["inputs ms"] = statistics.mean(each["inputs ms"] for each in found)
    for label, run in runs.items():  # last, since the profiler slows what follows it
        rows[label] |= count_calls(*run)
    print(json.dumps(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--trials", type=int, default=25)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        return measure_here(arguments.device, arguments.trials)
    command = [sys.executable, __file__, "--here", "--device", arguments.device, "--trials", str(arguments.trials)]
    found = []
    for tree in filter(None, [Path(__file__).parents[1], arguments.against]):
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree.resolve())}, text=True)
        found.append(json.loads(output.splitlines()[-1]))
    print(f"{'':32}{'here':>10}{'there':>10}{'ratio':>8}")
    for label, figures in found[0].items():
        for key, ours in figures.items():
            theirs = found[-1][label][key]
            print(f"{label:18}{key:14}{ours:10.4g}{theirs:10.4g}{ours / theirs if theirs else math.nan:8.2f}")


if __name__ == "__main__":
    main()
