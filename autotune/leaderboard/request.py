"""What the user says about a submission, and the task that it is for."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.table import Table
from autotune.leaderboard.boards import BOARDS, BOARDS_WITHOUT_A_TASK, board_of, header
from autotune.leaderboard.tables import (
    KNOWN_TABLES,
    numeric_keys,
)
from autotune.spaces.space import is_storable
from autotune.tasks.load import load_file, load_task
from autotune.tasks.task import Task


@dataclass(frozen=True)
class Request:
    """What the user says about a submission with `--task`, `--table`, `--param` and `--describe`."""

    task: str | None = None
    tables: Sequence[str] = ()  # NAME, or NAME=field,field to describe its tuples
    params: Sequence[str] = ()  # NAME=value,value
    describe: Path | None = None  # a .py file that defines `tables`

    @property
    def table_names(self) -> list[str]:
        return [text.partition("=")[0].strip() for text in self.tables]

    def param_values(self) -> dict[str, list[Any]]:
        values: dict[str, list[Any]] = {}
        for text in self.params:
            name, _, listed = (part.strip() for part in text.partition("="))
            words = [word.strip() for word in listed.strip("[]()").split(",") if word.strip()]
            if not name or not words:
                raise InputError(f"--param {text!r} must read NAME=value,value")
            values.setdefault(name, []).extend(map(_value, words))
        return values

    def descriptions(self) -> list[Table]:
        named = (text.partition("=") for text in self.tables if "=" in text)
        inline = [(name.strip(), re.findall(r"\w+", fields)) for name, _, fields in named]
        tables = [Table(name, fields[0] if len(fields) == 1 else fields) for name, fields in inline]
        if self.describe:
            listed = getattr(load_file(self.describe), "tables", None)
            if not isinstance(listed, list | tuple) or not all(isinstance(table, Table) for table in listed):
                raise InputError(f"{self.describe} must define `tables = [autotune.Table(...)]`")
            tables += listed
        return tables


def _value(word: str) -> Any:
    try:
        value = ast.literal_eval(word)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return {"none": None, "null": None, "true": True, "false": False}.get(word.lower(), word)
    return value if is_storable(value) else word


def find_task(document: Document, request: Request) -> Task | None:
    """The task that the user names, else the one that the file's header, tables or words point to."""
    code, described = document.code, request.descriptions()
    marked = [known.task for known in BOARDS if any(mark in code for mark in known.marks)]
    board = header(document, "leaderboard")
    by_header = next((known.task for known in BOARDS if known.name == board), None)
    if request.task:
        task = load_task(request.task)
        if by_header and board_of(task.name) and by_header != task.name:
            raise InputError(f"{document.path} is for {board}, not for task {task.name}")
        if by_header or not board or not board_of(task.name):
            return task
    board = board or next((name for name, mark in BOARDS_WITHOUT_A_TASK.items() if mark in code), None)
    if board and not by_header:
        names = " and ".join(known.name for known in BOARDS)
        raise InputError(f"{document.path} is for {board}, which autotune has no task for; it has tasks for {names}")
    in_file = document.assignments
    keyed = [table for table in [*described, *KNOWN_TABLES] if table.name in in_file and table.key != ()]
    lengths = {len(keys[0]) for name in in_file if (keys := numeric_keys(document, name))}
    guesses = [
        by_header,
        *(table.task for table in keyed),
        *marked,
        *(known.task for known in BOARDS if len(load_task(known.task).dims) in lengths),
        *(table.task for table in KNOWN_TABLES if table.name in in_file),
    ]
    return next((load_task(name) for name in guesses if name), None)


def task_of(document: Document, request: Request) -> Task:
    if (task := find_task(document, request)) is None:
        raise InputError(f"{document.path} does not say which task it is for; give --task")
    return task
