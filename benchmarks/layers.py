"""Tunes layers of the installed vLLM without their shipped files, exports them, and has vLLM itself time both files.

    python benchmarks/layers.py FOLDER --task vllm_moe --shape 128,192,2048,8,bf16,0,0,0,1
    python benchmarks/layers.py FOLDER --model MODEL --tp 4

The shape is the task's, without the size. FOLDER gets a copy of vLLM from which the layers' files are taken out, and
the store. Where vLLM ships no file, the comparison is with its default. Both sides are replayed from CUDA graphs, in
turn and with a cold L2 cache, on routings that the tuning has not seen.
"""

import argparse
import glob
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from autotune.core.devices import resolve_device
from autotune.core.shapes import parse_shape
from autotune.libraries.runtimes.file_names import names_of
from autotune.libraries.runtimes.file_places import SHIPPED
from autotune.libraries.runtimes.layers import AS_IS, DIMS, Layer
from autotune.libraries.runtimes.lookups import KERNELS
from autotune.libraries.runtimes.models import layers_of
from autotune.tasks.packages import locate

SEEDS, REPLAYS = range(101, 107), 11


def copy_of_vllm(site: Path) -> Path:
    """Its libraries are links. A block GEMM's file is read from beside the real path of its module."""

    def copy(source: str, target: str) -> None:
        (os.symlink if source.endswith(".so") else shutil.copyfile)(source, target)

    if not (site / "vllm").exists():
        shutil.copytree(locate("vllm")[1][0], site / "vllm", copy_function=copy)
    sys.path.insert(0, str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    return site / "vllm"


def times_us(calls: Sequence[Callable[[], Any]]) -> list[float]:
    import torch

    scratch, samples = torch.empty(256 << 20, dtype=torch.int8, device="cuda"), [[] for _ in calls]
    for _ in range(REPLAYS):
        for call, found in zip(calls, samples, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            scratch.zero_()
            start.record()
            call()
            end.record()
            found.append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) * 1e3 for start, end in found) for found in samples]


def compare(layer: Layer, place: Path, files: Sequence[Path]) -> None:
    """Each file is put in its place in turn, for vLLM's own lookup to read. One that does not exist is its default."""
    import torch

    from autotune.libraries.runtimes.problems import routing
    from autotune.libraries.runtimes.tuning import KEYS
    from autotune.tasks.load import load_task

    task, gpu, ratios = load_task(layer.task), torch.device("cuda", 0), {}
    names = vars(import_module(KERNELS[layer.task].users[0]))
    for size in KEYS:
        inputs, graphs = [list(task.make_inputs(layer.at(size), gpu, seed)) for seed in SEEDS], []
        for each, seed in zip(inputs, SEEDS, strict=True) if layer.kind == "moe" else ():
            each[2] = routing(layer.at(size), gpu, seed)
        for file in files:
            place.unlink(missing_ok=True)
            if file.exists():
                shutil.copyfile(file, place)
            for cached in (each for name, each in names.items() if "config" in name and hasattr(each, "cache_clear")):
                cached.cache_clear()
            for each in inputs:
                (call := partial(task.variants[0].bind(layer.at(size), gpu, {AS_IS: True}), *each))()
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    call()
                graphs.append(graph)
        found = times_us([graph.replay for graph in graphs])
        theirs, ours = statistics.mean(found[: len(SEEDS)]), statistics.mean(found[len(SEEDS) :])
        ratios[size] = ours / theirs
        print(f"m={size}: {theirs:.1f} against our {ours:.1f} µs, {ratios[size]:.3f}", flush=True)
    place.unlink(missing_ok=True)
    print(f"Geometric mean {statistics.geometric_mean(ratios.values()):.3f}, worst {max(ratios.values()):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--task", choices=["vllm_moe", "vllm_gemm"])
    parser.add_argument("--shape")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--tp", type=int, default=1)
    options = parser.parse_args()
    folder, device = options.folder, resolve_device("cuda")
    if options.model:
        layers, _ = layers_of(options.model, "vllm", options.tp, False, device)
        what = ["--model", options.model, "--tp", options.tp]
    else:
        layers = [Layer.of(options.task, parse_shape(options.shape, DIMS[options.task.partition("_")[2]][1:]))]
        what = ["--task", options.task, "--shape", f"1..4096,{options.shape}"]
    vllm = copy_of_vllm(folder / "site")
    places = {layer: vllm / SHIPPED["vllm", layer.kind] / str(names_of(layer, device)[0]) for layer in layers}
    for place in filter(Path.exists, places.values()):
        place.rename(folder / place.name)

    def autotune(*words: Any) -> None:
        subprocess.run([sys.executable, "-m", "autotune", *map(str, words), "--db", folder / "store"], check=True)

    started = time.monotonic()
    autotune("run", *what)
    print(f"Tuned in {time.monotonic() - started:.0f} s", flush=True)
    autotune("export", "--format", "vllm", "-o", folder / "ours")
    for layer, place in places.items():
        print(
            place.name, "against", "the shipped file" if (folder / place.name).exists() else "the default", flush=True
        )
        compare(layer, place, [folder / place.name, *(folder / "ours").rglob(glob.escape(place.name))])


if __name__ == "__main__":
    main()
