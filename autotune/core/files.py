"""Reading users' text, JSON, Python and CSV files within the limits of docs/formats.md, and writing atomically."""

import ast
import csv
import gzip
import io
import itertools
import json
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune.errors import InputError

MOST_BYTES = 16_000_000
MOST_PYTHON_BYTES = 2_000_000  # its syntax tree can take 900 times as much
MOST_LINES = 1_000_000
MOST_LINE_LENGTH = 100_000  # of a table's row
MOST_NESTING = 200  # so that a walk of three calls a level stays within Python's recursion limit
MOST_DIGITS = 1000
_TOO_LARGE = 10**MOST_DIGITS
_BRACKETS = {"[": 1, "{": 1, "]": -1, "}": -1}
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*|```.*", re.DOTALL)  # not a spreadsheet's error, such as #REF!
_SPREADSHEET_NUMBER = re.compile(r"[0-9]{1,15}[.,]00?|[0-9](?:[.,][0-9]{1,15})?[eE]\+?0?[0-9]")


class LimitError(InputError):
    """A file is past a limit, whatever kind of file it is."""

    def __init__(self, where: object, what: str) -> None:
        super().__init__(f"{where} is past a limit: {what}")

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


@contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_bytes(path: Path, most: int = MOST_BYTES, gzipped: bool = False) -> bytes:
    with _naming_errors(path), (gzip.open if gzipped else open)(path, "rb") as file:
        data = file.read(most + 1)
    if len(data) > most:
        raise LimitError(path, f"it holds more than {most // 10**6} MB")
    return data


def read_text(path: Path, encoding: str = "utf-8-sig", gzipped: bool = False) -> str:
    """A file's text, with its line ends as they are."""
    with _naming_errors(path):
        text = read_bytes(path, gzipped=gzipped).decode(encoding)
    if max(text.count("\n"), text.count("\r")) > MOST_LINES:
        raise LimitError(path, f"it has more than {MOST_LINES:,} lines")
    return text


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines of a file of any size, one at a time. Each may be as long as a whole file of another kind."""
    with _naming_errors(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_BYTES + 1), ""), 1):
            if len(line) > MOST_BYTES:
                raise LimitError(path, f"line {number} holds more than {MOST_BYTES // 10**6} MB")
            yield number, line


def _too_deep(where: object) -> LimitError:
    return LimitError(where, f"it is nested more than {MOST_NESTING} levels deep")


def _json_depth(text: str) -> int:
    """How deeply valid JSON is nested. Counting its brackets is several times faster than walking its values."""
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    return max(itertools.accumulate(filter(None, map(_BRACKETS.get, outside_strings))), default=0)


def parse_json(text: str, where: object) -> Any:
    """Parse JSON within the limit on nesting. Raises json's own ValueError for text that is not JSON."""
    try:
        data = json.loads(text)
    except RecursionError:
        raise _too_deep(where) from None
    if text.count("[") + text.count("{") > MOST_NESTING and _json_depth(text) > MOST_NESTING:
        raise _too_deep(where)
    return data


def parse_json_object(text: str, where: object, if_not_json: str, if_no_object: str) -> dict[str, Any]:
    """The last two say, after `where`, what is wrong with a text that is not one."""
    try:
        found = parse_json(text, where)
    except LimitError:
        raise
    except ValueError as error:
        raise InputError(f"{where} {if_not_json}: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{where} {if_no_object}")
    return found


def parse_python(source: str, where: object) -> ast.Module:
    if len(source) > MOST_PYTHON_BYTES:
        raise LimitError(where, f"it holds more than {MOST_PYTHON_BYTES // 10**6} MB of Python")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (RecursionError, MemoryError):  # the second is how the parser says that its stack is full
        raise _too_deep(where) from None
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise InputError(f"{where}{line}: not valid Python: {error.args[0]}") from error
    level: list[ast.AST] = [tree]
    for _ in range(MOST_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        for node in level:
            if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value >= _TOO_LARGE:
                raise LimitError(where, f"line {node.lineno} has a number of more than {MOST_DIGITS:,} digits")
    if level:
        raise _too_deep(where)
    return tree


def first_bytes(path: Path) -> bytes:
    """Enough to tell a file's kind. Empty for a pipe, which can be read only once, and for what can't be read."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(1024)
    except OSError:
        return b""


def is_database(path: Path) -> bool:
    return first_bytes(path).startswith(b"SQLite format 3\0")


def write_atomically(path: Path, content: str | bytes) -> None:
    from autotune.core.cleanup import removing, signals_held  # a lookup need not load it

    data = content.encode() if isinstance(content, str) else content
    target = path.resolve()  # a link keeps pointing at its file
    scratch = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(data)
            return
        if is_database(target):
            raise InputError(f"{path} is a database, and is not overwritten")
        with signals_held(), removing(scratch):
            with scratch.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror}") from error


def numbered_rows(text: str, where: object = "the file") -> Iterator[tuple[int, list[str]]]:
    """The number and cells of each line of a CSV, without blank lines, comments and empty cells at the end."""
    lines = [(number, line) for number, line in enumerate(split_lines(text), 1) if not COMMENT.match(line.lstrip())]
    delimiter = delimiter_of([line for _, line in lines])
    if long := next((number for number, line in lines if len(line) > MOST_LINE_LENGTH), None):
        raise LimitError(where, f"line {long} has more than {MOST_LINE_LENGTH:,} characters")
    for number, line in lines:
        if "\0" in line:
            raise InputError(f"{where} is not text: line {number} holds a zero byte")
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def split_lines(text: str) -> list[str]:
    """Lines with their ends. Unlike `str.splitlines`, it counts lines as an editor does."""
    return io.StringIO(text, newline="").readlines()


def delimiter_of(lines: Sequence[str]) -> str:
    return max(";\t|,", key=lambda mark: sum(mark in line for line in lines))


def as_digits(cell: str) -> str:
    """64 for 64.0 and 6.4E+01, as spreadsheets write it. Anything else is kept: 2.000 may be two thousand."""
    if _SPREADSHEET_NUMBER.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        return str(int(number))
    return cell
