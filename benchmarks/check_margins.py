"""How far honest rounding stays under the check's limit, and how far quiet faults go over it, across seeds.

python benchmarks/check_margins.py [--seeds 20] [--device cuda] [--only WORD]
"""

import argparse
import itertools
import sys
from functools import partial

import torch
import torch.nn.functional as F

from autotune.check.closeness import excess
from autotune.check.tensors import tensors_in
from autotune.core.devices import resolve_device
from autotune.kernels.mxfp4_format import quantise_mxfp4
from autotune.tasks.load import load_task

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
randn = torch.randn

# A case returns (output, expected), or those and what a mutated argument held before.


def against_float64(function, dtype, *sizes):
    inputs = [randn(size).to(dtype) for size in sizes]
    return function(*inputs), [exact.to(dtype) for exact in tensors_in(function(*(x.double() for x in inputs)))]


def backward(function):
    def gradients(*inputs):
        *leaves, incoming = (x.detach().requires_grad_() for x in inputs)
        return torch.autograd.grad(function(*leaves), leaves, incoming)

    return gradients


def unfused_attention(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def heads_last(q, k, v):
    return unfused_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def cross_entropy(logits):
    return F.cross_entropy(logits, torch.arange(len(logits)) * 7, reduction="none")


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def split_k(a, b, parts=4):
    return sum(left @ right for left, right in zip(a.chunk(parts, -1), b.chunk(parts), strict=True))


def tf32_attention_backward():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (x.contiguous().view(torch.int32) + 0x1000 & ~0x1FFF).view(FP32))
        backward = staticmethod(lambda _, x: Rounded.apply(x))

    def attention(q, k, v):
        scores = Rounded.apply(Rounded.apply(q) @ Rounded.apply(k).mT / 8) if q.dtype == FP32 else q @ k.mT / 8
        return scores.masked_fill(torch.ones(256, 256, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v

    return against_float64(backward(attention), FP32, *[(2, 256, 64)] * 4)


def two_summation_orders(width):
    """Two configs of one kernel: their products differ by a rare step, and adding the bias then cancels."""
    a, b, bias = randn(4096, 256).to(BF16).float(), randn(256, width).to(BF16).float(), (randn(width) * 16).to(BF16)
    return split_k(a, b).to(BF16) + bias, (a @ b).to(BF16) + bias


def to_coarse(dtype, scale=1.0, size=(64, 256)):
    a, b = randn(size[0], 64), randn(64, size[1])
    return ((a.to(BF16) @ b.to(BF16)).float() * scale).to(dtype), (a @ b).to(dtype)


def to_fp4(change):
    x = randn(64, 256)
    x[:, ::32] = 5  # so that every block has the same scale
    return [quantise_mxfp4(each)[0].view(torch.float4_e2m1fn_x2) for each in (change(x), x)]


def optimiser_step(skipped_rows):
    weights, gradient = randn(64, 256), randn(64, 256)
    stepped = weights - gradient / 1e4
    stepped[:skipped_rows] = weights[:skipped_rows]
    return stepped, (weights.double() - gradient.double() * 1e-4).float(), weights


def append_among_garbage(scale):
    cache = torch.randint(-(2**15), 2**15, (512, 128), dtype=torch.int16).view(BF16)
    output, expected = cache.clone(), cache.clone()
    rows, exact = against_float64(split_k, BF16, (3, 256), (256, 128))
    output[100:103], expected[100:103] = rows * scale, exact[0]
    return output, expected, cache


def spoiled(change, dtype=BF16, size=(64, 4096), then=lambda x: x):
    """A product with honest rounding, and a fault on top."""
    output, (expected,) = against_float64(split_k, dtype, (size[0], 64), (64, size[1]))
    change(output)
    return then(output), then(expected)


def beside_mask(mask, dtype, share=0.5, added=False):
    x, hidden = randn(64, 64).to(dtype), torch.rand(64, 64) < share
    return [y + hidden * mask if added else y.masked_fill(hidden, mask) for y in (x * 0, x)]


def only_the_target_term():
    (expected,) = backward(cross_entropy)(randn(16, 32000).to(BF16), torch.ones(16, dtype=BF16))
    return expected * (expected < -0.5), expected


def small_row_left_out():
    expected = (randn(100, 64) * torch.tensor([0.01 if row == 3 else 1 for row in range(100)])[:, None]).to(BF16)
    return expected.index_fill(0, torch.tensor(3), 0), expected


FUNCTIONS = {
    "attention backward": (backward(partial(F.scaled_dot_product_attention, is_causal=True)), *[(1, 8, 128, 64)] * 4),
    "unfused attention backward": (backward(unfused_attention), *[(1, 4, 128, 64)] * 4),
    "long attention backward": (
        backward(partial(F.scaled_dot_product_attention, is_causal=True)),
        *[(1, 1, 1024, 64)] * 4,
    ),
    "attention backward, heads last": (backward(heads_last), *[(1, 128, 8, 32)] * 4),
    "softmax backward": (backward(lambda x: (x * 2).softmax(-1)), *[(64, 2048)] * 2),
    "cross-entropy backward": (backward(cross_entropy), (16, 32000), (16,)),
    "layer norm backward": (
        backward(lambda x, w, b: F.layer_norm(x, (512,), w, b)),
        (32, 512),
        (512,),
        (512,),
        (32, 512),
    ),
    "RMS norm backward": (backward(rms_norm), (256, 512), (512,), (256, 512)),
    "SwiGLU backward": (backward(lambda gate, up: F.silu(gate) * up), *[(64, 1024)] * 3),
    "GELU network backward": (
        backward(lambda x, a, b: F.gelu(x @ a / 8) @ b),
        (64, 64),
        (64, 256),
        (256, 64),
        (64, 64),
    ),
    "attention backward, small heads": (backward(unfused_attention), *[(2, 4, 64, 32)] * 4),
    "sharp softmax backward": (backward(lambda x: (x * 4).softmax(-1)), *[(128, 256)] * 2),
    "split-K": (split_k, (64, 256), (256, 512)),
    "split-K into one column": (split_k, (512, 256), (256, 1)),
    "split-K into three columns": (split_k, (4096, 64), (64, 3)),
}
HONEST = {
    **{
        f"{name}, {label}": partial(against_float64, function, dtype, *sizes)
        for (name, (function, *sizes)), (label, dtype) in itertools.product(
            FUNCTIONS.items(), [("bf16", BF16), ("fp16", FP16)]
        )
    },
    "attention backward, TF32": tf32_attention_backward,
    "cumulative sum, fp32": partial(against_float64, lambda x: x.cumsum(0), FP32, (100_003,)),
    "subnormal results, fp16": partial(
        against_float64, lambda x, y: x / 512 * (y / 512) + y / 1e6, FP16, *[(64, 64)] * 2
    ),
    "two summation orders, bf16": partial(two_summation_orders, 128),
    "two summation orders, two columns": partial(two_summation_orders, 2),
    "bf16 product to e4m3": partial(to_coarse, E4M3),
    "bf16 product to e5m2": partial(to_coarse, E5M2),
    "bf16 values to FP4": partial(to_fp4, lambda x: x.to(BF16).float()),
    "an optimiser's step": partial(optimiser_step, 0),
    "rows appended among garbage": partial(append_among_garbage, 1),
}
FAULTY = {
    "zeros beside the lowest fp32": partial(beside_mask, torch.finfo().min, FP32),
    "zeros beside -inf": partial(beside_mask, -torch.inf, BF16),
    "zeros beside 95% of -1e4, bf16": partial(beside_mask, -1e4, BF16, 0.95),
    "zeros beside an added -1e4, fp32": partial(beside_mask, -1e4, FP32, added=True),
    "zeros beside -100, bf16": partial(beside_mask, -100, BF16),
    "zeros beside -448, e4m3": lambda: [y.to(E4M3) for y in beside_mask(-448, FP32)],
    "noise for the zeros of a mask": lambda: beside_mask(-1e9, FP32)[::-1],
    "one column 10% off, bf16": partial(spoiled, lambda y: y[:, -1].mul_(0.9)),
    "one column 5% off, bf16": partial(spoiled, lambda y: y[:, 7].mul_(1.05), size=(256, 1024)),
    "one column 1% off, fp32": partial(spoiled, lambda y: y[:, 7].mul_(1.01), FP32),
    "one of three columns 5% off, bf16": partial(spoiled, lambda y: y[:, 1].mul_(1.05), size=(1000, 3)),
    "one row 5% off, bf16": partial(spoiled, lambda y: y[-1].mul_(1.05)),
    "one tile 5% off, bf16": partial(spoiled, lambda y: y[-4:, -64:].mul_(1.05)),
    "one element off by a third of the usual size, bf16": partial(spoiled, lambda y: y[5, 77].add_(2.7)),
    "the same in a vector": partial(spoiled, lambda y: y[-1, -1].add_(2.7), then=torch.flatten),
    "one element off by a fiftieth, fp32": partial(spoiled, lambda y: y[5, 77].add_(0.16), FP32),
    "all 3% off, bf16": partial(spoiled, lambda y: y.mul_(1.03)),
    "a small row left out, bf16": small_row_left_out,
    "cross-entropy backward without its softmax": only_the_target_term,
    "all 7% off, e4m3": partial(to_coarse, E4M3, 1.07),
    "all 7% off, e5m2": partial(to_coarse, E5M2, 1.07),
    "all 7% off, 256 elements of e4m3": partial(to_coarse, E4M3, 1.07, (4, 64)),
    "FP4 with its nibbles swapped": partial(to_fp4, lambda x: x.view(-1, 2).flip(1).view_as(x)),
    "an optimiser's step that skips a row": partial(optimiser_step, 1),
    "rows 5% off among garbage": partial(append_among_garbage, 1.05),
}


def margin(case, seed):
    torch.manual_seed(seed)
    output, expected, *before = case()
    pairs = zip(tensors_in(output), tensors_in(expected), strict=True)
    return max(excess(ours, theirs, None, *before) for ours, theirs in pairs)


def built_in(device):
    """Each variant's default config, as it is and with its last column 25% off, under the task's own tolerance."""
    for name, size in [("mxfp4", (16, 512, 1024)), ("mla", (4, 1024))]:
        task = load_task(name)
        for variant in task.variants:
            if not variant.why_unavailable(device):
                shape = task.shape(size)
                call = variant.bind(
                    shape, torch.device(device.torch_name), variant.space_for(device).default_config(shape)
                )

                def margins(seed, scale, task=task, variant=variant, shape=shape, call=call):
                    for make in (task.make_inputs, *task.check_inputs):
                        inputs = make(shape, torch.device(device.torch_name), seed)
                        output, expected = call(*inputs), (variant.reference or task.reference)(*inputs)
                        output[..., -1] *= scale
                        yield excess(output, expected, variant.tolerance or task.tolerance)

                yield f"{name} {variant.name}", True, lambda seed, margins=margins: max(margins(seed, 1))
                yield f"{name} {variant.name}, one column 25% off", False, lambda seed, m=margins: max(m(seed, 1.25))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="only the cases with this in their name")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)

    def on_device(case, seed):
        with torch.device(device.torch_name):
            return margin(case, seed)

    cases = [(name, name in HONEST, partial(on_device, case)) for name, case in (HONEST | FAULTY).items()]
    misjudged = 0
    print(f"{'As multiples of the limit':58}{'least':>9}{'most':>9}  misjudged seeds of {arguments.seeds}")
    for name, is_honest, measure in sorted([*cases, *built_in(device)], key=lambda case: not case[1]):
        if arguments.only in name:
            found = [measure(seed) for seed in range(arguments.seeds)]
            wrong = sum((each <= 1) != is_honest for each in found)
            misjudged += wrong
            print(
                f"{'honest' if is_honest else 'faulty'}  {name:50}{min(found):9.3g}{max(found):9.3g}  {wrong}",
                flush=True,
            )
    sys.exit(bool(misjudged))


if __name__ == "__main__":
    main()
