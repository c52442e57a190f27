"""The kinds of config that have won for aiter's calls, on the gfx950 emulator. It says nothing about their speed.

    python benchmarks/aiter_emulate.py CHECKOUT STORE [--families A,B]

The winners may be another GPU's. With AMD's own options varied, each runs through aiter's wrapper and its lookup at
a small shape, and is compared with torch. So is one config that splits K, where the family can. The comparison is
also made with references that are a little wrong, and must then fail.
"""

import argparse
import importlib
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from aiter_calls import Inputs, mount
from torch import Tensor
from triton.runtime.errors import OutOfResources

from autotune.capture.calls.replay import TrialAnswers
from autotune.capture.space import OPTION_VALUES
from autotune.check.closeness import default_tolerance, excess
from autotune.check.memory import GuardedAllocations
from autotune.core.devices import MI355X
from autotune.db.store import Store
from autotune.launches.compiling import explain, is_compile_error
from autotune.launches.notes import AMD_OPTIONS, noting_launches
from autotune.records import Config, Winner, encode_config
from autotune.serve.calls.evidence import CallEvidence
from autotune.serve.calls.interception import Function, find, module_of
from autotune.serve.calls.lookups import VARIANT, hook_lookup

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from autotune.emulator.driver import emulating
from autotune.emulator.errors import Fault
from autotune.emulator.machine import Machine

M = 37  # no tile divides it
SPLIT = "NUM_KSPLIT"
TOLERANCE = default_tolerance(torch.bfloat16)
VERDICTS = RIGHT, WRONG, TOO_LARGE, NO_COMPILE = "right", "wrong", "too large for the LDS", "do not compile"


@dataclass(frozen=True)
class Problem:
    """out: which argument holds the result, for an op that returns nothing."""

    args: Sequence[Any]
    answer: Tensor
    out: int | None = None


def _product(t: Inputs, *batch: int) -> Problem:
    n, k = 24 if batch else 80, 3584  # more tiles of K than the deepest pipeline has stages, and a short last split
    x, w = t.x("bf16", *batch, t.m, k), t.w("small", *batch, n, k)
    return Problem((x, w), x.double() @ w.double().mT)


