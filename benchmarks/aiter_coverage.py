"""How many of aiter's families are captured, get a space and compile for gfx950. It needs no GPU.

    python benchmarks/aiter_coverage.py CHECKOUT [--configs 3] [--families A,B] [--json FILE]

A program calls each family once on CPU tensors, and launches nothing. Its calls are captured as by `autotune run`.
The compile workers then get the library's own config and some others, drawn from the space that an MI355X would have.
"""

import argparse
import itertools
import json
import random
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.capture.calls.space import space_at, values_for
from autotune.capture.compiles import EarlyCompiles
from autotune.capture.election import Election
from autotune.capture.folder import CapturedKernel, Findings, LaunchFolder, Unreplayable, Wanted
from autotune.capture.program import capture_folder, started_program
from autotune.core.devices import CPU, MI355X
from autotune.errors import Cause
from autotune.records import Status

M = 64
MOST_DRAWN = 60  # configs, of which the op may refuse many


def call_each(checkout: Path, families: list[str], log: Path) -> None:
    """As the program. The log has when each family was called, and what it raised."""
    import torch
    from aiter_calls import FAMILIES, mount

    from autotune.launches.notes import noting_launches
    from autotune.launches.standin.driver import StandInDriver
    from autotune.launches.standin.host import host_answers

    class OnAGpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_asked = getattr(getattr(func, "__self__", None), "__name__", "") == "is_cuda"
            return True if is_asked else func(*args, **kwargs or {})

    StandInDriver(MI355X).install()
    answers = dict(host_answers(MI355X))[torch.cuda]
    vars(torch.cuda).update({name: answers[name] for name in ("get_device_properties", "current_device")})
    mount(checkout, MI355X)
    entries = {}
    for family in families:
        started, error = time.time(), ""
        try:
            call = FAMILIES[family](M, "cpu")
            with noting_launches(skips=True), OnAGpu():
                call()
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}".splitlines()[0]
        entries[family] = started, time.time(), error
    log.write_text(json.dumps(entries))


def judge(folder: LaunchFolder, saved: CapturedKernel, election: Election, compiles: EarlyCompiles, count: int) -> Any:
    assert saved.call
    findings, own, key = Findings(), saved.listed[0], saved.call.questions[0].key
    with suppress(Unreplayable):  # an op that insists on a GPU's tensors; its space then lacks the files' values
        findings = election.survey(folder, "look", False, True)
    values = values_for([own], findings.values, key, MI355X, {})
    if not values:
        return {"reason": "it gets no space"}
    space = space_at(own, values, (), key, saved.key, MI355X)
    folder.describe(saved := replace(saved, device=MI355X))
    (first,) = (each.result() for each in compiles.add(folder, saved, [own]))
    if first.status != Status.OK:
        return {"space": space.grid_size, "reason": f"its own config does not compile: {first.error.splitlines()[0]}"}
    drawn = list(itertools.islice(space.sample(saved.key, random.Random(0), 100 * MOST_DRAWN), MOST_DRAWN))
    results = (compiles.add(folder, saved, [config])[0].result() for config in drawn)
    tried = list(itertools.islice((each for each in results if each.cause != Cause.REFUSED), count))
    good = [each.candidate.config for each in tried if each.status == Status.OK]
    reason = (
        "" if good else f"no other config compiles: {tried[0].error.splitlines()[0] if tried else 'all are refused'}"
    )
    return {"space": space.grid_size, "tried": len(tried), "good": good, "rows": len(findings.rows), "reason": reason}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--configs", type=int, default=3, help="to compile for each family, beside its own")
    parser.add_argument("--families", type=lambda text: text.split(","))
    parser.add_argument("--json", type=Path, help="write each family's outcome, with the configs that compiled")
    parser.add_argument("--as-program", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    from aiter_calls import FAMILIES, NOT_LOOKED_UP, families_in

    families = args.families or sorted(families_in(args.checkout))
    if args.as_program:
        return call_each(args.checkout, [each for each in families if each in FAMILIES], args.as_program)
    outcomes = {}
    with (
        capture_folder(Wanted()) as capture,
        closing(EarlyCompiles(capture, None)) as compiles,
        closing(Election(CPU, 60, lambda: None)) as election,
    ):
        log = capture.path / "log"
        with started_program([sys.executable, *sys.argv, "--as-program", str(log)], capture, False) as wait:
            wait(lambda: None)
        calls = [(each, saved) for each in capture.launch_folders() if (saved := each.captured())]
        entries, judged = json.loads(log.read_text()), dict[str, Any]()
        for family in families:
            started, ended, error = entries.get(family, (0, 0, NOT_LOOKED_UP.get(family, "no call is known")))
            ours = [pair for pair in calls if started <= pair[1].launched_at <= ended]
            # Families that one call looks up together are saved with the first of them.
            name = family.removeprefix("gluon/")
            ours = ours or [
                pair
                for pair in calls
                if pair[1].call and any(name in each.key.values() for each in pair[1].call.questions)
            ]
            if error or not ours or ours[0][1].skipped:
                outcomes[family] = {"reason": f"not captured: {error or (ours[0][1].skipped if ours else 'no lookup')}"}
            else:
                if ours[0][0].name not in judged:
                    judged[ours[0][0].name] = judge(*ours[0], election, compiles, args.configs)
                outcomes[family] = judged[ours[0][0].name]
            each = outcomes[family]
            good = f"{each.get('space', 0):,} configs; {len(each.get('good', ()))} of {each.get('tried')} compile"
            print(f"{family}: {each['reason'] or good}{'; its row is not known' * (each.get('rows') == 0)}", flush=True)
    captured = sum(not each["reason"].startswith("not captured") for each in outcomes.values())
    print(
        f"Of {len(families)} families, {captured}"
        f" are captured, {sum('space' in each for each in outcomes.values())} get a space, and"
        f" {sum(not each['reason'] for each in outcomes.values())} compile."
    )
    if args.json:
        args.json.write_text(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main()
