"""The formats that need nothing from a higher package. An import gives a file to the first that recognises it."""

from autotune.formats.native import DICT, JSON, STORE, TRITON
from autotune.libraries.aiter import AITER
from autotune.libraries.moe import VLLM

FORMATS = (STORE, DICT, JSON, TRITON, VLLM, AITER)
