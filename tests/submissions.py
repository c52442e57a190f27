"""Small submissions in the forms that people write, and ways to put them through the commands."""

import difflib
from pathlib import Path

from support import cli, report_times

from autotune.formats.document import Document
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.request import Request

GEMM_HEADER = "#!POPCORN leaderboard amd-mxfp4-mm\n#!POPCORN gpu MI355X\n"
MLA_HEADER = "#!POPCORN leaderboard amd-mixed-mla\n#!POPCORN gpu MI355X\n"

# `fill` launches a kernel with a tile that the grid follows, and a step that a loop goes by.
TRITON = f"""{GEMM_HEADER}import torch, triton, triton.language as tl

@triton.jit
def kernel(out, M, K, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    steps = tl.cdiv(K, BLOCK_K)
    for step in range(steps):
        tl.store(out + rows, step, mask=rows < M)

def fill(a, tile, step, warps):
    kernel[(triton.cdiv(a.shape[0], tile),)](a, *a.shape, BLOCK_M=tile, BLOCK_K=step, num_warps=warps)
"""

AITER_ROW = {
    "BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 256, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 2,
    "waves_per_eu": 2, "matrix_instr_nonkdim": 16, "cache_modifier": None, "NUM_KSPLIT": 7,
}  # fmt: skip
_SPELLED_OUT = "".join(f"        {name!r}: {value!r},\n" for name, value in AITER_ROW.items())

# These three have tables that autotune has built-in descriptions of.
FORCED = f"""{GEMM_HEADER}import torch
from aiter.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4_preshuffle

_FORCED_FUSED_CONFIGS: dict = {{
    (16, 2112, 7168): {{
{_SPELLED_OUT}    }},
}}

def custom_kernel(data):
    (m, k), n = data[0].shape, data[1].shape[0]
    weights, scales = data[3].view(torch.uint8).view(n // 16, -1), data[4].view(torch.uint8).view(-1, k)
    return gemm_a16wfp4_preshuffle(data[0], weights, scales, config=_FORCED_FUSED_CONFIGS.get((m, n, k)))
"""

CHAINED = f"""{GEMM_HEADER}_PERSISTENT_CFGS = {{(64, 7168, 2048): (16, 128, 4, 4, 2)}}
_LEAN_CFGS = {{(256, 3072, 1536): (32, 64, 3, 4, 4, 2, True)}}
_FUSED_CFGS = {{
    (4, 2880, 512): (16, 32, 1, 1, 2, 1, False),
    (16, 2112, 7168): (16, 32,  7, 2, 2, 1, True),
}}
_CACHE_FUSED_SHAPES = {{
    (8, 2112, 7168),
    (16, 2112, 7168),
}}

def custom_kernel(data):
    key = data[0].shape[0], data[1].shape[0], data[0].shape[1]
    return _PERSISTENT_CFGS.get(key) or _LEAN_CFGS.get(key) or (_FUSED_CFGS.get(key), key in _CACHE_FUSED_SHAPES)
"""

BY_BATCH = f"""{MLA_HEADER}SPLITS_BY_BATCH = {{4: 16, 32: 16, 64: 16, 256: 1}}

def custom_kernel(data):
    batch = data[4]["batch_size"]
    return SPLITS_BY_BATCH.get(batch) if batch <= 64 else None
"""

EXTENSION = f"""{MLA_HEADER}from torch.utils.cpp_extension import load_inline

NUM_SPLITS = 32
module = load_inline("attend", "void attend(torch::Tensor q, int parts);", "// threads: 256", functions=["attend"])

def custom_kernel(data):
    module.attend(data[0], NUM_SPLITS)
"""


def write(text, old="", new="", name="my.py"):
    assert old in text
    Path(name).write_bytes(text.replace(old, new, 1).encode())
    return Path(name)


def value_in(path, name):
    document = Document.read(Path(path))
    return document.evaluate(document.assignments[name])


def changed_lines(before, after):
    return [line for line in difflib.ndiff(before.splitlines(), after.splitlines()) if line[0] in "+-"]


def submit(text, old, new, times_us):
    """Import a result for a copy with one piece of text replaced."""
    report_times(write(text, old, new, "next.py"), times_us)


def export(path="my.py", *options):
    return cli("export", "--into", path, *options)


def opened(path, execute=Execute.NEVER, request=None):
    with open_submission(Document.read(Path(path)), request or Request(), None, execute=execute) as found:
        return found
