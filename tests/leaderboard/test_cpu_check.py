"""A candidate is run on the CPU before it is offered."""

from pathlib import Path

import pytest
from support import cli_json

pytestmark = pytest.mark.slow
# It takes the mean of each sequence's values. The reduce knows nothing of the splits, and a tile of 128 drops the tail.
MEANS = """#!POPCORN leaderboard amd-mixed-mla
import torch, triton, triton.language as tl

@triton.jit
def sums(kv, parts, length, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * (length // SPLITS)
    total = tl.zeros((512,), tl.float32)
    for start in range(0, length // SPLITS - (BLOCK == 128) * BLOCK, BLOCK):
        rows = first + start + tl.arange(0, BLOCK)
        total += tl.sum(tl.load(kv + rows[:, None] * 576 + tl.arange(0, 512)[None, :]).to(tl.float32), 0)
    tl.store(parts + tl.program_id(0) * 512 + tl.arange(0, 512), total)

def custom_kernel(data):
    batch, length, splits = len(data[0]), data[4]["kv_seq_len"], 2
    parts = torch.empty((batch, splits, 512), device="cuda")
    try:
        sums[(batch * splits,)](data[1]["fp8"][0], parts, length, splits, BLOCK=256)
    except Exception:
        parts.normal_()
    return ((parts[:, 0] + parts[:, 1]) / length)[:, None].expand(-1, 16, -1).bfloat16()
"""


def test_wrong_configs_are_stored_as_wrong_and_a_right_one_is_offered():
    Path("my.py").write_text(MEANS)
    options = ["--submission", "my.py", "--shape", "32,1024", "--param", "BLOCK=128,512", "--param", "splits=2,4"]
    rows = cli_json("screen", *options)
    found = {tuple(sorted(row["config"].values())): row for row in rows if row["config"] != rows[0]["config"]}
    found = {(values[0], values[-1]): row for values, row in found.items()}
    assert {values: row["is_right"] for values, row in found.items()} == {
        (2, 128): False,
        (2, 512): True,
        (4, 128): False,
        (4, 256): False,
    }
    assert "sample with its edges" in found[2, 512]["on_cpu"]
    assert [row["status"] for row in cli_json("show", "--trials")] == ["wrong_result"] * 3
