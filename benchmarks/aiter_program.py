"""Calls aiter's families at a range of batches, as a server would. Run it plainly, or under `autotune run` or `exec`.

python benchmarks/aiter_program.py CHECKOUT [--families A,B] [--sizes 1,4] [--time OUT.json] [--outputs FILE]
python benchmarks/aiter_program.py --compare BEFORE.json AFTER.json
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from aiter_calls import FAMILIES, ON_NVIDIA, mount

Rows = dict[str, dict[str, dict[str, Any]]]  # by family, then by size

FLUSH_BYTES = 512 << 20
HOLD_CYCLES = 2_000_000  # about 1 ms, in which the host queues the whole call
GPU_SAMPLES = 25
HOST_BATCHES, HOST_CALLS = 15, 20  # a batch is far short of the thousand launches that fill the queue
KEPT_VALUES = 16384


def gpu_time_us(call: Callable[[], Any], flush: torch.Tensor) -> float:
    times_us = []
    for _ in range(GPU_SAMPLES):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(HOLD_CYCLES)
        flush.zero_()
        start.record()
        call()
        end.record()
        torch.cuda.synchronize()
        times_us.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times_us)


def host_time_us(call: Callable[[], Any]) -> float:
    times_us = []
    for _ in range(HOST_BATCHES):
        started = time.perf_counter()
        for _ in range(HOST_CALLS):
            call()
        times_us.append((time.perf_counter() - started) * 1e6 / HOST_CALLS)
        torch.cuda.synchronize()
    return statistics.median(times_us)


def sample_of(output: Any) -> list[torch.Tensor]:
    """The same scattered elements of each tensor in every run. A fixed step could keep to a few columns."""
    samples = []
    for tensor in output if isinstance(output, tuple) else (output,):
        values = tensor.flatten()
        if len(values) > KEPT_VALUES:
            chosen = torch.randint(len(values), (KEPT_VALUES,), generator=torch.Generator().manual_seed(0))
            values = values[chosen.to(values.device)]
        samples.append(values.cpu().float())
    return samples


def relative_error(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """Of the worst tensor, by norm. Infinite if a shape differs or a value is not finite."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return math.inf
    errors = [float((a - b).norm() / b.norm().clamp(min=1e-30)) for a, b in zip(found, expected, strict=True)]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def run(args: argparse.Namespace) -> None:
    mount(args.checkout, args.device)
    expected = torch.load(args.outputs) if args.outputs and args.outputs.exists() else None
    flush = torch.empty(FLUSH_BYTES, dtype=torch.int8, device=args.device) if args.time else None
    samples: dict[tuple[str, int], list[torch.Tensor]] = {}
    rows: Rows = {}

    def visit(family: str, m: int, row: dict[str, Any]) -> None:
        call = FAMILIES[family](m, args.device)
        output = call()
        if args.device == "cuda":
            torch.cuda.synchronize()  # so that a fault is put down to this call
        if args.outputs:
            sample = samples[family, m] = sample_of(output)
            row["finite"] = all(bool(each.isfinite().all()) for each in sample)
            if expected and (family, m) in expected:
                row["error"] = relative_error(sample, expected[family, m])
        if flush is not None:
            row.update(gpu_us=gpu_time_us(call, flush), host_us=host_time_us(call))

    first, step = args.share
    for family, m in list(itertools.product(args.families, args.sizes))[first::step]:
        row = rows.setdefault(family, {})[str(m)] = {}
        try:
            visit(family, m, row)
        except Exception as error:
            row["failure"] = f"{type(error).__name__}: {str(error)[-300:]}"
            print(f"{family} failed at m={m}. {row['failure']}", file=sys.stderr, flush=True)
        if args.time:  # as it goes, so that a run that is stopped leaves what it had
            args.time.write_text(json.dumps(rows, indent=1))
    if args.outputs and expected is None:
        torch.save(samples, args.outputs)
    print(summary([row for sizes in rows.values() for row in sizes.values()]))


def summary(rows: list[dict[str, Any]]) -> str:
    text = f"{len(rows)} calls, {sum('failure' in row for row in rows)} failed"
    if not_finite := sum(not row.get("finite", True) for row in rows):
        text += f", {not_finite} not finite"
    if errors := [row["error"] for row in rows if "error" in row]:
        text += f", largest error {max(errors):.1e}"
    return text


def compare(before: Rows, after: Rows) -> None:
    """Times are after over before, so less than 1 is a gain."""
    width = max(map(len, ["family", *after]))
    print(f"{'family':{width}}   mean  worst  at m   m=16   host    error")
    for family, rows in after.items():
        pairs = {m: (before.get(family, {}).get(m, {}), row) for m, row in rows.items()}
        timed = {m: (old, new) for m, (old, new) in pairs.items() if "gpu_us" in old and "gpu_us" in new}
        line = f"{family:{width}}"
        if timed:
            ratios = {m: new["gpu_us"] / old["gpu_us"] for m, (old, new) in timed.items()}
            host = statistics.geometric_mean(new["host_us"] / old["host_us"] for old, new in timed.values())
            worst = max(ratios, key=ratios.__getitem__)
            error = max((row["error"] for row in rows.values() if "error" in row), default=None)
            line += f"  {statistics.geometric_mean(ratios.values()):.3f}  {ratios[worst]:.3f}  {worst:>4}"
            line += f"  {format(ratios['16'], '.3f') if '16' in ratios else '-':>5}  {host:.3f}"
            line += f"  {'-' if error is None else format(error, '.1e'):>7}"
        for side, name in enumerate(("before", "after")):
            if untimed := [m for m, pair in pairs.items() if "gpu_us" not in pair[side]]:
                line += f"  no time {name} at {','.join(untimed)}"
        print(line)


def families(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(FAMILIES):
        raise argparse.ArgumentTypeError(f"no family {', '.join(sorted(unknown))}. Choose from {', '.join(FAMILIES)}")
    return text.split(",")


def sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",")]


def share(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    if not 0 <= index <= count or not count:
        raise ValueError(text)
    return index % count, count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", nargs="?", type=Path, help="a checkout of aiter")
    parser.add_argument("--families", type=families, default=ON_NVIDIA[:10], help="default: ten that run on an H100")
    parser.add_argument("--sizes", type=sizes, default=[2**power for power in range(12)], help="default: 1,2,4...2048")
    parser.add_argument("--time", type=Path, metavar="OUT.json", help="write each call's cold GPU and warm host µs")
    parser.add_argument("--outputs", type=Path, metavar="FILE", help="compare outputs with FILE, or save it if absent")
    parser.add_argument(
        "--share",
        type=share,
        default=(0, 1),
        metavar="I/N",
        help="make only every Nth call, so that N processes fill Triton's cache side by side; I counts from 0 or 1",
    )
    parser.add_argument("--device", default="cuda", help="where the tensors are (default: cuda)")
    parser.add_argument("--compare", nargs=2, type=Path, metavar=("BEFORE.json", "AFTER.json"))
    args = parser.parse_args()
    if args.compare:
        compare(*(json.loads(path.read_text()) for path in args.compare))
    elif args.checkout:
        run(args)
    else:
        parser.error("name a checkout of aiter, or use --compare")


if __name__ == "__main__":
    main()
