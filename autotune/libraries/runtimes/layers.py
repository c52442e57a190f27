"""A layer of a model as one GPU of a runtime sees it, and the configs for its sizes. Standard library only."""

from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.records import Config, Shape

RUNTIMES = {"vllm": "vLLM", "sglang": "SGLang"}
SIZE = "m"  # tokens; for a state-space layer, sequences
DIMS = {
    "moe": (SIZE, "e", "n", "k", "topk", "dtype", "block_n", "block_k", "per_channel_quant", "ep"),
    "gemm": (SIZE, "n", "k", "block_n", "block_k"),
    "ssm": (SIZE, "nheads", "headdim", "dstate", "ngroups", "cache_dtype"),
}
MOE_DTYPES = ("bf16", "fp16", "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16")
VARIANT = "triton"
AS_IS = "as_is"  # a config in which this is true leaves the choice to the runtime, as if we were not there


@dataclass(frozen=True)
class Layer:
    """kind: a key of DIMS. dims: all but the size. names: what the model calls it, such as `o_proj`.

    moe: `e` experts on this GPU, each with the intermediate size `n` there, counted in values and not in bytes. `k` is
        the hidden size. The weights have a scale for each block of `block_n` by `block_k`, or with 0 for both, for each
        expert or (`per_channel_quant`) each row. Integer weights in groups have only `block_k`. The model has `ep`
        times as many experts.
    gemm: fp8 weights of `n` rows and `k` columns, with a scale for each block.
    ssm: `cache_dtype` is that of the state: `float32`, `float16` or `bfloat16`.
    """

    runtime: str
    kind: str
    dims: Shape
    names: tuple[str, ...] = field(default=(), compare=False)

    @property
    def task(self) -> str:
        return f"{self.runtime}_{self.kind}"

    def __str__(self) -> str:
        return f"{self.task} {self.summary}"

    @property
    def summary(self) -> str:
        """Its dims, but for those that say that it has no blocks or no expert parallelism."""
        return ",".join(f"{dim}={value}" for dim, value in self.dims.items() if value and (dim, value) != ("ep", 1))

    def at(self, size: int) -> Shape:
        return Shape({dim: size if dim == SIZE else self.dims[dim] for dim in DIMS[self.kind]})

    @classmethod
    def of(cls, task: str, shape: Shape) -> "Layer":
        runtime, _, kind = task.partition("_")
        dims = {dim: bool(value) if dim == "per_channel_quant" else value for dim, value in shape.items()}
        return cls(runtime, kind, Shape({dim: value for dim, value in dims.items() if dim != SIZE}))


class Stretch(NamedTuple):
    """Sizes that share a config. With no `high`, all from `low` up.

    is_tuned: if not, the config is what the runtime itself chose there when the layer was tuned.
    """

    low: int
    high: int | None
    config: Config
    is_tuned: bool
