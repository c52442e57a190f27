"""Parameters for a submission that has no literal for them, and values that only work together."""

import re
from pathlib import Path

import pytest
from submissions import GEMM_HEADER, TRITON, export, opened, value_in, write
from support import cli, report_times

from autotune.formats.document import Document
from autotune.leaderboard.additions import ADDED_TABLE, WITH_CONFIG, with_additions
from autotune.leaderboard.listing import found_lines
from autotune.leaderboard.literals import LeftOut
from autotune.leaderboard.opening import Execute, Opened
from autotune.leaderboard.request import Request
from autotune.leaderboard.variant import submission_task

SHAPE = (64, 7168, 2048)
DEFAULTS = f"""{GEMM_HEADER}import aiter, triton, triton.language as tl

@triton.autotune([triton.Config({{"BLOCK": 16}}), triton.Config({{"BLOCK": 32}}, num_warps=8)], key=[])
@triton.jit
def kernel(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 0)

def custom_kernel(data):
    if len(data[0]) == 64:
        kernel[(1,)](data[0])
        packed, scales = aiter.get_triton_quant(aiter.QuantType.per_1x32)(data[0], shuffle=True)
        return aiter.gemm_a4w4(packed, data[3], scales, data[4])
"""


@pytest.mark.slow
def test_what_is_left_to_aiter_and_to_triton_is_tuned_and_written_back():
    said = cli("suggest", "--submission", write(DEFAULTS), "--no-screen", "-o", "next.py").stderr
    assert "BLOCK (line 5), num_warps (line 5): it goes into a list of triton.autotune" in said
    row = value_in("next.py", ADDED_TABLE)[SHAPE]
    assert row["kernel"]["config"] in ("BLOCK=16 num_warps=4 num_stages=3", "BLOCK=32 num_warps=8 num_stages=3")
    assert "BpreShuffle" in row["gemm_a4w4"]["kernelName"]
    report_times("my.py", {SHAPE: 20})
    report_times("next.py", {SHAPE: 10})
    assert "the file's own config took 20" in export().stdout
    assert value_in("my.py", ADDED_TABLE) == {SHAPE: row}
    assert "line 7: for 64,7168,2048" in export().stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_additions_are_no_part_of_the_code_until_they_are_edited(newline):
    text = "from aiter import gemm_a16wfp4 as g\ndef custom_kernel(d):\n    é = g(d), g(d, skip_reduce=True)"
    own = Document(Path("my.py"), text.replace("\n", newline))
    added = with_additions(own, {"gemm_a16wfp4": WITH_CONFIG}, [], {"m": "len(data)"})
    assert 'é = _with_config(g, "gemm_a16wfp4")(d), g(d, skip' in added.text
    assert set(re.findall(r"\r?\n", added.text)) == {newline}
    edited = Document(own.path, added.text.replace("config or ", ""))
    digests = [LeftOut(frozenset()).fingerprint(each).digest for each in (own, added, edited)]
    assert digests[0] == digests[1] != digests[2]


TIED = f"""{TRITON}
@triton.jit
def part(out, SPLITS: tl.constexpr, STEPS: tl.constexpr):
    for step in range(STEPS):
        tl.store(out + (tl.program_id(0) * STEPS + step) * 512, 0)

PLAN = {{7168: (14, 1)}}

def custom_kernel(data):
    a, (m, k) = data[0], data[0].shape
    if m == 16 and k in PLAN:
        splits, steps = PLAN[k]
        part[(splits,)](a, splits, steps)
    elif m == 64 and k == 2048:
        splits = 2
        part[(splits,)](a, splits, k // 1024)
    elif m == 4:
        config = {{"SPLITS": 1}}
        if config["SPLITS"] == 1:
            config["SPLITS"] = 1
        part[(config["SPLITS"],)](a, STEPS=triton.cdiv(k, 512 * config["SPLITS"]), **config)
"""


@pytest.mark.slow
def test_the_steps_of_a_split_follow_the_count_of_splits():
    submission = opened(write(TIED), Execute.ALWAYS).submission
    space, shape = submission_task(Opened(submission, "v", Request())).variants[0].space, submission.task.shape
    configs = space.for_shape(shape((16, 2112, 7168))).configs(shape((16, 2112, 7168)))
    shown = [{submission.display_name(key): value for key, value in config.items()} for config in configs]
    assert shown == [{"SPLITS": splits, "STEPS": 14 // splits} for splits in (1, 2, 7, 14)]
    said = "\n".join(found_lines(submission))
    assert "splits (line 28): what each split covers is set elsewhere" in said
    assert "SPLITS=1 (line 31)" in said
    assert "SPLITS (line 33): it is read only where a count of splits from elsewhere is 1" in said
    assert f"{ADDED_TABLE} (to be added, for part): num_warps, num_stages" in said


@pytest.mark.slow
def test_a_table_with_the_length_of_each_split_gets_no_new_row():
    text = f"""{TRITON}
@triton.jit
def part(out, SPLITS: tl.constexpr, SPLITK_BLOCK_SIZE: tl.constexpr, BLOCK_K: tl.constexpr):
    for start in range(0, SPLITK_BLOCK_SIZE, BLOCK_K):
        tl.store(out + tl.program_id(0) * SPLITK_BLOCK_SIZE + start, 0)

PLAN = {{{SHAPE}: {{"SPLITS": 1, "SPLITK_BLOCK_SIZE": 2048, "BLOCK_K": 256}}}}

def custom_kernel(data):
    if row := PLAN.get((len(data[0]), *data[1].shape)):
        part[(row["SPLITS"],)](data[0], **row)
"""
    submission = opened(write(text), Execute.ALWAYS).submission
    space, shape = submission_task(Opened(submission, "v", Request())).variants[0].space, submission.task.shape(SHAPE)
    rows = [tuple(config.values()) for config in space.for_shape(shape).configs(shape)]
    assert {row[:2] for row in rows} == {(1, 2048), (2, 1024), (4, 512), (8, 256)}
    assert all(length % tile == 0 for _, length, tile in rows)
    assert "a new row" not in "\n".join(found_lines(submission))
