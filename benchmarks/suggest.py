"""Ten rounds of `suggest` and `import`, answered from recorded GEMM spaces, beside ten random picks.

python benchmarks/suggest.py ../shared/spaces/h100/mxfp4-*.gz

One submission has a row for each file's shape. Both sides start from the same random row, which is never timed.
"""

import contextlib
import io
import math
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

from autotune.cli import main as autotune
from autotune.formats.document import Document
from autotune.tuning.replay import Recorded, read_recorded

ROUNDS, SEEDS = 10, 20

DESCRIPTION = """
import sys
from autotune import Space, Table
spaces = sys.modules["__main__"].SPACES
names = next(iter(spaces.values())).names
values = {name: list(dict.fromkeys(v for each in spaces.values() for v in each.space.params[name])) for name in names}
legal = lambda config, shape: tuple(config[name] for name in names) in spaces[tuple(shape.values())].trials
tables = [Table("CONFIGS", names, Space(values, legal))]
"""
SPACES: dict[tuple[int, ...], Recorded] = {}


def command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        autotune(
            [*map(str, arguments), "--describe", "tables.py", "--device", "h100", "--db", "db"], standalone_mode=False
        )


def suggested(start: dict[tuple[int, ...], object], seed: int) -> dict[tuple[int, ...], float]:
    Path("tables.py").write_text(DESCRIPTION)
    Path("my.py").write_text(f"CONFIGS = {start}\ndef custom_kernel(data):\n    return CONFIGS\n")
    Path("shapes").write_text("\n".join(map(str, SPACES)))
    best = dict.fromkeys(SPACES, math.inf)
    for _ in range(ROUNDS):
        command("suggest", "--submission=my.py", "--shapes=shapes", "--seed", seed, "--no-screen", "-o", "next.py")
        document, lines = Document.read(Path("next.py")), []
        for i, (shape, row) in enumerate(document.evaluate(document.assignments["CONFIGS"]).items()):
            time_us = SPACES[shape].trials[row].time_us
            lines.append(f"benchmark.{i}.spec: m: {shape[0]}; n: {shape[1]}; k: {shape[2]}; seed: 1")
            lines.append(f"benchmark.{i}.mean: {time_us * 1e3}" if time_us else f"benchmark.{i}.status: fail")
            best[shape] = min(best[shape], time_us or math.inf)
        Path("result").write_text("\n".join(lines))
        command("import", "result", "--submission", "next.py")
    return best


def main() -> None:
    SPACES.update({tuple(space.shape.values()): space for space in map(read_recorded, map(Path, sys.argv[1:]))})
    ours, blind = [], []
    for seed in range(SEEDS):
        rng = random.Random(seed)
        picks = {shape: rng.sample(list(space.trials), ROUNDS + 1) for shape, space in SPACES.items()}
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            found = suggested({shape: rows[0] for shape, rows in picks.items()}, seed)
        for shape, space in SPACES.items():
            ours.append(found[shape] / space.optimum_us)
            blind.append(min(space.trials[row].time_us or math.inf for row in picks[shape][1:]) / space.optimum_us)
    print(f"best found / optimum after {ROUNDS} rounds, geometric mean of {len(SPACES)} shapes and {SEEDS} seeds")
    print(f"suggest {statistics.geometric_mean(ours):.3f}\nrandom  {statistics.geometric_mean(blind):.3f}")


if __name__ == "__main__":
    main()
