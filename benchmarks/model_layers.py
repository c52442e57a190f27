"""Compares `layers_of` and `rival_of` with the model that the installed runtime builds. It needs no GPU and no weights.

python benchmarks/model_layers.py vllm models/* --tp 1 4 8               # the layers, with Triton's kernels chosen
python benchmarks/model_layers.py vllm models/* --arch sm100 --rivals    # the backends that it chooses by default

Each folder holds a config.json. The runtime's own classes are built on the meta device, as the first of `--tp` ranks of
a made-up GPU. Sizes are read from their weights. `--mock` stands in for packages that are absent or need a GPU.

Expect DIFFERENT where `layers_of` notes that it leaves layers out, and where `rival_of` answers with a condition.
"""

import argparse
import importlib.abc
import importlib.util
import itertools
import logging
import os
import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.distributed import _symmetric_memory

from autotune.core.devices import Device
from autotune.errors import InputError
from autotune.libraries.runtimes.backends import rival_of
from autotune.libraries.runtimes.file_names import ConfigName
from autotune.libraries.runtimes.layers import RUNTIMES, Layer
from autotune.libraries.runtimes.models import layers_of

# A layer's kind and the sizes that its weights show, then the backend that would run it.
Found = Iterator[tuple[tuple[Any, ...], str]]
KEYS = {
    "moe": ("e", "n", "k", "topk", "dtype", "block_n", "block_k"),
    "gemm": ("n", "k", "block_n", "block_k"),
    "ssm": ("nheads", "headdim", "dstate", "ngroups", "cache_dtype"),
}
PACKED = ("qweight", "weight_packed", "weight")
DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.int8: "int8_w8a8"}


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes mocks of these modules, and of all inside them."""

    def __init__(self, names: list[str]) -> None:
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(self.prefixes) else None

    def create_module(self, spec: ModuleSpec) -> MagicMock:
        return MagicMock(name=spec.name, __path__=[], __spec__=spec, __name__=spec.name, __version__="99.0")

    def exec_module(self, module: Any) -> None:
        pass


def pretend_gpu(arch: str) -> None:
    major, minor = divmod(int(arch[2:]), 10) if arch.startswith("sm") else (9, int(arch[4]))
    properties = SimpleNamespace(
        name=arch, major=major, minor=minor, gcnArchName=arch, total_memory=2**37, multi_processor_count=132
    )
    torch.cuda.get_device_properties = lambda *_, **__: properties
    torch.cuda.get_device_capability = lambda *_, **__: (major, minor)
    torch.cuda.get_device_name = lambda *_: arch
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = torch.Event = type("Stream", (MagicMock,), {})
    _symmetric_memory.empty = torch.empty
    _symmetric_memory.rendezvous = lambda *_: MagicMock(buffer_ptrs=[0])
    _symmetric_memory.get_mem_pool = MagicMock()
    torch.cuda.mem_get_info = lambda *_: (2**37, 2**37)
    torch.cuda.synchronize = torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *_: None
    torch.library.register_fake = lambda *_, **__: lambda function: function  # the compiled ops are absent


class OnMeta(torch.overrides.TorchFunctionMode):
    """Redirects the tensors that are made on the GPU by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith(("cuda", "0")) and func is not torch.device:
            kwargs["device"] = "meta"
        if func is torch.Tensor.cuda or (func is torch.Tensor.to and str(args[1:2]).count("cuda")):
            return args[0]
        return func(*args, **kwargs)


def group_of(size: int) -> MagicMock:
    return MagicMock(
        world_size=size, rank_in_group=0, rank=0, is_first_rank=True, is_last_rank=True, device=torch.device("meta")
    )


