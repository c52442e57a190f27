"""Reading Python source for the fingerprint, with nothing executed.

In order: code as text without positions or comments; which names a piece of code reads and changes, and so which of
them are run-time state; the source of a live function; and which statements of a file define a name.
"""

import ast
import copy
import dis
import linecache
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any

from autotune.tasks.entry import bound_names

Import = ast.Import | ast.ImportFrom
Chain = tuple[str, ...]  # a name and the attributes after it, as in `helper.Op.apply`

_FILLING = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "discard", "clear", "sort", "reverse"),
}
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__init_subclass__", "__setstate__")
_CALLED_BY_LIBRARIES = ("forward", "backward", "setup_context", "run", "what_ran")
_TUNING_DECORATOR = re.compile("autotune|tuner|heuristics")  # the objects that they make are followed instead
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_VOLATILE = ("time", "monotonic", "perf_counter", "getpid", "uuid4", "mkdtemp", "mktemp")


def canonical(node: Any) -> str:
    """Like `ast.dump`, but without docstrings and the same in every Python version. Stored digests depend on it."""
    if type(node) is ast.Name and hasattr(node, "ctx"):  # a short cut for the commonest node
        return f"Name(id={node.id!r},ctx={type(node.ctx).__name__}())"
    if isinstance(node, list):
        code = [canonical(item) for item in node if type(item) is not ast.Expr or type(item.value) is not ast.Constant]
        return f"[{','.join(code)}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = []
    for name in node._fields:
        if (value := getattr(node, name, None)) is not None and value != []:
            fields.append(f"{name}={canonical(value)}")
    return f"{type(node).__name__}({','.join(fields)})"


statement_text = lru_cache(maxsize=8192)(canonical)


@lru_cache(maxsize=1024)
def nodes_in(tree: ast.AST) -> list[ast.AST]:
    """What `ast.walk` yields, in its order but without `Load` and `Store`, and sooner."""
    nodes = [tree]
    for node in nodes:
        for name in () if type(node) in (ast.Name, ast.Constant) else node._fields:
            child = getattr(node, name, None)
            if type(child) is list:
                nodes += [each for each in child if isinstance(each, ast.AST)]
            elif name != "ctx" and isinstance(child, ast.AST):
                nodes.append(child)
    return nodes


def imports_in(tree: ast.AST) -> Iterator[str]:
    """The modules that it imports, at any depth."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module


@dataclass
class NameUsage:
    """What a piece of code does with names.

    `a.b = 1` *assigns* the chain (a, b). `a.b[1] = 2` and `a.b.append(2)` *fill* it.
    """

    chains: dict[Chain, None] = field(default_factory=dict)  # read, in order
    attributes: set[str] = field(default_factory=set)
    assigned: set[Chain] = field(default_factory=set)
    filled: set[Chain] = field(default_factory=set)
    passed: set[tuple[str, Chain]] = field(default_factory=set)  # to the function of that name
    aliases: dict[str, Chain] = field(default_factory=dict)  # as after `cache = self.cache`
    imports: list[ast.Import | ast.ImportFrom] = field(default_factory=list)


def chain_of(node: ast.AST) -> Chain:
    """Empty unless the node is a name with attributes after it."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    return (node.id, *attributes) if isinstance(node, ast.Name) else ()


def _container(node: ast.AST) -> Chain:
    """`a.b` for `a.b[1].setdefault(2, [])`."""
    while not (chain := chain_of(node)) and isinstance(node, ast.Subscript | ast.Attribute | ast.Call):
        node = getattr(node.func, "value", node.func) if isinstance(node, ast.Call) else node.value
    return chain


def _is_part(node: ast.AST) -> bool:
    """Whether an expression gives an object that is there already, or a part of one."""
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", "") in ("get", "setdefault") and bool(_container(node))
    return bool(_container(node))


