"""Small config files of our own, in the forms that aiter and vLLM keep, and results to export."""

import json
from pathlib import Path

from autotune import reload
from autotune.core.devices import resolve_device
from autotune.core.shapes import parse_range
from autotune.db.store import Store
from autotune.records import RangeWinner, Status, Trial
from autotune.tasks.load import load_task
from autotune.tuning.jobs import make_job

CSV_NAME = "a4w4_blockscale_tuned_gemm.csv"
JSON_NAME = "gfx950-GEMM-A16WFP4_PRESHUFFLED-N=1024-K=2048.json"
DEFAULT_NAME = "gfx950-GEMM-A16WFP4_PRESHUFFLED.json"
MOE_TASK = str(Path(__file__).parent / "libraries/moe_task.py")
MOE_NAME = "E=4,N=64,device_name=NVIDIA_H100_80GB_HBM3.json"


def symbol(tile):
    name = f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{tile}"
    return f"_ZN5aiter{len(name)}{name}E"


CSV = f"""cu_num,M,N,K,kernelId,splitK,us,kernelName,tflops,bw,errRatio
256,1,1024,2048,21,0,4.50,{symbol("32x128")},0.9,230.5,0.0
256,64,1024,2048,29,0,6.25,{symbol("64x128")},42.9,190.0,0.0
256,64,3072,1536,29,0,7.75,{symbol("64x128")},77.9,360.1,0.0
256,512,1024,2048,3,0,9.5,a4w4_blockscale_256x64x128x128_intrawave_v3,226.0,275.9,0.0
"""


def gemm_row(block_m, **changes):
    tiles = {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 512, "GROUP_SIZE_M": 1}
    options = {"num_warps": 4, "num_stages": 2, "waves_per_eu": 2, "matrix_instr_nonkdim": 16}
    return tiles | options | {"cache_modifier": None, "NUM_KSPLIT": 1} | changes


GEMM_ROWS = {"M_LEQ_8": gemm_row(8), "M_LEQ_64": gemm_row(16), "any": gemm_row(64), "M_LEQ_256": gemm_row(32)}
GEMM_JSON = json.dumps(GEMM_ROWS, indent=4) + "\n"


def moe_row(block_m, **changes):
    tiles = {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    return tiles | {"num_warps": 4, "num_stages": 3} | changes


MOE_ROWS = {"triton_version": "3.5.0", "1": moe_row(16), "48": moe_row(32), "512": moe_row(64)}
MOE_JSON = json.dumps(MOE_ROWS, indent=2)


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return Path(name)


def files_below(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def _series_and_config(task, shape, variant, device, changes):
    job = make_job(task, shape, resolve_device(device), [task.variant(variant)], "cold")
    return job.series[variant], {**job.defaults[0].config, **changes}


def put_range(task, sizes, variant, device="h100", **changes):
    """Store the variant's default config, with `changes`, as the winner of a range such as `1..64,8`."""
    span = parse_range(sizes, (task := load_task(task)).dims)
    series, config = _series_and_config(task, span.top, variant, device, changes)
    with Store().writing() as writer:
        writer.put_range(RangeWinner(series, config, 10.0, 0.1, 10.0, dim=span.dim, low=span.low))
    reload()
    return config


def put_failure(task, shape, variant, config, device="h100"):
    task = load_task(task)
    series, _ = _series_and_config(task, task.shape(shape), variant, device, {})
    with Store().writing() as writer:
        writer.put_trial(series, Trial(variant, config, Status.WRONG_RESULT, error="mismatch"))
    reload()
