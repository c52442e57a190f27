"""Run an exported submission in a process that can't import autotune, check its outputs, and compare its times.

python benchmarks/exported.py mxfp4 submission.py --db results.sqlite

Inputs are made here and reach that process as tensors, and its outputs come back the same way.
"""

import argparse
import inspect
import sys
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing

UNTUNED = {"mxfp4": (37, 1008, 832), "mla": (7, 777)}


def serve(path: str, timer_source: str, connection: Any) -> None:
    sys.modules["autotune"] = None  # type: ignore[assignment]  # any import of it now fails
    import runpy

    custom_kernel = runpy.run_path(path)["custom_kernel"]
    timer: dict[str, Any] = {"__name__": __name__}
    exec(timer_source, timer)  # the tuner's own timer, which needs only torch
    while (inputs := connection.recv()) is not None:
        output = custom_kernel(inputs)
        samples = []
        if output.is_cuda:
            sample_us = timer["GpuTimer"]("cold", output.device).sample_us
            samples = sample_us(lambda inputs=inputs: custom_kernel(inputs), lambda output: None, 100, timer["Pace"]())
        connection.send((output.cpu(), samples))
        del inputs


def main() -> None:
    import statistics

    from autotune import get_best_config
    from autotune.measure import timer
    from autotune.measure.check import Expected
    from autotune.tasks.load import load_task

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=UNTUNED)
    parser.add_argument("file", type=Path)
    parser.add_argument("--db")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", nargs="*", help="by default the timed and tested shapes, and one never tuned")
    arguments = parser.parse_args()
    task, device = load_task(arguments.task), torch.device(arguments.device)
    sizes = arguments.shape or [*(size for sizes in task.shape_sets.values() for size in sizes), UNTUNED[task.name]]
    fallback = next(line for line in arguments.file.read_text().splitlines() if line.startswith("FALLBACK"))

    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(str(arguments.file), inspect.getsource(timer), theirs), daemon=True)
    process.start()
    theirs.close()
    for shape in dict.fromkeys(map(task.shape, sizes)):
        inputs = task.make_inputs(shape, device, 12345)
        ours.send(inputs)
        output, samples = ours.recv()
        best = get_best_config(task, shape, device=device, db=arguments.db)
        variant = task.variant(best.variant if best.match == "exact" else fallback.split("'")[3])
        expected = Expected((variant.reference or task.reference)(*inputs))
        expected.judge([expected.errors(output.to(device))], variant.tolerance or task.tolerance)
        if not (task.accept and task.accept(output.to(device), task.reference(*inputs))):
            sys.exit(f"{shape}: outside the leaderboard's tolerance")
        line = f"{shape!s:16}{variant.name:19}correct"
        if samples:
            line += f"  {statistics.median(samples):8.2f} µs"
        if samples and best.match == "exact" and best.time_us:
            line += f"  stored {best.time_us:8.2f} µs  ratio {statistics.median(samples) / best.time_us:.3f}"
        print(line, flush=True)
    ours.send(None)
    process.join()


if __name__ == "__main__":
    main()
