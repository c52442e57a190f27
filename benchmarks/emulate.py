"""Random configs on awkward shapes, on the gfx950 emulator. It shows which are right, and nothing about their speed.

python benchmarks/emulate.py --seconds 600 [--aiter CHECKOUT] [--variant NAME]...
"""

import argparse
import collections
import itertools
import random
import sys
import time
from pathlib import Path

import torch

from autotune.core.devices import MI355X
from autotune.launches.compiling import is_compile_error
from autotune.tasks import mla, mxfp4

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from gfx950.aiter_ops import mount
from gfx950.cases import Case
from gfx950.choosing import with_random_config

GEMM_SIZES = [(40, 144, 1088), (70, 272, 1024), (5, 96, 1536), (1, 33, 64), (8, 288, 2048), (130, 512, 768)]
DECODE_SIZES = [(2, 150), (2, 300), (1, 700), (5, 3), (4, 20)]
AITER_DECODE_SIZES = [*DECODE_SIZES, (16, 2), (16, 6), (8, 64), (2, 1024), (1, 8192)]  # few tokens round worst


def draw(task, variant, rng):
    sizes = GEMM_SIZES if task is mxfp4.task else AITER_DECODE_SIZES if variant.libraries else DECODE_SIZES
    size = rng.choice([size for size in sizes if variant.space_for(MI355X).default_config(task.shape(size))])
    inputs = rng.randrange(1 + len(task.check_inputs))
    case = Case(task.name, variant.name, size, inputs=inputs, large_tensors=rng.random() < 0.25)
    return with_random_config(case, rng.getrandbits(32))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--aiter", type=Path, help="a checkout, whose variants are then swept in place of ours")
    parser.add_argument("--variant", action="append")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.aiter:
        mount(options.aiter)
    prefixes = tuple(options.variant or (["aiter"] if options.aiter else ["triton", "cpp"]))
    variants = [(t, v) for t in (mxfp4.task, mla.task) for v in t.variants if v.name.startswith(prefixes)]

    rng, end = random.Random(options.seed), time.monotonic() + options.seconds
    counts, worst = collections.Counter(), collections.defaultdict(float)
    for task, variant in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(variants)):
        case = draw(task, variant, rng)
        try:
            outcome = case.run()
        except Exception as error:
            if not is_compile_error(error):
                raise RuntimeError(case) from error
            counts[variant.name, "do not compile"] += 1
            continue
        counts[variant.name, "wrong" if outcome.failure else "right"] += 1
        worst[variant.name] = max(worst[variant.name], outcome.excess * (variant.tolerance or task.tolerance))
        if outcome.failure:
            print(f"{case}: {outcome.failure}", flush=True)

    verdicts = ("right", "wrong", "do not compile")
    print(f"| Variant (emulated) | {' | '.join(verdicts)} | worst error | tolerance |\n{'|---' * 6}|")
    for task, variant in variants:
        cells = " | ".join(str(counts[variant.name, verdict]) for verdict in verdicts)
        print(f"| `{variant.name}` | {cells} | {worst[variant.name]:.2g} | {variant.tolerance or task.tolerance} |")
    sys.exit(any(verdict == "wrong" for _, verdict in counts))


if __name__ == "__main__":
    main()
