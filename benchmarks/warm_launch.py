"""The host's time for a warm Triton launch that autotune serves, beside the same launch without autotune.

python benchmarks/warm_launch.py

It needs no GPU: kernels compile for an H100 through the stand-in driver, and the launch itself does nothing.
A real launch adds the same few microseconds to both sides.
"""

import os
import tempfile
import timeit
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from autotune import autotune
from autotune.core.devices import named_device
from autotune.db.store import Store
from autotune.launches.standin.driver import StandInDriver
from autotune.records import Series, Winner
from autotune.serve.evidence import LaunchEvidence, sizes_digest
from autotune.serve.install import install
from autotune.tasks.triton_kernel import VARIANT, encode, identify

X, Y, N = torch.ones(4096), torch.ones(4096), 4096
WINNER = triton.Config({"BLOCK": 256}, num_warps=2)
WIDENED = "@triton.jit, another tile"  # which is served only at the sizes where it was checked


class IdleDriver(StandInDriver):
    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return lambda *args: None


def scale(src: tl.tensor, dst: tl.tensor, n: int, factor: float, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + at, tl.load(src + at, mask=at < n) * factor, mask=at < n)


def scale_widened(src: tl.tensor, dst: tl.tensor, n: int, factor: float, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + at, tl.load(src + at, mask=at < n) * factor, mask=at < n)


def kernels() -> dict[str, Any]:
    options = {"key": ["n"], "do_bench": lambda call, quantiles: [1.0] * 3}
    configs = [triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 128})]
    return {
        "@triton.autotune": triton.autotune(configs, **options)(triton.jit(scale)),
        "@triton.autotune, one config": triton.autotune(configs[:1], **options)(triton.jit(scale)),
        "@triton.jit": triton.jit(scale),
        WIDENED: triton.jit(scale_widened),
        "@autotune": autotune(configs, **options)(triton.jit(scale)),
    }


def constants_for(kernel: Any) -> dict[str, int]:
    return {"BLOCK": 256} if isinstance(kernel, triton.JITFunction) else {}


def launcher(kernel: Any) -> Any:
    launch = partial(kernel[lambda meta: (N // meta["BLOCK"],)], X, Y, N, 2.0, **constants_for(kernel))
    launch()
    return launch


def main() -> None:
    IdleDriver(named_device("h100")).install()
    served = kernels()
    with Store().writing() as writer:
        for name, launched in served.items():
            kernel = identify(launched)
            key = kernel.key((X, Y, N, 2.0), constants_for(launched))
            series = Series(kernel.name, key, "cpu", "cold", VARIANT, source=kernel.fingerprint.digest)
            winner = Winner(series, encode(WINNER), 1.0)
            if name == WIDENED:
                sizes = [sizes_digest(kernel.kernel.arguments((X, Y, N, 2.0), constants_for(launched)))]
                evidence = LaunchEvidence(sizes=sizes, by_launch=True).as_stored()
                winner = Winner(series, encode(WINNER) | {"BLOCK": 512}, 1.0, evidence=evidence)
            writer.put_winner(winner)
    without = kernels()
    without["@autotune"] = without["@triton.autotune"]
    before = {name: launcher(kernel) for name, kernel in without.items()}
    install()
    for kernel in without.values():
        vars(kernel).pop("run", None)  # which `install` has just given them
        vars(kernel.fn).pop("run", None)
    for name, kernel in served.items():
        vars(kernel.fn).pop("run", None)  # only in this benchmark is one function launched in every way
        calls = [before[name], launcher(kernel)]
        calls += [partial(before[name], num_warps=WINNER.num_warps)] if constants_for(kernel) else []
        assert calls[1]().metadata.num_warps == WINNER.num_warps != calls[0]().metadata.num_warps
        rounds = [[timeit.timeit(call, number=200) / 200 * 1e6 for call in calls] for _ in range(100)]
        plain_us, ours_us, *by_hand_us = map(min, zip(*rounds, strict=True))
        print(f"{name:30}{plain_us:6.1f} us without, {ours_us:6.1f} us served  {ours_us / plain_us:.2f}x", end="")
        print(f"; {ours_us / by_hand_us[0]:.2f}x that with num_warps passed by hand" if by_hand_us else "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOTUNE_DB"] = f"{folder}/store.sqlite"
        main()
