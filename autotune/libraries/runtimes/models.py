"""The layers for which a model looks up configs in vLLM or SGLang, from its config.json alone."""

from pathlib import Path

from autotune.core.devices import Device
from autotune.errors import InputError
from autotune.libraries.runtimes.layers import Layer
from autotune.libraries.runtimes.model_config import ModelFields
from autotune.libraries.runtimes.model_families import FAMILIES, WRAPPERS, DecoderLayer, ModelFamily
from autotune.libraries.runtimes.model_quantization import Quantization
from autotune.libraries.runtimes.model_shards import ModelShard

MOST_LAYERS = 1000
# Where checkpoints keep their decoder layers, which is how their lists of ignored modules name them.
_ROOTS = ("model", "model.language_model", "language_model.model")


def layers_of(
    path: Path, runtime: str, tp: int = 1, ep: bool = False, device: Device | None = None
) -> tuple[list[Layer], list[str]]:
    """The distinct layers that one GPU would look up when `runtime` runs Triton's kernels, and notes for the user.

    path: a model's folder or its config.json. ep: the experts are shared out whole among the `tp` GPUs. device: decides
    whether SGLang fuses shared experts; NVIDIA's is assumed. Raises InputError for what the runtime would refuse.
    """
    if tp < 1:
        raise InputError(f"--tp must be 1 or more, not {tp}")
    top = ModelFields.read(path / "config.json" if path.is_dir() else path)
    architecture, family, text = _language_model(top)
    dtype = top.text(top.first("dtype", "torch_dtype"), text.text(text.first("dtype", "torch_dtype"), "float32"))
    # Neither runtime serves in float32 unless it is told to.
    is_half = dtype.endswith(".float16") or dtype == "float16" or (runtime, dtype) == ("sglang", "float32")
    shard = ModelShard(runtime, tp, ep and tp > 1, "fp16" if is_half else "bf16", _quantization(top, text))
    roots = _ROOTS if architecture in WRAPPERS else _ROOTS[:2]
    is_amd = device is not None and device.backend == "hip"
    for index in range(text.number("num_hidden_layers", most=MOST_LAYERS)):
        shard.decoders = [f"{root}.layers.{index}" for root in roots]
        DecoderLayer(family, text, index, shard, is_amd).add()
    if architecture in WRAPPERS:
        shard.note("Only the language model's layers are listed.")
    return shard.results()


def _language_model(top: ModelFields) -> tuple[str, ModelFamily, ModelFields]:
    names = top.listed("architectures", str)
    if not names:
        raise top.wrong("architectures", "a list with the model's class, as in a Hugging Face config.json")
    architecture = names[0]
    name, text = architecture, top
    if architecture in WRAPPERS:
        name, text = WRAPPERS[architecture], top.section("text_config") if "text_config" in top else top
    if architecture.startswith("Mistral3") and (kind := text.text("model_type", "mistral")) not in (
        "mistral",
        "ministral3",
    ):
        name = architecture = f"{architecture} with a {kind} model inside"  # Mistral's wrapper takes any
    if name not in FAMILIES:
        raise InputError(
            f"{top.path}: autotune doesn't know the architecture {architecture:.100}. "
            "Record its lookups from the running server instead: autotune run -- COMMAND"
        )
    return architecture, FAMILIES[name], text.with_defaults(FAMILIES[name].defaults)


def _quantization(top: ModelFields, text: ModelFields) -> Quantization:
    for fields, name in ((top, "quantization_config"), (text, "quantization_config"), (top, "compression_config")):
        if name in fields:
            return Quantization(fields.section(name))
    beside = top.path.with_name("hf_quant_config.json")  # ModelOpt's
    return Quantization(ModelFields.read(beside) if beside.is_file() else ModelFields({}, top.path))
