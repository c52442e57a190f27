"""Rounds of `suggest` and `import`, answered from the recorded spaces of one kernel, beside as many random files.

python benchmarks/suggest.py ../shared/spaces/h100/mxfp4-*.gz            # ten results with a time for each shape
python benchmarks/suggest.py --means ../shared/spaces/h100/mxfp4-*.gz    # twenty with only a geometric mean

A submission has a row for each of at most six spaces, and starts with random rows. Configs that do not compile are left
out on both sides, since `suggest` screens them. Any other failure is that of the whole file.
"""

import argparse
import contextlib
import io
import math
import os
import random
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.cli import main as autotune
from autotune.core.devices import resolve_device
from autotune.db.store import Store
from autotune.formats.document import Document
from autotune.leaderboard.evidence import Evidence
from autotune.leaderboard.inplace import choose_rows
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.request import Request
from autotune.leaderboard.rewrite import rewritten
from autotune.records import Status
from autotune.tuning.replay import read_recorded

NOISE, MOST_SHAPES = 0.01, 6

DESCRIPTION = """
import sys
from autotune import Space, Table, Task, Variant
names, times = sys.modules["__main__"].NAMES, sys.modules["__main__"].TIMES
values = {name: sorted({row[i] for rows in times for row in rows}, key=str) for i, name in enumerate(names)}
space = Space(values, lambda config, shape: tuple(config[name] for name in names) in times[shape["number"]])
shapes = {"leaderboard": [(number,) for number in range(len(times))]}
task = Task("recorded", ["number"], print, print, [Variant("none", run=print, space=space)], shape_sets=shapes)
tables = [Table("CONFIGS", names, space, key=("number",))]
"""
Rows = Sequence[tuple[Any, ...]]  # one for each shape
NAMES: list[str] = []
TIMES: list[dict[tuple[Any, ...], float]] = []  # for each shape, over its optimum; infinite for a failure


def command(*arguments: object) -> None:
    options = ["--task", "board.py", "--describe", "board.py", "--device", "h100", "--db", "db"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        autotune([*map(str, arguments), *options], standalone_mode=False)


def rows_of(document: Document) -> Rows:
    return list(document.evaluate(document.assignments["CONFIGS"]).values())


def score(rows: Rows) -> float:
    return math.prod(times[row] for times, row in zip(TIMES, rows, strict=True)) ** (1 / len(rows))


def result(rows: Rows, means: bool, rng: random.Random) -> str:
    if score(rows) == math.inf:
        return '{"runs": [{"mode": "leaderboard", "passed": false}]}'
    if means:
        return f"Geomean score (public) on H100: {score(rows) * rng.lognormvariate(0, NOISE)} s"
    noisy = (times[row] * rng.lognormvariate(0, NOISE) for times, row in zip(TIMES, rows, strict=True))
    return "Ranked Benchmark\n" + "".join(f"number: {n}; seed: 1\n ⏱ {time} ms\n" for n, time in enumerate(noisy))


def tuned(start: Rows, rounds: int, means: bool, seed: int) -> Rows:
    """What `export --into` chooses after that many results, of which the first is the file's own."""
    rng, path = random.Random(seed), Path("my.py")
    Path("board.py").write_text(DESCRIPTION)
    path.write_text(f"CONFIGS = {dict(enumerate(start))}\ndef custom_kernel(data):\n    return CONFIGS\n")
    for number in range(rounds):
        if number:
            command("suggest", "--submission=my.py", "--seed", seed, "--no-screen", "-o", path := Path("next.py"))
        Path("result").write_text(result(rows_of(Document.read(path)), means, rng), encoding="utf-8")
        command("import", "result", "--submission", path)
    request = Request("board.py", describe=Path("board.py"))
    submission = open_submission(Document.read(Path("my.py")), request, "db", execute=Execute.NEVER).submission
    choice = choose_rows(submission, Evidence(submission, Store("db"), resolve_device("h100"), "cold"))
    return rows_of(rewritten(submission, choice.edits))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("spaces", nargs="+", type=Path)
    parser.add_argument("--means", action="store_true", help="results have only a geometric mean")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    rounds, spaces = 20 if given.means else 10, []
    for recorded in map(read_recorded, given.spaces):
        NAMES[:], best = recorded.names, recorded.optimum_us
        trials = ((row, trial) for row, trial in recorded.trials.items() if trial.status != Status.COMPILE_FAILED)
        spaces.append({row: (trial.time_us or math.inf) / best for row, trial in trials})
    figures: dict[str, list[float]] = {"start": [], "random": [], "suggest": []}
    for seed in range(given.seeds):
        rng = random.Random(seed)
        TIMES[:] = rng.sample(spaces, min(MOST_SHAPES, len(spaces)))
        start = [rng.choice([row for row, time in times.items() if time < math.inf]) for times in TIMES]
        others = zip(*(rng.sample(list(times), rounds - 1) for times in TIMES), strict=True)
        files: list[Rows] = [start, *others]
        # The random side is spared the noise. With a time for each shape, it too may take rows from several files.
        mixed = [min(rows, key=times.__getitem__) for times, rows in zip(TIMES, zip(*files, strict=True), strict=True)]
        figures["start"].append(score(start))
        figures["random"].append(min(map(score, files)) if given.means else score(mixed))
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            figures["suggest"].append(score(tuned(start, rounds, given.means, seed)))
    print(f"score / optimum after {rounds} results: the geometric mean of {given.seeds} seeds, and each")
    for name, each in figures.items():
        print(f"{name:8}{statistics.geometric_mean(each):.3f}  ", *(f"{figure:.2f}" for figure in each))


if __name__ == "__main__":
    main()
