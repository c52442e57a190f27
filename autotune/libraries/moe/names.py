"""What the name of a MoE config file says, and which of a task's dims say the same."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.core.devices import Device, named_device
from autotune.errors import InputError

TILES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")

# What a task may call each of these, in any case.
_DIM_NAMES = {
    "tokens": ("m", "tokens", "num_tokens", "batch", "batch_size"),
    "experts": ("e", "experts", "num_experts", "n_experts"),
    "n": ("n", "intermediate", "intermediate_size"),
    "dtype": ("dtype",),
    "block_n": ("block_n",),
    "block_k": ("block_k",),
    "per_channel_quant": ("per_channel_quant",),
    "down": ("down", "down_moe"),
}
# By the word in a file's name, what a task may call that dtype. Files for 16-bit floats have no word.
_DTYPES = {"": ("bf16", "bfloat16", "fp16", "float16"), "float32": ("float32", "fp32"), "fp8_w8a8": ("fp8_w8a8", "fp8")}
_OTHER_DTYPES = ("fp8_w8a16", "int8_w8a8", "int8_w8a16", "int4_w4a16")
# AMD's drivers have reported both forms, and vLLM ships files under each.
_GPU_NAMES = {
    "h100": ("NVIDIA_H100_80GB_HBM3",),
    "h200": ("NVIDIA_H200",),
    "mi300x": ("AMD_Instinct_MI300X",),
    "mi325x": ("AMD_Instinct_MI325X", "AMD_Instinct_MI325_OAM"),
    "mi350x": ("AMD_Instinct_MI350X", "AMD_Instinct_MI350_OAM"),
    "mi355x": ("AMD_Instinct_MI355X", "AMD_Instinct_MI355_OAM"),
    "cpu": ("cpu",),
}
_NAME = re.compile(
    r"E=(?P<experts>[0-9]{1,9}),N=(?P<n>[0-9]{1,9}),device_name=(?P<gpu>[^,]*?)(?:,dtype=(?P<dtype>\w+?))?"
    r"(?:,block_shape=\[(?P<block_n>[0-9]{1,9}), ?(?P<block_k>[0-9]{1,9})\])?"
    r"(?P<per_channel_quant>,per_channel_quant=True)?(?P<down>_down)?\.json"
)


@dataclass(frozen=True)
class Layer:
    """n: the intermediate size of one expert on one GPU. down: the configs are for the second GEMM alone."""

    experts: int
    n: int
    dtype: str = ""
    block_n: int = 0
    block_k: int = 0
    per_channel_quant: bool = False
    down: bool = False

    def file_name(self, gpu: str, for_sglang: bool) -> str:
        parts = [f"E={self.experts}", f"N={self.n}", f"device_name={gpu}"]
        parts += [f"dtype={self.dtype}"] * bool(self.dtype)
        if self.block_n and self.block_k:
            parts.append(f"block_shape=[{self.block_n},{' ' * for_sglang}{self.block_k}]")
        parts += ["per_channel_quant=True"] * (self.per_channel_quant and for_sglang)
        return ",".join(parts) + "_down" * self.down + ".json"

    @property
    def dtype_words(self) -> Sequence[str]:
        return _DTYPES.get(self.dtype, (self.dtype,))

    @classmethod
    def of(cls, dims: Mapping[str, Any]) -> "Layer":
        """From a shape, with any dims that the user added."""
        values = {part: dims[dim] for part, dim in dims_by_part(dims).items() if part != "tokens"}
        for part in ("experts", "n", "block_n", "block_k"):
            if type(values.get(part, 0)) is not int or (part in ("experts", "n") and not values.get(part)):
                names = _DIM_NAMES[part]
                raise InputError(
                    f"a MoE file's name needs a whole number for {part}: call that dim of the task "
                    f"{' or '.join(names)}, or give --dim {names[0]}=VALUE"
                )
        dtype = str(values.pop("dtype", "bf16"))
        word = next((word for word, known in _DTYPES.items() if dtype in known), dtype)
        if word not in (*_DTYPES, *_OTHER_DTYPES):
            known = [words[0] for words in _DTYPES.values()]
            raise InputError(
                f"vLLM has no file for the dtype {dtype!r}: it knows {', '.join([*known, *_OTHER_DTYPES])}"
            )
        flags = {part: bool(values.pop(part, False)) for part in ("per_channel_quant", "down")}
        return cls(dtype=word, **values, **flags)


def parse_name(path: Path) -> tuple[Layer, Device | None]:
    if not (match := _NAME.fullmatch(path.name)):
        raise InputError(
            f"{path}: only its name says which layer it is for, and that is not the name of a file for the Triton "
            "kernel: E=<experts>,N=<size>,device_name=<GPU>[,dtype=<dtype>][,block_shape=[<n>,<k>]].json"
        )
    sizes: dict[str, Any] = {part: int(match[part] or 0) for part in ("experts", "n", "block_n", "block_k")}
    flags = {part: bool(match[part]) for part in ("per_channel_quant", "down")}
    device = next((named_device(name) for name, gpus in _GPU_NAMES.items() if match["gpu"] in gpus), None)
    return Layer(dtype=match["dtype"] or "", **sizes, **flags), device


def dims_by_part(dims: Iterable[str]) -> dict[str, str]:
    """The dim that stands for each part of a name, and for the tokens. Those are the first dim if none is so called."""
    dims = list(dims)
    found = {part: dim for part, names in _DIM_NAMES.items() for dim in reversed(dims) if dim.lower() in names}
    if "tokens" not in found and (not dims or dims[0] in found.values()):
        raise InputError(
            f"a MoE task needs a dim for the number of tokens: call it {' or '.join(_DIM_NAMES['tokens'])}"
        )
    return {"tokens": dims[0]} | found


def gpu_names(device: Device, for_sglang: bool) -> Sequence[str]:
    """SGLang asks torch for the name. vLLM asks the driver, and gives every H200 one name."""
    usual = next(
        (gpus for name, gpus in _GPU_NAMES.items() if getattr(named_device(name), "key", "") == device.key), ()
    )
    own = [re.sub(r"[\s/]", "_", device.name)] if device.index is not None else []
    if not (own or usual):
        raise InputError(f"a MoE file is named after its GPU, and {device.key} has no known name; export on that GPU")
    if for_sglang:
        return own or usual[:1]
    if own and "H200" in own[0].split("_"):
        return _GPU_NAMES["h200"]
    return list(dict.fromkeys([*own, *usual])) if device.backend == "hip" else own or usual
