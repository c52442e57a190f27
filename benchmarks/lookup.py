"""A warm `get_best_config` beside a plain function that reads a dict.

python benchmarks/lookup.py
"""

import os
import tempfile
import timeit
from typing import Any

from autotune import get_best_config, tune

SHAPE = (4, 64, 64)
TABLE = {("mxfp4", SHAPE): {"BLOCK_M": 32}}
CALLS = {
    "plain dict": "plain('mxfp4', SHAPE)",
    "no options": "get_best_config('mxfp4', SHAPE)",
    "variant= and device=": "get_best_config('mxfp4', SHAPE, variant='torch_blocked', device='cpu')",
}


def plain(task: str, shape: tuple[int, ...]) -> Any:
    return TABLE[task, shape]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOTUNE_DB"] = f"{folder}/store.sqlite"
        tune("mxfp4", SHAPE, device="cpu", trials=1)
        scope = {"plain": plain, "get_best_config": get_best_config, "SHAPE": SHAPE}
        rounds = [
            {name: timeit.timeit(call, globals=scope, number=100_000) for name, call in CALLS.items()}
            for _ in range(30)
        ]
    best_ns = {name: min(round_[name] for round_ in rounds) * 1e4 for name in CALLS}
    for name, ns in best_ns.items():
        print(f"{name:22}{ns:6.0f} ns  {ns / best_ns['plain dict']:.2f}x")


if __name__ == "__main__":
    main()