def moe_key(module: Any, hidden: int, topk: int, block: Any, file_of: Callable[[Any], str]) -> tuple[Any, ...]:
    """With the name of its file, except for packed integers, which get their final shape only once they are loaded."""
    if (weight := getattr(module, "w2_weight", None)) is not None and weight.dtype != torch.uint8:
        e, k, n = weight.shape
        if weight.dtype == torch.int8 and block:
            return ()  # FP4
        return "moe", e, n, k, topk, DTYPES.get(weight.dtype, "fp8_w8a8"), *(block or (0, 0)), file_of(module)
    packed = next(filter(lambda weight: weight is not None, (getattr(module, f"w2_{name}", None) for name in PACKED)))
    scales = module.w2_scales if hasattr(module, "w2_scales") else module.w2_weight_scale
    e, size = len(packed), packed[0].numel() * packed.element_size()
    if scales.dtype not in DTYPES:
        return ()  # FP4
    n = module.intermediate_size_per_partition
    bits = size * 8 // (n * hidden)
    return "moe", e, n, hidden, topk, f"int{bits}_w{bits}a16", 0, n * hidden // scales[0].numel()


def no_file(module: Any) -> str:
    return ""


def backends_for(folder: Path, triton: bool) -> tuple[str, str]:
    """The settings for the MoE and for linear layers. Where Triton has no kernel for a format, its setting fails."""
    text = (folder / "config.json").read_text()
    moe, linear = (
        triton and not re.search('awq|gptq|fp4"|mxfp4', text),
        triton and re.search("block_size|block_str", text),
    )
    return "triton" if moe else "auto", "triton" if linear else "auto"


def quantization_for(folder: Path, triton: bool) -> str | None:
    return "moe_wna16" if triton and re.search("awq|gptq", (folder / "config.json").read_text()) else None


def gemm_key(name: str, module: Any, block: Any) -> tuple[Any, ...]:
    is_fp8 = getattr(module, "weight", None) is not None and module.weight.dtype.itemsize == 1
    # DeepSeek V4's wo_a is a batched product, with a kernel of its own.
    is_listed = ".layers." in f".{name}" and not name.endswith("wo_a") and "vision" not in name
    return ("gemm", *module.weight.shape, *block) if is_fp8 and is_listed and block else ()


def start_vllm(arch: str) -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    # Or else it replaces Triton, which finds no driver, with a placeholder.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
    compiled = ["vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm._flashkda_C", "vllm.vllm_flash_attn"]
    sys.meta_path.insert(0, StandIns(compiled))
    torch.ops._C = torch.ops._flashkda_C = (
        MagicMock()
    )  # the compiled kernels, which say that they support all that they are asked about
    import vllm.platforms

    kind = "cuda.CudaPlatform" if arch.startswith("sm") else "rocm.RocmPlatform"
    vllm.platforms.resolve_current_platform_cls_qualname = lambda: f"vllm.platforms.{kind}"
    vllm.platforms._current_platform = None
    from vllm.model_executor.models import registry
    from vllm.v1.worker.workspace import init_workspace_manager

    type(vllm.platforms.current_platform).get_device_name = lambda *_: arch
    init_workspace_manager(torch.device("meta"))
    registry._run_in_subprocess = lambda function: function()  # a new process would not have the made-up GPU


def vllm_file(module: Any) -> str:
    from vllm.model_executor.layers.fused_moe.fused_moe import get_config_file_name

    form, (e, _, n) = module.quant_method.get_fused_moe_quant_config(module), module.w2_weight.shape
    return get_config_file_name(e, n, form.config_name(module.params_dtype), form.block_shape)