@lru_cache(maxsize=4096)
def usage_of(tree: ast.AST) -> NameUsage:
    usage, inner = NameUsage(), set()
    for node in nodes_in(tree):
        if isinstance(node, ast.Attribute):
            usage.attributes.add(node.attr)
            inner.add(node.value)
        if isinstance(node, (ast.Name, ast.Attribute)):
            if not isinstance(node.ctx, ast.Load):
                usage.assigned.add(chain_of(node) or ("", getattr(node, "attr", "")))
            elif node not in inner and (chain := chain_of(node)):
                usage.chains[chain] = None
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            usage.filled.add(_container(node))
        elif isinstance(node, ast.Call):
            _note_call(usage, node)
        elif isinstance(node, Import):
            usage.imports.append(node)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and _is_part(node.value):
            usage.aliases[node.targets[0].id] = _container(node.value)
    usage.filled |= {original for alias, original in usage.aliases.items() if (alias,) in usage.filled}
    usage.filled.discard(())
    return usage


def _note_call(usage: NameUsage, call: ast.Call) -> None:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    usage.passed |= {(name, chain) for chain in map(chain_of, arguments) if chain}
    if name in _FILLING and isinstance(call.func, ast.Attribute):
        usage.filled.add(_container(call.func.value))
    texts = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    if name == "import_module" and texts:
        usage.imports.append(ast.Import([ast.alias(texts[0], "*")]))
    elif name == "setattr" and texts:
        usage.assigned.add(("", texts[0]))


@dataclass(frozen=True, eq=False)
class ReachedFunction:
    """A function that the walk has met, with what tells the names that it changes from its own variables."""

    name: str
    is_method: bool
    usage: NameUsage
    parameters: Collection[str]
    local_names: Collection[str]


@dataclass(frozen=True)
class RuntimeState:
    """The names of variables and attributes that change when the code runs, such as caches and counters.

    What a constructor or an unreached setter assigns is a setting, and is not among them.
    """

    assigned: frozenset[str] = frozenset()
    filled: frozenset[str] = frozenset()
    constructed: frozenset[str] = frozenset()  # those of them to which a constructor gives a first value

    @classmethod
    def of(cls, functions: list[ReachedFunction]) -> "RuntimeState":
        running = _running(functions)
        fillers = {each.name for each in running if any((name,) in each.usage.filled for name in each.parameters)}
        assigned, filled = set(), set()
        for each in running:
            handed_over = {chain for name, chain in each.usage.passed if name in fillers}
            assigned |= _shared(each, each.usage.assigned)
            filled |= _shared(each, each.usage.filled | handed_over)
        first = {chain[-1] for each in functions if each.name in _CONSTRUCTORS for chain in each.usage.assigned}
        return cls(frozenset(assigned), frozenset(filled), frozenset(first & (assigned | filled)))


def _shared(function: ReachedFunction, chains: set[Chain]) -> set[str]:
    """The last names of the chains that outlive a call. An autograd `ctx` does not, nor an object made in the call."""
    lasting = {*function.parameters, *function.usage.aliases} - {"ctx"}
    return {c[-1] for c in chains if c[0] not in function.local_names or (len(c) > 1 and c[0] in lasting)}


def _running(functions: list[ReachedFunction]) -> set[ReachedFunction]:
    """Those that may run when the variant does: every plain function, and the methods that one of these names."""
    running: set[ReachedFunction] = set()
    named, waiting = set(_CALLED_BY_LIBRARIES), {each for each in functions if each.name not in _CONSTRUCTORS}
    while called := {f for f in waiting - running if not f.is_method or f.name in named or f.name.endswith("__")}:
        running |= called
        named.update(*(each.usage.attributes for each in called))
    return running


@dataclass(frozen=True)
class FunctionSource:
    """A live function's canonical text. `reached` has one entry, unless its line has lambdas that look alike."""

    text: str
    reached: list[ReachedFunction]
    global_names: frozenset[str]


def source_text(filename: str, names: dict[str, Any] | None = None) -> str:
    linecache.checkcache(filename)  # the module may have been edited and loaded again
    return "".join(linecache.getlines(filename, names))


