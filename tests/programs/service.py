"""A program with a seed, a length that grows, a hook of its own, and a heavy kernel that comes last."""

import json
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"
import torch
import triton
import triton.language as tl


def cleared(arguments):
    arguments["out"].zero_()


def untimed(call, quantiles):
    return [1.0] * 3


@triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 16)], key=["step"], do_bench=untimed)
@triton.jit
def note(log, step, BLOCK: tl.constexpr):
    tl.store(log + step % 4, 1)


@triton.jit
def dropout(x, out, n, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.where((at * 37 + seed) % 11 < 8, tl.load(x + at, mask=at < n), 0.0), mask=at < n)


@triton.autotune([triton.Config({"BLOCK": size}, pre_hook=cleared) for size in (32, 64, 512)], ["n"], do_bench=untimed)
@triton.jit
def heavy(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, mask=at < n) + tl.load(x + at, mask=at < n), mask=at < n)


def main(steps, *seeds):
    used, x, out = [], torch.randn(500), torch.zeros(500)

    def grid(meta):
        used.append(meta["BLOCK"])
        return (triton.cdiv(500, meta["BLOCK"]),)

    for step in range(steps):
        note[(1,)](torch.zeros(4, dtype=torch.int32), step)
    for seed in seeds:
        dropout[grid](x, out, 500, seed, BLOCK=32)
        assert torch.equal(out, x * ((torch.arange(500) * 37 + seed) % 11 < 8))
    heavy[grid](x, out, 500)
    assert torch.equal(out, x)
    print(json.dumps(used[-2:]), file=sys.stderr)
