"""`export --into` a library: which stored kernels its files hold, and what becomes of each."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.core.devices import Device
from autotune.core.files import read_bytes
from autotune.db.rows import read_every_winner, select
from autotune.errors import InputError
from autotune.formats.library_file import LibraryFile
from autotune.formats.shortlists import NEAR, KernelShortlist, NoShortlistError, shortlist_of
from autotune.launches.shortlist import BEST, WRONG
from autotune.records import Origin, Winner
from autotune.serve.evidence import LaunchEvidence
from autotune.tasks.definitions import defines, inner_kernel
from autotune.tasks.triton_kernel import PLAIN, VARIANT, family_of

if TYPE_CHECKING:
    from autotune.db.store import Store


@dataclass(frozen=True)
class LibraryEdit:
    """One file's new bytes, a line for each kernel that the store knows or that can't be edited, and the others."""

    file: LibraryFile
    data: bytes
    notes: Sequence[str]
    untuned: Sequence[str]


class LibraryExport:
    """The store's captured kernels are matched to functions by their text, so that a moved copy has them too."""

    def __init__(self, store: "Store", device: Device, timing: str | None) -> None:
        self._store, self._device, self._timing = store, device, timing
        self._winners: dict[str, list[Winner]] = {}  # by the function's bare name
        for (task,) in select(store.path, "SELECT DISTINCT task FROM winners WHERE variant = ?", VARIANT):
            if "." in task and PLAIN not in task:
                found = (w for w in read_every_winner(store.path, task) if w.series.origin == Origin.MEASURED)
                self._winners.setdefault(family_of(task).rpartition(".")[2], []).extend(found)

    def files_in(self, folder: Path, warn: Callable[[str], None]) -> Iterator[LibraryFile]:
        """Those that may hold an autotuned kernel. Hidden folders, such as `.venv`, are passed over."""
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for path in (Path(parent, name) for name in sorted(names) if name.endswith(".py")):
                try:
                    text = read_bytes(path).decode(errors="replace") if path.is_file() else ""
                    if "autotune" in text or self._winners.keys() & set(re.findall(r"def\s+(\w+)", text)):
                        yield LibraryFile(path)
                except InputError as error:
                    warn(f"{error}. It is left alone.")

    def edits(self, files: Sequence[LibraryFile]) -> list[LibraryEdit]:
        # Libraries repeat a kernel's text for other backends. Winners go to the copy whose path is most alike.
        matches = {(file, name): self._matching(file, name) for file in files for name in file.functions}
        closest: dict[str, int] = {}
        for (file, _), winners in matches.items():
            for winner in winners:
                closest[winner.series.task] = max(closest.get(winner.series.task, 0), _likeness(file, winner))
        for (file, name), winners in matches.items():
            most = max((_likeness(file, winner) for winner in winners), default=0)
            tasks = {winner.series.task for winner in winners if _likeness(file, winner) == most}
            matches[file, name] = [w for w in winners if w.series.task in tasks and closest[w.series.task] == most]
        return [self._edit(file, {name: matches[file, name] for name in file.functions}) for file in files]

    def _namesakes(self, name: str) -> list[Winner]:
        ending = "." + name.replace(".<locals>", "")
        found = self._winners.get(name.rpartition(".")[2], [])
        return [winner for winner in found if family_of(winner.series.task).endswith(ending)]

    def _matching(self, file: LibraryFile, name: str) -> list[Winner]:
        return [
            winner
            for winner in self._namesakes(name)
            if _has_text(winner, name) and defines(file.plain, LaunchEvidence.of(winner).definitions)
        ]

    def _edit(self, file: LibraryFile, matches: dict[str, list[Winner]]) -> LibraryEdit:
        tables = {name: dict(devices) for name, devices in file.tables.items()}
        notes, untuned, key = [], [], self._device.key
        for name in dict.fromkeys([*(site.function for site in file.sites), *filter(matches.get, matches)]):
            found = [w for w in matches.get(name, ()) if w.series.device == key]
            found = [w for w in found if self._timing in (None, w.series.timing)]
            sites, is_written = file.sites_of(name), key in tables.get(name, {})
            why = next((site.obstacle for site in sites if site.obstacle), "")
            why = why or ("" if sites else "its autotuner is not made in this file")
            why = why or ("" if found else self._why_no_winner(file, name, matches.get(name, [])))
            if why or (is_written and not found):
                stays = " Its earlier shortlist stays." * (is_written and not any(site.obstacle for site in sites))
                notes.append(f"{name} is left alone: {why or 'the store has no winner of it'}.{stays}")
            elif not found:
                untuned.append(name)
            else:
                tables.setdefault(name, {}).pop(key, None)
                try:
                    shortlist = shortlist_of(self._store, found)
                except NoShortlistError as reason:
                    notes.append(f"{name} keeps its whole list: {reason}.")
                    continue
                tables[name][key] = {BEST: shortlist.best} | ({WRONG: shortlist.wrong} if shortlist.wrong else {})
                notes.append(f"{name}: {_summary(shortlist)}")
        return LibraryEdit(file, file.with_tables({name: t for name, t in tables.items() if t}), notes, untuned)

    def _why_no_winner(self, file: LibraryFile, name: str, matching: Sequence[Winner]) -> str:
        """Empty if the store knows nothing of it."""
        if timings := sorted({w.series.timing for w in matching if w.series.device == self._device.key}):
            return f"it was tuned only with --timing {' and '.join(timings)}"
        if devices := sorted({winner.series.device for winner in matching}):
            return f"it was tuned only for --device {' and '.join(devices)}"
        if same := self._matching(file, name):
            return f"its text was tuned as {same[0].series.task}, whose winners go to that file"
        module = f".{_module_of(file.path)}.{name.replace('.<locals>', '')}"
        own = [w for w in self._namesakes(name) if f".{family_of(w.series.task)}".endswith(module)]
        if any(_has_text(winner, name) for winner in own):
            return "its code has changed since it was tuned; repeat `autotune run`"
        return "its winners were stored without a digest of its text; repeat `autotune run`" if own else ""


def _module_of(path: Path) -> str:
    """With its package's name, since `chunk` alone is the name of dozens."""
    path = path.resolve().with_suffix("")
    path = path.parent if path.name == "__init__" else path
    return f"{path.parent.name}.{path.name}" if (path.parent / "__init__.py").exists() else path.name


def _has_text(winner: Winner, name: str) -> bool:
    return bool(LaunchEvidence.of(winner).definitions.keys() & {name, inner_kernel(name)})


def _likeness(file: LibraryFile, winner: Winner) -> int:
    """How many parts the ends of their paths share."""
    paths = (reversed(os.path.realpath(each).split(os.sep)) for each in (file.path, LaunchEvidence.of(winner).file))
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*paths, strict=False))))


def _summary(shortlist: KernelShortlist) -> str:
    near = sum(cost <= NEAR for cost in shortlist.costs)
    parts = [
        f"{shortlist.listed} configs -> {len(shortlist.best)}",
        f"{near} of {shortlist.keys} key(s) within {NEAR - 1:.0%}",
        f"at worst {max(shortlist.costs) - 1:.1%} over a winner",
        *shortlist.remarks,
        *([f"{len(shortlist.wrong)} wrong config(s) barred"] if shortlist.wrong else []),
    ]
    return "; ".join(parts) + "."
