"""The installed runtime's real lookups and kernels, compiled for gfx950 and emulated. It says nothing of speed.

    python benchmarks/layers_emulate.py vllm [--configs 4] [--mock MODULE ...]

Each layer runs with the runtime's own config and with random ones of its space, and is compared with its task's
reference. Torch stands in for the runtime's compiled helpers, which sort, sum and quantise tokens.
"""

import argparse
import importlib
import itertools
import random
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import model_layers
import torch
from triton.runtime.errors import OutOfResources

from autotune.check.closeness import excess
from autotune.core.devices import MI355X
from autotune.launches.compiling import explain, is_compile_error
from autotune.libraries.runtimes.launching import own_steps
from autotune.libraries.runtimes.layers import RUNTIMES, Layer
from autotune.libraries.runtimes.lookups import KERNELS, hook_lookups
from autotune.records import Config, Shape
from autotune.tasks.load import LAYER_TASKS, load_task
from autotune.tasks.task import Task

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from autotune.emulator.driver import emulating
from autotune.emulator.errors import Fault, Unsupported
from autotune.emulator.machine import Machine

SHAPES = {
    "moe": [
        "19,3,128,256,2,bf16,0,0,0,1",
        "19,3,128,256,2,fp16,0,0,0,2",
        "19,3,128,256,2,fp8_w8a8,0,0,0,1",
        "19,3,128,256,2,fp8_w8a8,0,0,1,1",
        "19,3,128,256,2,fp8_w8a8,128,128,0,1",
        "19,3,128,256,2,int8_w8a8,0,0,1,1",
        "19,3,128,256,2,int8_w8a16,0,0,0,1",
        "19,3,128,256,2,int8_w8a16,0,64,0,1",
        "19,3,128,256,2,int4_w4a16,0,64,0,1",
    ],
    "gemm": ["37,192,512,128,128"],
    "ssm": ["3,4,64,128,2,float32", "3,4,64,128,1,bfloat16"],
}


def sorted_by_expert(
    chosen: torch.Tensor, block: int, experts: int, places: torch.Tensor | None = None, **options: Any
) -> tuple[torch.Tensor, ...]:
    """Each expert's slots, padded to whole blocks; each block's expert; and how many slots that makes."""
    flat = (chosen if places is None else places[chosen]).flatten()
    slots, owners = [], []
    for expert in flat.unique().tolist():
        own = (flat == expert).nonzero()[:, 0].tolist()
        slots += own + [len(flat)] * (-len(own) % block)
        owners += [expert] * -(-len(own) // block)
    return tuple(torch.tensor(each, dtype=torch.int32) for each in (slots, owners, [len(slots)]))


def to_fp8(x: torch.Tensor, scale: torch.Tensor | None, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    groups = x.float().unflatten(1, (-1, group))
    scale = groups.abs().amax(-1).clamp(min=1e-10) / 448 if scale is None else scale
    return (groups / scale[..., None]).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn), scale


def activate(x: torch.Tensor, out: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def add_up(x: torch.Tensor, out: torch.Tensor, *args: Any) -> None:
    out.copy_(x.float().sum(1))


def stand_in_for_helpers(runtime: str) -> None:
    def replace(module: str, **functions: Any) -> None:
        vars(importlib.import_module(module)).update(functions)

    by_token = {"scaled_fp8_quant": lambda x, scale, **_: to_fp8(x, scale, x.shape[1])}
    by_group = {"per_token_group_quant_fp8": lambda x, group, **_: to_fp8(x, None, group)}
    moe = KERNELS[f"{runtime}_moe"]
    replace(moe.users[0], moe_align_block_size=sorted_by_expert)
    if runtime == "vllm":
        replace(moe.users[0], apply_moe_activation=lambda kind, out, x: activate(x, out))
        replace("vllm._custom_ops", moe_sum=add_up, **by_token)
        replace("vllm.model_executor.layers.fused_moe.utils", **by_group)
        torch.accelerator.device_index = lambda index: torch.no_grad()
    else:
        sums = dict.fromkeys(("moe_sum_reduce_torch_compile", "moe_sum_reduce_triton", "moe_sum_reduce"), add_up)
        replace(moe.users[0], silu_and_mul=activate, **sums)
        replace(moe.elsewhere[0], **by_token, **by_group)


def verdict_on(task: Task, shape: Shape, config: Config) -> tuple[str, float]:
    """With the error, as a share of the tolerance."""
    cpu = torch.device("cpu")
    ours, theirs = (task.make_inputs(shape, cpu, 1) for _ in range(2))
    try:
        with emulating(Machine()):
            output = task.variants[0].bind(shape, cpu, config)(*ours)
    except OutOfResources:
        return "too large for the LDS", 0
    except Unsupported as lack:
        return f"compiles, but {str(lack).partition(':')[0]}", 0
    except Fault as fault:
        return f"wrong: {fault}", 0
    except Exception as error:
        if not is_compile_error(error):
            raise
        return f"does not compile: {explain(error).splitlines()[0]}", 0
    pairs = [(output, task.reference(*theirs)), *[(ours[0], theirs[0])] * bool(task.mutates)]
    found = max(excess(*pair, task.tolerance) for pair in pairs)
    return "right" if found <= 1 else "wrong", found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("--configs", type=int, default=4, help="for each layer, beside the runtime's own")
    parser.add_argument("--mock", nargs="+", default=[], metavar="MODULE")
    parser.add_argument("--only", default="", help="the layers with this in their task or shape")
    options = parser.parse_args()
    tasks, heard, has_failed = [name for name in LAYER_TASKS if name.startswith(options.runtime)], [], False
    hook_lookups(tasks, lambda task, asked: heard.append(asked.layer(task).at(asked.size)), print)
    with emulating(Machine()):  # the runtimes ask the driver as they are imported
        model_layers.start(options.runtime, MI355X.arch, options.mock)
        stand_in_for_helpers(options.runtime)
    for task in map(load_task, tasks):
        for shape in map(task.shape, SHAPES[task.name.partition("_")[2]]):
            if options.only not in f"{task.name} {shape}":
                continue
            space = task.variants[0].space_for(MI355X)
            drawn = itertools.islice(space.sample(shape, random.Random(str(shape)), 10_000), options.configs)
            configs = [space.default_config(shape) or {}, *drawn]
            found = [verdict_on(task, shape, config) for config in configs]
            steps = own_steps(Layer.of(task.name, shape), 4096)
            print(task.name, shape, dict(Counter(verdict for verdict, _ in found)), end="; ")
            print(
                f"worst {max(error for _, error in found):.2f} of the tolerance; {len(steps)} own configs", flush=True
            )
            for config, (verdict, _) in zip(configs, found, strict=True):
                if verdict != "right":
                    print(f"  {verdict}: {config}")
            if (looked_up := heard.pop() if heard else None) != Layer.of(task.name, shape).at(shape["m"]):
                print(f"  its lookup was taken for {looked_up}")
            has_failed |= any(verdict.startswith("wrong") for verdict, _ in found)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
