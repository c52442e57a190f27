"""Searches that stop by themselves, beside c8a3980's search and stopping rule on the same simulated clock.

git worktree add ../release c8a3980
autotune replay FILES --until-stop --in-flight 15 --seeds 20 --json > ours.json
python benchmarks/stopping.py ../release ours.json
"""

import importlib
import json
import math
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace

from autotune.tuning.replay import VARIANT, Machine, Recorded, read_recorded

IN_FLIGHT = 15


def import_release(folder: str) -> SimpleNamespace:
    """From here on `autotune` means the release. What was imported above keeps working."""
    for name in [name for name in sys.modules if name.split(".")[0] == "autotune"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    names = ("records", "search.budget", "search.study")
    return SimpleNamespace(**{name.split(".")[-1]: importlib.import_module(f"autotune.{name}") for name in names})


def release_search(release: SimpleNamespace, recorded: Recorded, seed: int) -> tuple[float, float]:
    """The best time found over the optimum, and the simulated seconds."""
    budget = release.budget.Budget(SimpleNamespace(trials=None, seconds=None), on_gpu=True, is_warm=False)
    search = release.study.Search({VARIANT: recorded.space}, release.records.Shape(recorded.shape), seed=seed)
    machine, done = Machine(recorded, set()), []
    while not budget.ended(done, math.inf):
        while machine.started - len(done) < IN_FLIGHT and (candidate := search.ask()):
            machine.submit(candidate)
        if machine.started == len(done):
            break
        trial = machine.next_trial()
        status = release.records.Status(trial.status.value)
        done.append(release.records.Trial(trial.variant, trial.config, status, trial.time_us))
        search.tell(done[-1])
    return min(trial.time_us or math.inf for trial in done) / recorded.optimum_us, machine.now_s


def report(name: str, ratios: list[float], seconds: float) -> None:
    off, mean = sum(ratio > 1.03 for ratio in ratios), statistics.geometric_mean(ratios)
    print(f"{name}: {off} of {len(ratios)} runs over 3% off, geometric mean {mean:.4f}, {seconds:.1f} simulated s")


def main(folder: str, replayed: str) -> None:
    ours = json.loads(Path(replayed).read_text())
    our_s, their_s, ratios = sum(each["simulated_s"] for each in ours), 0.0, []
    report("ours", [ratio for each in ours for ratio in each["ratios"]], our_s)
    files = [read_recorded(Path(each["file"])) for each in ours]
    release = import_release(folder)
    for recorded, each in zip(files, ours, strict=True):
        runs = [release_search(release, recorded, seed) for seed in range(len(each["ratios"]))]
        ratios += [ratio for ratio, _ in runs]
        their_s += statistics.fmean(seconds for _, seconds in runs)
    report("the release", ratios, their_s)
    print(f"time: {our_s / their_s:.2f} of the release's")


if __name__ == "__main__":
    main(*sys.argv[1:])
