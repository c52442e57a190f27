"""What Triton's kernel objects hold, read in one place.

A kernel is a stack of layers: perhaps an `Autotuner`, perhaps `Heuristics`, then the `@triton.jit` function around the
Python function. A kernel with no autotuner on top is called plain.
"""

import ast
import copy
import inspect
import linecache
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from types import FunctionType, ModuleType
from typing import Any

from autotune.launches.code import is_instance_of

PRE_HOOK = "pre_hook"
CONFIG_FIELDS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")  # the rest go in `Config.kwargs`
# They change how a kernel is compiled and run, never what it computes.
LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
OURS = "_autotune_"  # starts the name of each attribute that we keep on Triton's objects
_BETWEEN_GPUS = re.compile(r"(nv|roc)shmem|multimem\.|symm(etric)?_mem")


def layers(kernel: Any) -> Iterator[Any]:
    """The kernel and each thing that it wraps, down to the Python function."""
    while kernel is not None:
        yield kernel
        kernel = None if isinstance(kernel, FunctionType) else inspect.getattr_static(kernel, "fn", None)


def _is_a(value: Any, *class_names: str) -> bool:
    return any(is_instance_of(value, "triton", name) for name in class_names)


def is_autotuner(value: Any) -> bool:
    return _is_a(value, "Autotuner")


def is_jit(value: Any) -> bool:
    """Whether Triton reads its source: a `@triton.jit` or Gluon function, or a `constexpr_function`."""
    return _is_a(value, "JITCallable", "JITFunction", "InterpretedFunction")


def is_interpreting() -> bool:
    import triton

    return triton.knobs.runtime.interpret


def register_source(filename: str, source: str) -> None:
    """Let `inspect`, and so `triton.jit`, find source that is not on disk in this form."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)


@lru_cache(maxsize=256)
def definition_of(function: FunctionType) -> ast.FunctionDef:
    source = inspect.getsource(function)
    tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))


def globals_used(function: FunctionType) -> dict[str, Any]:
    """Triton reads names that Python's own bytecode never does, such as those in annotations."""
    definition, code = definition_of(function), function.__code__
    used = names_in(definition.args, *definition.body) - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return {name: function.__globals__[name] for name in sorted(used) if name in function.__globals__}


