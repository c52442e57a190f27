"""Finding a submission's parameters by what it launches."""

import re
from pathlib import Path

import pytest
import torch
from submissions import AITER_ROW, GEMM_HEADER, MLA_HEADER, TRITON, opened, write
from support import cli, cli_json, refused, use_aiter, with_aiter
from torch.utils._pytree import tree_map_only

from autotune.errors import InputError
from autotune.kernels.aiter_names import asm_symbol
from autotune.leaderboard.boards import BOARDS, Blank
from autotune.leaderboard.listing import found_lines, require_parameters
from autotune.leaderboard.opening import Execute, Opened
from autotune.leaderboard.request import Request
from autotune.leaderboard.variant import submission_task
from autotune.tasks.load import load_task


def watched(text, request=None):
    return opened(write(text), Execute.ALWAYS, request).submission


def variant_of(submission):
    return submission_task(Opened(submission, "v", Request())).variants[0]


def parameters(submission):
    """Each literal that is tuned, as its name and value, with the first dims of the timed shapes that use it."""
    return {
        f"{each.name}={submission.literals[key].value}": [
            next(iter(shape.values())) for shape in submission.timed_shapes if shape in each.uses
        ]
        for key, each in submission.findings.parameters.items()
        if key in submission.literals
    }


def values(submission, shape, key):
    space = variant_of(submission).space
    return list(space.for_shape(submission.task.shape(shape)).params[key])


ALL = [4, 16, 32, 32, 64, 256]
FORMS = f"""{TRITON}
WARPS = 8
FLAT = {{"tile": 32, "lanes": 64}}
BY_K_AND_M = {{(512, 4): (16, 64, 1), (7168, 16): None}}
BY_MODE = {{0: {{"lanes": 16}}, 1: {{"lanes": 32}}}}
OLD = {{(64, 7168, 2048): {{"BLOCK_M": 128}}}}
QUANT_BLOCK_SIZE = 32

def choose(m):
    if m >= 256:
        return dict(tile=64)
    return FLAT

def custom_kernel(data):
    a = data[0]
    m, k = a.shape
    a.view(m, -1, QUANT_BLOCK_SIZE)
    if row := BY_K_AND_M.get((k, m)):
        fill(a, *row)
    elif m == 16:
        kernel[(triton.cdiv(m, 8),)](a, m, k, BLOCK_M=8, BLOCK_K=512, num_stages=3)
    else:
        fill(a, choose(m)["tile"], 128, WARPS)
    grid_tile = 4
    kernel[(triton.cdiv(m, grid_tile),)](a, m, k, 2 * 2, 2 * 32)
"""


@pytest.mark.slow
def test_configs_are_found_wherever_the_file_keeps_them():
    submission = watched(FORMS)
    assert parameters(submission) == {
        "BLOCK_M=16": [4], "BLOCK_K=64": [4], "num_warps=1": [4],
        "BLOCK_K=512": [16], "num_stages=3": [16],
        "tile=32": [32, 32, 64], "tile=64": [256], "BLOCK_K=128": [32, 32, 64, 256], "WARPS=8": [32, 32, 64, 256],
    }  # fmt: skip
    said = "\n".join(found_lines(submission))
    assert "WARPS=8 (line 15)" in said
    assert "OLD (line 19): no launch reads it" in said
    assert "(line 34): neither the grid nor a loop" in said  # its twin is in the grid
    assert "grid_tile (line 37): it changes a grid" in said
    assert "lanes" not in said
    # K has always been whole steps, and the kernel may count on that. The tested shape 16,3072,1536 rules out 1024.
    assert values(submission, (16, 2112, 7168), "BLOCK_K") == [128, 256, 512]


@pytest.mark.slow
def test_only_what_runs_after_warming_up_counts_and_a_graph_is_replayed():
    text = f"""{TRITON}
assert torch.cuda.is_available() and torch.cuda.get_device_properties(0).gcnArchName == "gfx950" and torch.version.hip
fill(torch.zeros(8, 64, device="cuda"), 128, 16, 1)
graphs = {{}}

@torch.inference_mode()
def custom_kernel(data):
    assert data[0].is_cuda and data[0].device.type == "cuda"
    if data[0].data_ptr() not in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            fill(data[0], 256, 32, 2)
        torch.cuda.current_stream().synchronize()
        with torch.cuda.graph(graphs.setdefault(data[0].data_ptr(), torch.cuda.CUDAGraph())):
            fill(data[0], 16, 64, 4)
    graphs[data[0].data_ptr()].replay()
    torch.cuda.synchronize()
"""
    assert parameters(watched(text)) == {"BLOCK_M=16": ALL, "BLOCK_K=64": ALL, "num_warps=4": ALL}
    rows = cli_json("screen", "--submission", "my.py", "--shape", "4,2880,512", "--trials", 1)
    assert [(row["status"], len(row["kernels"])) for row in rows] == [("ok", 1)]


