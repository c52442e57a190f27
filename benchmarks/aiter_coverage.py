"""How many of aiter's families are captured, get a space and compile for gfx950. It needs no GPU.

    python benchmarks/aiter_coverage.py CHECKOUT [--families A,B] [--json FILE]

A program calls each family once on CPU tensors, and launches nothing. Its calls are captured as by `autotune run`. A
family compiles if the compile workers build the library's own config, and one that differs from it in one parameter
of the space that an MI355X would have. Those whose op must be named with `--function` are also counted apart.
"""

import argparse
import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from aiter_calls import CONFIG_FROM_CALLER, FAMILIES, NOT_LOOKED_UP, families_in, mount

from autotune.capture.calls.space import space_at, values_for
from autotune.capture.compiles import EarlyCompiles
from autotune.capture.folder import CapturedKernel, CaptureFolder, LaunchFolder, Wanted
from autotune.capture.program import capture_folder, started_program
from autotune.capture.voter import Voter
from autotune.core.devices import MI355X
from autotune.errors import Cause
from autotune.launches.notes import noting_launches
from autotune.launches.standin.driver import StandInDriver
from autotune.launches.standin.host import host_answers
from autotune.libraries.aiter.lookups import has_ops
from autotune.records import Compiled, Config, Shape, Status
from autotune.spaces.space import Space

M = 64
MOST_TRIED = 8  # configs that the op does not refuse
Saved = tuple[LaunchFolder, CapturedKernel]


@dataclass
class Outcome:
    """reason: why the family does not compile, if it does not. change: to its own config, with which it compiled."""

    reason: str = ""
    is_captured: bool = False
    space: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    row: str = ""
    tried: int = 0
    change: Config | None = None

    def __str__(self) -> str:
        found = self.reason or f"{math.prod(map(len, self.space.values())):,} configs; compiles with {self.change}"
        return found + "; its row is not known" * (self.is_captured and not self.row)


class _CpuAsCuda(str):
    """A device that torch takes for the CPU, and aiter for a GPU."""

    type, index = "cuda", 0


