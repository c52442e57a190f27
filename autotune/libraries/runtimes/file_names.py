"""The names under which vLLM and SGLang look for their config files. Standard library only."""

import re
from dataclasses import dataclass

from autotune.core.devices import Device, device_called, named_device
from autotune.libraries.runtimes.layers import Layer

# By kind of layer, the two sizes that start a file's name.
SIZES_NAMED = {"moe": ("E", "N"), "gemm": ("N", "K"), "ssm": ("headdim", "dstate")}
NAME_FORMS = (
    "E=<experts>,N=<size>,device_name=<GPU>[,dtype=<dtype>][,block_shape=[<n>,<k>]].json, "
    "N=<n>,K=<k>,device_name=<GPU>,dtype=<dtype>,block_shape=[<n>,<k>].json or "
    "headdim=<size>,dstate=<size>,device_name=<GPU>,cache_dtype=<dtype>.json"
)
_NUMBER = "[1-9][0-9]{0,8}"
_GPU = r"device_name=(?P<gpu>[^,/\x00-\x1f\ud800-\udfff]*?)"
_BLOCK = rf",block_shape=\[(?P<block_n>{_NUMBER}), ?(?P<block_k>{_NUMBER})\]"
_ENDINGS = {
    "moe": rf"(?:,dtype=(?P<dtype>\w+?))?(?:{_BLOCK})?(?P<per_channel_quant>,per_channel_quant=True)?(?P<down>_down)?",
    "gemm": rf",dtype=(?P<dtype>\w+){_BLOCK}",
    "ssm": r",cache_dtype=(?P<dtype>\w+)",
}
_PATTERNS = {
    kind: re.compile(rf"{first}=({_NUMBER}),{second}=({_NUMBER}),{_GPU}{_ENDINGS[kind]}\.json")
    for kind, (first, second) in SIZES_NAMED.items()
}
# Any other MoE layer reads the file with no dtype in its name.
_DTYPE_WORDS = {
    "vllm": ("fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32"),
    "sglang": ("fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32"),
}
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
_KNOWN_GPUS = {gpu: device for name, gpus in _GPU_NAMES.items() if (device := named_device(name)) for gpu in gpus}


@dataclass(frozen=True)
class ConfigName:
    """The name of one runtime's config file, in parts.

    sizes: those of SIZES_NAMED, as the name has them.
    down: whether a MoE file is for the second GEMM alone.
    """

    runtime: str
    kind: str
    gpu: str
    sizes: tuple[int, int]
    dtype: str = ""
    block_n: int = 0
    block_k: int = 0
    per_channel_quant: bool = False
    down: bool = False

    @classmethod
    def of(cls, layer: Layer, gpu: str) -> "ConfigName":
        """The file that the runtime asks for."""
        runtime, kind, dims = layer.runtime, layer.kind, layer.dims
        if kind == "ssm":
            dtype = "float16" if dims["cache_dtype"] == "bfloat16" else dims["cache_dtype"]
            return cls(runtime, kind, gpu, (dims["headdim"], dims["dstate"]), dtype)
        block_n, block_k = (dims["block_n"], dims["block_k"]) if dims["block_n"] and dims["block_k"] else (0, 0)
        if kind == "gemm":
            return cls(runtime, kind, gpu, (dims["n"], dims["k"]), "fp8_w8a8", block_n, block_k)
        dtype = dtype_word(layer)
        sizes = dims["e"], dims["n"] // _values_per_n(runtime, dtype)
        per_channel = bool(dims["per_channel_quant"]) and runtime == "sglang"
        return cls(runtime, kind, gpu, sizes, dtype, block_n, block_k, per_channel)

    @classmethod
    def parse(cls, text: str, runtime: str) -> "ConfigName | None":
        for kind, pattern in _PATTERNS.items():
            if match := pattern.fullmatch(text):
                parts = match.groupdict()
                block_n, block_k = (int(parts.get(part) or 0) for part in ("block_n", "block_k"))
                per_channel, down = (bool(parts.get(part)) for part in ("per_channel_quant", "down"))
                sizes, dtype = (int(match[1]), int(match[2])), match["dtype"] or ""
                return cls(runtime, kind, match["gpu"], sizes, dtype, block_n, block_k, per_channel, down)
        return None

    def __str__(self) -> str:
        parts = [f"{label}={size}" for label, size in zip(SIZES_NAMED[self.kind], self.sizes, strict=True)]
        parts += [f"device_name={self.gpu}"]
        parts += [f"{'cache_' * (self.kind == 'ssm')}dtype={self.dtype}"] * bool(self.dtype)
        parts += [f"block_shape=[{self.block_n},{' ' * (self.runtime == 'sglang')}{self.block_k}]"] * bool(self.block_k)
        parts += ["per_channel_quant=True"] * self.per_channel_quant
        return ",".join(parts) + "_down" * self.down + ".json"

    @property
    def intermediate_size(self) -> int:
        """Of a MoE layer, in values."""
        return self.sizes[1] * _values_per_n(self.runtime, self.dtype)

    @property
    def reads_down(self) -> bool:
        """Whether the runtime looks for a `_down` file for this layer."""
        is_block_fp8 = (self.dtype, self.block_n, self.block_k) == ("fp8_w8a8", 128, 128)
        return self.kind == "moe" and (self.runtime == "sglang" or is_block_fp8)

    @property
    def is_versioned(self) -> bool:
        """Whether it lies in a folder for one version of Triton."""
        return (self.runtime, self.kind) == ("sglang", "moe")

    @property
    def known_device(self) -> Device | None:
        return _KNOWN_GPUS.get(self.gpu)

    @property
    def device(self) -> Device:
        return self.known_device or device_called(self.gpu)


def dtype_word(layer: Layer) -> str:
    """What the runtime calls a MoE layer's dtype, in its lookup and in the file's name. Empty if it has no word."""
    return layer.dims["dtype"] if layer.dims["dtype"] in _DTYPE_WORDS[layer.runtime] else ""


def _values_per_n(runtime: str, dtype: str) -> int:
    """Both runtimes take N from the weights, where a byte holds two int4 values. Only vLLM doubles it again."""
    return 2 if (runtime, dtype) == ("sglang", "int4_w4a16") else 1


def gpu_names(device: Device, runtime: str) -> list[str]:
    """The GPU's names in file names, the likeliest first. Empty for one that is neither here nor known."""
    usual = [gpu for gpu, known in _KNOWN_GPUS.items() if known.key == device.key]
    if device.index is None:
        return usual[:1] if runtime == "sglang" else usual
    if runtime == "sglang":  # it asks torch, as we do
        return [device.name.replace(" ", "_")]
    own = re.sub(r"[\s/]+", "_", device.name)
    if device.backend == "hip":  # vLLM names some models by their PCI id, and asks AMD's driver about the others
        by_id = re.sub(r"(MI300X|MI325X)_VF$", r"\1", own).replace("MI325_OAM", "MI325X")
        return list(dict.fromkeys([by_id, own, *usual]))
    return [own]


def names_of(layer: Layer, device: Device) -> list[ConfigName]:
    """One for each name of the GPU."""
    gpus = gpu_names(device, layer.runtime)
    if (layer.runtime, layer.kind) == ("vllm", "moe"):  # its other lookups tell the H200's models apart
        gpus = ["NVIDIA_H200" if "H200" in gpu.split("_") else gpu for gpu in gpus]
    return [ConfigName.of(layer, gpu) for gpu in gpus]
