"""The log of what was served: one line of JSON for each new key in each process. Standard library only."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from autotune.core.devices import Device
from autotune.core.files import is_database, parse_json_object, read_lines
from autotune.errors import InputError, MissError, StoreLockedError, summarise
from autotune.records import Config, Shape
from autotune.serve import memo
from autotune.serve.reading import warn_once
from autotune.serve.settings import serving

NO_WINNER = "this key has no winner"
LOCKED = "the store is locked"
_SECRET_NAME = re.compile(r"(api[-_]?key|[-_]token|secret|password)$", re.IGNORECASE)
_logged: dict[tuple[str, ...], bool] = {}
os.register_at_fork(after_in_child=_logged.clear)


@dataclass(frozen=True)
class LogLine:
    """kind: `kernel`, `function` or `layer`. config: None where the choice was left to Triton or the library.

    why: of a miss. options: those with which `autotune run` would tune it.
    """

    kind: str
    name: str
    key: Shape
    config: Config | None
    why: str
    device: str
    options: Sequence[str] = ()
    command: Sequence[str] = ()
    stores: Sequence[str] = ()
    pid: int = 0


def note_served(
    kind: str, name: str, key: Shape, device: Device, config: Config | None, why: str, options: Sequence[str] = ()
) -> None:
    """With a `why` it is a miss, for which MissError is raised under `strict`."""
    if serving.log and (place := (name, key.key, device.key)) not in _logged:
        memo.remember(_logged, place, True)
        line: dict[str, Any] = {"kind": kind, "name": name, "key": key, "config": config, "hit": not why, "why": why}
        line |= {"device": device.key, "pid": os.getpid(), "time": datetime.now(timezone.utc).isoformat("T", "seconds")}
        if why:
            command = serving.command or without_secrets(sys.orig_argv)
            line |= {"options": options, "command": command, "stores": list(map(str, serving.stores))}
        try:
            append(serving.log, json.dumps(line, default=repr) + "\n")
        except InputError as error:
            warn_once(f"What is served is not logged: {error}")
    if why and serving.strict:
        raise MissError(f"{name} has no winner for {key.key} on {device.key}: {why}")


def why_failed(error: Exception) -> str:
    return LOCKED if isinstance(error, StoreLockedError) else summarise(error).splitlines()[0]


def append(path: str, text: str) -> None:
    """In one write, so that the lines of many processes never mix. It is opened each time, since logs get rotated."""
    try:
        with open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text.encode())
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror}") from error


def opened_log(path: str | os.PathLike[str], stores: Sequence[Path]) -> str:
    """Its absolute path, since a program may change its folder. Raises now what the first line would meet later."""
    absolute = Path(path).expanduser().absolute()
    if is_database(absolute) or absolute.resolve() in map(Path.resolve, stores):
        raise InputError(f"{path} is a store, and can't be the log")
    append(str(absolute), "")
    return str(absolute)


def without_secrets(command: Sequence[str]) -> list[str]:
    """Logs are passed around, so the value of an option such as `--api-key` is left out."""
    words = []
    for before, word in zip(["", *command], command, strict=False):
        name, is_pair, _ = word.partition("=")
        is_value = before.startswith("-") and _SECRET_NAME.search(before)
        words.append("SECRET" if is_value else f"{name}=SECRET" if is_pair and _SECRET_NAME.search(name) else word)
    return words


def read_log(path: Path, warn: Callable[[Sequence[str]], None]) -> Iterator[LogLine]:
    """A line that a full disk or a copy has cut short is left out."""
    damaged, has_any = [], False
    for number, text in read_lines(path):
        try:
            line = text.strip() and _parsed(text, path)
        except (InputError, KeyError, TypeError, ValueError):
            damaged.append(number)
            continue
        if line:
            has_any = True
            yield line
    if damaged and not has_any:
        raise InputError(f"{path} is not a log that `autotune exec --log` wrote")
    warn([f"{len(damaged)} line(s) of {path} can't be read, the first being line {damaged[0]}."] if damaged else [])


def _parsed(text: str, path: Path) -> LogLine:
    found = parse_json_object(text, path, "", "")
    known = {each.name: found[each.name] for each in fields(LogLine) if each.name in found}
    line = replace(LogLine(**known), key=Shape(found["key"]))
    words = (line.kind, line.name, line.why, line.device, *line.options, *line.command, *line.stores)
    scalars = (*line.key.values(), line.pid)
    if not all(isinstance(each, str) for each in words) or any(isinstance(each, list | dict) for each in scalars):
        raise TypeError
    return line