@lru_cache(maxsize=256)
def parse(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except (SyntaxError, ValueError):  # a notebook cell with magics; its bytecode is used instead
        return []


def read_function(function: FunctionType, source: str) -> FunctionSource:
    """`source` is the text of its file. Where the function is not found there, its bytecode is read."""
    scope = function.__qualname__.rpartition(".")[0]
    return _read(function.__code__, source, bool(scope) and not scope.endswith(">"))


@lru_cache(maxsize=4096)
def skim_method(code: CodeType) -> ReachedFunction:
    """Which attributes a method changes, from its bytecode, so that its file need not be parsed."""
    return ReachedFunction(code.co_name, True, _usage_in_bytecode([code]), (), code.co_varnames)


@lru_cache(maxsize=4096)
def _read(code: CodeType, source: str, is_method: bool) -> FunctionSource:
    codes = list(_with_nested(code))
    nodes = _definitions(code, parse(source))
    usages = [usage_of(node) for node in nodes] or [_usage_in_bytecode(codes)]
    outer = frozenset(name for each in codes for name in each.co_names if name not in each.co_varnames)
    local = {name for each in codes for name in (*each.co_varnames, *each.co_cellvars)} - set(code.co_freevars)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    reached = [ReachedFunction(code.co_name, is_method, usage, parameters, local) for usage in usages]
    text = canonical([*map(_without_tuning_decorators, nodes)]) if nodes else _bytecode_text(codes)
    return FunctionSource(text, reached, outer)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _first_line(node: Any) -> int:
    return min([node.lineno, *(part.lineno for part in getattr(node, "decorator_list", ()))])


def _definitions(code: CodeType, statements: list[ast.stmt]) -> list[ast.AST]:
    """One node, unless a line has lambdas that can't be told apart."""
    line = code.co_firstlineno
    around = (each for each in statements if _first_line(each) <= line <= (each.end_lineno or line))
    found: list[ast.AST] = [
        node
        for statement in around
        for node in _functions_in(statement)
        if (getattr(node, "name", "<lambda>"), _first_line(node)) == (code.co_name, line)
    ]
    lambdas = [node for node in found if isinstance(node, ast.Lambda)] if len(found) > 1 else []
    return [node for node in lambdas if _outline(_compiled(node)) == _outline(code)] or found


@lru_cache(maxsize=4096)
def _functions_in(statement: ast.stmt) -> list[ast.AST]:
    return [node for node in nodes_in(statement) if isinstance(node, _FUNCTIONS)]


def _compiled(node: ast.Lambda) -> CodeType:
    constants = compile(ast.Expression(node), "", "eval").co_consts
    return [constant for constant in constants if isinstance(constant, CodeType)][-1]


def _outline(code: CodeType) -> tuple[Any, ...]:
    """What stays the same when a lambda is compiled apart from the function around it."""
    constants = [repr(each) for each in code.co_consts if not isinstance(each, CodeType)]
    nested = (name for each in _with_nested(code) for name in (*each.co_names, *each.co_freevars, *each.co_varnames))
    operators = [(i.opname, i.arg) for i in dis.get_instructions(code) if i.opname.startswith(("BINARY", "UNARY"))]
    return code.co_varnames, set(nested), constants, operators


def _without_tuning_decorators(node: Any) -> ast.AST:
    if decorators := getattr(node, "decorator_list", None):
        node = copy.copy(node)
        node.decorator_list = [
            d for d in decorators if not _TUNING_DECORATOR.search(ast.unparse(getattr(d, "func", d)))
        ]
    return node


def _bytecode_text(codes: list[CodeType]) -> str:
    instructions = (each for code in codes for each in dis.get_instructions(code))
    return repr([(each.opname, _argument(each)) for each in instructions if each.opname != "NOP"])


def _argument(instruction: dis.Instruction) -> Any:
    if isinstance(instruction.argval, frozenset):
        return sorted(map(repr, instruction.argval))
    return None if isinstance(instruction.argval, CodeType) else instruction.argrepr or instruction.arg


def _usage_in_bytecode(codes: list[CodeType]) -> NameUsage:
    """For code with no source, as in `python -c`. Whatever a function that stores by index reads may be filled."""
    usage, instructions = NameUsage(), [each for code in codes for each in dis.get_instructions(code)]
    chains: list[tuple[str, ...]] = [()]
    for each in instructions:
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            usage.attributes.add(each.argval)
            chains[-1] = (*(chains[-1] or ("",)), each.argval)
        else:
            chains.append((each.argval,) if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else ())
        if each.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            usage.assigned.add(("", each.argval) if each.opname == "STORE_ATTR" else (each.argval,))
        elif each.opname == "IMPORT_NAME":
            usage.imports.append(ast.Import([ast.alias(each.argval, "*")]))
    usage.chains = dict.fromkeys(filter(None, chains))
    usage.filled = {chain[:-1] for chain in usage.chains if chain[-1] in _FILLING and len(chain) > 1}
    usage.filled |= set(usage.chains) if any(each.opname == "STORE_SUBSCR" for each in instructions) else set()
    return usage


@dataclass(frozen=True)
class SourceFile:
    """A module's text, with its top-level statements indexed by the names that they define."""

    text: str
    package: str = ""  # for relative imports

    @cached_property
    def statements(self) -> list[ast.stmt]:
        return [each for each in parse(self.text) if not _is_for_scripts(each)]

    @property
    def names(self) -> list[str]:
        return sorted(_index(self.text))

    def is_of_this_process(self, name: str) -> bool:
        """Whether a variable gets another value each time the file is executed, as a start time does."""
        made = (each for each in self.about(name) if isinstance(each, ast.Assign | ast.AnnAssign))
        return any(len(c) > 1 and c[-1] in _VOLATILE for each in made for c in usage_of(each).chains)

    def about(self, name: str) -> list[ast.stmt]:
        """The top-level statements that bind the name, or change what it holds."""
        return _index(self.text).get(name, [])


def _is_for_scripts(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ("__name__",) in usage_of(statement.test).chains


@lru_cache(maxsize=256)
def _index(text: str) -> dict[str, list[ast.stmt]]:
    index: dict[str, list[ast.stmt]] = {}
    for statement in parse(text):
        for part in getattr(statement, "body", []) if _is_for_scripts(statement) else [statement]:
            for name in set(_subjects(part, part is statement)):
                index.setdefault(name, []).append(part)
    return index


def _subjects(statement: Any, with_calls: bool) -> Iterator[str]:
    """The names that a statement binds or changes."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
        decorators = (chain_of(getattr(each, "func", each)) for each in statement.decorator_list)
        yield from (chain[0] for chain in decorators if any(part.startswith("register") for part in chain))
    elif isinstance(statement, ast.If | ast.Try | ast.ExceptHandler | ast.With | ast.For | ast.While):
        inner = (each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.stmt | ast.ExceptHandler))
        yield from (name for each in inner for name in _subjects(each, with_calls))
    else:
        usage = usage_of(statement)
        yield from bound_names(statement)
        yield from (chain[0] for chain in usage.filled | usage.assigned if len(chain) > 1 or chain in usage.filled)
        if isinstance(statement, ast.AugAssign):
            yield from chain_of(statement.target)[:1]
        elif with_calls and isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            yield from chain_of(statement.value.func)[:-1][:1]  # a method's call, such as `weights.mul_(2)`


def imported(file: SourceFile, statement: Import) -> Iterator[tuple[str, str, Chain]]:
    """For each name that it binds: the module, that name, and what it stands for inside the module."""
    for alias in statement.names:
        if isinstance(statement, ast.Import):
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield module, alias.asname or module, ()
        else:
            above = file.package.rsplit(".", statement.level - 1)[0] if statement.level else ""
            yield ".".join(filter(None, [above, statement.module])), alias.asname or alias.name, (alias.name,)


def is_table_literal(statement: ast.stmt) -> bool:
    """Whether it assigns a literal dict keyed by shapes, which is taken for a table of tuned configs."""
    value = getattr(statement, "value", None)
    if not isinstance(value, ast.Dict) or any(isinstance(node, ast.Name) for node in ast.walk(value)):
        return False
    return bool(value.keys) and all(isinstance(key, ast.Tuple) for key in value.keys)
