"""The walk from some objects to all the code and settings that they reach.

It follows live objects, since a variant may be a closure, a partial, an instance or a notebook's function. Where there
is no object yet (an import inside a function) or the object says nothing (a tensor, a cache), it follows the statements
that define the name instead. Each object or statement gives a line of text. Stored digests depend on that text.

Some packages are *summarised*: the walk stops at their border, and `tasks/packages.py` accounts for them as a whole.
These are the installed ones, and others too if the walk passes its budget. Only a Triton kernel, or a root that itself
lies in an installed package, leads into installed code.
"""

import ast
import contextlib
import heapq
import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from autotune.launches.code import is_kernel, python_function_of
from autotune.tasks.entry import Entry, reached_definitions
from autotune.tasks.fingerprint import objects, syntax
from autotune.tasks.fingerprint.objects import counts_as_code
from autotune.tasks.fingerprint.syntax import Chain, Import, NameUsage, RuntimeState, SourceFile, imported, usage_of
from autotune.tasks.packages import Package, find_package, locate

Fallback = Callable[[], None] | None  # adds the statements that made a value, for when the value itself says nothing

# The budget is in bytes, not in seconds, so that every machine finds the same digest. It is spent on each file that is
# parsed and on the text that is written.
BUDGET_BYTES = 2 << 20
# Each attempt has a budget, and summarises the packages with more Python source than some size.
_ATTEMPTS = ((BUDGET_BYTES, math.inf), (BUDGET_BYTES, 512 << 10), (math.inf, -1))
_DEEPEST = 40  # containers within containers
_MOST_LIBRARY_OBJECTS = 1000  # the nearest; one object may lead to a whole server


def walk_from(roots: Sequence[Any]) -> "CodeWalk":
    """The first walk that ends within its budget."""
    for budget, largest_package in _ATTEMPTS:
        walk = CodeWalk(roots, RuntimeState(), budget, largest_package)
        walk.advance(through_statements=False)
        if (state := RuntimeState.of(walk.functions)) != RuntimeState():  # only now is it known what is a cache
            walk = CodeWalk(roots, state, budget, largest_package)
        if walk.advance(through_statements=True):
            break
    return walk


def _package_of(module: str | None) -> Package | None:
    """None for a module that is never summarised: a script, a task file, or one that counts by name anyway."""
    name = (module or "").partition(".")[0]
    return find_package(name) if name != "autotune" and counts_as_code(name) else None


class _WalkStep(NamedTuple):
    """An entry of the queue. Live objects go first, each kind in the order in which it was met."""

    is_statement: bool
    order: int
    enters_libraries: bool
    describe: Callable[[], None]


