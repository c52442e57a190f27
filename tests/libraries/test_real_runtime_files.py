"""Exports, read back by the lookups of a real vLLM and SGLang at every size.

The lookups are compiled from the runtimes' source, since importing them needs a server's worth of packages.
"""

import ast
import functools
import json
import os
import re
import shutil
import types
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import triton
from format_cases import files_below, moe_row
from runtime_cases import BLOCK_FP8, layer_of, served, use_packages, write_layers
from support import cli

from autotune.core.devices import resolve_device
from autotune.libraries.runtimes.file_places import SHIPPED, VARIABLES
from autotune.libraries.runtimes.file_rows import rows_in_use
from autotune.libraries.runtimes.layers import Stretch

MODULES = {
    "vllm_moe": "model_executor/layers/fused_moe/fused_moe.py",
    "vllm_gemm": "model_executor/layers/quantization/utils/fp8_utils.py",
    "vllm_ssm": "model_executor/layers/mamba/ops/mamba_ssm.py",
    "sglang_moe": "srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py",
    "sglang_gemm": "kernels/ops/gemm/fp8_kernel.py",
}
SITES = {runtime: os.environ.get(f"AUTOTUNE_TEST_{runtime.upper()}") for runtime in VARIABLES}
GPUS = {"h100": "NVIDIA H100 80GB HBM3", "h200": "NVIDIA H200"}
TUNED = {(3, 3): 1, (4, 40): 2, (41, 45): 3, (700, 3000): 4}  # by sizes, a config's num_stages
LAST = 20_000


def copy_of(runtime, monkeypatch):
    """The runtime's config files and lookups, installed in the test's folder."""
    if not (site := SITES[runtime]):
        pytest.skip(f"AUTOTUNE_TEST_{runtime.upper()} does not name a folder that holds the package {runtime}")
    real, package = Path(site, runtime), Path("site", runtime).absolute()
    for (owner, kind), part in SHIPPED.items():
        if owner == runtime:
            shutil.copytree(real / part, package / part, copy_function=shutil.copyfile)
            shutil.copyfile(real / MODULES[f"{runtime}_{kind}"], package / MODULES[f"{runtime}_{kind}"])
    use_packages(monkeypatch, {runtime: package})
    return package


class _WithoutImports(ast.NodeTransformer):
    def visit_ImportFrom(self, node):
        return ast.copy_location(ast.Pass(), node)


def compiled(path, gpu):
    """The functions of a module that have to do with configs, with no override and with empty caches."""
    tree = ast.parse(path.read_text())
    wanted = re.compile("config|device_name|cache_dtype", re.IGNORECASE)
    tree.body = [
        node
        for node in tree.body
        if (isinstance(node, ast.FunctionDef) and wanted.search(node.name) and "override" not in node.name)
        or (isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "_CONFIGS_DIR")
    ]
    names = dict.fromkeys(["logger", "log_info_on_rank0"], MagicMock()) | {
        "torch": MagicMock(),
        "get_exec": MagicMock(),
    }
    names["torch"]._dynamo.is_compiling.return_value = False
    names["get_exec"]().deterministic.enable_deterministic_inference = False
    names |= dict.fromkeys(["get_config", "get_config_lookup"], lambda: None)
    names |= {"os": os, "json": json, "functools": functools, "triton": triton, "__file__": str(path)}
    names |= {"get_device_name": lambda: gpu, "get_device_name_as_file_name": lambda: gpu.replace(" ", "_")}
    folder = os.environ.get(VARIABLES["vllm"])
    names |= {"envs": types.SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=folder)}
    names |= {"_ssm_config_override": None, "_is_cuda": True}
    future = ast.parse("from __future__ import annotations").body
    exec(compile(ast.Module(future + _WithoutImports().visit(tree).body, []), str(path), "exec"), names)
    names["logger"] = types.SimpleNamespace(**dict.fromkeys(["info", "warning", "info_once", "warning_once"], _quiet))
    names["get_default_config"] = lambda *_: config_of(9)
    return types.SimpleNamespace(**names)


def _quiet(*_, **__):
    pass


def config_of(number):
    return moe_row(16, BLOCK_SIZE_K=128, num_stages=number, num_warps=2**number)


