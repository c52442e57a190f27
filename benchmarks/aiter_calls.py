"""One call of aiter's public op for each family of its gfx950 config files.

    mount(Path("aiter"), "cuda")
    call = FAMILIES["GEMM-A16W16"](16, "cuda")
    output = call()

Each op looks its own config up, but for those of `CONFIG_FROM_CALLER`. The batch is M for a GEMM, and otherwise the
number of sequences, images or rows. Inputs are seeded, and a family's weights are the same tensors at every batch.
Preshuffled operands are random values in the shuffled shape, which is the shuffle of some other random operand.
"""

import importlib
import re
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton.language as tl
from torch import Tensor

from autotune.kernels.aiter_standin import mount_aiter

Builder = Callable[[int, torch.device | str], Callable[[], Any]]
Arguments = tuple[Any, ...]

ARCH, CUS = "gfx950", 256
AMD_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}
BF16 = torch.bfloat16
_MOE_KINDS = ("fp8_w8a8", "int8_w8a16", "int4_w4a16")  # in the order of fused_moe's flags


def mount(checkout: Path | str, device: Any = "cuda") -> None:
    """Make a checkout of aiter, or its `aiter` folder, importable as if on gfx950. Call it once, before any builder.

    `device` is one of autotune's, or one of torch's, in which case Triton's driver says who made the GPU.
    """
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    folder = Path(checkout).resolve()
    mount_aiter(folder / "aiter" if (folder / "aiter").is_dir() else folder, ARCH, CUS)
    # aiter asks the driver once and keeps the answer, which some modules use as they are imported.
    with mock.patch.object(driver.active, "get_current_target", lambda: GPUTarget("hip", ARCH, 64)):
        arch_info = _imported("utils._triton.arch_info")
        arch_info.get_arch()
    arch_info.get_arch = lambda: ARCH  # older commits keep it in an lru_cache, which may be cleared
    if (getattr(device, "backend", None) or driver.active.get_current_target().backend) == "cuda":
        _drop_amd_options()


def _drop_amd_options() -> None:
    from triton.runtime.jit import JITFunction

    pack = JITFunction._pack_args

    def without_amd_options(self: Any, backend: Any, kwargs: dict[str, Any], *rest: Any) -> Any:
        foreign = AMD_OPTIONS - set(self.arg_names)
        return pack(self, backend, {name: value for name, value in kwargs.items() if name not in foreign}, *rest)

    JITFunction._pack_args = without_amd_options


def families_in(checkout: Path | str) -> set[str]:
    """The families that have a gfx950 file in this checkout, named as in `FAMILIES` and `NOT_LOOKED_UP`."""
    configs = next(Path(checkout).glob("**/ops/triton/configs"))
    found = set()
    for path in [*configs.rglob(f"{ARCH}-*.json"), *configs.glob(f"{ARCH}/**/DEFAULT.json")]:
        if path.stem == "DEFAULT":
            name = path.parent.name.upper().replace("GEMM_", "GEMM-")
        else:
            name = re.sub(rf"^{ARCH}-|-\w+=.*", "", path.stem)
        found.add(f"gluon/{name}" if "gluon" in path.relative_to(configs).parts else name)
    return found


def _imported(module: str) -> Any:
    return importlib.import_module(f"aiter.ops.triton.{module}")


def _random(kind: str, shape: tuple[int, ...], device: torch.device | str, label: str) -> Tensor:
    # The global generator, since a stand-in GPU cannot make one of its own.
    torch.manual_seed(zlib.crc32(f"{kind} {shape} {label}".encode()))
    match kind:
        case "bf16":
            return torch.randn(shape, dtype=BF16, device=device)
        case "small":  # keeps sums of thousands of products near 1
            return torch.randn(shape, dtype=BF16, device=device) * 0.02
        case "fp8":
            return torch.randn(shape, dtype=BF16, device=device).to(torch.float8_e4m3fn)
        case "int8":
            return torch.randint(-20, 21, shape, dtype=torch.int8, device=device)
        case "fp4":  # two to a byte, and every code is finite
            return torch.randint(0, 256, shape, dtype=torch.uint8, device=device)
        case "e8m0":
            return torch.randint(124, 128, shape, dtype=torch.uint8, device=device)
        case "scale":
            return torch.rand(shape, device=device) + 0.5
    raise ValueError(f"Unknown kind of tensor: {kind}")


_weight = cache(_random)


