"""The fused-MoE config files of vLLM and SGLang: JSON from a number of tokens to a config."""

from autotune.formats.format import Format
from autotune.libraries.moe.reading import is_moe_file, read_moe_file
from autotune.libraries.moe.writing import moe_files

VLLM = Format(
    "vllm",
    "a MoE config file of vLLM or SGLang",
    is_moe_file,
    read_moe_file,
    moe_files,
    files_in=lambda folder: sorted(folder.glob("E=*.json")),
)