def vllm_modules(folder: Path, tp: int, ep: bool, triton: bool) -> Found:
    from vllm.config import AttentionConfig, KernelConfig, ModelConfig, ParallelConfig, VllmConfig
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    parallel_state._TP = parallel_state._EP = parallel_state._WORLD = group_of(tp)
    parallel_state._PP = parallel_state._DP = parallel_state._DCP = parallel_state._PCP = group_of(1)
    model = ModelConfig(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=2048,
        language_model_only=True,
        quantization=quantization_for(folder, triton),
    )
    moe_backend, linear_backend = backends_for(folder, triton)
    config = VllmConfig(
        model_config=model,
        attention_config=AttentionConfig(backend=None if model.use_mla else "TRITON_ATTN"),
        parallel_config=ParallelConfig(
            tensor_parallel_size=tp, enable_expert_parallel=ep, distributed_executor_backend="external_launcher"
        ),
        kernel_config=KernelConfig(moe_backend=moe_backend, linear_backend=linear_backend),
    )
    with set_default_torch_dtype(model.dtype), torch.device("meta"), OnMeta():
        built = initialize_model(config)
    for name, module in built.named_modules():
        method = getattr(module, "quant_method", None)
        if isinstance(module, RoutedExperts):
            moe = module.moe_config
            block = getattr(method, "moe_block_shape", getattr(method, "weight_block_size", None))
            backend = next((value.name for key, value in vars(method).items() if key.endswith("backend")), "?")
            yield (
                moe_key(module, moe.hidden_dim, moe.experts_per_token, block, vllm_file if triton else no_file),
                backend,
            )
        elif isinstance(module, LinearBase):
            method = getattr(module, "scheme", method)
            kernel = getattr(method, "fp8_linear", None)
            yield gemm_key(name, module, getattr(method, "weight_block_size", None)), type(kernel).__name__
        elif isinstance(module, MambaMixer2):
            state, dtype = module.get_state_shape()[1], str(module.get_state_dtype()[1]).removeprefix("torch.")
            yield ("ssm", *state, module.n_groups // tp, dtype), config.mamba_config.backend.name


def start_sglang(arch: str) -> None:
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 8
    torch.version.cuda, torch.version.hip = ("13.0", None) if arch.startswith("sm") else (None, "7.0")
    logging.disable()
    import sglang.srt.utils.device as device

    device.get_amdgpu_memory_capacity = lambda: 2**17


def sglang_file(module: Any) -> str:
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as lookup

    form, (e, _, n) = module.quant_method.get_triton_quant_info(module), module.w2_weight.shape
    dtype = lookup.get_config_dtype_str(
        torch.bfloat16, use_fp8_w8a8=form.use_fp8_w8a8, use_int8_w8a8=form.use_int8_w8a8
    )
    return lookup.get_config_file_name(e, n, dtype, form.block_shape, form.per_channel_quant)


def sglang_modules(folder: Path, tp: int, ep: bool, triton: bool) -> Found:
    from sglang.srt import runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.model_loader import loader
    from sglang.srt.server_args import ServerArgs

    runtime_context.reset_context()
    moe_backend, linear_backend = backends_for(folder, triton)
    arguments = ServerArgs(
        model_path=str(folder),
        device="cuda",
        tp_size=tp,
        ep_size=tp if ep else 1,
        moe_runner_backend=moe_backend,
        fp8_gemm_runner_backend=linear_backend,
        quantization=quantization_for(folder, triton),
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0))
    sizes = {"tp": tp, "world": tp, "attn_tp": tp, "moe_ep": tp if ep else 1, "moe_tp": 1 if ep else tp}
    groups = {f"{name}_group": group_of(sizes.get(name, 1)) for name in (*sizes, "pp", "attn_cp", "moe_dp")}
    runtime_context.get_parallel().override_permanently(**groups)
    initialize_dp_attention(arguments)
    initialize_moe_config()
    initialize_fp8_gemm_config()
    model = ModelConfig.from_server_args(arguments)
    fusion = runtime_context.get_model().override(
        shared_experts=loader.resolve_model_shared_experts(model_config=model, load_config=LoadConfig())
    )
    with fusion, loader.set_default_torch_dtype(model.dtype), torch.device("meta"), OnMeta():
        built = loader._initialize_model(model, LoadConfig(), loader._get_quantization_config(model, LoadConfig()))
    for name, module in built.named_modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        block = getattr(method, "weight_block_size", None)
        if isinstance(module, FusedMoE):
            runner = getattr(method, "_aiter_runner", None) or getattr(method, "runner", None)
            backend = runner.runner_backend.name if runner else type(method).__name__
            yield moe_key(module, module.hidden_size, module.top_k, block, sglang_file if triton else no_file), backend
        elif isinstance(module, LinearBase):
            kernel = getattr(method, "w8a8_block_fp8_linear", None)
            yield gemm_key(name, module, block), getattr(getattr(kernel, "func", kernel), "__name__", "?")


