"""A library's Python file, whose autotuned kernels get shortlists by insertions alone. It is never executed."""

import ast
import io
import re
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.core.files import parse_python, read_bytes, split_lines
from autotune.errors import InputError
from autotune.launches.shortlist import BEST, DECORATOR, SOURCE, TABLE, WRONG
from autotune.records import Config
from autotune.tasks.definitions import functions_under

Tables = Mapping[str, Mapping[str, Mapping[str, Sequence[Config]]]]  # by kernel, then device, then BEST or WRONG
_BEGIN = "# Begin shortlists: `autotune export --into` writes all up to the end mark, and each use of it below."
_END = "# End shortlists."
_BLOCK = re.compile(r"(?<![^\r\n])# Begin shortlists:(.*?[\r\n])# End shortlists\.[ \t]*(?:\r\n?|\n){0,3}", re.DOTALL)
_Change = tuple[int, int, str]  # the text that replaces a span


@dataclass(frozen=True)
class AutotunerSite:
    """Where an autotuner is put around a function: a decorator, or a call such as `triton.autotune(...)(kernel)`."""

    function: str  # its `__qualname__`
    node: ast.expr
    is_decorator: bool = True
    obstacle: str = ""


class LibraryFile:
    """text: as it is on disk. plain: without what an earlier export added, whose configs are in `tables`."""

    def __init__(self, path: Path) -> None:
        self.path, self.data = path, read_bytes(path)
        try:
            self._encoding, _ = tokenize.detect_encoding(io.BytesIO(self.data).readline)
            self.text = self.data.decode(self._encoding)
        except (SyntaxError, UnicodeError, LookupError) as error:
            raise InputError(f"{path} is not in the encoding that Python would read it in: {error}") from error
        self.plain, self.tables = _without_ours(self.text, path)
        self.tree = parse_python(self.plain, path)

    @cached_property
    def functions(self) -> dict[str, list[ast.FunctionDef]]:
        found: dict[str, list[ast.FunctionDef]] = {}
        for name, function in functions_under(self.tree):
            found.setdefault(name, []).append(function)
        return found

    @cached_property
    def _imported(self) -> dict[str, str]:
        """What each name stands for, such as `triton.autotune`."""
        names: dict[str, str] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
                names |= {each.asname or each.name: module + each.name for each in node.names}
        return names

    def _called(self, node: ast.expr) -> str:
        first, dot, rest = ast.unparse(node.func if isinstance(node, ast.Call) else node).partition(".")
        return self._imported.get(first, first) + dot + rest

    def _is_autotuner(self, node: ast.expr) -> bool:
        """By its name, since libraries have their own, such as `fla_cache_autotune`."""
        return isinstance(node, ast.Call) and "autotune" in self._called(node).rpartition(".")[2].lower()

    @cached_property
    def sites(self) -> list[AutotunerSite]:
        return sorted(self._sites(), key=lambda site: site.node.lineno)

    def _sites(self) -> Iterator[AutotunerSite]:
        for name, functions in self.functions.items():
            for decorator in (each for function in functions for each in function.decorator_list):
                if self._is_autotuner(decorator):
                    yield self._site(name, decorator, decorator)
        for node in ast.walk(self.tree):
            match node:
                case ast.Call(func=tuner, args=[inner]) if self._is_autotuner(tuner):
                    while isinstance(inner, ast.Call) and inner.args:  # heuristics, or `triton.jit(function)`
                        inner = inner.args[0]
                    given = ast.unparse(inner).removesuffix(".fn")
                    names = [name for name in self.functions if given in (name, name.rpartition(".")[2])]
                    yield self._site(names[0] if len(names) == 1 else given, node, tuner)

    def _site(self, name: str, node: ast.expr, tuner: ast.expr) -> AutotunerSite:
        obstacle = ""
        if self._called(tuner).startswith("autotune."):
            obstacle = "it has autotune's own decorator, which reads the store"
        elif name not in self.functions:
            obstacle = "its autotuner is given a function that this file does not define by that name"
        elif len(self.functions[name]) > 1:
            obstacle = "the file defines it more than once, and which one ran is not known"
        return AutotunerSite(name, node, node is tuner, obstacle)

    def sites_of(self, name: str) -> list[AutotunerSite]:
        """Of a function that is known to be autotuned. Any decorator beside `jit` may do that, under whatever name."""
        named = [site for site in self.sites if site.function == name]
        decorators = self.functions[name][-1].decorator_list if name in self.functions else []
        hidden = [each for each in decorators if not self._called(each).endswith(("jit", "heuristics"))]
        return named or [self._site(name, each, each) for each in hidden[:1]]

    def with_tables(self, tables: Tables) -> bytes:
        """The file with these in place of its `tables`. A formatter's changes to what is still right are kept."""
        sites = [site for name in tables for site in self.sites_of(name) if not site.obstacle]
        tables = {name: tables[name] for name in sorted({site.function for site in sites})}
        if sites and re.search(rf"\b({DECORATOR}|{TABLE})\b", self.plain):
            raise InputError(f"{self.path} has a {DECORATOR} or {TABLE} of its own, so it is left as it is")
        if (text := _changed(self.plain, self._insertions(sites, tables) if sites else [])) == self.text:
            return self.data
        if _without_ours(text, self.path) != (self.plain, tables) or self.text.encode(self._encoding) != self.data:
            raise InputError(f"{self.path} did not read back as it was written, so it is left as it is")
        is_same = tables == self.tables and len({ast.dump(parse_python(t, self.path)) for t in (text, self.text)}) == 1
        return self.data if is_same else text.encode(self._encoding)

    def decoded(self, data: bytes) -> str:
        return data.decode(self._encoding)

    def _insertions(self, sites: Sequence[AutotunerSite], tables: Tables) -> Iterator[_Change]:
        lines = _Lines(self.plain)
        first = min(site.node.lineno for site in sites)
        statement = next(each for each in self.tree.body if (each.end_lineno or 0) >= first)
        decorators = getattr(statement, "decorator_list", None)
        number = lines.of_decorator(decorators[0]) if decorators else statement.lineno
        before = max((each.end_lineno or 0 for each in self.tree.body if each.lineno < statement.lineno), default=None)
        while before and number - 1 > before and lines[number - 1].startswith("#"):  # comments stay with their code
            number -= 1
        block = "\n".join([_BEGIN, *_table_lines(tables), "", "", SOURCE, "", _END, "", "", ""])
        if re.search(r"^\t", self.plain, re.MULTILINE) and not re.search(r"^  +\w", self.plain, re.MULTILINE):
            block = re.sub(r"(?m)^(?:    )+", lambda indent: "\t" * (len(indent[0]) // 4), block)
        yield lines.start(number), lines.start(number), block.replace("\n", lines.ending(number))
        for site in sites:
            if site.is_decorator:
                at = lines.start(number := lines.of_decorator(site.node))
                yield at, at, f"{lines[number].partition('@')[0]}@{DECORATOR}{lines.ending(number)}"
            else:
                start, end = lines.span(site.node)
                yield from [(start, start, f"{DECORATOR}("), (end, end, ")")]


class _Lines:
    """Places in a text, from those in its syntax tree."""

    def __init__(self, text: str) -> None:
        self._lines = ["", *split_lines(text)]

    def __getitem__(self, number: int) -> str:
        return self._lines[number]

    def start(self, number: int) -> int:
        return sum(map(len, self._lines[:number]))

    def ending(self, number: int) -> str:
        """The last line may have none."""
        ends = (line[len(line.rstrip("\r\n")) :] for line in self._lines[number::-1])
        return next(filter(None, ends), "\n")

    def span(self, node: ast.expr) -> tuple[int, int]:
        """The tree's columns count bytes of UTF-8."""
        ends = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset)
        start, end = (self.start(line) + len(self[line].encode()[:column].decode()) for line, column in ends)
        return start, end

    def of_decorator(self, node: ast.expr) -> int:
        return next(number for number in range(node.lineno, 0, -1) if self[number].lstrip().startswith("@"))


def _changed(text: str, changes: Iterable[_Change]) -> str:
    """Insertions at one place keep their order."""
    for start, end, new in sorted(changes, key=lambda change: change[0])[::-1]:
        text = text[:start] + new + text[end:]
    return text


def _table_lines(tables: Tables) -> Iterator[str]:
    yield f"{TABLE} = {{  # by kernel, then by GPU: its architecture and its number of SMs or compute units"
    for name, devices in tables.items():
        yield f"    {name!a}: {{"
        for device in sorted(devices):
            yield f"        {device!a}: {{"
            for kind, rows in devices[device].items():
                yield from [
                    f"            {kind!a}: [",
                    *(f"                {row!a}," for row in rows),
                    "            ],",
                ]
            yield "        },"
        yield "    },"
    yield "}"


def _without_ours(text: str, path: Path) -> tuple[str, Tables]:
    if not (block := _BLOCK.search(text)):
        return text, {}
    try:
        assignment, _ = parse_python(f"#{block[1]}", path).body
        tables = ast.literal_eval(assignment.value)  # type: ignore[attr-defined]
        if not all(_is_entry(entry) for devices in tables.values() for entry in devices.values()):
            raise ValueError
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path}: the code between `# Begin shortlists` and `{_END}` has been edited, and is left as it is. "
            f"Undo that, or remove it and each @{DECORATOR}"
        ) from error
    lines, changes = _Lines(text), [(block.start(), block.end(), "")]
    for node in ast.walk(parse_python(text, path)):
        match node:
            case ast.Call(func=ast.Name(id=name), args=[inner]) if name == DECORATOR:
                (start, end), (inner_start, inner_end) = lines.span(node), lines.span(inner)
                changes += [(start, inner_start, ""), (inner_end, end, "")]
            case ast.FunctionDef(decorator_list=decorators):
                ours = (each.lineno for each in decorators if isinstance(each, ast.Name) and each.id == DECORATOR)
                changes += [(lines.start(number), lines.start(number + 1), "") for number in ours]
    return _changed(text, changes), tables


def _is_entry(entry: Any) -> bool:
    is_rows = (isinstance(rows, list) and all(isinstance(row, dict) for row in rows) for rows in entry.values())
    return BEST in entry and entry.keys() <= {BEST, WRONG} and all(is_rows)
