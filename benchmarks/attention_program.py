"""The program that benchmarks/programs.py tunes: forward and backward of an operator of flash-linear-attention.

python benchmarks/attention_program.py OPERATOR [record FILE | compare FILE]
"""

import fcntl
import gc
import importlib
import json
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch
from triton.runtime.autotuner import Autotuner

SIZE = (4, 4096, 16, 128)  # batch, tokens, heads, and a head's width
ROUNDS = 30
STARTED = time.monotonic() - (time.time() - psutil.Process().create_time())


def make_step(name: str):
    operator = getattr(importlib.import_module(f"fla.ops.{name.removeprefix('chunk_')}"), name)
    torch.manual_seed(0)
    q, k, v, gate, grad = (torch.randn(SIZE, device="cuda", dtype=torch.bfloat16) for _ in range(5))
    if name == "chunk_delta_rule":
        inputs = [q, torch.nn.functional.normalize(k, dim=-1), v, gate[..., 0].sigmoid()]
    else:
        inputs = [q, k, v, torch.nn.functional.logsigmoid(gate) / 16]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step():
        output = operator(*leaves)[0]
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

    return step


def used_autotuners() -> dict[str, Autotuner]:
    found = (each for each in gc.get_objects() if issubclass(type(each), Autotuner) and each.cache)
    return {f"{each.base_fn.__module__}.{each.base_fn.__name__}": each for each in found}


def kernel_times_us(step, choices: dict[str, dict]) -> dict[str, dict[str, float]]:
    """Each autotuned kernel's time in a whole step, under each set of choices in turn."""
    autotuners, events, launch = used_autotuners(), [], Autotuner.run

    def timed(self, *args, **kwargs):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        result = launch(self, *args, **kwargs)
        end.record()
        events.append((self.base_fn.__name__, start, end))
        return result

    Autotuner.run = timed
    samples = {side: {} for side in choices}
    for _ in range(ROUNDS):
        for side, caches in choices.items():
            for name, autotuner in autotuners.items():
                autotuner.cache = caches[name]
            events.clear()
            torch.cuda._sleep(40_000_000)  # so that the host is ahead throughout
            step()
            torch.cuda.synchronize()
            for name in {name for name, _, _ in events}:
                spent_us = sum(start.elapsed_time(end) * 1e3 for kernel, start, end in events if kernel == name)
                samples[side].setdefault(name, []).append(spent_us)
    return {side: {name: statistics.median(times) for name, times in found.items()} for side, found in samples.items()}


def main(name: str, action: str = "", file: str = "") -> None:
    import triton.testing

    step, waits_s, do_bench = make_step(name), [], triton.testing.do_bench

    def bench_in_turn(call, *args, **kwargs):
        """Another copy of this program may be tuning too. The wait for it is taken off the clock."""
        call()
        with open(Path(file).parents[1] / "gpu.lock", "w") as lock:
            asked = time.monotonic()
            fcntl.flock(lock, fcntl.LOCK_EX)
            waits_s.append(time.monotonic() - asked)
            return do_bench(call, *args, **kwargs)

    triton.testing.do_bench = bench_in_turn
    started = time.monotonic()
    results = step()
    torch.cuda.synchronize()
    report = {"first_call_s": time.monotonic() - started - sum(waits_s), "benchmarks": len(waits_s)}
    report |= {"start_up_s": round(started - STARTED, 1), "library": sys.modules["fla"].__file__}
    if action:
        caches = {kernel: dict(autotuner.cache) for kernel, autotuner in used_autotuners().items()}
    if action == "record":
        torch.save((results, caches), file)
    elif action == "compare":
        expected, theirs = torch.load(file, weights_only=False)
        pairs = zip(results, expected, strict=True)
        report["errors"] = [float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs]
        report["kernels_us"] = kernel_times_us(step, {"triton": theirs, "ours": caches})
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
