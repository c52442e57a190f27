"""Tunes the program of `aiter_program.py`, and times it before, under `exec`, and with the exported files alone.

    python benchmarks/aiter_tuning.py CHECKOUT FOLDER [--families A,B] [--sizes 1,4] [--walk 20]

The run starts with an empty store and an empty Triton cache, both in FOLDER. With `--walk` and one GEMM family, that
many configs of its space are also compiled and timed one after another, as by a tuner that walks a space.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).with_name("aiter_program.py")
AUTOTUNE = [sys.executable, "-m", "autotune"]
WALKED_SIZE, DRAWS = 16, 20_000
TURNS = 3


def call(*command: Any, **options: Any) -> Any:
    return subprocess.run(list(map(str, command)), check=True, **options)


def timed_run(command: list[Any]) -> tuple[Any, float, list[int]]:
    """Its JSON, its seconds, and the GPU's used MiB at each second."""
    used: list[int] = []
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop=1"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watcher:
        threading.Thread(target=used.extend, args=(map(int, watcher.stdout or ()),), daemon=True).start()
        started = time.monotonic()
        try:
            result = call(*command, stdout=subprocess.PIPE)
        finally:
            watcher.terminate()
        return json.loads(result.stdout), time.monotonic() - started, used


def tune(program: list[Any], folder: Path) -> None:
    folder.mkdir(parents=True)
    result, seconds, used = timed_run([*AUTOTUNE, "run", "--json", "--", *program])
    (folder / "run.json").write_text(json.dumps(result))
    lines, quarters = result["functions"], [used[n * len(used) // 4 : (n + 1) * len(used) // 4] for n in range(4)]
    print(f"autotune run: {seconds:.1f} s, {sum(line['trials'] for line in lines)} trials, {len(lines)} forms of call.")
    print(f"Most GPU memory in each quarter of it: {', '.join(str(max(each, default=0)) for each in quarters)} MiB.")
    for line in (line for line in lines if line["remark"] or line["wrong"]):
        print(f"{line['function']}: {line['wrong']} configs were wrong. {line['remark']}")


def time_in_turns(sides: Mapping[str, list[Any]], folder: Path) -> None:
    """One process differs from the next by a percent or two, so each time is the median of several."""
    found: dict[str, list[Any]] = {side: [] for side in sides}
    for side in [*sides] * TURNS:
        call(*sides[side], "--time", path := folder / f"{side}.json", "--outputs", folder / "outputs.pt")
        found[side].append(json.loads(path.read_text()))
    for side, turns in found.items():
        for family, rows in turns[-1].items():
            for m, row in rows.items():
                times = row.keys() & {"gpu_us", "host_us"}
                row |= {name: statistics.median(turn[family][m][name] for turn in turns) for name in times}
        (folder / f"{side}.json").write_text(json.dumps(turns[-1]))


def walk(checkout: Path, family: str, values: Mapping[str, list[Any]], count: int) -> None:
    import torch
    from aiter_calls import FAMILIES, mount
    from aiter_program import FLUSH_BYTES, gpu_time_us

    from autotune.capture.calls.replay import TrialAnswers
    from autotune.capture.calls.space import space_at
    from autotune.core.devices import resolve_device
    from autotune.records import Shape
    from autotune.serve.calls.form import form_of
    from autotune.serve.calls.lookups import hook_lookup

    mount(checkout)
    from aiter.ops.triton.utils import gemm_config_utils

    hook_lookup(name := f"{gemm_config_utils.__name__}:get_gemm_config", gemm_config_utils.get_gemm_config)
    op, flush = FAMILIES[family](WALKED_SIZE, "cuda"), torch.empty(FLUSH_BYTES, dtype=torch.int8, device="cuda")
    output = (answers := TrialAnswers([name], {}, {})).during(op, (), {})
    (question,) = answers.questions
    space = space_at(question.own, values, (), question.key, form_of({"x": output, "w": output}), resolve_device(None))
    rng = random.Random(0)
    drawn = [space.canonical({n: rng.choice(v) for n, v in space.params.items()}, Shape()) for _ in range(DRAWS)]
    legal, started = list(filter(None, drawn)), time.monotonic()
    for config in legal[:count]:
        with suppress(Exception):  # it does not fit, and has cost its compile
            TrialAnswers([name], {}, config).during(gpu_time_us, (op, flush), {})
    each_s, size = (time.monotonic() - started) / count, space.grid_size * len(legal) / DRAWS
    print(f"Walking {family} at m={WALKED_SIZE}: {each_s:.2f} s a config, in a sample of {count}.", end=" ")
    print(f"The {size:,.0f} configs of that one size would take about {each_s * size:,.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("folder", type=Path, help="a new one, for the store, the export and the results")
    parser.add_argument("--walk", type=int, default=0, metavar="CONFIGS")
    parser.add_argument("--only-run", action="store_true", help="leave out the timing before and after")
    parser.add_argument("--only-timing", action="store_true", help="of a run that FOLDER has already")
    args, for_the_program = parser.parse_known_args()
    folder = args.folder
    os.environ.update(AUTOTUNE_DB=str(folder / "store.sqlite"), TRITON_CACHE_DIR=str(folder / "cache"))
    program = [sys.executable, PROGRAM, args.checkout, *for_the_program]
    if not args.only_timing:
        tune(program, folder)
    if not args.only_run:
        exported = shutil.copytree(args.checkout, folder / "aiter")
        call(*AUTOTUNE, "export", "--format", "aiter", "-o", exported)
        sides = {"before": program, "exec": [*AUTOTUNE, "exec", "--", *program]}
        time_in_turns(sides | {"exported": [sys.executable, PROGRAM, exported, *for_the_program]}, folder)
        for old, new in (("before", "exec"), ("before", "exported"), ("exported", "exec")):
            print(f"\n{new} over {old}:", flush=True)
            call(sys.executable, PROGRAM, "--compare", folder / f"{old}.json", folder / f"{new}.json")
    if args.walk:
        os.environ["TRITON_CACHE_DIR"] = str(folder / "walk")
        (line,) = json.loads((folder / "run.json").read_text())["functions"]
        walk(args.checkout, for_the_program[for_the_program.index("--families") + 1], line["space"], args.walk)


if __name__ == "__main__":
    main()
