"""What `autotune show --log` prints: a log of `exec`, summed up."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console

from autotune.db.dump import holds_dump
from autotune.db.location import db_option, store_path
from autotune.records import Shape
from autotune.report.layout import table
from autotune.serve.log import LogLine

_MOST_NAMED = 3  # keys, in one row
_MOST_COMMANDS = 10


@dataclass
class _Outcome:
    """The keys of one kernel, function or layer that fared alike."""

    keys: dict[Shape, None] = field(default_factory=dict)
    processes: set[int] = field(default_factory=set)


class LogSummary:
    """It keeps each distinct key once, however many processes have met it."""

    def __init__(self, path: Path, lines: Iterable[LogLine]) -> None:
        self._path, outcomes = path, dict[tuple[str, str], _Outcome]()
        self._wanted: dict[tuple[tuple[str, ...], ...], dict[tuple[str, ...], None]] = {}  # by store and command
        for line in lines:
            outcome = outcomes.setdefault((line.name, line.why), _Outcome())
            outcome.keys[line.key] = None
            outcome.processes.add(line.pid)
            if line.why:
                place = tuple(line.stores[:1]), () if line.kind == "layer" else tuple(line.command) or ("COMMAND",)
                self._wanted.setdefault(place, {})[tuple(line.options)] = None
        self._outcomes = dict(sorted(outcomes.items(), key=lambda pair: (not pair[0][1], -len(pair[1].keys), pair[0])))

    @property
    def commands(self) -> list[str]:
        """Those that would tune the misses."""
        found = []
        for (stores, command), options in self._wanted.items():
            words = [word for each in map(Path, stores) if each != store_path() for word in db_option(each)]
            if command:
                words += ["--widen"] * any("--widen" in each for each in options)
                words += [word for each in options for word in each if word != "--widen"]
            words += ["--", *command] if command else ["--from", str(self._path)]
            found.append(shlex.join(["autotune", "run", *words]))
        return list(dict.fromkeys(found))

    def data(self) -> dict[str, Any]:
        rows = [
            {"name": name, "hit": not why, "why": why, "keys": list(found.keys), "processes": len(found.processes)}
            for (name, why), found in self._outcomes.items()
        ]
        return {"served": rows, "commands": self.commands}

    def print(self, screen: Console) -> None:
        if not self._outcomes:
            screen.print(f"{self._path} is empty: no autotuned kernel, hooked lookup or tuned kernel has met a key.")
            return
        rows = (
            (name, f"miss: {why}" if why else "hit", len(found.keys), len(found.processes), _some(found.keys))
            for (name, why), found in self._outcomes.items()
        )
        screen.print(table(("kernel or function", "outcome", "keys", "processes", "such as"), rows))
        missed, hit = (
            sum(len(o.keys) for (_, why), o in self._outcomes.items() if bool(why) == each) for each in (1, 0)
        )
        screen.print(f"{missed} key(s) missed, and {hit} hit." + " To tune the misses:" * bool(missed))
        for command in self.commands[:_MOST_COMMANDS]:
            screen.print(f"  {command}")
        if len(self.commands) > _MOST_COMMANDS:
            screen.print(f"  and {len(self.commands) - _MOST_COMMANDS} more, which --json gives")
        if any(holds_dump(Path(each)) for stores, _ in self._wanted for each in stores):
            screen.print("Then write the dump anew, with `autotune db dump --winners`.")


def _some(keys: Iterable[Shape]) -> str:
    """The first whole, and of the next few what differs from it."""
    first, *others = keys
    apart = (
        Shape({d: v for d, v in key.items() if repr(first.get(d)) != repr(v)}) for key in others[: _MOST_NAMED - 1]
    )
    return "; ".join([first.key, *(each.key for each in apart), *["…"] * (len(others) >= _MOST_NAMED)])
