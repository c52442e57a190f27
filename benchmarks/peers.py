"""The tuners that wall_time.py compares with, on our kernels and spaces. Neither checks an output.

python benchmarks/peers.py optuna|triton TASK SHAPE START_TIME
"""

import itertools
import json
import math
import random
import statistics
import sys
import time
from functools import partial
from typing import Any

import torch
import triton

from autotune.core.devices import resolve_device
from autotune.kernels import mla_triton, mxfp4_triton
from autotune.measure.timer import GpuTimer, Pace
from autotune.records import Shape
from autotune.tasks.load import load_task
from autotune.tasks.task import Task
from autotune.workers.device_lock import lock_path, turn

TPE_TRIALS = 300
SAMPLED_CONFIGS = 40
DEVICE = torch.device("cuda")


def serial_optuna(task: Task, shape: Shape, started: float) -> dict[str, Any]:
    """Illegal suggestions are pruned and not counted. It is spared the slow variants that are not Triton's."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    names = [variant.name for variant in task.variants if variant.name.startswith("triton") and not variant.opt_in]
    spaces = {name: task.variant(name).space_for(resolve_device(None)) for name in names}
    inputs, timer = task.make_inputs(shape, DEVICE, 0), GpuTimer("cold", DEVICE)
    study, tried = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)), []
    lock = lock_path(resolve_device(None))
    while len(tried) < TPE_TRIALS:
        trial = study.ask()
        name = trial.suggest_categorical("variant", names)
        params = {key: trial.suggest_categorical(key, values) for key, values in spaces[name].params.items()}
        if (config := spaces[name].canonical(params, shape)) is None:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            continue
        call = partial(task.variant(name).bind(shape, DEVICE, config), *inputs)
        try:
            call()
            asked = time.time()
            with turn(lock, lambda: None):
                started += time.time() - asked  # waiting for another tuner is not on its clock
                time_us = statistics.median(timer.sample_us(call, lambda output: None, 11, Pace()))
        except (triton.TritonError, RuntimeError):
            time_us = math.inf
        study.tell(trial, time_us)
        tried.append((time.time() - started, time_us, name, config))
    _, _, name, config = min(tried, key=lambda entry: entry[1])
    curve = [entry[:2] for entry in tried if entry[1] < math.inf]
    return {"trials": len(tried), "curve": curve, "variant": name, "config": config, "seconds": time.time() - started}


def triton_autotune(task: Task, shape: Shape, started: float) -> dict[str, Any]:
    """It tries every config, so a random sample gives its pace. It can't choose the split count, which is fixed."""
    inputs = task.make_inputs(shape, DEVICE, 0)
    variant, fixed, kernel, launch = (_decode if task.name == "mla" else _gemm)(shape, inputs)
    space = task.variant(variant).space_for(resolve_device(None))
    free = {name: values for name, values in space.params.items() if name not in fixed}
    points = (dict(zip(free, values, strict=True)) for values in itertools.product(*free.values()))
    legal = [point for point in points if space.canonical(point | fixed, shape)]
    configs = []
    for point in random.Random(0).sample(legal, SAMPLED_CONFIGS):
        options = {name: point.pop(name) for name in ("num_warps", "num_stages")}
        if task.name == "mla":
            point["FORMAT"] = "fp8_pairs" if point.pop("DOT") == "fp16" else "fp8"
        configs.append(triton.Config(point, **options))
    curve = []

    def do_bench(call: Any, quantiles: Any) -> Any:
        call()  # compiles
        with turn(lock_path(resolve_device(None)), lambda: None):
            times_ms = triton.testing.do_bench(call, quantiles=quantiles)
        curve.append((time.time() - started, times_ms[0] * 1e3))
        return times_ms

    before = time.time()
    launch(triton.autotune(configs, key=[], do_bench=do_bench)(kernel))
    pace = (time.time() - before) / len(configs)
    remark = (
        f"{pace:.2f} s a config, so {before - started + pace * len(legal):.0f} s for {variant}'s {len(legal)} kernels"
    )
    return {"trials": len(configs), "curve": curve, "remark": remark}


def _gemm(shape: Shape, inputs: tuple[Any, ...]) -> tuple[str, dict[str, Any], Any, Any]:
    a, _, b_q, _, scales = inputs
    m, n, k = shape.values()
    out = torch.empty((m, n), dtype=torch.bfloat16, device=DEVICE)

    def tiles(meta: dict[str, Any]) -> int:
        return triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"])

    def launch(tuned: Any) -> None:
        b, b_scale = b_q.view(torch.uint8), scales.view(torch.uint8)
        tuned[lambda meta: (tiles(meta),)](
            a, b_scale, b, b_scale, out, m, n, k, 1, 1, 0, EVEN_K=True, FUSED=True, LOOP=False
        )

    return "triton_fused", {"KSPLIT": 1, "GROUP_SIZE_M": 1}, mxfp4_triton._gemm_kernel, launch


def _decode(shape: Shape, inputs: tuple[Any, ...]) -> tuple[str, dict[str, Any], Any, Any]:
    q, kv_data, _, kv_indptr, problem = inputs
    splits = 8
    partials, lse = (torch.empty((shape["batch"] * splits, 16, width), device=DEVICE) for width in (512, 1))

    def launch(tuned: Any) -> None:
        tuned[(len(partials),)](q, *kv_data["fp8"], kv_indptr, partials, lse, problem["sm_scale"], 1, splits)

    return "triton_fp8", {"num_splits": splits}, mla_triton._decode_kernel, launch


if __name__ == "__main__":
    peer, name, size, start = sys.argv[1:]
    chosen = load_task(name)
    found = {"optuna": serial_optuna, "triton": triton_autotune}[peer](chosen, chosen.shape(size), float(start))
    print(json.dumps({"seconds": time.time() - float(start)} | found))
