"""The layers of a model's config.json, and the backends that the runtimes prefer for them."""

import json
import re
import sys

import pytest

from autotune.core.devices import Device
from autotune.errors import InputError
from autotune.libraries.runtimes.backends import rival_of
from autotune.libraries.runtimes.layers import DIMS, Layer
from autotune.libraries.runtimes.model_families import FAMILIES, WRAPPERS
from autotune.libraries.runtimes.models import layers_of
from autotune.records import Shape

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
BASE = {"num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 6144, "torch_dtype": "bfloat16"}
DENSE = BASE | {
    "architectures": ["LlamaForCausalLM"],
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
QWEN = DENSE | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
DEEPSEEK = BASE | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "quantization_config": FP8,
}
NEXT = QWEN | {
    "architectures": ["Qwen3NextForCausalLM"],
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
GRANITE = DENSE | {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "layer_types": ["mamba", "mamba", "attention", "mamba"],
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "intermediate_size": 512,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 64,
    "mamba_n_groups": 1,
    "mamba_d_state": 128,
    "mamba_expand": 2,
}


@pytest.fixture
def find(tmp_path):
    def find(config, runtime="vllm", *options, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return layers_of(tmp_path, runtime, *options)

    return find


def sizes(found, kind):
    return [str(layer.dims) for layer in found[0] if layer.kind == kind]


def gemms(found):
    return {
        name: (layer.dims["n"], layer.dims["k"]) for layer in found[0] if layer.kind == "gemm" for name in layer.names
    }


def compressed(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


def bits(count, kind, strategy, **more):
    return {"num_bits": count, "type": kind, "strategy": strategy, **more}


def test_deepseek_is_fused_and_sharded_as_in_vllm(find):
    found = find(DEEPSEEK, "vllm", 8)
    assert sizes(found, "moe") == ["256,256,7168,8,fp8_w8a8,128,128,False,1"]
    assert gemms(found) == {
        "fused_qkv_a_proj": (2112, 7168),
        "q_b_proj": (3072, 1536),
        "kv_b_proj": (4096, 512),
        "o_proj": (7168, 2048),
        "gate_up_proj": (4608, 7168),
        "down_proj": (7168, 2304),
        "shared_experts.gate_up_proj": (512, 7168),
        "shared_experts.down_proj": (7168, 256),
    }
    assert all(tuple(layer.dims) == DIMS[layer.kind][1:] for layer in found[0])


def test_equal_layers_are_one_with_both_names(find):
    assert ("o_proj", "down_proj") in [
        layer.names for layer in find(DENSE, quantization_config=FP8, intermediate_size=4096)[0]
    ]


@pytest.mark.parametrize(
    ("changes", "ep", "arch", "expected"),
    [
        ({}, False, "sm90", (257, 256, 9)),
        ({}, True, "sm90", (32, 2048, 8)),
        ({}, True, "gfx950", (33, 2048, 9)),
        ({"n_routed_experts": 384}, False, "sm90", (384, 256, 8)),
        ({"n_shared_experts": 2}, False, "sm90", (256, 256, 8)),
        ({"architectures": ["DeepseekV32ForCausalLM"]}, False, "sm90", (256, 256, 8)),
        ({"quantization_config": FP8 | {"ignored_layers": ["shared_experts"]}}, False, "sm90", (256, 256, 8)),
    ],
)
def test_sglang_fuses_the_shared_expert_only_where_it_can(find, changes, ep, arch, expected):
    found = find(DEEPSEEK, "sglang", 8, ep, Device(arch), **changes)
    assert tuple(found[0][0].dims[dim] for dim in ("e", "n", "topk")) == expected
    assert expected[2] == 8 or "shared_experts.down_proj" not in gemms(found)


def test_only_sglang_has_a_gemm_for_the_indexers_keys(find):
    config = DEEPSEEK | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
    ours, theirs = gemms(find(config, "vllm", 8)), gemms(find(config, "sglang", 8))
    assert (ours["indexer.wq_b"], ours.get("indexer.wk"), theirs["indexer.wk"]) == ((8192, 1536), None, (128, 7168))


def test_deepseek_v4s_experts_are_fp4_unless_it_says_otherwise(find):
    config = DEEPSEEK | {
        "architectures": ["DeepseekV4ForCausalLM"],
        "head_dim": 512,
        "o_groups": 8,
        "o_lora_rank": 1024,
    }
    config |= {"index_n_heads": 64, "index_head_dim": 128, "moe_intermediate_size": 1536}
    found = find(config, "vllm", 8)
    assert not sizes(found, "moe") and "FP4" in found[1][0]
    assert (gemms(found)["wo_b"], gemms(found)["shared_experts.down_proj"]) == ((7168, 1024), (7168, 256))
    assert sizes(find(config, expert_dtype="fp8"), "moe") == ["256,1536,7168,8,fp8_w8a8,128,128,False,1"]


def test_vllm_pads_kimis_narrow_experts(find):
    config = DENSE | {"architectures": ["KimiLinearForCausalLM"], "first_k_dense_replace": 1, "num_shared_experts": 1}
    config |= {"num_experts": 64, "num_experts_per_token": 8, "moe_intermediate_size": 1024}
    assert [find(config, runtime, 8)[0][0].dims["n"] for runtime in ("vllm", "sglang")] == [256, 128]


@pytest.mark.parametrize(("tp", "rows"), [(1, 5120), (4, 1280), (8, 768)])
def test_key_value_heads_are_split_and_then_replicated(find, tp, rows):
    assert gemms(find(DENSE, "vllm", tp, quantization_config=FP8))["qkv_proj"] == (rows, 2048)


def test_qwen_next_has_linear_and_gated_attention(find):
    found = find(NEXT, "vllm", 2, quantization_config=FP8 | {"modules_to_not_convert": ["in_proj_ba"]})
    assert (gemms(found)["in_proj_qkvz"], gemms(found)["qkv_proj"]) == ((6144, 2048), (4608, 2048))
    assert found[1] == ["Linear layers that are not block-quantised FP8 look up no config: in_proj_ba."]


def test_llama4_is_read_from_its_text_config(find):
    text = DENSE | {"num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
    top = {"architectures": ["Llama4ForConditionalGeneration"], "text_config": text | {"intermediate_size_mlp": 8192}}
    ignored = [f"language_model.model.layers.{index}.self_attn" for index in range(4)]
    found = find(top, "vllm", 2, quantization_config=FP8 | {"modules_to_not_convert": ignored})
    assert sizes(found, "moe") == ["16,3072,2048,1,fp8_w8a8,128,128,False,1"]
    assert sorted(gemms(found).values()) == [(2048, 3072), (2048, 4096), (6144, 2048), (8192, 2048)]


def test_every_wrapper_holds_a_known_family():
    assert set(WRAPPERS.values()) <= set(FAMILIES)


def test_only_vllm_looks_up_mamba_layers(find):
    assert sizes(find(GRANITE, "vllm", 4), "ssm") == ["16,64,128,1,bfloat16"]
    assert sizes(find(GRANITE, "vllm", 2, mamba_n_groups=8, torch_dtype="float16"), "ssm") == ["32,64,128,4,float16"]
    assert gemms(find(GRANITE, quantization_config=FP8))["in_proj"] == (8512, 2048)
    found = find(GRANITE, "sglang")
    assert not sizes(found, "ssm") and "state-space" in found[1][0]


def test_vllm_shares_experts_out_unevenly(find):
    assert sizes(find(QWEN, "vllm", 8, True, num_experts=60), "moe") == [
        f"{e},768,2048,8,bf16,0,0,False,8" for e in (7, 8)
    ]


@pytest.mark.parametrize(
    ("runtime", "tp", "quantization", "expected"),
    [
        ("vllm", 1, {"quant_method": "fp8"}, "fp8_w8a8,0,0,False"),
        ("vllm", 4, FP8, "fp8_w8a8,64,64,False"),
        ("sglang", 4, FP8, "fp8_w8a8,64,128,False"),
        ("vllm", 1, AWQ, "int4_w4a16,0,128,False"),
        ("vllm", 8, AWQ, "int4_w4a16,0,32,False"),
        ("vllm", 1, AWQ | {"modules_to_not_convert": ["mlp.gate"]}, "int4_w4a16,0,128,False"),
        ("vllm", 1, AWQ | {"quant_method": "gptq", "bits": 8}, "int8_w8a16,0,128,False"),
        ("vllm", 1, AWQ | {"quant_method": "gptq", "dynamic": {"-:.*experts": {}}}, "bf16,0,0,False"),
        ("vllm", 1, compressed(bits(8, "float", "channel"), bits(8, "float", "token")), "fp8_w8a8,0,0,True"),
        ("vllm", 1, compressed(bits(8, "int", "channel"), bits(8, "int", "token")), "int8_w8a8,0,0,True"),
        ("vllm", 1, compressed(bits(4, "int", "group", group_size=32)), "int4_w4a16,0,32,False"),
        ("vllm", 1, compressed(bits(4, "int", "group", group_size=32), ignore=["re:.*experts.*"]), "bf16,0,0,False"),
        ("vllm", 1, {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*attn*"]}, "fp8_w8a8,0,0,False"),
        (
            "sglang",
            1,
            {
                "quant_method": "quark",
                "global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}, "input_tensors": {}},
            },
            "fp8_w8a8,0,0,True",
        ),
    ],
)
def test_the_experts_format_comes_from_the_quantization_config(find, runtime, tp, quantization, expected):
    assert sizes(find(QWEN, runtime, tp, quantization_config=quantization), "moe") == [
        f"128,{768 // tp},2048,8,{expected},1"
    ]


def test_one_ignored_layer_is_a_layer_of_its_own(find):
    found = find(QWEN, quantization_config=FP8 | {"ignored_layers": ["model.layers.1.mlp.experts.0.gate_proj"]})
    assert [layer.dims["dtype"] for layer in found[0] if layer.kind == "moe"] == ["fp8_w8a8", "bf16"]


def test_an_ignored_router_does_not_hide_the_gate_projection(find):
    assert "gate_up_proj" in gemms(find(DENSE, quantization_config=FP8 | {"ignored_layers": ["mlp.gate"]}))


def test_formats_with_no_lookup_are_noted(find, tmp_path):
    layers, notes = find(QWEN, quantization_config=compressed(bits(4, "float", "group", group_size=32)))
    assert not layers and "MXFP4" in notes[0]
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    layers, notes = find(QWEN)
    assert not layers and "NVFP4" in notes[0]


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (QWEN, ("vllm", 3), "num_attention_heads, 32, is not a multiple of 3"),
        (QWEN | {"num_key_value_heads": 6}, ("vllm", 4), "6 key-value heads"),
        (QWEN | {"num_experts": 60}, ("sglang", 8, True), "60 experts can't be shared evenly"),
        (QWEN | {"quantization_config": FP8}, ("vllm", 16), "has 48 of an expert's .* try --ep"),
        (QWEN | {"quantization_config": compressed(bits(4, "int", "group", group_size=128))}, ("vllm", 4), "has 192"),
        (DENSE | {"quantization_config": FP8}, ("vllm", 32), "gate_up_proj has a part of 192"),
        (GRANITE | {"quantization_config": FP8}, ("sglang",), "in_proj has a part of 64"),
        (GRANITE | {"mamba_n_groups": 2}, ("vllm", 4), "mamba_n_groups"),
        (QWEN, ("vllm", 0), "1 or more"),
        (QWEN | {"architectures": ["OtherForCausalLM"]}, (), "know the architecture OtherForCausalLM"),
        (
            {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": {"model_type": "mistral4"}},
            (),
            "mistral4",
        ),
        ({}, (), "has no architectures"),
        ({"architectures": ["Llama4ForConditionalGeneration"], "text_config": {}}, (), "no text_config.num_hidden_l"),
        ({name: value for name, value in DEEPSEEK.items() if name != "q_lora_rank"}, (), "has no q_lora_rank"),
        (QWEN | {"hidden_size": "2048"}, (), 'hidden_size must be a whole number .* not "2048"'),
        (QWEN | {"hidden_size": True}, (), "not true"),
        (QWEN | {"num_hidden_layers": 10**9}, (), "num_hidden_layers must be"),
        (QWEN | {"num_experts_per_tok": 129}, (), "from 1 to 128"),
        (DENSE | {"head_dim": None, "hidden_size": 16}, (), "head_dim"),
        (GRANITE | {"layer_types": ["mamba"]}, (), "a name for each layer"),
        (QWEN | {"quantization_config": FP8 | {"weight_block_size": [128]}}, (), "weight_block_size must be two"),
        (QWEN | {"quantization_config": compressed(None, ignore=["re:("])}, (), "bad regular expression"),
    ],
)
def test_a_refusal_names_its_cause(find, config, options, cause):
    with pytest.raises(InputError, match=cause):
        find(config, *options)


@pytest.mark.parametrize(("text", "cause"), [("{", "not valid JSON"), ("[]", "no JSON object"), (None, "can't read")])
def test_a_file_that_is_no_config_is_refused(tmp_path, text, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        layers_of(tmp_path, "vllm")


def test_a_config_saved_by_other_tools_gives_the_same_layers(find, tmp_path):
    saved = QWEN | {"num_experts": None, "num_local_experts": 128, "hidden_size": 2048.0, "quantization_config": None}
    (tmp_path / "saved.json").write_text(json.dumps(saved, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert layers_of(tmp_path / "saved.json", "vllm") == find(QWEN)


def layer_of(task, **dims):
    runtime, _, kind = task.partition("_")
    usual = {
        "n": 512,
        "k": 4096,
        "dtype": "fp8_w8a8",
        "block_n": 128,
        "block_k": 128,
        "per_channel_quant": False,
        "ep": 1,
    }
    return Layer(runtime, kind, Shape(usual | dims))


BF16 = {"dtype": "bf16", "block_n": 0, "block_k": 0}
INT4 = {"dtype": "int4_w4a16", "block_n": 0}


@pytest.mark.parametrize(
    ("task", "dims", "arch", "installed", "variables", "expected"),
    [
        ("vllm_gemm", {}, "sm90", "deep_gemm", "", "DeepGEMM; .* --linear-backend triton"),
        ("vllm_gemm", {}, "sm90", "deep_gemm", "VLLM_USE_DEEP_GEMM=0", "CUTLASS"),
        ("vllm_gemm", {}, "sm100", "vllm/third_party/deep_gemm", "", "DeepGEMM"),
        ("vllm_gemm", {}, "gfx950", "aiter", "", None),
        ("vllm_gemm", {}, "gfx950", "aiter", "VLLM_ROCM_USE_AITER=1", "aiter"),
        ("vllm_gemm", {}, "gfx942", "aiter", "VLLM_ROCM_USE_AITER=1 VLLM_ROCM_USE_AITER_LINEAR=0", None),
        ("vllm_moe", {}, "sm90", "flashinfer deep_gemm", "", None),
        ("vllm_moe", {}, "sm90", "deep_gemm", "VLLM_USE_DEEP_GEMM=1", "DeepGEMM"),
        ("vllm_moe", {"ep": 8}, "sm90", "flashinfer", "", "FlashInfer; .* --moe-backend triton"),
        ("vllm_moe", {}, "sm100", "flashinfer", "", "FlashInfer"),
        ("vllm_moe", {"block_n": 64, "block_k": 64}, "sm100", "flashinfer", "", None),
        ("vllm_moe", BF16, "sm90", "flashinfer", "", "FlashInfer"),
        ("vllm_moe", BF16, "sm90", "", "", None),
        ("vllm_moe", INT4, "sm90", "", "", "Marlin; .* moe_wna16"),
        ("vllm_moe", INT4 | {"block_k": 32}, "gfx942", "aiter", "VLLM_ROCM_USE_AITER=1", None),
        ("vllm_ssm", {}, "sm100", "flashinfer", "", None),
        ("sglang_gemm", {}, "sm90", "deep_gemm", "", "DeepGEMM; .* --fp8-gemm-backend triton"),
        ("sglang_gemm", {}, "sm90", "deep_gemm", "SGLANG_ENABLE_JIT_DEEPGEMM=false", None),
        ("sglang_gemm", {}, "gfx950", "", "SGLANG_USE_AITER=1", "aiter"),
        ("sglang_moe", {}, "sm90", "deep_gemm flashinfer", "", None),
        ("sglang_moe", BF16, "sm100", "flashinfer", "", "FlashInfer.* --moe-runner-backend triton"),
        ("sglang_moe", BF16 | {"n": 192}, "gfx942", "", "SGLANG_USE_AITER=1", None),
    ],
)
def test_the_rival_depends_on_the_gpu_the_packages_and_the_variables(
    tmp_path, monkeypatch, task, dims, arch, installed, variables, expected
):
    for package in installed.split():
        (tmp_path / package).mkdir(parents=True)
        (tmp_path / package.partition("/")[0] / "__init__.py").write_text("raise AssertionError('it was imported')")
    environment = dict(pair.split("=") for pair in variables.split())
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        for package in ("vllm", "aiter", "flashinfer", "deep_gemm"):
            patch.delitem(sys.modules, package, raising=False)
        rival = rival_of(layer_of(task, **dims), Device(arch), environment)
    assert rival is None if expected is None else re.search(f"prefers {expected}", rival)
