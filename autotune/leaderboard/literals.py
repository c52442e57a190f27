"""Tells a submission's configs from its code, without executing it. Standard library only, since lookups use it.

Configs are literals. Results are stored under a *source* such as `3fa9c2…+CONFIGS+@4-9.12`: a hash of the code, then
the module-level names and the numbered literals that were left out of the hash because they are tuned. So a file
whose configs were edited still matches its results, and one file may match several sources.
"""

import ast
import builtins
import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.formats.document import Document, assignments_in
from autotune.leaderboard.additions import ADDED_TABLE, ROW_IN_USE, has_additions, own_tree
from autotune.leaderboard.problem_folder import ProblemFolder, remembered_folder
from autotune.records import Winner
from autotune.tasks.fingerprint import Fingerprint, canonical, imports_in

Span = tuple[int, int, int, int]  # first line and column, last line and column

ASSEMBLY_KERNEL = re.compile(r"_ZN5aiter\d+f4gemm_bf16_per1x32Fp4_BpreShuffle_(\d+x\d+)E")
_NAMES_A_WORD = re.compile(r"cache_?mod|^cm$|kernel_?name", re.IGNORECASE)
_PASSING_ON = ("min", "int", "constexpr")  # functions whose result may be their argument
_LIBRARIES = ("torch", "tl", "triton", "math", "F", "os", "sys", "time", "json", "np")
_ABOUT_TENSORS = re.compile(
    r"view|reshape|permute|transpose|stride|size|(un)?squeeze|expand|repeat.*|narrow|flatten|sum|softmax|a?max|new_.*"
)
VARIANT_PREFIX = "submission:"
TUNED, SUBMITTED = "@", "~"  # the literals that were seen to be parameters, or all that may be


@dataclass(frozen=True)
class Literal:
    """A number, string, boolean or None in a file's code that is assigned, passed or returned as it is.

    name: that of the nearest variable, argument or dict key. label: its key in a config; the name, numbered if shared.
    owner: the module-level name whose assignment holds it.
    in_lookup: it is a value of a dict whose keys are numbers or tuples, or the default of a `get`.
    row: the place of the dict, tuple or call that holds it.
    is_listed: it is in one of a list of `triton.Config`s.
    is_overridden: it is the default of an argument that every call in the file gives.
    number: its place among the file's literals. None for a module constant, which its name identifies.
    """

    name: str
    value: Any
    span: Span
    owner: str | None
    in_lookup: bool
    row: Span
    is_listed: bool = False
    is_overridden: bool = False
    number: int | None = None
    label: str = ""

    @property
    def line(self) -> int:
        return self.span[0]

    @property
    def is_usual(self) -> bool:
        """Whether it is of a type that is tuned without `--param`."""
        if isinstance(self.value, str | None):
            is_word = self.value == ".cg" or ASSEMBLY_KERNEL.fullmatch(self.value or "")
            return bool(is_word or _NAMES_A_WORD.search(self.name))
        return type(self.value) is int and self.value >= 0


def span_of(node: Any) -> Span:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def replace_nodes(tree: ast.Module, new: Mapping[Span, ast.expr]) -> None:
    def replaced(node: Any) -> Any:
        return (
            ast.copy_location(new[span], node)
            if isinstance(node, ast.expr) and (span := span_of(node)) in new
            else node
        )

    for parent in list(ast.walk(tree)) if new else ():
        if not isinstance(
            parent, ast.JoinedStr | ast.FormattedValue
        ):  # before Python 3.12, their parts' places are off
            for field, child in ast.iter_fields(parent):
                setattr(parent, field, [*map(replaced, child)] if isinstance(child, list) else replaced(child))


def literals_in(tree: ast.Module, tables: Collection[str] = (), taken: Collection[str] = ()) -> list[Literal]:
    """The literals outside these tables and Triton's kernels, in the order written. No label is one of `taken`."""
    assigned = list(assignments_in(tree))
    owners, times = {statement: name for name, statement in assigned}, Counter(name for name, _ in assigned)
    namer, found, constants = _Namer(tree), [], set()
    for statement in tree.body:
        owner = owners.get(statement)
        for node in _scalars_in(statement) if owner not in tables else ():
            if named := namer.name_of(node):
                place = (namer.row_of(node), namer.is_listed(node), namer.is_overridden(node, named[0]))
                found.append(Literal(named[0], ast.literal_eval(node), span_of(node), owner, named[1], *place))
                if owner and times[owner] == 1 and namer.parents[node] is statement:
                    constants.add(span_of(node))
    found.sort(key=lambda literal: literal.span)
    uses, so_far = Counter([*(literal.name for literal in found), *tables, *taken]), Counter[str]()
    literals = []
    for literal in found:
        if literal.span in constants:
            literals.append(replace(literal, label=literal.name + "#0" * (literal.name in taken)))
        else:
            so_far[literal.name] += 1
            label = literal.name if uses[literal.name] == 1 else f"{literal.name}#{so_far[literal.name]}"
            literals.append(replace(literal, number=so_far.total(), label=label))
    return literals