def key_of(layer: Layer, gpu: str) -> tuple[Any, ...]:
    is_named = layer.kind == "moe" and not layer.dims["dtype"].endswith("a16")
    return layer.kind, *(layer.dims[dim] for dim in KEYS[layer.kind]), *[str(ConfigName.of(layer, gpu))] * is_named


def compare(folder: Path, tp: int, ep: bool, options: argparse.Namespace) -> tuple[str, str]:
    """A verdict, and what it rests on."""
    device, refusal = Device(options.arch), ""
    try:
        layers, _ = layers_of(folder, options.runtime, tp, ep, device)
    except InputError as error:
        layers, refusal = [], str(error)
    build = vllm_modules if options.runtime == "vllm" else sglang_modules
    try:
        theirs = {key: backend for key, backend in build(folder, tp, ep, not options.rivals) if key}
    except Exception as error:  # a refusal, or something that it needs a real GPU for: the reader must judge
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = " ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return "both refuse" if refusal else "NOT BUILT", f"{error!r:.120} at {where} {refusal.partition(': ')[2]}"
    if refusal:
        return "DIFFERENT", refusal
    ours = {key_of(layer, options.arch): rival_of(layer, device) for layer in layers}
    if options.rivals:
        # Another backend may pad a MoE layer, or unfuse its shared expert.
        pairs = {
            (key[0], theirs[other], ours[key])
            for key in ours
            for other in theirs
            if key == other or key[0] == other[0] == "moe"
        }
        agree = all(backend.lower().startswith("triton") == (rival is None) for _, backend, rival in pairs)
        return "same" if agree else "DIFFERENT", "; ".join(
            sorted(f"{kind} {backend}: {str(rival).partition(';')[0]}" for kind, backend, rival in pairs)
        )
    if ours.keys() != theirs.keys():
        return "DIFFERENT", f"only ours {ours.keys() - theirs.keys()}, only theirs {theirs.keys() - ours.keys()}"
    return "same", f"{len(ours)} layers, run by {', '.join(sorted(set(theirs.values()))) or 'none'}"


def start(runtime: str, arch: str, mocked: list[str]) -> None:
    warnings.simplefilter("ignore")
    if importlib.util.find_spec("tvm_ffi"):
        importlib.import_module("tvm_ffi")  # it would take a mock of `cuda` for the real one
    sys.meta_path.insert(0, StandIns(mocked))
    pretend_gpu(arch)
    (start_vllm if runtime == "vllm" else start_sglang)(arch)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--tp", nargs="+", type=int, default=[1, 8], help="each above 1 is also tried with --ep")
    parser.add_argument("--arch", default="sm90")
    parser.add_argument("--rivals", action="store_true")
    parser.add_argument("--mock", nargs="+", default=[], metavar="MODULE")
    options = parser.parse_args()
    start(options.runtime, options.arch, options.mock)
    verdicts: Counter[str] = Counter()
    for folder, tp, ep in itertools.product(options.folders, options.tp, (False, True)):
        if not ep or (tp > 1 and "expert" in (folder / "config.json").read_text()):
            verdict, detail = compare(folder, tp, ep, options)
            verdicts[verdict] += 1
            print(f"{verdict:12}{folder.name} --tp {tp}{' --ep' * ep}: {detail}", flush=True)
    print(dict(verdicts))
    return int("DIFFERENT" in verdicts or "NOT BUILT" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