def _block_scaled(t: Inputs, k: int = 2048) -> Problem:
    n = 144  # two blocks of scales along N, of which the last is partial
    x, w, x_scale, w_scale = (
        t.x("fp8", t.m, k),
        t.w("fp8", n, k),
        t.x("scale", t.m, k // 128),
        t.w("scale", 2, k // 128),
    )
    rows = x.double() * x_scale.repeat_interleave(128, 1)
    columns = w.double() * w_scale.repeat_interleave(128, 1).repeat_interleave(128, 0)[:n]
    return Problem((x, w, x_scale, w_scale), rows @ columns.T)


def _mul_add(t: Inputs) -> Problem:
    product = _block_scaled(t)
    added = t.x("bf16", *product.answer.shape) * 64  # as large as the product, so that its loss would show
    return Problem((*product.args, 2.5, added), 2.5 * product.answer + added)


def _offsets(*lengths: int) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _extend(t: Inputs) -> Problem:
    heads, width, lengths, prefixes = 2, 128, (t.m, 5), (150, 19)
    new, cached = _offsets(*lengths), _offsets(*prefixes)
    q, k, v = (t.x("bf16", sum(lengths), count, width) for count in (heads, 1, 1))
    old_k, old_v = (t.x("bf16", sum(prefixes), 1, width) for _ in "kv")
    pages, answers = torch.randperm(len(old_k), dtype=torch.int32), []
    for rows, own in zip(torch.arange(len(q)).split(lengths), pages.split(prefixes), strict=True):
        keys, values = (torch.cat([old[own], fresh[rows]])[:, 0].double() for old, fresh in ((old_k, k), (old_v, v)))
        is_later = torch.ones(len(rows), len(keys), dtype=torch.bool).triu(len(own) + 1)[:, None]
        answers.append((q[rows].double() @ keys.T * width**-0.5).masked_fill(is_later, -math.inf).softmax(-1) @ values)
    args = q, k, v, torch.full_like(q, math.nan), old_k, old_v, new, cached, pages, None, True, None, t.m
    return Problem(args, torch.cat(answers), out=3)


def _hstu(t: Inputs) -> Problem:
    heads, width, lengths = 2, 64, (t.m, 150)
    qkv, alpha, answers = [t.x("bf16", sum(lengths), heads, width) for _ in "qkv"], width**-0.5, []
    for q, k, v in zip(*(each.double().transpose(0, 1).split(lengths, 1) for each in qkv), strict=True):
        answers.append(torch.nn.functional.silu(alpha * q @ k.mT).tril() / max(lengths) @ v)
    args = max(lengths), alpha, *qkv, _offsets(*lengths).long(), True, None, 0, 0, None
    return Problem(args, torch.cat(answers, 1).transpose(0, 1))


PROBLEMS: dict[str, Callable[[Inputs], Problem]] = {
    "gemm_a16w16_": _product,
    "gemm_a8w8_blockscale": _block_scaled,
    "batched_gemm_bf16": lambda t: _product(t, 2),
    "fused_gemm_a8w8_blockscale_mul_add": _mul_add,
    "extend_attention_fwd": _extend,
    "triton_hstu_attention_fwd": _hstu,
}


def kinds_of(winners: Sequence[Winner]) -> list[Config]:
    """Their distinct tuned values, and the first of them with a split."""
    kinds = [{name: each.config[name] for name in CallEvidence.of(each).tuned} for each in winners]
    kinds += [kinds[0] | {SPLIT: 4}] if SPLIT in kinds[0] else []
    portable = ({name: value for name, value in kind.items() if name not in AMD_OPTIONS} for kind in kinds)
    return list({encode_config(kind): kind for kind in portable}.values())


def configs_of(winners: Sequence[Winner]) -> Iterator[Config]:
    """Each kind has both sizes of matrix instruction. The values of `waves_per_eu` take turns, until all have run."""
    kinds, options = kinds_of(winners), OPTION_VALUES[MI355X.backend]
    sized = [{**kind, "matrix_instr_nonkdim": size} for kind in kinds for size in options["matrix_instr_nonkdim"]]
    waves = options["waves_per_eu"]
    for turn in range(max(len(sized), len(waves))):
        yield sized[turn % len(sized)] | {"waves_per_eu": waves[turn % len(waves)]}


def _imported(name: str) -> Function:
    return find(importlib.import_module(module_of(name)), name)


class Family:
    """One op, with its lookups hooked as in a worker."""

    def __init__(self, winner: Winner, make_problem: Callable[[Inputs], Problem]) -> None:
        evidence = CallEvidence.of(winner)
        self._lookups, self._make_problem = [*evidence.lookups, *evidence.caches], make_problem
        for name in self._lookups:
            hook_lookup(name, _imported(name), is_a_cache=name in evidence.caches)
        self._op = _imported(winner.series.task)

    def run(self, config: Config) -> tuple[Tensor, Tensor]:
        """The output, and torch's in float64, rounded to the same format."""
        problem = self._make_problem(Inputs(M, "cpu"))
        # aiter's kernels read past their tensors and drop what they read there, which is NaN here.
        with emulating(Machine(stray_reads=True)), GuardedAllocations(), noting_launches() as launches:
            output = TrialAnswers(self._lookups, {}, config).during(self._op, problem.args, {})
        assert launches
        launched = launches[0].constants | launches[0].others
        if changed := {name: launched.get(name) for name, value in config.items() if launched.get(name) != value}:
            print(f"  aiter changed {changed} in {config}", flush=True)
        return output if problem.out is None else problem.args[problem.out], problem.answer.to(torch.bfloat16)


def with_planted_faults(output: Tensor, answer: Tensor) -> float:
    """The least excess of a right output over references that are a little wrong."""
    rows, one_row, one_value = answer.flatten(0, -2), answer.clone(), answer.clone()
    one_row.view(-1)[-rows.shape[1] :] = rows[-2]
    one_value.view(-1)[answer.abs().argmax()] = 0
    return min(excess(output, wrong) for wrong in (answer * (1 + 2 * TOLERANCE), one_row, one_value))


def emulate(family: Family, configs: Sequence[Config]) -> tuple[Counter[str], float, float]:
    """The verdicts, the largest error, and the least error against a wrong reference."""
    counts, worst, planted = Counter[str](), 0.0, math.inf
    for config in configs:
        try:
            output, answer = family.run(config)
        except OutOfResources as error:
            verdict, why = TOO_LARGE, f"{error.required:,} bytes"
        except Fault as fault:
            verdict, why = WRONG, str(fault)
        except Exception as error:
            if not is_compile_error(error):
                raise RuntimeError(config) from error
            verdict, why = NO_COMPILE, explain(error).splitlines()[0]
        else:
            found = excess(output, answer)
            verdict, why = RIGHT if found <= 1 else WRONG, f"{found:.3g} times the tolerance"
            worst, planted = max(worst, found), min(planted, with_planted_faults(output, answer.contiguous()))
        counts[verdict] += 1
        if verdict != RIGHT:
            print(f"  {verdict}, {why}: {config}", flush=True)
    return counts, worst * TOLERANCE, planted * TOLERANCE


def show_a_wrong_config(winners: Sequence[Winner]) -> None:
    """At e4048607, the block-scaled GEMM reads past the end of K in a last split that is short."""
    output, answer = Family(winners[0], partial(_block_scaled, k=1920)).run(kinds_of(winners)[0] | {SPLIT: 4})
    verdict = RIGHT if excess(output, answer) <= 1 else WRONG
    print(f"  as a control, which is not counted, 15 tiles of K in 4 splits are {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="of the commit at which the winners were tuned")
    parser.add_argument("store", type=Path)
    parser.add_argument("--families", type=lambda text: text.split(","), default=list(PROBLEMS), help="by their ops")
    args = parser.parse_args()
    if unknown := set(args.families) - PROBLEMS.keys():
        parser.error(f"there is no reference for {unknown.pop()}; choose from {', '.join(PROBLEMS)}")
    stored = [each for each in Store(args.store).winners() if each.series.variant == VARIANT]
    torch.set_num_threads(1)
    rows, has_failed = [], False
    with emulating(Machine()):  # aiter asks the driver as it is imported
        mount(args.checkout, MI355X)
        for name in args.families:
            winners = [each for each in stored if each.series.task.endswith(f":{name}")]
            print(f"{name}: {len(winners)} winners", flush=True)
            if winners:
                started = time.monotonic()
                counts, worst, planted = emulate(Family(winners[0], PROBLEMS[name]), list(configs_of(winners)))
                has_failed |= counts[WRONG] > 0 or planted <= TOLERANCE
                cells = " | ".join(str(counts[verdict]) for verdict in VERDICTS)
                rows.append(f"| `{name}` | {cells} | {worst:.2g} | {planted:.2g} | {time.monotonic() - started:.0f} |")
                if PROBLEMS[name] is _block_scaled:
                    show_a_wrong_config(winners)
    if not rows:
        sys.exit(f"{args.store} has no winners for these ops; `autotune run` on aiter_program.py makes some")
    print(f"| Op (emulated) | {' | '.join(VERDICTS)} | worst error | least with a wrong reference | seconds |")
    print("|---" * 8 + "|", *rows, f"The tolerance is {TOLERANCE}.", sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
