"""The wall time of whole commands beside another checkout's, from empty caches, and a race of both sides' winners.

git worktree add ../other COMMIT
python benchmarks/against.py ../other                     # all three commands
python benchmarks/against.py ../other readme --repeats 5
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
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wall_time import empty_caches

from autotune import tune
from autotune.db.store import Store
from autotune.records import Candidate, Shape

OURS = Path(__file__).parents[1]
COMMANDS = {
    "readme": ["--task", "mxfp4", "--shape", "64,7168,2048"],
    "mxfp4": ["--task", "mxfp4", "--shapes", "leaderboard"],
    "mla": ["--task", "mla", "--shapes", "leaderboard"],
}


def run(source: Path, options: Sequence[str]) -> dict[str, Any]:
    """What `autotune run --json` prints, with its seconds."""
    paths = os.pathsep.join(filter(None, [str(source.resolve()), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "autotune", "run", *options, "--db", f"{folder}/db", "--json"]
        started = time.monotonic()
        output = subprocess.check_output(command, env=empty_caches(folder) | {"PYTHONPATH": paths}, cwd=folder)
        return json.loads(output) | {"seconds": time.monotonic() - started}


def raced_us(task: str, entrants: Mapping[Shape, Sequence[Candidate]]) -> dict[Shape, list[float]]:
    """Each shape's entrants in one race. One that can't race gets NaN."""
    with tempfile.TemporaryDirectory() as folder:
        store = Store(f"{folder}/race")
        tune(task, shapes=list(entrants), db=store.path, trials=1, also=entrants)
        times = {(series.shape, trial.candidate): trial.time_us for series, trial in store.finalists()}
    return {shape: [times.get((shape, each)) or math.nan for each in entrants[shape]] for shape in entrants}


def compare(other: Path, name: str, repeats: int) -> None:
    runs = [run(source, COMMANDS[name]) for _ in range(repeats) for source in (OURS, other)]
    report(f"{name}, seconds", [each["seconds"] for each in runs])
    entrants = {
        Shape(results[0]["shape"]): [Candidate(each["winner"]["variant"], each["winner"]["config"]) for each in results]
        for results in zip(*(each["shapes"] for each in runs), strict=True)
    }
    ratios = [report(f"  {shape}, µs", times) for shape, times in raced_us(runs[0]["task"], entrants).items()]
    print(f"  winners: geometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}", flush=True)


def report(what: str, alternating: Sequence[float]) -> float:
    """The values are ours and the other's in turn."""
    ours, theirs = alternating[::2], alternating[1::2]
    ratio = statistics.median(ours) / statistics.median(theirs)
    listed = (" ".join(f"{value:.2f}" for value in side) for side in (ours, theirs))
    print("{}: ours {}; the other's {}".format(what, *listed) + f"; ratio of the medians {ratio:.3f}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, help="a folder that holds the other checkout's autotune/")
    parser.add_argument("commands", nargs="*", default=list(COMMANDS), help=", ".join(COMMANDS))
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.commands:
        compare(arguments.other, name, arguments.repeats)


if __name__ == "__main__":
    main()