MLA = f"""{MLA_HEADER}import torch
from aiter import get_mla_metadata_info_v1, get_mla_metadata_v1
from aiter.mla import mla_decode_fwd

plans = {{}}
PAGE_SIZE = 2

def custom_kernel(data):
    q, kv_data, qo_indptr, kv_indptr, config = data
    unused = kv_data["mxfp4"]  # and "mxfp4" in a comment
    length = int(kv_indptr[1] - kv_indptr[0])
    if length < 2000:
        return mla_decode_fwd(q, kv_data["bf16"], num_kv_splits=4)
    if len(q) not in plans:
        sizes = get_mla_metadata_info_v1(len(q), num_kv_splits=32)
        work = plans[len(q)] = [torch.empty(size, dtype=dtype, device="cuda") for size, dtype in sizes]
        get_mla_metadata_v1(work_info_set=work[2], page_size=PAGE_SIZE, max_split_per_batch=32)
    return mla_decode_fwd(q, kv_data["fp8"][0], work_meta_data=plans[len(q)][0], work_info_set=plans[len(q)][2])
"""


@pytest.mark.slow
def test_a_plan_counts_for_the_decode_and_its_split_count_moves_as_one():
    submission = watched(MLA)
    assert parameters(submission) == {"num_kv_splits=4": [4, 32, 64, 256], "max_split_per_batch=32": [4, 32, 64, 256]}
    assert variant_of(submission).tolerance == 0.12
    cli("suggest", "--submission", "my.py", "--shape", "4,8192", "--no-run", "-o", "next.py")
    assert Path("next.py").read_text() == MLA.replace("=32", "=16")


def test_rows_in_aiters_own_table_are_found_and_its_operators_can_be_called():
    text = f"""{GEMM_HEADER}import torch
from aiter.ops.gemm_op_a4w4 import get_GEMM_config
get_GEMM_config(1, 1, 64)
get_GEMM_config.gemm_dict[256, 64, 7168, 2048] = dict(kernelName="{asm_symbol("32x128")}")
def custom_kernel(data):
    torch.ops.aiter.gemm_a4w4.default(data[0][:, ::2], data[3])
"""
    assert parameters(watched(text)) == {f"kernelName={asm_symbol('32x128')}": [64]}


def test_a_format_that_is_only_named_loosens_nothing():
    variant = variant_of(watched(MLA.replace('["fp8"][0]', '["bf16"]')))
    assert (variant.tolerance, variant.lossy) == (None, False)


WRITES = f"""{GEMM_HEADER}import json, torch
from aiter.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4_preshuffle
from aiter.ops.triton.utils.core import AITER_TRITON_CONFIGS_PATH

FILES = {{"N=2112-K=7168": {{"M_LEQ_16": {AITER_ROW}, "any": {AITER_ROW}}}}}
for size, rows in FILES.items():
    with open(f"{{AITER_TRITON_CONFIGS_PATH}}/gemm/gfx950-GEMM-A16WFP4_PRESHUFFLED-{{size}}.json", "w") as file:
        json.dump(rows, file)

def custom_kernel(data):
    (m, k), n = data[0].shape, data[1].shape[0]
    if k == 7168:
        gemm_a16wfp4_preshuffle(data[0], data[3].view(torch.uint8).view(n // 16, -1), data[4].view(torch.uint8))
"""
ROW_OF_16 = {f"{name}={value}": [16] for name, value in AITER_ROW.items()}


def test_configs_written_into_aiters_files_are_found_with_no_aiter():
    assert parameters(watched(WRITES)) == ROW_OF_16


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.slow
@with_aiter
def test_they_are_found_through_the_real_aiter(checkout, monkeypatch):
    use_aiter(monkeypatch, checkout)
    if not Path(checkout, "aiter/ops/triton/configs/gemm/gfx950-GEMM-A16WFP4_PRESHUFFLED.json").exists():
        pytest.skip("this aiter keeps that kernel's configs elsewhere")
    assert parameters(watched(WRITES)) == ROW_OF_16


