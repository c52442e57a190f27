"""What the user says about a submission, and the task that it is for."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.table import Table
from autotune.leaderboard.boards import BOARDS, Board, board_of, header
from autotune.leaderboard.problem_folder import ProblemFolder, remember_folder, remembered_folder
from autotune.leaderboard.problem_task import task_of_problem
from autotune.leaderboard.tables import (
    KNOWN_TABLES,
)
from autotune.spaces.space import is_storable
from autotune.tasks.load import BUILT_IN, TASK_YML, is_problem_folder, load_file, load_task
from autotune.tasks.task import Task

_TASKS = f"{', '.join(BUILT_IN)} or the problem's folder, which holds its {TASK_YML}"
_NAMING: dict[type, str] = {ast.FunctionDef: "name", ast.arg: "arg", ast.Name: "id", ast.Attribute: "attr"}


@dataclass(frozen=True)
class Request:
    """What the user says about a submission with `--task`, `--table`, `--param` and `--describe`."""

    task: str | None = None
    tables: Sequence[str] = ()  # NAME, or NAME=field,field to describe its tuples
    params: Sequence[str] = ()  # NAME=value,value
    describe: Path | None = None  # a .py file that defines `tables`
    # By submission, as first read. Workers get them from here, and so never look for the folder.
    problems: dict[Path, ProblemFolder] = field(default_factory=dict, compare=False, repr=False)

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
    """The task that the user names or has named for it, else the one that its header, tables or words point to."""
    if document.path not in request.problems:
        if not (folder := _folder_for(document, request)):
            return _task_without_folder(document, request)
        request.problems[document.path] = problem = ProblemFolder.read(folder)
        board = header(document, "leaderboard")
        if board and problem.is_listed and board != problem.name:
            raise InputError(f"{document.path} is for {board}, but {problem.path} is the problem of {problem.name}")
        for key in (problem.name, board or problem.name, *_keys_of(document)) if request.task else ():
            remember_folder(key, problem.path)
    return task_of_problem(request.problems[document.path])


def task_of(document: Document, request: Request) -> Task:
    if (task := find_task(document, request)) is None:
        raise InputError(no_task_text(document))
    return task


def no_task_text(document: Document) -> str:
    return f"{document.path} does not say which task it is for; give --task {_TASKS}"


def _keys_of(document: Document) -> list[str]:
    """One that copies with other configs share, such as a suggestion; and one that outlasts an edit."""
    functions = (node for node in ast.walk(document.tree) if isinstance(node, ast.FunctionDef))
    nodes = (node for function in functions for node in ast.walk(function))
    names = {str(getattr(node, part)) for node in nodes if (part := _NAMING.get(type(node))) and not _is_read(node)}
    return [f"of code {sorted(names)}", f"of file {document.path.resolve()}"]


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)


def _folder_for(document: Document, request: Request) -> Path | None:
    if request.task:
        if request.task in BUILT_IN or request.task.endswith(".py"):
            for key in _keys_of(document):
                remember_folder(key, None)
            return None
        return Path(request.task) if is_problem_folder(request.task) else _still_there(remembered_folder(request.task))
    of_file = next(filter(None, map(remembered_folder, _keys_of(document))), None)
    if not (board := header(document, "leaderboard")):
        return _still_there(of_file)
    folder, is_built_in = remembered_folder(board), any(known.name == board for known in BOARDS)
    return None if is_built_in and folder != of_file else _still_there(folder)


def _still_there(folder: Path | None) -> Path | None:
    if folder and not is_problem_folder(folder):
        raise InputError(f"{folder}, which you gave for this problem, has no {TASK_YML} any more; give --task FOLDER")
    return folder


def _task_without_folder(document: Document, request: Request) -> Task | None:
    board = header(document, "leaderboard")
    by_header = next((known.task for known in BOARDS if known.name == board), None)
    if request.task:
        task = load_task(request.task)
        if by_header and board_of(task.name) and by_header != task.name:
            raise InputError(f"{document.path} is for {board}, not for task {task.name}")
        if by_header or not board or not board_of(task.name):
            return task
    if board and not by_header:
        names = " and ".join(known.name for known in BOARDS)
        raise InputError(
            f"{document.path} is for {board}, which autotune has no task for; it has tasks for {names}. "
            f"Give the problem's folder, which holds its {TASK_YML}, with --task FOLDER"
        )
    in_file = document.assignments
    possible = [known for known in BOARDS if _may_be_for(document, known)]
    known_tables = [table for table in KNOWN_TABLES if any(table.task == known.task for known in possible)]
    guesses = [
        by_header,
        *(
            table.task
            for table in (*request.descriptions(), *known_tables)
            if table.name in in_file and table.key != ()
        ),
        # MLA's files speak of MXFP4 too.
        *(known.task for known in reversed(possible) if any(mark in document.code for mark in known.marks)),
    ]
    return next((load_task(name) for name in guesses if name), None)


def _may_be_for(document: Document, board: Board) -> bool:
    """Not if it unpacks or indexes its argument in a way that the board's input would not allow."""
    assert board.blank_inputs
    count = len(board.blank_inputs(*board.awkward_shapes[0]))
    functions = (node for node in ast.walk(document.tree) if isinstance(node, ast.FunctionDef) and node.args.args)
    for function in (each for each in functions if each.name == "custom_kernel"):
        for node in ast.walk(function):
            match node:
                case ast.Assign([ast.Tuple(parts) | ast.List(parts)], ast.Name(name)):
                    fits = len(parts) == count or any(isinstance(part, ast.Starred) for part in parts)
                case ast.Subscript(ast.Name(name), ast.Constant(int(index))):
                    fits = index < count
                case _:
                    continue
            if name == function.args.args[0].arg and not fits:
                return False
    return "topk_ids" not in document.code  # MoE's files use the same formats and kernels
