"""One GPU's share of a model's modules, as vLLM and SGLang cut them, and the lookups that each share makes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from autotune.errors import InputError
from autotune.libraries.runtimes.layers import MOE_DTYPES, RUNTIMES, Layer
from autotune.libraries.runtimes.model_quantization import Quantization, WeightFormat
from autotune.records import Shape

# A runtime's fused modules, and the checkpoint's modules that they are made of.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "experts": ("experts.0.gate_proj", "experts.0.down_proj", "experts.0.w1", "experts.gate_up_proj"),
}
_LEAST_GROUP = 32  # neither runtime cuts a block or a group of scales any finer


@dataclass
class ModelShard:
    """Collects layers and notes. A module's name is relative to `decoders`, the current decoder layer's own names."""

    runtime: str
    tp: int
    ep: bool
    dtype: str
    quantization: Quantization
    decoders: Sequence[str] = ()
    names: dict[Layer, dict[str, None]] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    unblocked: dict[str, None] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return RUNTIMES[self.runtime]

    def results(self) -> tuple[list[Layer], list[str]]:
        layers = [Layer(layer.runtime, layer.kind, layer.dims, tuple(names)) for layer, names in self.names.items()]
        if self.unblocked:
            which = f": {', '.join(self.unblocked)}" if any(layer.kind == "gemm" for layer in layers) else ""
            self.note(f"Linear layers that are not block-quantised FP8 look up no config{which}.")
        return sorted(layers, key=lambda layer: layer.kind != "moe"), list(self.notes)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def add(self, kind: str, name: str, **dims: object) -> None:
        self.names.setdefault(Layer(self.runtime, kind, Shape(dims)), {})[name] = None

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.title} can't run this model with --tp {self.tp}{' --ep' * self.ep}: {cause}")

    def split(self, total: int, what: str) -> int:
        if total % self.tp:
            raise self.refusal(f"{what}, {total}, is not a multiple of {self.tp}")
        return total // self.tp

    def format_of(self, module: str) -> WeightFormat:
        parent, dot, last = module.rpartition(".")
        modules = [module, *(parent + dot + part for part in _FUSED.get(last, ()))]
        return self.quantization.format_of([f"{decoder}.{name}" for decoder in self.decoders for name in modules])

    def column(self, module: str, outputs: Sequence[int], k: int) -> None:
        """A linear layer whose outputs, one for each fused part, are split among the GPUs."""
        self.linear(module, [self.split(size, f"the output size of {module}") for size in outputs], k, cut="n")

    def row(self, module: str, n: int, k: int) -> None:
        self.linear(module, [n], self.split(k, f"the input size of {module}"), cut="k")

    def linear(self, module: str, outputs: Sequence[int], k: int, cut: str = "") -> None:
        """A linear layer with these sizes on each GPU. `cut` is the dim that was split, if any."""
        weights = self.format_of(module)
        name = module.partition(".")[2] or module
        if weights.dtype != "fp8_w8a8" or not weights.block_n:
            self.unblocked[name] = None
            return
        # A block of scales can't span two GPUs or two fused parts. Only vLLM lets the last part end inside one.
        checks_all = cut == "n" and (self.tp > 1 or (self.runtime == "sglang" and len(outputs) > 1))
        sizes = [(size, weights.block_n) for size in (outputs if checks_all else outputs[:-1])]
        for size, block in [*sizes, (k, weights.block_k)] if cut == "k" and self.tp > 1 else sizes:
            if size % block:
                raise self.refusal(f"{module} has a part of {size} on each GPU, and its blocks are {block} wide")
        self.add("gemm", name, n=sum(outputs), k=k, block_n=weights.block_n, block_k=weights.block_k)

    def experts(self, module: str, count: int, width: int, hidden: int, topk: int, shared: int = 0) -> None:
        """A MoE layer. `shared` experts are fused into it: every GPU has them, and every token visits them."""
        weights, ep = self.format_of(module), self.tp if self.ep else 1
        n = width if self.ep else self.split(width, "the experts' intermediate size")
        if count < ep or (count % ep and self.runtime == "sglang"):
            raise self.refusal(f"its {count} experts can't be shared evenly")
        if weights.dtype and weights.dtype not in MOE_DTYPES:
            self.note(f"The MoE layers in {weights.dtype} look up no Triton config that autotune can tune.")
            return
        if (self.runtime, self.quantization.method, weights.dtype) == ("sglang", "compressed-tensors", "int8_w8a8"):
            raise InputError("SGLang has no GPU kernel for a MoE in compressed-tensors' int8 W8A8")
        weights = self._fitted(weights, n, hidden)
        for local in sorted({count // ep, math.ceil(count / ep)}):  # vLLM gives the first GPUs one more
            self.add(
                "moe",
                "experts and shared experts" if shared else "experts",
                e=local + shared,
                n=n,
                k=hidden,
                topk=topk + shared,
                dtype=weights.dtype or self.dtype,
                block_n=weights.block_n,
                block_k=weights.block_k,
                per_channel_quant=weights.per_channel,
                ep=ep,
            )

    def _fitted(self, weights: WeightFormat, n: int, hidden: int) -> WeightFormat:
        """The format once the runtime has repeated its scales, for a share that ends inside a block or a group."""
        _, block_n, block_k, _ = weights
        if block_n:
            fits = n % block_n == 0 and (self.tp == 1 or self.ep or n % block_k == 0)
            may_refine = self.quantization.method == "fp8"
        else:
            fits = not block_k or n % block_k == hidden % block_k == 0
            may_refine = self.quantization.method.startswith(("awq", "gptq"))
        if fits:
            return weights
        size = math.gcd(block_n, block_k, n, hidden)
        if not may_refine or size < _LEAST_GROUP:
            raise self.refusal(
                f"each GPU has {n} of an expert's intermediate size, and a scale covers {block_n or block_k}"
                + ("" if self.ep or self.tp == 1 else "; try --ep, or a smaller --tp")
            )
        self.note(f"{self.title} cuts the experts' scales from {block_k} wide to {size}, to fit {n} on each GPU.")
        if block_n and self.runtime == "sglang":
            # It cuts only along the intermediate size, and looks up by the blocks of the first product.
            return weights._replace(block_n=size)
        return weights._replace(block_n=block_n and size, block_k=size)