class CodeWalk:
    """One attempt at describing the roots.

    imports: the modules that the code uses.
    summarised: the top-level packages at whose border the walk stopped.
    """

    def __init__(self, roots: Sequence[Any], state: RuntimeState, budget: float, largest_package: float) -> None:
        self.imports: set[str] = set()
        self.summarised: set[str] = set()
        self.functions: list[syntax.ReachedFunction] = []
        self._roots, self._state, self._bytes_left, self._largest_package = roots, state, budget, largest_package
        self._queue: list[_WalkStep] = []
        self._order, self._library_objects = itertools.count(), itertools.count()
        self._seen: set[object] = set()
        self._numbers: dict[int, tuple[int, Any]] = {}  # the object is kept, so that its id is not used again
        self._containers: list[int] = []  # those being described, outermost first
        self._kernel_functions: set[FunctionType] = set()
        self._sources: dict[str, str] = {}
        self._modules: dict[str, SourceFile | None] = {}
        self._locations: dict[str, tuple[Path | None, list[Path]]] = {}
        self._listings: dict[Path, list[str]] = {}
        self._statements: set[str] = set()
        # What comes with a kernel, such as its heuristics, is a part of it.
        self._enters_libraries, self._is_at_roots = bool(roots) and is_kernel(roots[0]), True
        self._lines = [self._text(root, None) for root in roots]
        self._is_at_roots = False

    @property
    def lines(self) -> list[str]:
        return [*self._lines, *sorted(self._statements)]

    def advance(self, through_statements: bool) -> bool:
        """False if the budget ran out."""
        while self._queue and self._bytes_left >= 0 and (through_statements or not self._queue[0].is_statement):
            step = heapq.heappop(self._queue)
            self._enters_libraries = step.enters_libraries
            step.describe()
        return self._bytes_left >= 0

    def _enqueue(self, describe: Callable[[], None], is_statement: bool, is_installed: bool = False) -> None:
        step = _WalkStep(is_statement, next(self._order), self._enters_libraries or is_installed, describe)
        heapq.heappush(self._queue, step)

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    # Where the walk stops

    def _is_summarised(self, module: str | None) -> bool:
        """Whether the walk stops at this module's package. If so, the package is noted."""
        if not (package := _package_of(module)):
            return False
        is_closed = package.is_installed and not (self._enters_libraries or self._is_at_roots)
        if is_closed or (self._largest_package < math.inf and package.python_bytes > self._largest_package):
            self.summarised.add(package.name)
            return True
        return False

    def _is_followed(self, module: str | None) -> bool:
        return counts_as_code(module) and not self._is_summarised(module)

    @contextlib.contextmanager
    def _inside_kernel(self, kernel: Any) -> Iterator[None]:
        if isinstance(function := python_function_of(kernel), FunctionType):
            self._kernel_functions.add(function)
        before, self._enters_libraries = self._enters_libraries, True
        yield
        self._enters_libraries = before

    # Live objects. A function, class or instance is written as a number where it is met, and described once, later.

    def _text(self, value: Any, fallback: Fallback) -> str:
        value = objects.unhooked(value)
        if (text := objects.plain_text(value)) is not None:
            return text
        if id(value) in self._containers or len(self._containers) > _DEEPEST:
            return "..."
        self._containers.append(id(value))
        with self._inside_kernel(value) if is_kernel(value) else contextlib.nullcontext():
            text = self._compound(value, fallback)
        self._containers.pop()
        return text

    def _compound(self, value: Any, fallback: Fallback) -> str:
        if isinstance(value, ModuleType):
            self._add_module(value.__name__, ())
            return "module" if self._is_followed(value.__name__) else value.__name__
        if isinstance(value, Entry):
            return "".join(syntax.statement_text(each.node) for each in reached_definitions(value))
        if (parts := objects.parts_of(value, any(value is root for root in self._roots))) is not None:
            return self._text(parts, fallback)
        if isinstance(value, (*objects.CONTAINERS, tuple, frozenset)) or type(value).__name__ == "mappingproxy":
            module = type(value).__module__
            return (self._number(value, module, fallback) if counts_as_code(module) else "") + self._items(
                value, fallback
            )
        if isinstance(value, FunctionType | type):
            module = objects.module_of(value) if isinstance(value, FunctionType) else value.__module__
            self.imports.add(module or "")
            is_kernel_function = isinstance(value, FunctionType) and value in self._kernel_functions
            if counts_as_code(module) and (is_kernel_function or not self._is_summarised(module)):
                return self._number(value, module, fallback)
            if isinstance(value, FunctionType) and counts_as_code(module):
                return self._summarised_function(value, fallback)
        elif objects.has_settings(value):
            return self._number(value, type(value).__module__, fallback)
        return self._opaque(value, fallback)

    def _items(self, container: Any, fallback: Fallback) -> str:
        items = list(container.items() if isinstance(container, Mapping) else container)
        if isinstance(container, Mapping) and objects.is_tuned_table(container):
            items = [(key, item) for key, item in items if callable(item)]
        elif isinstance(container, set | frozenset):
            items.sort(key=lambda item: getattr(item, "__qualname__", None) or repr(item))
        return f"[{','.join(self._text(item, fallback) for item in items)}]"

    def _opaque(self, value: Any, fallback: Fallback) -> str:
        """An object whose insides are not followed counts by its name, and by the user's code that it wraps."""
        if operator := objects.operator_name(value):
            inner = [operator, self._custom_op(*operator)]
        elif isinstance(value, BuiltinFunctionType):
            inner = [value.__self__] if isinstance(value.__self__, objects.CONTAINERS) else []
        else:
            inner = [] if isinstance(value, type) else list(objects.wrapped_by(value, self._is_followed))
        is_named = isinstance(value, type | FunctionType | BuiltinFunctionType)
        if fallback and (inner or not is_named):
            fallback()  # for a wrapper's options, or a tensor's values
        return objects.short_name(value if is_named else type(value), self._is_followed) + self._text(inner, fallback)

    def _summarised_function(self, function: FunctionType, fallback: Fallback) -> str:
        """A closure holds what the user gave to a library's factory. Its containers and counters may be caches."""
        if fallback:
            fallback()
        changed = syntax.skim_method(function.__code__).usage.assigned
        cells = [value for name, value in objects.cells_of(function).items() if (name,) not in changed]
        given = [value for value in cells if not isinstance(value, objects.CONTAINERS)]
        return f"{objects.module_of(function)}.{function.__qualname__}{self._text(given, fallback)}"

    def _custom_op(self, namespace: str, name: str) -> Any:
        """None for a summarised package's operator, as it is until that package has been imported."""
        operator = objects.custom_op(namespace, name)
        function = objects.names_in(operator).get("_init_fn")
        return (
            None
            if isinstance(function, FunctionType) and self._is_summarised(objects.module_of(function))
            else operator
        )

    def _number(self, value: Any, module: str, fallback: Fallback) -> str:
        if id(value) not in self._numbers:
            is_summarised = not isinstance(value, FunctionType) and self._is_summarised(module)
            if is_summarised and next(self._library_objects) >= _MOST_LIBRARY_OBJECTS:
                return "..."
            package = None if is_summarised else _package_of(module)
            self._numbers[id(value)] = len(self._numbers), value
            self._enqueue(
                partial(self._describe_object, value, fallback), False, bool(package and package.is_installed)
            )
        return f"#{self._numbers[id(value)][0]}"

    def _describe_object(self, value: Any, fallback: Fallback) -> None:
        if isinstance(value, FunctionType):
            heading = self._function(value, fallback)
        elif isinstance(value, type):
            heading = self._text(value.__bases__, None) + objects.short_name(value, self._is_followed).partition(".")[2]
            fallback = partial(self._add_name, self._file_of_class(value), (value.__qualname__.split(".")[0],))
        else:
            heading = self._text(type(value), None)
            fallback = fallback or partial(self._add_calls, self._file_of_class(type(value)), type(value).__name__)
            self._skim_summarised_classes(type(value))
        attributes = objects.attributes_of(value)
        methods = {name for name, each in attributes.items() if isinstance(value, type) and hasattr(each, "__get__")}
        state = {name for name, each in attributes.items() if self._is_state(name, each)} - methods
        declared = {*self._state.constructed, *getattr(type(value), "__dataclass_fields__", ())}
        if fallback and (state if isinstance(value, type) else state & declared):
            fallback()  # for their first values
        settings = (f"{name}={self._text(attributes[name], fallback)}" for name in sorted(attributes.keys() - state))
        self._lines.append(" ".join([heading, *settings]))
        self._bytes_left -= len(self._lines[-1])

    def _skim_summarised_classes(self, cls: type) -> None:
        """Their methods are not described, but they tell which of an instance's attributes are state."""
        for base in cls.__mro__:
            if self._is_summarised(base.__module__) and self._is_new("skimmed", id(base)):
                self.functions += [syntax.skim_method(method.__code__) for method in objects.methods_of(base)]

    def _is_state(self, name: str, value: Any) -> bool:
        return name in self._state.assigned or (name in self._state.filled and isinstance(value, objects.CONTAINERS))

    def _function(self, function: FunctionType, fallback: Fallback) -> str:
        file = self._file(function.__code__.co_filename, function.__globals__)
        code, cells = syntax.read_function(function, file.text), objects.cells_of(function)
        self.functions += code.reached
        is_nested = "<locals>" in function.__qualname__
        maker = function.__qualname__.split(".")[0] if is_nested else function.__code__.co_name
        made = partial(self._add_maker, file, maker, fallback)
        parts = [code.text, self._text([function.__defaults__, function.__kwdefaults__], made)]
        for usage in (each.usage for each in code.reached):
            self._add_inner_imports(file, usage)
            for chain in usage.chains:
                if chain[0] in function.__code__.co_freevars:
                    parts.append(self._variable(cells, chain, file, made))
                elif chain[0] in code.global_names and not chain[0].startswith("__"):
                    parts.append(self._global(function.__globals__, chain, file))
        return " ".join(filter(None, parts))

    def _global(self, names: dict[str, Any], chain: Chain, file: SourceFile) -> str:
        value = names.get(chain[0])
        if not isinstance(value, ModuleType) and not is_kernel(value) and self._is_from_summarised(file, chain[0]):
            self._add_name(file, chain[:1])
            return ""
        return self._variable(names, chain, file, partial(self._add_name, file, chain[:1]))

    def _is_from_summarised(self, file: SourceFile, name: str) -> bool:
        """Whether all that the file does to define the name is to import it from a summarised package."""
        statements = file.about(name)
        if len(statements) != 1 or not isinstance(statements[0], ast.ImportFrom):
            return False
        return any(bound == name and self._is_summarised(module) for module, bound, _ in imported(file, statements[0]))

    def _variable(self, names: dict[str, Any], chain: Chain, file: SourceFile, fallback: Callable[[], None]) -> str:
        name, value = chain[0], names.get(chain[0])
        if self._is_state(name, value) or (isinstance(value, int | float | str) and file.is_of_this_process(name)):
            fallback()
            return ""
        if not isinstance(value, ModuleType):
            return f"{name}={self._text(value, fallback)}" if name in names else ""
        module = value.__name__
        self.imports.add(module)
        if (module, *chain[1:2]) == ("torch", "ops") and len(chain) > 3:
            self._add_operator(file, chain[2], chain[3])
            return self._text(self._custom_op(chain[2], chain[3]), None)
        if not counts_as_code(module):
            return f"{name}={module}"
        if is_kernel(kernel := objects.member_of(value, chain[1:])) and self._is_summarised(module):
            return f"{chain[-1]}={self._text(kernel, None)}"
        if self._is_summarised(module):
            fallback()  # for what the user's file does to it, such as replacing a function
            return f"{name}={module}"
        if len(chain) == 1 or chain[1] not in vars(value):  # handed on whole, or lazy
            self._add_module(module, chain[1:])
            return ""
        return self._global(vars(value), chain[1:], self._file_of_module(vars(value)))

    # Statements. They are found by name in source files, with nothing imported.

    def _add_statement(self, file: SourceFile, node: ast.AST) -> None:
        if self._is_new(node):
            self._enqueue(partial(self._describe_statement, file, node), True)

    def _describe_statement(self, file: SourceFile, node: ast.AST) -> None:
        self._statements.add(text := syntax.statement_text(node))
        self._bytes_left -= len(text)
        if not isinstance(node, ast.If | ast.Try):  # whose imports are the module's own
            self._add_inner_imports(file, usage_of(node))
        for chain in usage_of(node).chains:
            self._add_name(file, chain)

    def _add_maker(self, file: SourceFile, name: str, fallback: Fallback) -> None:
        """For a closure's variable or a default: the enclosing definition, and how it was called."""
        self._add_name(file, (name,))
        self._add_calls(file, name)
        if fallback:
            fallback()

    def _add_name(self, file: SourceFile, chain: Chain) -> None:
        if not self._is_new(file, chain):
            return
        statements = file.about(chain[0])
        imports = [each for statement in statements or file.about("*") for each in usage_of(statement).imports]
        for each in imports:
            self._add_import(file, each, chain)
        origins = (module for each in imports for module, bound, _ in imported(file, each) if bound in (chain[0], "*"))
        if imports and not any(map(counts_as_code, origins)):
            # What is done to a general library, such as `torch.manual_seed(0)`, is not a definition.
            statements = [each for each in statements if usage_of(each).imports]
            if chain[:2] == ("torch", "ops") and len(chain) > 3:
                self._add_operator(file, chain[2], chain[3])
        for statement in statements:
            if not isinstance(statement, Import) and not syntax.is_table_literal(statement):
                self._add_statement(file, statement)

    def _add_inner_imports(self, file: SourceFile, usage: NameUsage) -> None:
        """The imports inside a function, as far as it uses them."""
        for statement in usage.imports:
            names = {bound for _, bound, _ in imported(file, statement)}
            for chain in usage.chains:
                if chain[0] in names or "*" in names:
                    self._add_import(file, statement, chain)
            for module, bound, inside in imported(file, statement):
                self.imports.add(module)
                if bound == "*" and not inside:  # by `import_module`, so any part may be used
                    self._add_module(module, ())
            for chain in usage.chains:
                if chain[:2] == ("torch", "ops") and len(chain) > 3:  # an import may be there only to register it
                    self._add_operator_from(file, statement, chain[2], chain[3], depth=1)

    def _add_import(self, file: SourceFile, statement: Import, chain: Chain) -> None:
        for module, bound, inside in imported(file, statement):
            if bound == chain[0]:
                self._statements.add(f"{bound} is {module}.{inside}")
                self._add_module(module, (*inside, *chain[1:]))
            elif inside == ("*",):
                self._add_module(module, chain)

    def _add_module(self, module: str, chain: Chain) -> None:
        """With an empty chain, all of it."""
        self.imports.add(module)
        if not module or not self._is_followed(module) or not self._is_new(module, chain):
            return
        if chain and any(self._locate(f"{module}.{chain[0]}")):
            self._add_module(f"{module}.{chain[0]}", chain[1:] or (chain if self._exports(module, chain[0]) else ()))
        if file := self._open(module):
            for name in [chain] if chain else [(name,) for name in file.names]:
                self._add_name(file, name)

    def _exports(self, module: str, name: str) -> bool:
        """Whether a package exports the function of a submodule under the submodule's name."""
        file = self._open(module)
        imports = (each for statement in (file.about(name) if file else ()) for each in usage_of(statement).imports)
        return any((getattr(each, "module", None) or "").endswith(name) for each in imports)

    def _add_calls(self, file: SourceFile, name: str) -> None:
        """The calls of a class or function in a file's top-level statements, with their arguments."""
        for statement in file.statements if self._is_new("calls", file, name) else ():
            for node in () if isinstance(statement, ast.FunctionDef | ast.ClassDef) else syntax.nodes_in(statement):
                if isinstance(node, ast.Call) and syntax.chain_of(node.func) == (name,):
                    self._add_statement(file, node)

    def _add_operator(self, file: SourceFile, namespace: str, name: str, depth: int = 2) -> None:
        """torch does not say which Python function implements an operator. Take the statements nearby that name it."""
        if namespace in ("aten", "prims") or not self._is_new("operator", file, name):
            return
        self._is_summarised(namespace)  # a library's operators mostly bear its name
        pattern, is_named = re.compile(rf"(^|::){re.escape(name)}\b"), name in file.text
        for statement in file.statements:
            constants = (n.value for n in syntax.nodes_in(statement) if isinstance(n, ast.Constant)) if is_named else ()
            if any(isinstance(each, str) and pattern.search(each) for each in constants):
                self._add_statement(file, statement)
            if depth and isinstance(statement, Import):
                self._add_operator_from(file, statement, namespace, name, depth=depth - 1)

    def _add_operator_from(self, file: SourceFile, statement: Import, namespace: str, name: str, depth: int) -> None:
        modules = [alias.name for alias in statement.names] if isinstance(statement, ast.Import) else []
        modules += [m for base, _, inside in imported(file, statement) for m in (base, ".".join((base, *inside)))]
        for module in filter(self._is_followed, filter(None, modules)):
            if other := self._open(module):
                self._add_operator(other, namespace, name, depth)

    # Files. Once the budget is spent they read as empty, so that a step in progress ends soon.

    def _file(self, filename: str, names: dict[str, Any] | None, package: str | None = None) -> SourceFile:
        if filename not in self._sources:
            text = syntax.source_text(filename, names)
            self._bytes_left -= 2 * len(text)
            self._sources[filename] = text
        text = self._sources[filename] if self._bytes_left >= 0 else ""
        return SourceFile(text, package or (names or {}).get("__package__") or "")

    def _file_of_module(self, names: dict[str, Any]) -> SourceFile:
        return self._file(names.get("__file__") or "", names)

    def _file_of_class(self, cls: type) -> SourceFile:
        module = sys.modules.get(cls.__module__) if self._is_followed(cls.__module__) else None
        return self._file_of_module(objects.names_in(module))

    def _open(self, module: str) -> SourceFile | None:
        if module not in self._modules and self._bytes_left >= 0:
            path, folders = self._locate(module)
            self._modules[module] = None
            if path and path.suffix == ".py":
                self._modules[module] = self._file(str(path), None, module if folders else module.rpartition(".")[0])
            elif path:
                self._statements.add(objects.file_digest(path))
                self._bytes_left -= path.stat().st_size // 256  # hashing is that much quicker than parsing
        return self._modules.get(module)

    def _locate(self, module: str) -> tuple[Path | None, list[Path]]:
        """A module's file, and the folders of its submodules."""
        parent, _, name = module.rpartition(".")
        if module not in self._locations and not parent:
            self._locations[module] = locate(name)
        elif module not in self._locations:
            files, folders = [], []
            for above in self._locate(parent)[1]:
                if above not in self._listings:
                    self._listings[above] = (
                        sorted(os.listdir(above)) if os.access(above, os.R_OK) and above.is_dir() else []
                    )
                named = [each for each in self._listings[above] if each.partition(".")[0] == name]
                folders += [above / name] if name in named and (above / name).is_dir() else []
                files += [above / name / "__init__.py", above / f"{name}.py"] if named else []
                files += [above / each for each in named if each != name and each.endswith("so")]
            self._locations[module] = next(filter(Path.is_file, files), None), folders
        return self._locations[module]
