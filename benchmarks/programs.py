"""`autotune run -- COMMAND` against `triton.autotune`, on flash-linear-attention, which must be installed. Needs a GPU.

python benchmarks/programs.py EMPTY_FOLDER ours triton compare exported [OPERATOR]

`compare` needs `ours` and `triton` before it. `exported` needs `ours`, and gives a ratio of first calls after `triton`.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OPERATORS = ("chunk_delta_rule", "chunk_gla")
PROGRAM = [sys.executable, str(Path(__file__).with_name("attention_program.py"))]
AUTOTUNE = [sys.executable, "-m", "autotune"]


def output_of(command: list[str], folder: Path, side: str, **environment: str) -> str:
    """Each side has a Triton cache of its own, which starts empty."""
    environment |= {"TRITON_CACHE_DIR": str(folder / side), "AUTOTUNE_DB": str(folder / "store.sqlite")}
    return subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def ours(folder: Path) -> None:
    started = time.time()
    print(output_of([*AUTOTUNE, "run", "--", *PROGRAM, folder.name], folder, "ours"))
    (folder / "ours.json").write_text(json.dumps({"started": started, "seconds": time.time() - started}))
    print(f"{folder.name}: the whole run took {time.time() - started:.1f} s")


def triton(folder: Path) -> None:
    printed = output_of([*PROGRAM, folder.name, "record", str(folder / "choices")], folder, "triton")
    (folder / "triton.json").write_text(printed)
    print(folder.name, printed)


def kernel_times(served: dict) -> tuple[dict[str, float], dict[str, float]]:
    """With the recorded choices and with ours. They are printed too."""
    their_us, our_us = (served["kernels_us"][side] for side in ("triton", "ours"))
    for kernel in sorted(their_us, key=their_us.get, reverse=True):
        print(f"{kernel:50} {their_us[kernel]:8.1f} {our_us[kernel]:8.1f} µs")
    return their_us, our_us


def compare(folder: Path) -> None:
    run, plain = (json.loads((folder / f"{side}.json").read_text()) for side in ("ours", "triton"))
    command = [*AUTOTUNE, "exec", "--", *PROGRAM, folder.name, "compare", str(folder / "choices")]
    served = json.loads(output_of(command, folder, "ours"))
    their_us, our_us = kernel_times(served)
    print(
        f"{folder.name}: the whole run {run['seconds']:.1f} s, triton.autotune's first call "
        f"{plain['first_call_s']:.1f} s ({plain['benchmarks']} configs): {run['seconds'] / plain['first_call_s']:.3f}\n"
        f"under exec: {served['benchmarks']} configs benchmarked, first call {served['first_call_s']:.1f} s, "
        f"outputs and gradients off by at most {max(served['errors']):.2g} of their norms\n"
        f"kernels' summed time: {sum(our_us.values()):.0f} µs against {sum(their_us.values()):.0f} µs: "
        f"{sum(our_us.values()) / sum(their_us.values()):.3f}"
    )


def exported(folder: Path) -> None:
    """A copy of the library gets shortlists, and runs with nothing of ours. Its choices are then timed beside ours."""
    library, choices = folder / "library", str(folder / "exported_choices")
    for old in (library, folder / "exported"):
        shutil.rmtree(old, ignore_errors=True)
    shutil.copytree(importlib.util.find_spec("fla").submodule_search_locations[0], library / "fla")
    printed = output_of([*AUTOTUNE, "export", "--into", str(library / "fla")], folder, "ours")
    (folder / "export.txt").write_text(printed)
    print(printed[printed.find(f"\n{library}") + 1 :])  # what follows the diff

    (library / "autotune.py").write_text("raise ImportError('autotune is not installed')\n")
    paths = os.pathsep.join(filter(None, [str(library), os.environ.get("PYTHONPATH")]))
    alone = json.loads(output_of([*PROGRAM, folder.name, "record", choices], folder, "exported", PYTHONPATH=paths))
    assert Path(alone["library"]).is_relative_to(library), alone
    print(f"{folder.name}: the copy's first call {alone['first_call_s']:.1f} s ({alone['benchmarks']} configs)")
    if (folder / "triton.json").exists():
        plain_s = json.loads((folder / "triton.json").read_text())["first_call_s"]
        print(f"the original's {plain_s:.1f} s: {alone['first_call_s'] / plain_s:.3f}")

    command = [*AUTOTUNE, "exec", "--", *PROGRAM, folder.name, "compare", choices]
    served = json.loads(output_of(command, folder, "ours"))
    copy_us, our_us = (sum(times.values()) for times in kernel_times(served))
    print(
        f"outputs and gradients off by at most {max(served['errors']):.2g} of their norms\n"
        f"kernels' summed time: the copy's {copy_us:.0f} µs against our {our_us:.0f} µs: {copy_us / our_us:.3f}"
    )


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    steps = {step.__name__: step for step in (ours, triton, compare, exported)}
    if len(sys.argv) < 3 or not set(sys.argv[2:]) <= {*steps, *OPERATORS}:
        sys.exit(__doc__)
    operators = [name for name in OPERATORS if name in sys.argv[2:]] or OPERATORS
    folders = [Path(sys.argv[1], name).resolve() for name in operators]
    for each in folders:
        each.mkdir(parents=True, exist_ok=True)
    for step in filter(steps.get, sys.argv[2:]):
        # Triton tunes on one core, so its two programs run side by side. They take turns on the GPU.
        with ThreadPoolExecutor(len(folders) if step == "triton" else 1) as threads:
            list(threads.map(steps[step], folders))