def _scalars_in(statement: ast.stmt) -> Iterator[ast.expr]:
    waiting: list[ast.AST] = [statement]
    while waiting:
        match node := waiting.pop():
            case ast.Constant(value=int() | float() | str() | None):
                yield node
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
                yield node
            case ast.FunctionDef(decorator_list=decorators) if any(_last_name(each) == "jit" for each in decorators):
                waiting += decorators  # Triton compiles the rest from its text
            case ast.JoinedStr():
                pass
            case _:
                waiting += ast.iter_child_nodes(node)


def _last_name(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(name))) if name.isidentifier():
            return name
        case ast.Subscript(value=inner) | ast.Call(func=inner):
            return _last_name(inner)
    return "value"


class _Namer:
    """Names a literal after the variable, argument or dict key that it is given to."""

    def __init__(self, tree: ast.Module) -> None:
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        # A row's parts take the names that rows of its length are unpacked into, if the file has only one such list.
        self._unpacked: dict[int, set[tuple[str, ...]]] = {}
        for node in self.parents:
            match node:
                case ast.Assign(targets=[ast.Tuple(elts=names)], value=source) if len(names) > 2:
                    if not isinstance(source, ast.Tuple | ast.Attribute) and _last_name(source) != "data":
                        self._unpacked.setdefault(len(names), set()).add(tuple(map(_last_name, names)))

    def row_of(self, node: ast.AST) -> Span:
        parent = self.parents[node]
        return span_of(self.parents[parent] if isinstance(parent, ast.keyword | ast.arguments) else parent)

    def is_listed(self, node: ast.AST) -> bool:
        while isinstance(node := self.parents[node], ast.expr | ast.keyword):
            if isinstance(node, ast.Call) and _last_name(node) == "Config":
                return len(getattr(self.parents[node], "elts", ())) > 1
        return False

    def is_overridden(self, node: ast.AST, name: str) -> bool:
        if not isinstance(arguments := self.parents[node], ast.arguments):
            return False
        function = getattr(self.parents[arguments], "name", None)
        in_order = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
        calls = [each for each in self.parents if isinstance(each, ast.Call) and _last_name(each) == function]
        return bool(calls) and all(name in (*in_order[: len(c.args)], *(k.arg for k in c.keywords)) for c in calls)

    def name_of(self, node: ast.AST) -> tuple[str, bool] | None:
        """Its name and whether it is looked up; None where it is computed with, compared, or used as a key."""
        inner, in_lookup, is_whole = None, False, True
        while True:
            match parent := self.parents[node]:
                case ast.IfExp(test=test) if node is not test:
                    pass
                case ast.BoolOp():
                    pass
                case ast.Tuple(elts=items) | ast.List(elts=items) if isinstance(node, ast.expr):
                    inner, is_whole = inner or self._part_name(parent, items, items.index(node)), False
                case ast.Dict(keys=keys, values=values) if node in values:
                    key = keys[values.index(node)]
                    if isinstance(key, ast.Constant) and isinstance(key.value, str) and key.value.isidentifier():
                        return inner or key.value, in_lookup
                    in_lookup |= is_whole
                case ast.Call(func=function, args=args) if node in args:
                    if (called := _last_name(function)) in ("get", "setdefault") and args.index(node) == 1:
                        is_named = isinstance(args[0], ast.Constant) and str(args[0].value).isidentifier()
                        table = args[0].value if is_named else _last_name(function.value)  # type: ignore[attr-defined]
                        return inner or table, is_whole and not is_named
                    if called not in _PASSING_ON:
                        return None if _is_plumbing(function) else (inner or called, in_lookup)
                case _:
                    name = self._name_given(parent, node)
                    return (inner or name, in_lookup) if name else None
            node = parent

    def _part_name(self, row: ast.AST, items: list[ast.expr], index: int) -> str | None:
        while isinstance(self.parents[row], ast.IfExp):
            row = self.parents[row]
        match self.parents[row]:
            case ast.Assign(targets=[ast.Tuple(elts=names)]) if len(names) == len(items):
                return _last_name(names[index])
        lists = self._unpacked.get(len(items), set())
        return next(iter(lists))[index] if len(lists) == 1 else None

    def _name_given(self, parent: ast.AST, node: ast.AST) -> str | None:
        match parent:
            case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) if node is parent.value:
                return _last_name(target)
            case ast.keyword(arg=name):
                return None if _is_plumbing(self.parents[parent].func) else name or "value"  # type: ignore[attr-defined]
            case ast.arguments(posonlyargs=first, args=rest, defaults=defaults) if node in defaults:
                return [*first, *rest][defaults.index(node) - len(defaults)].arg
            case ast.arguments(kwonlyargs=names, kw_defaults=defaults) if node in defaults:
                return names[defaults.index(node)].arg
            case ast.Return() | ast.Lambda():
                while not isinstance(parent, ast.FunctionDef | ast.Module):
                    parent = self.parents[parent]
                return getattr(parent, "name", "value")
        return None


