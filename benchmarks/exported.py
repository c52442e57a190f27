"""Run an exported submission in a process that can't import autotune, check it, and compare with the stored times.

python benchmarks/exported.py mxfp4 submission.py --device h100 --db results.sqlite

That process loads the check and the timer first, and gets the inputs and references as text. It times as a race does.
"""

import argparse
import ast
import subprocess
import sys
from pathlib import Path

from autotune import get_best_config
from autotune.formats.document import Document
from autotune.tasks.entry import reached_definitions
from autotune.tasks.load import load_task

UNTUNED = {"mxfp4": (37, 1008, 832), "mla": (7, 777)}

CLEAN_PROCESS = """
import runpy, statistics, sys, torch
from autotune.check.expected import Expected
from autotune.measure.timer import Pace, make_timer
sys.modules.update({name: None for name in sys.modules if name.partition(".")[0] == "autotune"})  # imports now fail
custom_kernel, device = runpy.run_path(FILE)["custom_kernel"], torch.device(DEVICE)
clock = make_timer("cold", device)
for shape, variant, own_reference, tolerance, stored_us in CASES:
    samples, pace = [], Pace()
    for seed in range(8 if stored_us else 1):
        inputs = make_inputs(shape, device, seed)
        expected = Expected(globals()[own_reference](*inputs), tolerance)
        assert leaderboard_accepts(custom_kernel(inputs), reference(*inputs))
        samples += clock.sample_us(lambda: custom_kernel(inputs), expected.watch, 5, pace)
        expected.judge()
    time_us = statistics.median(samples)
    stored = f"  stored {stored_us:8.2f} µs  ratio {time_us / stored_us:.3f}" if stored_us else ""
    print(f"{','.join(map(str, shape.values())):16}{variant:19}correct  {time_us:8.2f} µs{stored}", flush=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=UNTUNED)
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", required=True, help="cpu, or the name of this machine's GPU")
    parser.add_argument("--db")
    parser.add_argument("--shape", nargs="*", help="by default the timed and tested shapes, and one never tuned")
    arguments = parser.parse_args()
    task = load_task(arguments.task)
    sizes = arguments.shape or [*(size for sizes in task.shape_sets.values() for size in sizes), UNTUNED[task.name]]
    fallback = ast.literal_eval(Document.read(arguments.file).assignments["FALLBACK"])["variant"]

    cases, needed = [], [task.make_inputs, task.reference, task.accept]
    for shape in dict.fromkeys(map(task.shape, sizes)):
        best = get_best_config(task, shape, device=arguments.device, db=arguments.db)
        variant = task.variant(best.variant if best.match == "exact" else fallback)
        needed.append(variant.reference or task.reference)
        stored_us = best.time_us if best.match == "exact" else None
        cases.append((dict(shape), variant.name, needed[-1].name, variant.tolerance or task.tolerance, stored_us))
    program = [
        *(definition.text for definition in reached_definitions(*needed)),
        f"FILE, DEVICE, CASES = {str(arguments.file)!r}, {'cpu' if arguments.device == 'cpu' else 'cuda'!r}, {cases!r}",
        CLEAN_PROCESS,
    ]
    sys.exit(subprocess.run([sys.executable, "-"], input="\n".join(program), text=True).returncode)


if __name__ == "__main__":
    main()