class _OnAGpu(torch.overrides.TorchFunctionMode):
    """Some ops insist on a GPU's tensors. Only aiter is told that it has them."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        answers = {"is_cuda": True, "device": _CpuAsCuda("cpu")}
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if attribute in answers and has_ops(sys._getframe(1).f_globals["__name__"]):
            return answers[attribute]
        return func(*args, **kwargs or {})


def pass_for_an_mi355x() -> None:
    StandInDriver(MI355X).install()
    answers = dict(host_answers(MI355X))[torch.cuda]
    vars(torch.cuda).update({name: answers[name] for name in ("get_device_properties", "current_device")})


def call_each(checkout: Path, families: Sequence[str], log: Path) -> None:
    """As the program. The log has when each family was called, and what it raised."""
    mount(checkout, MI355X)
    entries = {}
    for family in families:
        started, error = time.time(), ""
        try:
            call = FAMILIES[family](M, "cpu")
            with noting_launches(skips=True), _OnAGpu():
                call()
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}".splitlines()[0]
        entries[family] = started, time.time(), error
    log.write_text(json.dumps(entries))


def captured_calls(capture: CaptureFolder, families: Sequence[str]) -> Iterator[tuple[str, Saved | str]]:
    """Run the program. For each family, its saved call or why it has none."""
    log = capture.path / "log"
    with started_program([sys.executable, *sys.argv, "--as-program", str(log)], capture, False) as wait:
        wait(lambda: None)
    calls = [(folder, saved) for folder in capture.launch_folders() if (saved := folder.captured())]
    entries = json.loads(log.read_text())
    for family in families:
        error = entries[family][2] if family in entries else NOT_LOOKED_UP.get(family, "aiter_calls.py has no call")
        # Families that share one call are saved with the first of them.
        twins = [entry for name, entry in entries.items() if FAMILIES[name] is FAMILIES.get(family)]
        ours = [call for call in calls for started, ended, _ in twins if started <= call[1].launched_at <= ended]
        if error or not ours:
            yield family, error or "its op is not hooked, or asks no lookup that is"
        else:
            yield family, ours[0][1].skipped or ours[0]


def neighbours(own: Config, space: Space, names: Collection[str], form: Shape) -> Iterator[Config]:
    """Changes of one of these parameters that a search would try. The parameters take turns, nearest values first."""

    def changes(name: str) -> list[Config]:
        values = space.params[name]
        nearest = sorted(values, key=lambda value: abs(values.index(value) - values.index(own[name])))
        return [{name: value} for value in nearest[1:] if space.canonical({**own, name: value}, form)]

    return filter(None, itertools.chain(*itertools.zip_longest(*map(changes, names))))


def _first_line(result: Compiled) -> str:
    return result.error.partition("\n")[0] or "the compile worker learned nothing"


def judge(family: str, folder: LaunchFolder, saved: CapturedKernel, voter: Voter, compiles: EarlyCompiles) -> Outcome:
    assert saved.call
    own, questions, outcome = saved.listed[0], saved.call.questions, Outcome(is_captured=True)
    number = next((n for n, each in enumerate(questions) if family in each.key.values()), 0)
    voter.load(folder.path)
    with _OnAGpu():
        findings = voter.survey("look", False, True)
        values = values_for([own], findings.values, questions[0].key, MI355X, {})
        others = {name: [each for each in listed if each != own[name]] for name, listed in values.items()}
        effects = voter.survey("effects", own, others)
    voter.release()
    outcome.row = repr(findings.rows[number]) if findings.rows and findings.values else ""
    # A parameter that reaches no kernel would compile the library's own again.
    values = {name: listed for name, listed in values.items() if effects[name] == "launches"}
    if not (names := [name for name in questions[number].own if name in values]):
        return replace(outcome, reason=f"no space: none of {', '.join(own)} is tuned")
    space = space_at(own, values, (), questions[0].key, saved.key, MI355X)
    outcome.space = space.params
    folder.describe(saved := replace(saved, device=MI355X))

    def compiled(change: Config) -> Compiled:
        return compiles.add(folder, saved, [{**own, **change}])[0].result()

    if (result := compiled({})).status != Status.OK:
        return replace(outcome, reason=f"its own config does not compile: {_first_line(result)}")
    for change in neighbours(own, space, names, saved.key):
        result = compiled(change)
        outcome.tried += result.cause != Cause.REFUSED
        if result.status == Status.OK:
            return replace(outcome, change=change)
        if outcome.tried == MOST_TRIED:
            break
    return replace(outcome, reason=f"no other config compiles: {_first_line(result)}")


def summary(label: str, outcomes: Collection[Outcome]) -> str:
    marks = ((each.is_captured, each.space, each.change, each.row) for each in outcomes)
    counts = [sum(map(bool, column)) for column in zip(*marks, strict=True)] or [0] * 4
    return f"| {' | '.join(map(str, (label, len(outcomes), *counts)))} |"


def report(outcomes: Mapping[str, Outcome]) -> None:
    print(f"| Families | in all | captured | with a space | compile | with a known row |\n{'|---' * 6}|")
    for label, is_named in (("With no option", False), ("With `--function`", True)):
        print(summary(label, [each for name, each in outcomes.items() if (name in CONFIG_FROM_CALLER) == is_named]))
    print(summary("All", outcomes.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--families", type=lambda text: text.split(","))
    parser.add_argument("--json", type=Path, help="write each family's outcome, with its space and its row")
    parser.add_argument("--as-program", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    families = args.families or sorted(families_in(args.checkout))
    pass_for_an_mi355x()
    if args.as_program:
        return call_each(args.checkout, [each for each in families if each in FAMILIES], args.as_program)
    outcomes, voter = {}, Voter("cpu")
    wanted = Wanted(functions=sorted(set(CONFIG_FROM_CALLER.values())))
    with capture_folder(wanted) as capture, closing(EarlyCompiles(capture, None)) as compiles:
        for family, call in captured_calls(capture, families):
            if isinstance(call, str):
                outcomes[family] = Outcome(f"not captured: {call}")
            else:
                outcomes[family] = judge(family, *call, voter, compiles)
            print(f"{family}: {outcomes[family]}", flush=True)
    report(outcomes)
    if args.json:
        args.json.write_text(json.dumps({family: asdict(each) for family, each in outcomes.items()}, indent=1))


if __name__ == "__main__":
    main()
