"""Kernels with a config that is wrong where one launch can't show it. Left to itself, Triton keeps a right one.

Its arguments name the launches to make. It prints those that gave a wrong result, and the tiles that each ran with.
"""

import json
import os
import sys

import torch
from forms import DEVICE, blocks, places, tl, triton, values

torch.manual_seed(0)
LAUNCHES, RAN = {}, {}


def launch(function):
    LAUNCHES[function.__name__] = function
    return function


def tuned(*sizes, key=()):
    """With the largest tile as the fastest, in the interpreter."""
    return lambda fn: triton.autotune(blocks(*sizes), list(key), do_bench=lambda call, quantiles: [1.0] * 3)(
        triton.jit(fn)
    )


def over(n, kernel, *arguments, whole=triton.cdiv):
    tiles = []
    kernel[lambda meta: tiles.append(meta["B"]) or (whole(n, meta["B"]),)](*arguments)
    RAN.setdefault(kernel.base_fn.__name__, []).append(tiles[-1])


def sum_kernel(x, out, n, B: tl.constexpr):
    total = tl.zeros([B], tl.float32)
    for step in range(n // B):
        total += tl.load(x + tl.program_id(0) * n + step * B + tl.arange(0, B))
    tl.store(out + tl.program_id(0), tl.sum(total))


SUMS = {"dull": tuned(32, 64, 128, key=["n"])(sum_kernel), "most": tuned(16, 64, 128, key=["n"])(sum_kernel)}


def sums(name, x):
    out = values(2)
    over(2, SUMS[name], x, out, x.shape[1], whole=lambda n, size: n)
    return torch.allclose(out, x.sum(1), atol=1e-3, equal_nan=True)


@launch
def warm_ups():
    """Each key is launched only on values that hide the dropped tail."""
    with_infinity = values(2, 448)
    with_infinity[:, 0] = torch.inf
    return all(sums("dull", x) for x in (values(2, 192) * 0, values(2, 320) * torch.nan, with_infinity))


@launch
def real_sums():
    return all(sums("dull", values(2, n)) for n in (192, 320, 448))


@launch
def most_drop_the_tail():
    return sums("most", values(2, 144))


@tuned(32, 64, 256)
def copy_kernel(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.load(x + at))


def copies(kernel, n):
    x, out = values(n), values(n)
    over(n, kernel, x, out, whole=lambda n, size: n // size)
    return out.equal(x)


@launch
def round_size():
    return copies(copy_kernel, 256)


@launch
def awkward_size():
    return copies(copy_kernel, 320)


@launch
def large_size():
    return copies(copy_kernel, 2048)


@tuned(16, 64, 128)
def skipping_kernel(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.load(x + at))


@launch
def most_skip_stores():
    return copies(skipping_kernel, 144)


@tuned(32, 64, 128)
def pair_kernel(pair, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    loaded = tl.load(pair[0] + at)
    tl.store(pair[1] + at, tl.abs(loaded) if B == 128 and loaded.dtype == tl.float16 else loaded)


@launch
def hidden_dtype():
    pairs = [(values(128).to(dtype), values(128).to(dtype)) for dtype in (torch.float32, torch.float16)]
    for pair in pairs:
        over(128, pair_kernel, pair)
    return all(x.equal(out) for x, out in pairs)


@tuned(64, 128, 256)
def slightly_off_kernel(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.load(x + at) * (1.001 if B == 256 else 1.0))


@launch
def slightly_off():
    return copies(slightly_off_kernel, 256)


@tuned(64, 128, 256)
def unsigned_kernel(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.abs(tl.load(x + at)) if B == 256 else tl.load(x + at))


@launch
def late_sign():
    for step in range(16):  # the signed launch is the last, so it never counts as the heaviest, which is timed
        x, out = values(256) if step == 15 else values(256).abs(), values(256)
        over(256, unsigned_kernel, x, out)
        if not out.equal(x):
            return False
    return True


@tuned(64, 128, 256)
def update_kernel(x, n, B: tl.constexpr):
    at, inside = places(n, B)
    tl.store(x + at, tl.load(x + at, mask=inside) + 32, mask=inside & ((at != 7) | (B != 256)))


@launch
def skipped_update():
    x = (1024 + values(256).abs() * 64).half()
    before = x.clone()
    over(256, update_kernel, x, 256)
    return x.equal(before + 32)


def lose_a_race(arguments):
    arguments["out"][0] = torch.rand(()) * 1e-6


RACING = [*blocks(64, 128, pre_hook=lambda arguments: arguments["out"][:1].zero_()), *blocks(256, pre_hook=lose_a_race)]


@triton.autotune(RACING, [], do_bench=lambda call, quantiles: [1.0] * 3)
@triton.jit
def racy_kernel(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.load(x + at), mask=at > 0)


@launch
def race():
    x, outs = values(256), [values(256), values(256)]
    for out in outs:
        over(256, racy_kernel, x, out)
    return outs[0].equal(outs[1])


@tuned(32, 64, 128)
def partial_sums_kernel(x, out, parts, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    loaded = tl.load(x + at)
    tl.store(out + at, loaded)
    tl.store(parts + tl.program_id(0), tl.sum(tl.where(at < 120 if B == 128 else at >= 0, loaded, 0.0)))


@launch
def partial_sums():
    x, parts = values(128).abs(), values(4) * 0
    over(128, partial_sums_kernel, x, values(128), parts)
    return torch.allclose(parts.sum(), x.sum())


@triton.jit
def pages_kernel(cache, table, out, BLOCK: tl.constexpr):
    inside = tl.arange(0, BLOCK)
    page = tl.load(table + tl.program_id(0))
    tl.store(out + tl.program_id(0) * BLOCK + inside, tl.load(cache + page * BLOCK + inside))


def pages(table):
    cache, out = values(64 * 64), values(128)
    pages_kernel[lambda meta: (128 // meta["BLOCK"],)](cache, table.to(DEVICE), out, BLOCK=16)
    return out.equal(cache.view(-1, 16)[table[:8]].flatten())


@launch
def pages_in_order():
    return pages(torch.arange(64))


@launch
def scattered_pages():
    return pages(torch.randperm(64))


@tuned(16, 32)
def widened_kernel(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.load(x + at))


@launch
def widened():
    return copies(widened_kernel, 512)


@launch
def widened_elsewhere():
    return copies(widened_kernel, 544)


@launch
def cut_list():
    widened_kernel.configs = widened_kernel.configs[:1]
    return copies(widened_kernel, 512)


@triton.autotune([*blocks(128, num_warps=1), *blocks(32, 64)], [], do_bench=lambda call, quantiles: [1.0] * 3)
@triton.jit
def one_block_kernel(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.load(x + at) + (0.0 if B == 128 else 1.0))


@launch
def checks_itself():
    """The program fails under the majority's answer, and after another launch."""
    is_right = copies(one_block_kernel, 128)
    round_size()
    return is_right or os._exit(3)


@triton.autotune([*blocks(64, 128), *blocks(32)], [], do_bench=lambda call, quantiles: [1.0] * 3)
@triton.jit
def smallest_is_wrong_kernel(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.load(x + at) + (1.0 if B == 32 else 0.0))


@launch
def fails_by_a_minority():
    is_right = copies(smallest_is_wrong_kernel, 128)
    round_size()
    return is_right or os._exit(3)


LONG_LIST = [config for warps in (2, 4, 8) for config in blocks(32, 64, 128, num_warps=warps)]


@triton.autotune(LONG_LIST, [], do_bench=lambda call, quantiles: [1.0] * 3)
@triton.jit
def long_list_kernel(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.load(x + at) + (1.0 if B == 128 else 0.0))


@launch
def long_list():
    return copies(long_list_kernel, 128)


if __name__ == "__main__":
    wrong = [name for name in sys.argv[1:] if not LAUNCHES[name]()]
    print(json.dumps({"wrong": wrong, "ran": RAN}))
