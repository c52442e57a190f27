"""The known architectures, and the modules that vLLM and SGLang build for a decoder layer of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from autotune.libraries.runtimes.model_config import ModelFields
from autotune.libraries.runtimes.model_shards import ModelShard


@dataclass
class DecoderLayer:
    """Layer `index` of a model, which adds its modules to `shard`."""

    family: "ModelFamily"
    config: ModelFields
    index: int
    shard: ModelShard
    is_amd: bool

    @property
    def hidden(self) -> int:
        return self.config.number("hidden_size")

    def add(self) -> None:
        self.family.mixer(self)
        self.family.feed_forward(self)

    def heads(self, name: str = "num_attention_heads") -> int:
        return self.shard.split(self.config.number(name), name)

    def attention(self, is_gated: bool = False) -> None:
        config, shard, heads = self.config, self.shard, self.heads()
        size = config.number("head_dim", self.hidden // (heads * shard.tp) or None)
        kv_heads = config.count("num_key_value_heads") or heads * shard.tp
        if kv_heads % shard.tp and shard.tp % kv_heads:
            raise shard.refusal(f"its {kv_heads} key-value heads can be neither split nor replicated evenly")
        kv = max(1, kv_heads // shard.tp) * size
        shard.linear("self_attn.qkv_proj", [heads * size * (1 + is_gated), kv, kv], self.hidden, cut="n")
        shard.row("self_attn.o_proj", self.hidden, heads * shard.tp * size)

    def latent_attention(self) -> None:
        config, shard, heads = self.config, self.shard, self.heads() * self.shard.tp
        q_rank, kv_rank = config.count("q_lora_rank"), config.number("kv_lora_rank")
        plain, rotary, value = map(config.number, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        if q_rank:
            shard.linear("self_attn.fused_qkv_a_proj", [q_rank, kv_rank + rotary], self.hidden)
            shard.column("self_attn.q_b_proj", [heads * (plain + rotary)], q_rank)
        else:
            shard.column("self_attn.q_proj", [heads * (plain + rotary)], self.hidden)
            shard.linear("self_attn.kv_a_proj_with_mqa", [kv_rank + rotary], self.hidden)
        shard.column("self_attn.kv_b_proj", [heads * (plain + value)], kv_rank)
        shard.row("self_attn.o_proj", self.hidden, heads * value)
        if "index_topk" in config:
            size = config.number("index_head_dim")
            shard.linear("self_attn.indexer.wq_b", [config.number("index_n_heads") * size], q_rank)
            # Elsewhere the keys' projection is fused with an unquantised one.
            if shard.runtime == "sglang" and (self.is_amd or not config.flag("indexer_rope_interleave", False)):
                shard.linear("self_attn.indexer.wk", [size], self.hidden)

    def compressed_attention(self) -> None:
        """DeepSeek V4's. `wo_a` is left out: it is a batched product with a kernel of its own."""
        config, shard = self.config, self.shard
        rank, size = config.number("q_lora_rank"), config.number("head_dim")
        shard.linear("attn.fused_wqa_wkv", [rank, size], self.hidden)
        shard.linear("attn.wq_b", [self.heads() * size], rank, cut="n")
        shard.row("attn.wo_b", self.hidden, self.heads("o_groups") * shard.tp * config.number("o_lora_rank"))
        shard.linear("attn.indexer.wq_b", [config.number("index_n_heads") * config.number("index_head_dim")], rank)

    def unlisted_attention(self) -> None:
        self.heads()
        if self.shard.format_of("self_attn.o_proj").block_n:
            self.shard.note("This model's attention layers are not listed; `autotune run -- COMMAND` records them.")

    def is_linear(self) -> bool:
        """Whether this layer has a recurrent state in place of attention."""
        config = self.config
        name = config.first("layer_types", "layers_block_type")
        if name not in config and "full_attention_interval" in config:
            return (self.index + 1) % config.number("full_attention_interval") != 0
        return self.own(name) in ("linear_attention", "mamba")

    def own(self, name: str) -> str:
        if self.index >= len(kinds := self.config.listed(name, str)):
            raise self.config.wrong(name, "a list with a name for each layer")
        return str(kinds[self.index])

    def delta_net_or_attention(self) -> None:
        config, shard = self.config, self.shard
        if not self.is_linear():
            return self.attention(config.flag("attn_output_gate", True))
        heads = self.heads("linear_num_value_heads")
        keys = self.heads("linear_num_key_heads") * config.number("linear_key_head_dim")
        values = heads * config.number("linear_value_head_dim")
        shard.linear("linear_attn.in_proj_qkvz", [keys, keys, values, values], self.hidden, cut="n")
        shard.linear("linear_attn.in_proj_ba", [2 * heads], self.hidden, cut="n")
        shard.row("linear_attn.out_proj", self.hidden, values * shard.tp)

    def mamba_or_attention(self) -> None:
        config, shard = self.config, self.shard
        if not self.is_linear():
            return self.attention()
        heads, state = self.heads("mamba_n_heads"), config.number("mamba_d_state")
        width = shard.split(config.number("mamba_expand") * self.hidden, "Mamba's intermediate size")
        is_copied = config.number("mamba_n_groups") == 1  # a single group is replicated
        groups = 1 if is_copied else self.heads("mamba_n_groups")
        if is_copied and shard.tp > 1 and shard.runtime == "sglang" and shard.quantization.method:
            raise shard.refusal("it can't replicate the one group of a quantised Mamba layer")
        parts = [width, width, groups * state, groups * state, heads]
        shard.linear("mamba.in_proj", [sum(parts)] if is_copied and shard.tp > 1 else parts, self.hidden, cut="n")
        shard.row("mamba.out_proj", self.hidden, width * shard.tp)
        if shard.runtime == "sglang":
            return shard.note("SGLang looks up no config for state-space layers.")
        dtype = "float16" if shard.dtype == "fp16" else "bfloat16"
        shard.add("ssm", "mamba", nheads=heads, headdim=width // heads, dstate=state, ngroups=groups, cache_dtype=dtype)

    def mlp(self, module: str = "mlp", width: int = 0, parts: tuple[str, str] = ("gate_up_proj", "down_proj")) -> None:
        width = width or self.config.number("intermediate_size")
        self.shard.column(f"{module}.{parts[0]}", [width, width], self.hidden)
        self.shard.row(f"{module}.{parts[1]}", self.hidden, width)

    @property
    def expert_count(self) -> int:
        return self.config.count(self.config.first(self.family.experts, "num_local_experts", "num_experts"))

    def moe(self, block: str, width: int, shared: str = "", shared_width: int = 0, hidden: int = 0) -> None:
        """Routed experts, and beside them the MLP `shared`, unless SGLang makes it one more of them."""
        shard, count, module = self.shard, self.expert_count, f"{block}.experts"
        topk = self.config.number(self.config.first("num_experts_per_tok", "num_experts_per_token"), most=count)
        is_fused = (
            shard.runtime == "sglang"
            and shared_width == width
            and self.family.fuses(self)
            and shard.format_of(f"{block}.{shared}.down_proj") == shard.format_of(module)
        )
        shard.experts(module, count, width, hidden or self.hidden, topk, int(is_fused))
        if is_fused:
            shard.note("SGLang runs the shared expert as one more routed one, unless --disable-shared-experts-fusion.")
        elif shared_width:
            self.mlp(f"{block}.{shared}", shared_width)

    def is_dense(self) -> bool:
        config = self.config
        if "first_k_dense_replace" not in config and "mlp_layer_types" in config:
            return self.own("mlp_layer_types") == "dense"
        is_early = self.index < config.count("first_k_dense_replace")
        return is_early or self.index % config.number("moe_layer_freq", 1) != 0 or not self.expert_count

    def deepseek_moe(self) -> None:
        if self.is_dense():
            return self.mlp()
        width = self.config.number("moe_intermediate_size")
        self.moe("mlp", width, "shared_experts", width * self.config.count("n_shared_experts"))

    def deepseek_v4_moe(self) -> None:
        config, shard = self.config, self.shard
        width = config.number("moe_intermediate_size")
        shared_width = width * config.count("n_shared_experts")
        if not shard.quantization.method or config.text("expert_dtype", "fp4") != "fp4":
            self.moe("ffn", width)
        else:
            hint = "" if "expert_dtype" in config else ' If these are FP8, add "expert_dtype": "fp8" to the config.'
            shard.note(f"DeepSeek V4's FP4 experts look up no Triton config.{hint}")
        if shard.runtime == "vllm" and (block := shard.format_of("ffn.shared_experts.down_proj").block_n):
            shared_width += -shared_width % (block * shard.tp)  # padded to whole blocks on each GPU
        if shared_width:
            self.mlp("ffn.shared_experts", shared_width)

    def kimi_moe(self) -> None:
        config, shard = self.config, self.shard
        if self.is_dense():
            return self.mlp()
        width = padded = config.number("moe_intermediate_size")
        if shard.runtime == "vllm" and shard.tp > 1 and not shard.ep:
            padded = max(width, shard.tp * config.number("min_moe_intermediate_per_partition", 256))
        latent = config.number("routed_expert_hidden_size", 0)
        self.moe("block_sparse_moe", padded, "shared_experts", width * config.count("num_shared_experts"), latent)
        if latent:
            shard.linear("block_sparse_moe.routed_expert_down_proj", [latent], self.hidden)
            shard.linear("block_sparse_moe.routed_expert_up_proj", [self.hidden], latent)

    def qwen_moe(self) -> None:
        config, count = self.config, self.expert_count
        is_skipped = (self.index + 1) % config.number("decoder_sparse_step", 1)
        if is_skipped or not count or self.index in config.listed("mlp_only_layers", int):
            return self.mlp()
        if self.shard.tp > count:
            raise self.shard.refusal(f"it has only {count} experts")
        shared_width = config.count("shared_expert_intermediate_size")
        self.moe("mlp", config.number("moe_intermediate_size"), "shared_expert", shared_width)

    def qwen3_moe(self) -> None:
        self.qwen_moe()
        if self.shard.runtime == "vllm" and self.shard.format_of("mlp.gate").block_n:  # few checkpoints quantise it
            self.shard.linear("mlp.gate", [self.expert_count], self.hidden)

    def llama4_moe(self) -> None:
        step = self.config.count("interleave_moe_layer_step")
        if not step or (self.index + 1) % step:
            return self.mlp("feed_forward", self.config.number("intermediate_size_mlp"))
        width = self.config.number("intermediate_size")
        self.moe("feed_forward", width, "shared_expert", width)

    def mixtral_moe(self) -> None:
        if self.expert_count:
            self.moe("block_sparse_moe", self.config.number("intermediate_size"))
        if width := self.config.count("shared_intermediate_size"):  # Granite's
            self.mlp("shared_mlp", width, ("input_linear", "output_linear"))


@dataclass(frozen=True)
class ModelFamily:
    """The two halves of a decoder layer.

    experts: the field that counts them. fuses: whether SGLang fuses a shared expert that is like the routed ones.
    defaults: transformers' values for fields that checkpoints leave out.
    """

    mixer: Callable[[DecoderLayer], None] = DecoderLayer.attention
    feed_forward: Callable[[DecoderLayer], None] = DecoderLayer.mlp
    experts: str = "num_local_experts"
    fuses: Callable[[DecoderLayer], bool] = lambda layer: False
    defaults: Mapping[str, int] = field(default_factory=dict)


def _fuses_glm(layer: DecoderLayer) -> bool:
    return layer.is_amd or not layer.shard.ep


def _fuses_on_nvidia(layer: DecoderLayer) -> bool:
    return not layer.is_amd and not layer.shard.ep


def _fuses_deepseek(layer: DecoderLayer) -> bool:
    counts = (256, 384) if layer.shard.quantization.method == "quark" else (256,)
    is_int4 = layer.shard.format_of("mlp.experts").dtype == "int4_w4a16"
    is_mixed = is_int4 and layer.shard.quantization.method == "compressed-tensors"
    return layer.expert_count in counts and _fuses_glm(layer) and not is_mixed


_DENSE = ModelFamily()
_WIDE_HEADS = ModelFamily(defaults={"head_dim": 128})
_GRANITE = ModelFamily(feed_forward=DecoderLayer.mixtral_moe)
_MIXTRAL = replace(_GRANITE, defaults={"shared_intermediate_size": 0})
_DEEPSEEK = ModelFamily(DecoderLayer.latent_attention, DecoderLayer.deepseek_moe, "n_routed_experts")
_QWEN_MOE = ModelFamily(feed_forward=DecoderLayer.qwen_moe, experts="num_experts")
_QWEN_NEXT = replace(
    _QWEN_MOE, mixer=DecoderLayer.delta_net_or_attention, defaults={"full_attention_interval": 4, "head_dim": 256}
)

FAMILIES = {
    "DeepseekForCausalLM": replace(_DEEPSEEK, mixer=DecoderLayer.attention),
    "DeepseekV2ForCausalLM": _DEEPSEEK,
    "DeepseekV3ForCausalLM": replace(_DEEPSEEK, fuses=_fuses_deepseek),
    "DeepseekV32ForCausalLM": _DEEPSEEK,
    "DeepseekV4ForCausalLM": ModelFamily(
        DecoderLayer.compressed_attention, DecoderLayer.deepseek_v4_moe, "n_routed_experts"
    ),
    "Glm4ForCausalLM": _WIDE_HEADS,
    "Glm4MoeForCausalLM": replace(_DEEPSEEK, mixer=DecoderLayer.attention, fuses=_fuses_glm),
    "Glm4MoeLiteForCausalLM": replace(_DEEPSEEK, fuses=_fuses_on_nvidia),
    "Glm4vMoeTextModel": replace(_DEEPSEEK, mixer=DecoderLayer.attention, fuses=_fuses_on_nvidia),
    "Glm5NextForCausalLM": replace(_DEEPSEEK, mixer=DecoderLayer.unlisted_attention, fuses=_fuses_on_nvidia),
    "GlmMoeDsaForCausalLM": replace(_DEEPSEEK, fuses=_fuses_deepseek),
    "GraniteForCausalLM": _DENSE,
    "GraniteMoeForCausalLM": _MIXTRAL,
    "GraniteMoeSharedForCausalLM": _MIXTRAL,
    "GraniteMoeHybridForCausalLM": replace(_GRANITE, mixer=DecoderLayer.mamba_or_attention),
    "KimiLinearForCausalLM": ModelFamily(DecoderLayer.unlisted_attention, DecoderLayer.kimi_moe, "num_experts"),
    "LlamaForCausalLM": ModelFamily(defaults={"num_key_value_heads": 0}),
    "Llama4ForCausalLM": ModelFamily(
        feed_forward=DecoderLayer.llama4_moe, defaults={"interleave_moe_layer_step": 1, "head_dim": 128}
    ),
    "MiniMaxM2ForCausalLM": _MIXTRAL,
    "Ministral3ForCausalLM": _WIDE_HEADS,
    "MistralForCausalLM": _DENSE,
    "MixtralForCausalLM": _MIXTRAL,
    "Qwen2ForCausalLM": _DENSE,
    "Qwen2MoeForCausalLM": _QWEN_MOE,
    "Qwen3ForCausalLM": _WIDE_HEADS,
    "Qwen3MoeForCausalLM": replace(
        _QWEN_MOE, feed_forward=DecoderLayer.qwen3_moe, defaults={"shared_expert_intermediate_size": 0}
    ),
    "Qwen3NextForCausalLM": replace(_QWEN_NEXT, fuses=lambda layer: not layer.is_amd),
    "Qwen3_5ForCausalLM": replace(_QWEN_NEXT, feed_forward=DecoderLayer.mlp),
    "Qwen3_5MoeForCausalLM": _QWEN_NEXT,
    "Qwen4ExpForCausalLM": _QWEN_NEXT,
}
# Multimodal models, and the architecture of the `text_config` of each.
WRAPPERS = {
    "Glm4vForConditionalGeneration": "Glm4ForCausalLM",
    "Glm4vMoeForConditionalGeneration": "Glm4vMoeTextModel",
    "Glm5NextForConditionalGeneration": "Glm5NextForCausalLM",
    "KimiK3ForConditionalGeneration": "KimiLinearForCausalLM",
    "KimiK25ForConditionalGeneration": "DeepseekV3ForCausalLM",
    "KimiVLForConditionalGeneration": "DeepseekV2ForCausalLM",
    "Llama4ForConditionalGeneration": "Llama4ForCausalLM",
    "Mistral3ForConditionalGeneration": "MistralForCausalLM",
    "Qwen2VLForConditionalGeneration": "Qwen2ForCausalLM",
    "Qwen2_5_VLForConditionalGeneration": "Qwen2ForCausalLM",
    "Qwen3VLForConditionalGeneration": "Qwen3ForCausalLM",
    "Qwen3VLMoeForConditionalGeneration": "Qwen3MoeForCausalLM",
    "Qwen3_5ForConditionalGeneration": "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForConditionalGeneration": "Qwen3_5MoeForCausalLM",
    "Qwen4ExpForConditionalGeneration": "Qwen4ExpForCausalLM",
}