@pytest.mark.slow
def test_the_users_aiter_is_never_changed(monkeypatch):
    package = Path("checkout/aiter").resolve()
    (package / "ops/triton").mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "ops/triton/rows.txt").write_text("aiter's")
    use_aiter(monkeypatch, str(package.parent))
    before = files_of(package)
    text = f"""{MLA_HEADER}import contextlib, pathlib, time, aiter
from autotune.kernels.mla_problem import reference
rows = pathlib.Path(aiter.__file__).parent / "ops/triton/rows.txt"
assert rows.read_text() == "aiter's"  # also after an earlier load
rows.write_text("mine")
rows.with_name("new.txt").write_text("mine")
with contextlib.suppress(PermissionError):
    open("{package}/ops/triton/rows.txt", "w")
N = 1
def custom_kernel(data):
    time.sleep(N / 1000)
    return reference(*data) if not data[0].is_cuda else None
"""
    options = ("--submission", write(text), "--shape", "1,16", "--param", "N=2")
    cli("suggest", *options, "-o", "next.py")
    (result,) = cli_json("run", *options, "--device", "cpu", "--timing", "hot")["shapes"]
    assert (result["trials"], result["failures"]) == (2, {})
    assert files_of(package) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{GEMM_HEADER}OLD = {{4: {{'BLOCK': 64}}}}\ndef custom_kernel(data): ...", "OLD (line 3): no launch"),
        (f"{GEMM_HEADER}import aiter\ndef custom_kernel(d): aiter.gemm_a8w8(d[0], d[3])", "it launches gemm_a8w8, and"),
        (f"{GEMM_HEADER}import no_such_module\ndef custom_kernel(data): ...", "line 3: ModuleNotFoundError"),
        ("#!POPCORN leaderboard amd-moe-mxfp4\ndef custom_kernel(data): ...", "amd-moe-mxfp4, which autotune has no"),
        ("def custom_kernel(data):\n    x, topk_ids = data", "does not say which task it is for"),
    ],
)  # fmt: skip
def test_a_file_with_nothing_to_tune_is_told_why(text, reason):
    message = refused("suggest", "--submission", write(text))
    assert reason in message
    assert ("nothing tuned" in message) == ("launch" in reason)


@pytest.mark.slow
def test_a_file_that_cannot_be_watched_is_tuned_by_its_text():
    write(f"{GEMM_HEADER}import no_such_module\nT = {{(4, 2880, 512): {{'BLOCK': 64}}}}\ncustom_kernel = T.get")
    result = cli("suggest", "--submission", "my.py", "--shape", "4,2880,512")
    assert "can't be watched" in result.stderr
    assert "{(4, 2880, 512): {'BLOCK': 32}}" in result.stdout


def test_an_option_is_advised_only_where_it_would_work():
    def advice(body):
        submission = opened(write(f"{GEMM_HEADER}{body}\ncustom_kernel = go")).submission
        with pytest.raises(InputError) as error:
            require_parameters(submission)
        return re.findall(r"`--(\w+) (.*?)`", str(error.value))

    assert advice("def go(data, BLOCK=8): ...\ngo(None, BLOCK=2 * 8)") == []
    assert advice("go = launcher(BLOCK=8)") == [("param", "BLOCK@3=8,16")]
    assert opened("my.py", request=Request(params=["BLOCK@3=8,16"])).submission.tuned_labels == ["BLOCK"]
    assert advice("T = {4: (8, 16, 2)}\nBM, BN, warps = T[4]") == [("table", "T=BM,BN,warps")]


@pytest.mark.parametrize("board", BOARDS, ids=lambda board: board.task)
def test_a_boards_blank_inputs_are_laid_out_as_its_tasks(board):
    def of_tensor(tensor):
        return str(tensor.dtype), tuple(tensor.shape), tensor.tolist() if tensor.dtype == torch.int32 else []

    task, dims = load_task(board.task), board.awkward_shapes[-1]
    real = tree_map_only(torch.Tensor, of_tensor, task.make_inputs(task.shape(dims), torch.device("cpu"), 0))
    blank = board.blank_inputs(*dims)
    assert real == tree_map_only(Blank, lambda b: (f"torch.{b.dtype}", b.size, list(b.values or ())), blank)
