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


def run(source: Path, options: Sequence[str], folder: str) -> dict[str, Any]:
    """What `autotune run --json` prints, with its start and its seconds. Its store and caches are in `folder`."""
    command = [sys.executable, "-m", "autotune", "run", "--db", f"{folder}/db", "--json", *options]
    paths = os.pathsep.join(filter(None, [str(source.resolve()), os.environ.get("PYTHONPATH")]))
    started = time.time()
    environment = empty_caches(folder) | {"PYTHONPATH": paths}
    output = subprocess.run(command, env=environment, cwd=folder, stdout=subprocess.PIPE, check=False).stdout
    return json.loads(output) | {"started": started, "seconds": time.time() - started}


def raced_us(task: str, entrants: Mapping[Shape, Sequence[Candidate]], folder: str) -> dict[Shape, list[float]]:
    """Each shape's entrants in one race, with the kernels that `folder` holds. One that can't race gets NaN."""
    os.environ.update(empty_caches(folder))
    store = Store(f"{folder}/race")
    tune(task, shapes=list(entrants), db=store.path, trials=1, also=entrants)
    times = {(series.shape, trial.candidate): trial.time_us for series, trial in store.finalists()}
    return {shape: [times.get((shape, each)) or math.nan for each in entrants[shape]] for shape in entrants}


def compare(other: Path, name: str, repeats: int, scratch: str) -> None:
    folders = [tempfile.mkdtemp(dir=scratch) for _ in range(2 * repeats)]
    runs = [
        run(source, COMMANDS[name], folder) for source, folder in zip([OURS, other] * repeats, folders, strict=True)
    ]
    report(f"{name}, seconds", [each["seconds"] for each in runs])
    entrants = {
        Shape(results[0]["shape"]): [Candidate(each["winner"]["variant"], each["winner"]["config"]) for each in results]
        for results in zip(*(each["shapes"] for each in runs), strict=True)
    }
    ratios = [
        report(f"  {shape}, µs", times) for shape, times in raced_us(runs[0]["task"], entrants, folders[0]).items()
    ]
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
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments.other, name, arguments.repeats, scratch)


if __name__ == "__main__":
    main()
