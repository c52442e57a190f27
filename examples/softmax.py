"""A task of your own: row softmax, keyed by its size and its dtype.

autotune run --task examples/softmax.py --shape 512,1000,bf16
"""

from typing import Any

import torch
import triton
import triton.language as tl

from autotune import Space, Task, Variant

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def validate(shape: dict[str, Any]) -> None:
    if shape["dtype"] not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}")


def make_inputs(shape: dict[str, Any], device: torch.device, seed: int) -> tuple[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    x = torch.randn(shape["rows"], shape["cols"], device=device, generator=generator)
    return (x.to(DTYPES[shape["dtype"]]),)


def reference(x: torch.Tensor) -> torch.Tensor:
    return x.double().softmax(dim=1).to(x.dtype)


@triton.jit
def softmax_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    inside = (row < rows) & (col < cols)
    x = tl.load(x_ptr + row * cols + col, mask=inside, other=-1e30).to(tl.float32)
    weights = tl.exp(x - tl.max(x, axis=1)[:, None])
    tl.store(out_ptr + row * cols + col, weights / tl.sum(weights, axis=1)[:, None], mask=inside)


def with_triton(x: torch.Tensor, config: dict[str, Any]) -> torch.Tensor:
    out = torch.empty_like(x)
    softmax_kernel[(triton.cdiv(x.shape[0], config["ROWS"]),)](x, out, *x.shape, **config)
    return out


def with_torch(x: torch.Tensor, config: dict[str, Any]) -> torch.Tensor:
    return torch.cat([rows.softmax(dim=1) for rows in x.split(config["ROWS"])])


task = Task(
    name="softmax",
    dims=("rows", "cols", "dtype"),
    make_inputs=make_inputs,
    reference=reference,
    validate=validate,
    variants=[
        Variant(
            "triton",
            with_triton,
            Space(
                {"ROWS": [1, 2, 4, 8, 16], "num_warps": [1, 2, 4, 8]},
                derived={"COLS": lambda config, shape: triton.next_power_of_2(shape["cols"])},
                legal=lambda config, shape: config["ROWS"] * config["COLS"] <= 8192 * config["num_warps"],
                default={"num_warps": 4},
            ),
            unavailable=lambda device: "needs a GPU" if device.backend == "cpu" else None,
        ),
        Variant(
            "torch",
            with_torch,
            Space({"ROWS": [16, 64, 256, 1024]}, legal=lambda config, shape: True),  # so a winner may serve other sizes
            precompile=False,
        ),
    ],
)