class Inputs:
    """Makes the tensors of one call, each from a seed of its own."""

    def __init__(self, m: int, device: torch.device | str) -> None:
        self.m, self.device = m, device
        self._made = 0

    def x(self, kind: str, *shape: int) -> Tensor:
        self._made += 1
        return _random(kind, shape, self.device, f"input {self._made}")

    def w(self, kind: str, *shape: int) -> Tensor:
        self._made += 1
        return _weight(kind, shape, self.device, f"weight {self._made}")

    def zeros(self, *shape: int, dtype: torch.dtype = BF16) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def steps(self, count: int, step: int = 1, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.arange(0, count * step, step, dtype=dtype).to(self.device)

    def rows_by_group(self, groups: int) -> Tensor:
        """The batch, dealt out as evenly as it goes. On the host."""
        return torch.tensor([len(range(group, self.m, groups)) for group in range(groups)], dtype=torch.int32)


def _op(name: str, arguments: Callable[..., Arguments], *sizes: Any, out: int | None = None, **options: Any) -> Builder:
    """The builder for MODULE:FUNCTION, or for a module's function of the same name.

    out: which argument holds the result, for an op that returns nothing.
    """
    module, _, function = name.partition(":")

    def build(m: int, device: torch.device | str) -> Callable[[], Any]:
        op = getattr(_imported(module), function or module.rpartition(".")[2])
        args = arguments(Inputs(m, device), *sizes)

        def call() -> Any:
            result = op(*args, **options)
            return result if out is None else args[out]

        return call

    return build


def _a16w16(t: Inputs, n: int, k: int, *batch: int) -> Arguments:
    return t.x("bf16", *batch, t.m, k), t.w("small", *batch, n, k)


def _a8w8(t: Inputs, n: int, k: int) -> Arguments:
    return t.x("fp8", t.m, k), t.w("fp8", n, k), t.x("scale", t.m, 1), t.w("scale", 1, n)


def _per_token(t: Inputs, n: int, k: int) -> Arguments:
    return t.x("fp8", t.m, k), t.w("fp8", n, k), t.x("scale", t.m, 1), t.w("scale", n, 1)


def _block_weights(t: Inputs, n: int, k: int, shuffled: bool) -> Arguments:
    return t.w("fp8", *((n // 16, k * 16) if shuffled else (n, k))), t.w("scale", -(-n // 128), k // 128)


def _a16w8_blocks(t: Inputs, n: int, k: int, shuffled: bool = False) -> Arguments:
    return t.x("bf16", t.m, k), *_block_weights(t, n, k, shuffled)


def _a8w8_blocks(t: Inputs, n: int, k: int, shuffled: bool = False) -> Arguments:
    w, w_scale = _block_weights(t, n, k, shuffled)
    return t.x("fp8", t.m, k), w, t.x("scale", t.m, k // 128), w_scale


def _fp4_weights(t: Inputs, n: int, k: int, shuffled: bool, *batch: int) -> Arguments:
    if shuffled:
        return t.w("fp4", n // 16, k * 8), t.w("e8m0", n // 32, k)
    return t.w("fp4", *batch, n, k // 2), t.w("e8m0", *batch, n, k // 32)


def _a16wfp4(t: Inputs, n: int, k: int, shuffled: bool = False, *batch: int) -> Arguments:
    return t.x("bf16", *batch, t.m, k), *_fp4_weights(t, n, k, shuffled, *batch)


def _afp4wfp4(t: Inputs, n: int, k: int, shuffled: bool = False, *batch: int) -> Arguments:
    w, w_scale = _fp4_weights(t, n, k, shuffled, *batch)
    # From 32 rows up, the activations' scales are shuffled too, which pads them to a multiple of 256 rows.
    scales = (-(-t.m // 256) * 8, k) if shuffled and t.m >= 32 else (*batch, t.m, k // 32)
    return t.x("fp4", *batch, t.m, k // 2), w, t.x("e8m0", *scales), w_scale


def _a8wfp4(t: Inputs, n: int, k: int) -> Arguments:
    w, w_scale = _fp4_weights(t, n, k, False)
    return t.x("fp8", t.m, k), w, t.zeros(t.m, n), t.x("scale", t.m, 1), w_scale


def _afp8wfp8(t: Inputs, n: int, k: int) -> Arguments:
    return t.x("fp8", t.m, k), t.w("fp8", n, k), t.x("e8m0", t.m, k // 32), t.w("e8m0", n // 128, k // 128)


def _batched_a8w8(t: Inputs, n: int, k: int, b: int) -> Arguments:
    return t.x("int8", b, t.m, k), t.w("int8", b, n, k), t.x("scale", b, t.m, 1), t.w("scale", b, 1, n)


def _batched_prequant(t: Inputs, n: int, k: int, b: int) -> Arguments:
    return t.x("bf16", b, t.m, k), t.w("fp8", b, n, k), t.w("scale", 1)


def _batched_afp4wfp4(t: Inputs, n: int, k: int, b: int) -> Arguments:
    return *_afp4wfp4(t, n, k, False, b), BF16, t.zeros(b, t.m, n)


def _beside_a16w16(t: Inputs, quantized: Callable[..., Arguments], shuffled: bool = False) -> Arguments:
    """DeepSeek's shared expert and its router, which read the same rows."""
    return *quantized(t, 512, 7168, shuffled), *_a16w16(t, 256, 7168)


def _mul_add(t: Inputs, quantized: Callable[..., Arguments], n: int, k: int) -> Arguments:
    return *quantized(t, n, k), 2.5, t.x("bf16", t.m, n)


def _feed_forward(t: Inputs, inner: int, k: int) -> Arguments:
    return *_a16w16(t, 2 * inner, k), t.w("small", inner, k)


def _extend(t: Inputs, new: int, cached: int, heads: int, width: int) -> Arguments:
    q, k, v = (t.x("bf16", t.m * new, count, width) for count in (heads, 1, 1))
    buffers = [t.x("bf16", t.m * cached, 1, width) for _ in "kv"]
    indices = t.steps(t.m + 1, new), t.steps(t.m + 1, cached), t.steps(t.m * cached)
    return q, k, v, t.zeros(*q.shape), *buffers, *indices, None, True, None, new


def _mha(t: Inputs, tokens: int, heads: int, width: int) -> Arguments:
    return tuple(t.x("bf16", t.m, tokens, count, width) for count in (heads, 1, 1))


def _mla(t: Inputs, tokens: int, heads: int, splits: int) -> Arguments:
    rank, rope = 512, 64
    q, keys = t.x("bf16", t.m, heads, rank + rope), t.x("bf16", t.m * tokens, 1, rank + rope)
    pages = t.steps(t.m + 1, tokens), t.steps(t.m * tokens)
    positions = torch.full((t.m,), tokens - 1, dtype=torch.int32).to(t.device)
    rotation = t.zeros(t.m, 1, rope), rank, rope, t.w("bf16", tokens, rope), positions
    partials = t.zeros(t.m, heads, splits, rank + 1, dtype=torch.float32)
    scale = (rank + rope) ** -0.5
    return q, keys, keys[..., :rank], t.zeros(t.m, heads, rank), *pages, *rotation, partials, splits, scale


def _hstu_forward(t: Inputs, tokens: int, heads: int, width: int) -> Arguments:
    qkv = [t.x("bf16", t.m * tokens, heads, width) for _ in "qkv"]
    return tokens, width**-0.5, *qkv, t.steps(t.m + 1, tokens, torch.int64), True, None, 0, 0, None


def _hstu_backward(t: Inputs, tokens: int, heads: int, width: int) -> Arguments:
    given = [t.x("bf16", t.m * tokens, heads, width) for _ in "oqkv"]
    gradients = [t.zeros(t.m * tokens, heads, width) for _ in "qkv"]
    return *given, *gradients, t.steps(t.m + 1, tokens, torch.int64), None, tokens, width**-0.5, 0, True, 0, None


def _gmm(t: Inputs, n: int, k: int, groups: int) -> Arguments:
    return t.x("bf16", t.m, k), t.w("small", groups, k, n), t.rows_by_group(groups).to(t.device)


def _routing(t: Inputs, experts: int, k: int) -> Arguments:
    return t.x("bf16", t.m, k), t.w("small", k, experts), 1


def _moe_a8w4(t: Inputs, n: int, k: int, experts: int) -> Arguments:
    """Rows that are already sorted by expert."""
    routing, counts = _imported("moe.moe_routing.routing"), t.rows_by_group(experts)
    block_m = min(max(16, 1 << (t.m // experts - 1).bit_length()), 128)
    tables = vars(routing.compute_expt_data_torch(counts, experts, t.m, block_m))
    layout = routing.ExptData(**{name: table.to(t.device) for name, table in tables.items()})
    routes = routing.RoutingData(block_m, t.x("scale", t.m), layout.hist, experts, 1, layout)
    w, w_scale = _fp4_weights(t, n, k, False, experts)
    return t.x("fp8", t.m, k), w.mT, t.x("e8m0", t.m, k // 32), w_scale.mT, None, None, None, routes


def _routed(t: Inputs, experts: int, **kind: bool) -> tuple[dict[str, Any], Arguments]:
    """aiter's config, and one expert for each token. The padding suits no other BLOCK_SIZE_M than that config's."""
    config = _imported("utils.moe_config_utils").get_optimal_moe_config(BF16, M=t.m, **kind)
    block, chosen = config["BLOCK_SIZE_M"], torch.arange(t.m, dtype=torch.int32)[:, None] % experts
    blocks = [
        (expert, ids) for expert in range(min(experts, t.m)) for ids in torch.arange(expert, t.m, experts).split(block)
    ]
    tokens = torch.cat([torch.nn.functional.pad(ids, (0, block - len(ids)), value=t.m) for _, ids in blocks])
    tables = chosen, tokens, torch.tensor([expert for expert, _ in blocks]), torch.tensor([len(tokens)])
    return config, (t.x("scale", t.m, 1), *(each.int().to(t.device) for each in tables), True, 1)


def _moe(t: Inputs, n: int, k: int, experts: int, kind: str = "") -> Arguments:
    flags = {f"use_{each}": each == kind for each in _MOE_KINDS}
    config, routes = _routed(t, experts, **flags)
    weights, scales, group = {
        "": lambda: (t.w("small", experts, n, k), None, None),
        "fp8_w8a8": lambda: (t.w("fp8", experts, n, k), t.w("scale", experts), None),
        "int8_w8a16": lambda: (t.w("int8", experts, n, k), t.w("scale", experts, n), None),
        "int4_w4a16": lambda: (t.w("fp4", experts, n, k // 2), t.w("scale", experts, n, k // 128), [0, 128]),
    }[kind]()
    operands = t.x("bf16", t.m, k), weights, t.zeros(t.m, 1, n), None, scales, None
    return *operands, *routes, tl.bfloat16, *flags.values(), group, config


def _moe_mxfp4(t: Inputs, n: int, k: int, experts: int) -> Arguments:
    config, routes = _routed(t, experts, use_mxfp4=True)
    w, w_scale = _fp4_weights(t, n, k, False, experts)
    scales = t.x("scale", 1), t.w("scale", experts), t.x("e8m0", t.m, k // 32), w_scale
    return t.x("fp4", t.m, k // 2), w, t.zeros(t.m, 1, n), *scales, *routes, False, False, config, tl.bfloat16


def _conv(t: Inputs, channels: int, side: int, channels_last: bool = False) -> Arguments:
    x = t.x("bf16", t.m, 14, 14, channels).permute(0, 3, 1, 2) if channels_last else t.x("bf16", t.m, channels, 14, 14)
    return x, t.w("small", channels, channels, side, side), None, (1, 1), (side // 2, side // 2)


def _mhc(t: Inputs, streams: int, width: int) -> Arguments:
    mixes = streams * (streams + 2)
    x, projection = t.x("bf16", t.m, streams * width), t.w("small", streams * width, mixes)
    return x, projection, 0.5, 0.5, 0.5, t.w("scale", mixes), streams


def _mhc_post(t: Inputs, streams: int, width: int) -> Arguments:
    mixes = t.x("scale", t.m, streams), t.x("scale", t.m, streams, streams)
    return None, t.x("bf16", t.m, width), t.x("bf16", t.m, streams, width), *mixes


def _gemm(folder: str, name: str, *args: Any, shuffled: bool = False, **options: Any) -> Builder:
    return _op(f"gemm.{folder}.{name}:{name}{'_preshuffle' * shuffled}", *args, **options)


_basic, _batched, _fused = (partial(_gemm, folder) for folder in ("basic", "batched", "fused"))
_PREQUANT = "BATCHED_GEMM-A8W8-A_PER_TOKEN_GROUP_PREQUANT_W_PER_BATCHED_TENSOR_QUANT"
_BATCHED_A16WFP4 = _batched("batched_gemm_a16wfp4", _a16wfp4, 128, 512, False, 16)
_MOE, _MOE_MXFP4 = "moe.moe_op:fused_moe", "moe.moe_op_mxfp4:fused_moe_mxfp4"
_WINOGRAD = _op("conv.conv2d:conv2d_winograd_f4x3", _conv, 64, 3)  # one call, with a lookup for each of three kernels

FAMILIES: dict[str, Builder] = {
    "GEMM-A16W16": _basic("gemm_a16w16", _a16w16, 2112, 7168),
    "GEMM-A16W16-ATOMIC": _basic("gemm_a16w16_atomic", _a16w16, 256, 7168, dtype=torch.float32),
    "GEMM-A16W16-gated": _basic("gemm_a16w16_gated", _a16w16, 4096, 4096, activation="silu"),
    "GEMM-A16W8_BLOCKSCALE": _basic("gemm_a16w8_blockscale", _a16w8_blocks, 7168, 2048),
    "GEMM-A16W8_BLOCKSCALE_PRESHUFFLED": _basic(
        "gemm_a16w8_blockscale", _a16w8_blocks, 7168, 2048, True, shuffled=True
    ),
    "GEMM-A16WFP4": _basic("gemm_a16wfp4", _a16wfp4, 7168, 2048),
    "GEMM-A16WFP4_PRESHUFFLED": _basic("gemm_a16wfp4", _a16wfp4, 7168, 2048, True, shuffled=True),
    "GEMM-A8W8": _basic("gemm_a8w8", _a8w8, 4096, 4096),
    "GEMM-A8W8_BLOCKSCALE": _basic("gemm_a8w8_blockscale", _a8w8_blocks, 2112, 7168),
    "GEMM-A8W8_BLOCKSCALE_PRESHUFFLED": _basic("gemm_a8w8_blockscale", _a8w8_blocks, 7168, 2048, True, shuffled=True),
    "GEMM-A8W8_PER_TOKEN_SCALE": _basic("gemm_a8w8_per_token_scale", _per_token, 8192, 1024),
    "GEMM-A8WFP4": _basic("gemm_a8wfp4", _a8wfp4, 4096, 4096, out=2),
    "GEMM-AFP4WFP4": _basic("gemm_afp4wfp4", _afp4wfp4, 7168, 2048),
    "GEMM-AFP4WFP4_PRESHUFFLED": _basic("gemm_afp4wfp4", _afp4wfp4, 7168, 2048, True, shuffled=True),
    "GEMM-AFP8WFP8": _basic("gemm_afp8wfp8", _afp8wfp8, 7168, 2048),
    "GEMM-AFP8WFP8_PRESHUFFLED": _basic("gemm_afp8wfp8", _afp8wfp8, 7168, 2048, shuffled=True),
    "gluon/GEMM-A8W8": _op("gluon.gemm_a8w8", _a8w8, 4096, 4096),
    "gluon/GEMM-A8W8_BLOCKSCALE": _op("gluon.gemm_a8w8_blockscale", _a8w8_blocks, 7168, 2048),
    "gluon/GEMM-AFP4WFP4": _op("gluon.gemm_afp4wfp4", _afp4wfp4, 7168, 2048),
    "BATCHED_GEMM-A16W16": _batched("batched_gemm_bf16", _a16w16, 512, 2048, 8),
    "BATCHED_GEMM-A8W8": _batched("batched_gemm_a8w8", _batched_a8w8, 512, 2048, 8),
    _PREQUANT: _batched(_PREQUANT.lower().replace("-", "_"), _batched_prequant, 128, 512, 16),
    "BATCHED_GEMM-A16WFP4": _BATCHED_A16WFP4,
    "BATCHED_GEMM_PREQUANT-AFP4WFP4": _BATCHED_A16WFP4,  # its name at older commits
    "BATCHED_GEMM-AFP4WFP4": _batched("batched_gemm_afp4wfp4", _batched_afp4wfp4, 128, 512, 16, out=5),
    "FUSED-GEMM-A8W8_BLOCKSCALE-A16W16": _fused("fused_gemm_a8w8_blockscale_a16w16", _beside_a16w16, _a8w8_blocks),
    "FUSED-GEMM-A8W8_BLOCKSCALE-MUL_ADD": _fused(
        "fused_gemm_a8w8_blockscale_mul_add", _mul_add, _a8w8_blocks, 7168, 256
    ),
    "FUSED-GEMM-AFP4WFP4-A16W16": _fused(
        "fused_gemm_afp4wfp4_a16w16", _beside_a16w16, _afp4wfp4, is_fp4_preshuffled=False
    ),
    "FUSED-GEMM-AFP4WFP4_PRESHUFFLED-A16W16": _fused("fused_gemm_afp4wfp4_a16w16", _beside_a16w16, _afp4wfp4, True),
    "FUSED-GEMM-AFP4WFP4-MUL_ADD": _fused("fused_gemm_afp4wfp4_mul_add", _mul_add, _afp4wfp4, 7168, 256),
    "FF-A16W16-fused": _gemm("feed_forward", "ff_a16w16_fused_gated", _feed_forward, 2048, 2048, activation="silu"),
    "EXTEND_ATTENTION": _op("attention.extend_attention:extend_attention_fwd", _extend, 32, 128, 8, 128, out=3),
    "MHA-DEFAULT": _op("attention.mha:flash_attn_func", _mha, 128, 4, 128, causal=True),
    "MLA_DECODE_ROPE-DEFAULT": _op(
        "attention.mla_decode_rope:decode_attention_fwd_grouped_rope", _mla, 128, 16, 2, out=3, use_rope=True
    ),
    "HSTU_ATTN_FWD": _op("attention.hstu_attention:triton_hstu_attention_fwd", _hstu_forward, 128, 4, 64),
    "HSTU_ATTN_BWD": _op("attention.hstu_attention:triton_hstu_attention_bwd", _hstu_backward, 128, 2, 64),
    "GMM": _op("gmm", _gmm, 1536, 2048, 8),
    # Its stores have no mask, so it writes past its outputs unless BLOCK_M divides the batch.
    "MOE_ROUTING_SIGMOID_TOPK1": _op("moe.moe_routing_sigmoid_top1_fused:routing_sigmoid_top1", _routing, 16, 5120),
    "A8W4": _op("moe.moe_op_gemm_a8w4:moe_gemm_a8w4", _moe_a8w4, 1024, 7168, 8),
    "MOE-DEFAULT": _op(_MOE, _moe, 1024, 2048, 8, out=2),
    **{f"MOE-{kind.upper()}": _op(_MOE, _moe, 1024, 2048, 8, kind, out=2) for kind in _MOE_KINDS},
    "MOE-MX_FP4": _op(_MOE_MXFP4, _moe_mxfp4, 1024, 2048, 8, out=2),
    "CONV-1X1": _op("conv.conv2d:conv2d_1x1", _conv, 256, 1),
    "CONV-3X3-CBLOCKED": _op("conv.conv2d:conv2d_nchw_cblocked", _conv, 128, 3),
    "CONV-3X3-NHWC": _op("conv.conv2d:conv2d_nhwc_3x3", _conv, 128, 3, True),
    "CONV-GENERAL": _op("conv.conv2d:conv2d_general", _conv, 64, 5),
    **{f"CONV-WINO-F4X3-{step}": _WINOGRAD for step in ("INPUT", "GEMM", "OUTPUT")},
    "MHC_FUSED_SINKHORN": _op("fusions.mhc", _mhc, 4, 4096),
    "MHC_POST": _op("fusions.mhc:mhc_post", _mhc_post, 4, 4096),
}

# With the op that `--function` must name. No op calls get_optimal_moe_config: the caller does, and passes config=.
CONFIG_FROM_CALLER = {
    f"MOE-{kind.upper()}": f"aiter.ops.triton.{_MOE_MXFP4 if kind == 'mx_fp4' else _MOE}"
    for kind in ("default", *_MOE_KINDS, "int8_w8a8", "mx_fp4")
}

NOT_LOOKED_UP: dict[str, str] = {
    "MOE-INT8_W8A8": "get_optimal_moe_config can read this file, but no op that takes its config has such a mode.",
    "GEMM_PREQUANT-AFP4WFP4": "Nothing reads these files: the op forwards to gemm_a16wfp4, which reads GEMM-A16WFP4.",
    "CHUNK_DELTA_ATTN": "Read once at import, as the one triton.Config of a triton.autotune kernel.",
}

# These compile quickly for an H100 with Triton 3.6, and their gfx950 configs at e4048607 fit its shared memory.
ON_NVIDIA = (
    "GEMM-A16W16",
    "GEMM-A8W8_BLOCKSCALE",
    "BATCHED_GEMM-A16W16",
    "FUSED-GEMM-A8W8_BLOCKSCALE-MUL_ADD",
    "HSTU_ATTN_FWD",
    "GEMM-A8W8",
    "GEMM-A8W8_PER_TOKEN_SCALE",
    "GEMM-A16W8_BLOCKSCALE",
    "GEMM-A16W16-gated",
    "EXTEND_ATTENTION",
    _PREQUANT,
    "GEMM-A16W16-ATOMIC",
    "FUSED-GEMM-A8W8_BLOCKSCALE-A16W16",
    "MLA_DECODE_ROPE-DEFAULT",
)