def _is_plumbing(function: ast.expr) -> bool:
    """Whether it is a function of Python's, torch's or a tensor's, whose arguments are sizes and axes."""
    name, root = _last_name(function), function
    while isinstance(root, ast.Attribute):
        root = root.value
    if isinstance(function, ast.Name):
        return name != "dict" and (hasattr(builtins, name) or name in ("cdiv", "load_inline"))
    if isinstance(function, ast.Subscript) or name == "Config":
        return False
    return _last_name(root) in _LIBRARIES or bool(_ABOUT_TENSORS.fullmatch(name))


@dataclass(frozen=True)
class LeftOut:
    """The tuned parts of a file that its hash leaves out: module-level names, and literals by their numbers.

    mark: TUNED or SUBMITTED. Without one, every dict or set that is keyed by shapes is left out too, unlisted.
    problem: the digest of the folder whose code made the inputs and the check, if the board is not built in.
    """

    names: frozenset[str]
    mark: str = ""
    numbers: frozenset[int] = frozenset()
    problem: str = ""

    @classmethod
    def of(cls, source: str) -> "LeftOut":
        code, *names = source.split("+")
        problem = code.partition("@")[2]
        if not names or not names[-1].startswith((TUNED, SUBMITTED)):
            return cls(frozenset(names), problem=problem)
        runs = (run.split("-") for run in names[-1][1:].split(".") if run)
        numbers = (number for run in runs for number in range(int(run[0]), int(run[-1]) + 1))
        return cls(frozenset(names[:-1]), names[-1][0], frozenset(numbers), problem)

    def all_names(self, document: Document) -> Collection[str]:
        return self.names if self.mark else self.names | keyed_by_shape(document)

    def literals(self, document: Document) -> list[Literal]:
        """The literals that `numbers` stands for in this file."""
        found = literals_in(own_tree(document), self.names) if self.numbers else ()
        return [literal for literal in found if literal.number in self.numbers]

    def fingerprint(self, document: Document) -> Fingerprint:
        tree, names = own_tree(document), self.all_names(document)
        replace_nodes(tree, {literal.span: ast.Constant(0) for literal in self.literals(document)})
        for name, statement in assignments_in(tree):
            if name in names:
                statement.value = ast.Constant(0)
        found = Fingerprint.of(canonical(tree), imports_in(tree))
        listed = [*sorted(self.names), self.mark + _as_runs(self.numbers)]
        if not self.mark:
            listed = sorted(self.names - keyed_by_shape(document))
        code = f"{found.digest}@{self.problem}" if self.problem else found.digest
        return Fingerprint("+".join([code, *listed]), found.imports)


def is_code_of(document: Document, source: str) -> bool:
    """Whether results stored under `source` are of this file's code."""
    return LeftOut.of(source).fingerprint(document).digest == source


def keyed_by_shape(document: Document) -> frozenset[str]:
    def is_keyed(node: ast.expr) -> bool:
        if isinstance(node, ast.Dict | ast.Set):
            return all(isinstance(key, ast.Tuple) for key in (node.keys if isinstance(node, ast.Dict) else node.elts))
        return isinstance(node, ast.Call) and ast.unparse(node) == "set()"

    keyed = frozenset(name for name, statement in assignments_in(document.tree) if is_keyed(statement.value))
    return keyed - {ADDED_TABLE, ROW_IN_USE} if has_additions(document) else keyed


def _as_runs(numbers: Iterable[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ".".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def submission_changed(winner: Winner) -> bool | None:
    """Whether a submission's code or problem was edited after its winner was measured. None if that can't be told."""
    if winner.variant_file:
        with contextlib.suppress(InputError):
            if not is_code_of(Document.read(Path(winner.variant_file)), winner.series.source):
                return True
            if not (problem := LeftOut.of(winner.series.source).problem):
                return False
            if folder := remembered_folder(winner.series.task):
                return ProblemFolder.read(folder).fingerprint.digest != problem
    return None