def lookup(package, layer, device):
    """From a size to the configs of the layer's launches, as the runtime finds them."""
    module, dims = compiled(package / MODULES[layer.task], GPUS[device]), types.SimpleNamespace(**layer.dims)
    if layer.kind == "ssm":
        sizes = dims.headdim, dims.dstate
        ask = lambda m: module.try_get_optimal_ssm_config(*sizes, m, dims.nheads, dims.cache_dtype, False)  # noqa: E731
        return lambda m: [dict(zip(("BLOCK_SIZE_M", "num_warps"), ask(m), strict=True))]
    if layer.kind == "gemm":  # the nearest key is taken in the middle of its launcher
        rows = module.get_w8a8_block_fp8_configs(dims.n, dims.k, dims.block_n, dims.block_k)
        return lambda m: [served(rows, m) if rows else config_of(9)]
    words = module if layer.runtime == "sglang" else words_of_vllm()
    word = words.get_config_dtype_str(None, **{f"use_{dims.dtype}": True} if dims.dtype != "bf16" else {})
    shapes = (dims.e, 2 * dims.n, dims.k), (dims.e, dims.k, dims.n // (2 if dims.dtype == "int4_w4a16" else 1))
    block = [dims.block_n, dims.block_k] if dims.block_k else None
    ask = functools.partial(module.try_get_optimal_moe_config, *shapes, dims.topk, word, block_shape=block)
    down = layer.runtime == "vllm" and module.get_moe_configs(dims.e, dims.n, word, 128, 128, down_moe=True)

    def both_gemms(m):
        if layer.runtime == "sglang":
            first, (second, _) = ask(m, per_channel_quant=dims.per_channel_quant, return_down_config=True)
            return [first, second or first]
        return [ask(m), served(down, m) if down and served(down, m).get("USE_TMA") else ask(m)]

    return both_gemms


def words_of_vllm():
    module = compiled(Path(SITES["vllm"], "vllm/model_executor/layers/fused_moe/config.py"), "")
    # Its caller has no such argument to pass on.
    return types.SimpleNamespace(
        get_config_dtype_str=lambda dtype, use_int8_w8a8=False, **flags: module._get_config_dtype_str(dtype, **flags)
    )


@pytest.mark.parametrize(
    ("task", "device", "dims", "is_shipped"),
    [
        ("vllm_moe", "h100", {"n": 3584}, True),
        ("vllm_moe", "h200", {"e": 256, "n": 256, **BLOCK_FP8}, True),
        ("vllm_moe", "h100", {"dtype": "int4_w4a16", "block_k": 128}, False),
        ("vllm_moe", "h100", {"dtype": "int8_w8a8", "per_channel_quant": True}, False),
        ("vllm_gemm", "h100", {"n": 7168, "k": 2048}, True),
        ("vllm_gemm", "h100", {}, False),
        ("vllm_ssm", "h100", {}, True),
        ("sglang_moe", "h100", {"n": 3584}, True),
        ("sglang_moe", "h200", {"e": 257, "n": 256, **BLOCK_FP8}, True),
        ("sglang_moe", "h100", {"dtype": "int4_w4a16", "block_k": 128}, False),
        ("sglang_moe", "h100", {"dtype": "int8_w8a8", "per_channel_quant": True}, False),
        ("sglang_gemm", "h200", {"n": 7168, "k": 2048}, True),
    ],
)
def test_the_runtime_finds_the_tuned_configs_and_keeps_all_others(monkeypatch, task, device, dims, is_shipped):
    layer, bystander = layer_of(task, **dims), layer_of(task, n=7168, dstate=128, cache_dtype="float32")
    package, sizes = copy_of(layer.runtime, monkeypatch), range(1, LAST)
    before, others = ([*map(lookup(package, each, device), sizes)] for each in (layer, bystander))
    in_use = rows_in_use(layer, resolve_device(device))
    assert bool(in_use) == is_shipped
    assert not in_use or all(served(in_use, m) == before[m - 1][0] for m in sizes)
    stretches = [Stretch(low, high, config_of(number), True) for (low, high), number in TUNED.items()]
    stretches += [Stretch(low, high, config_of(9), False) for low, high in ((1, 2), (46, 699), (3001, None))]
    write_layers({layer: sorted(stretches)}, package if layer.kind == "gemm" else "out", device)
    monkeypatch.setenv(VARIABLES[layer.runtime], "out")
    more = {"SPLIT_K": 1} if (task, dims.get("dtype")) == ("vllm_moe", "int4_w4a16") else {}
    for m, old, new in zip(sizes, before, map(lookup(package, layer, device), sizes), strict=True):
        if tuned := next((config_of(number) for (low, high), number in TUNED.items() if low <= m <= high), None):
            old = [{name: tuned[name] for name in (old[0] if layer.kind == "ssm" else tuned)}] * len(old)
        assert new == [row | more for row in old], m
    assert [*map(lookup(package, bystander, device), sizes)] == others


@pytest.mark.parametrize("runtime", VARIABLES)
def test_the_shipped_files_import_whole_and_go_back_unchanged(monkeypatch, runtime):
    package = copy_of(runtime, monkeypatch)
    before, result = files_below(package), cli("import", package)
    imported = int(re.search(r"from ([0-9]+) file", result.stdout)[1])
    passed_over = sum(map(int, re.findall(r"passed over ([0-9]+)", result.stderr)))
    assert imported + passed_over == sum("device_name=" in name for name in before)
    assert passed_over < imported / 20
    assert "No change" in cli("export", "--format", "vllm", "-o", package).stderr
    assert files_below(package) == before