def names_in(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def config_values(config: Any) -> dict[str, Any]:
    """A `triton.Config`'s constants, the launch options that it sets, and `pre_hook` if it has one."""
    return config.all_kwargs() | ({PRE_HOOK: config.pre_hook} if config.pre_hook else {})


def config_with(values: Mapping[str, Any], model: Any = None) -> Any:
    """The `triton.Config` with just these values. It has the class of `model`, which may be a library's own."""
    import triton

    made, constants = copy.copy(model or triton.Config({})), dict(values)
    for name in (*CONFIG_FIELDS, PRE_HOOK):
        setattr(made, name, constants.pop(name, None))
    made.kwargs = constants
    return made


class Kernel:
    """A view of the object that a program launches: an autotuner, or a plain function."""

    def __init__(self, launched: Any) -> None:
        self.launched = launched
        self.is_plain = not is_autotuner(launched)
        *self.wrappers, self.function = layers(launched)
        self.jit = self.wrappers[-1]
        self.parameters = inspect.signature(self.function).parameters
        self.variadic = next((n for n, each in self.parameters.items() if each.kind == each.VAR_POSITIONAL), None)

    @staticmethod
    def of(launched: Any) -> "Kernel":
        """It is made once for each object."""
        known = vars(launched).get(f"{OURS}kernel")
        if known is None or known.launched is not launched:  # a copy of an autotuner may have other configs
            known = vars(launched)[f"{OURS}kernel"] = Kernel(launched)
        return known

    @property
    def configs(self) -> list[Any]:
        return [] if self.is_plain else list(self.launched.configs)

    @property
    def key_names(self) -> Sequence[str]:
        """The arguments that its autotuner tunes anew for."""
        return () if self.is_plain else self.launched.keys

    @property
    def zeroed(self) -> Sequence[str]:
        return getattr(self.launched, "reset_to_zero", ())

    @property
    def chooses_for_itself(self) -> bool:
        """Whether it is one of our autotuners, which never benchmark."""
        return getattr(self.launched, "chooses_for_itself", False)

    @property
    def is_interpreted(self) -> bool:
        return _is_a(self.jit, "InterpretedFunction")

    @property
    def heuristics(self) -> list[dict[str, Callable[[dict[str, Any]], Any]]]:
        rules = (getattr(layer, "values", None) for layer in self.wrappers)
        return [each for each in rules if isinstance(each, dict)]

    @property
    def unknown_layer(self) -> str | None:
        """The class of anything but heuristics between the autotuner and the function."""
        return next((type(layer).__name__ for layer in self.wrappers[1:-1] if not _is_a(layer, "Heuristics")), None)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: each.default for name, each in self.parameters.items() if each.default is not each.empty}

    @cached_property
    def constexprs(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.parameters.items() if "constexpr" in str(each.annotation))

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Those given or left at a default, in the kernel's order. Launch options are not among them."""
        if self.variadic:
            first = list(self.parameters).index(self.variadic)
            args = [*args[:first], tuple(args[first:])]
        given = self.defaults | dict(zip(self.parameters, args, strict=False)) | dict(kwargs)
        return {name: given[name] for name in self.parameters if name in given}

    def options_at_default(self, values: Mapping[str, Any]) -> set[str]:
        """The launch options among these that the compiler would take anyway."""
        import triton

        options = {name: v for name, v in values.items() if name in LAUNCH_OPTIONS and name not in self.parameters}
        if self.is_interpreted or not options:
            return set()
        backend = triton.compiler.make_backend(triton.runtime.driver.active.get_current_target())
        defaults = vars(backend.parse_options({}))
        return {name for name, value in options.items() if name in defaults and repr(defaults[name]) == repr(value)}

    def reset(self, given: dict[str, Any]) -> None:
        """As an autotuner does after its benchmarks: it clears the tensors of `reset_to_zero`."""
        self.launched.pre_hook(given, reset_only=True)

    def run_with(
        self,
        config: Any,
        options: dict[str, Any],
        given: dict[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """As an autotuner launches once it has a config. `options` are its `all_kwargs`, and `given` the arguments."""
        self.launched.best_config = config
        if config.pre_hook:
            config.pre_hook(given | options)
        return self.launched.fn.run(*args, **kwargs, **options)

    @property
    def global_constants(self) -> dict[str, Any]:
        found = ((name, self.function.__globals__.get(name)) for name in self.function.__code__.co_names)
        return {name: value for name, value in found if type(value).__name__ in ("constexpr", "int")}

    @cached_property
    def _functions(self) -> list[FunctionType]:
        """Its own, and those that it calls."""
        functions = [self.function]
        for function in functions:
            used = globals_used(function).values()
            functions += [each.fn for each in used if is_jit(each) and each.fn not in functions]
        return functions

    def uses(self, pattern: str) -> bool:
        """Whether its code, or a callee's, has an attribute that matches, as `tl.dot` has `dot`."""
        nodes = (node for function in self._functions for node in ast.walk(definition_of(function)))
        return any(re.search(pattern, node.attr) for node in nodes if isinstance(node, ast.Attribute))

    @cached_property
    def is_collective(self) -> bool:
        """Whether it, or a function that it calls, talks to other GPUs. Comments and its own names say nothing."""
        for function in self._functions:
            used = globals_used(function).values()
            if any(map(_BETWEEN_GPUS.search, [*map(_origin, used), *_called_and_passed(function)])):
                return True
            calls = (node for node in ast.walk(definition_of(function)) if isinstance(node, ast.keyword))
            if any(each.arg == "scope" and getattr(each.value, "value", None) == "sys" for each in calls):
                return True
        return False


def _origin(value: Any) -> str:
    """The module that a global comes from; for a constant, its text, which may be assembly."""
    if isinstance(value, ModuleType):
        return value.__name__
    text = getattr(value, "value", value) if _is_a(value, "constexpr") else value
    return text if isinstance(text, str) else str(getattr(value.fn if is_jit(value) else value, "__module__", ""))


def _called_and_passed(function: FunctionType) -> Iterator[str]:
    """The dotted names that it calls, and the text that it passes to them: assembly, or an external symbol."""
    for call in (node for node in ast.walk(definition_of(function)) if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Attribute):
            yield call.func.attr
        yield from (n.value for n in ast.walk(call) if isinstance(n, ast.Constant) and isinstance(n.value, str))
