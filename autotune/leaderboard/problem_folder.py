"""Reads the folder in which GPU MODE publishes a problem, and remembers where it is. Nothing here executes its code."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.core.files import MOST_PYTHON_BYTES, parse_python, read_bytes, read_text
from autotune.core.user_state import recall_path, remember_path
from autotune.errors import InputError
from autotune.records import Dim, Shape
from autotune.tasks.fingerprint import Fingerprint, canonical, imports_in
from autotune.tasks.load import TASK_YML

SEED = "seed"
_REQUIRED = ("generate_input", "ref_kernel", "check_implementation")
_LEVELS_UP = 3  # in which a competition's file may be
_LIST = "list"  # a dim such as [64, 128] is the word list-64-128


@dataclass(frozen=True)
class ProblemModule:
    """The text of one of a problem's modules. It is kept, so that an edit during a run changes nothing."""

    path: Path
    text: str


@dataclass(frozen=True, eq=False)
class ProblemFolder:
    """One problem.

    name, gpus: the board's, from the competition's file. With no such file, the folder's name and none.
    modules: what a submission and the reference may import, by name.
    defaults: for the dims that some cases leave out, what `generate_input` then takes.
    """

    path: Path
    name: str
    is_listed: bool
    gpus: Sequence[str]
    modules: Mapping[str, ProblemModule]
    dims: Sequence[str]
    defaults: Mapping[str, Dim]
    timed: Sequence[Shape]
    tested: Sequence[Shape]
    takes_seed: bool

    @classmethod
    def read(cls, given: Path) -> "ProblemFolder":
        path = given.expanduser().resolve()
        path = path.parent if path.name == TASK_YML else path
        described = _read_yaml(file := path / TASK_YML)
        if described.get("multi_gpu"):
            raise InputError(f"{file} is a problem for several GPUs, and autotune runs a submission on one")
        modules = dict(_modules(file, described))
        defaults = _defaults_of(modules["reference"])
        timed, tested = (_cases(file, described, kind) for kind in ("benchmarks", "tests"))
        names = dict.fromkeys(name for case in [*timed, *tested] for name in case)
        dims = [name for name in names if name != SEED]
        if not timed or not dims:
            raise InputError(f"{file} lists no `benchmarks` with sizes")
        defaults = {dim: defaults.get(dim) for dim in dims if not all(dim in case for case in [*timed, *tested])}

        def shapes(cases: Sequence[Mapping[str, Dim]]) -> list[Shape]:
            return list(dict.fromkeys(Shape({dim: {**defaults, **case}[dim] for dim in dims}) for case in cases))

        listed = next(_listings(path), {})
        name, gpus = str(listed.get("name") or path.name), listed.get("gpus")
        gpus = list(map(str, gpus)) if isinstance(gpus, list) else []
        return cls(
            path, name, bool(listed), gpus, modules, dims, defaults, shapes(timed), shapes(tested), SEED in names
        )

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Of its inputs and its check. Comments and the lists of shapes don't count."""
        trees = {name: parse_python(file.text, file.path) for name, file in sorted(self.modules.items())}
        imports = (name for tree in trees.values() for name in imports_in(tree))
        return Fingerprint.of(repr({name: canonical(tree) for name, tree in trees.items()}), imports)

    def arguments(self, shape: Shape, seed: int) -> dict[str, Any]:
        """Those of `generate_input`."""
        given = {dim: value for dim, value in shape.items() if not (dim in self.defaults and value is None)}
        return {dim: _as_given(value) for dim, value in given.items()} | ({SEED: seed} if self.takes_seed else {})


def remember_folder(key: str, folder: Path | None) -> None:
    """Under a board's name, or a key that stands for a submission."""
    remember_path(f"problem {key}", folder)


def remembered_folder(key: str) -> Path | None:
    """Only this user's own `--task` leads here, so neither a store nor a submission can choose what is executed."""
    return recall_path(f"problem {key}")


def _read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        found = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} describes no problem: it must have `files` and `benchmarks`")
    return found


def _mappings(listed: Any) -> list[dict[str, Any]]:
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _listings(folder: Path) -> Iterator[dict[str, Any]]:
    """The entries of competitions' files that are about this folder."""
    for file in (file for parent in folder.parents[:_LEVELS_UP] for file in sorted(parent.glob("*.yaml"))):
        with suppress(InputError, OSError, ValueError):
            entries = _mappings(_read_yaml(file).get("problems"))
            yield from (each for each in entries if (file.parent / str(each.get("directory"))).resolve() == folder)


def _modules(file: Path, described: Mapping[str, Any]) -> Iterator[tuple[str, ProblemModule]]:
    """All but the submission itself and the program that evaluates it."""
    config = described.get("config")
    main = config.get("main", "eval.py") if isinstance(config, dict) else "eval.py"
    sources = {str(each.get("name")): str(each.get("source")) for each in _mappings(described.get("files"))}
    if "reference.py" not in sources:
        raise InputError(f"{file} lists no reference.py among its `files`")
    for name, source in sources.items():
        if name.endswith(".py") and name != main and not source.startswith("@"):
            if not (path := (file.parent / source).resolve()).is_file():
                raise InputError(
                    f"{file} takes {name} from {source}, which is missing; a problem needs its parents too"
                )
            text = read_bytes(path, MOST_PYTHON_BYTES).decode("utf-8-sig", "replace")
            yield name.removesuffix(".py"), ProblemModule(path, text.replace("\r\n", "\n"))


def _defaults_of(reference: ProblemModule) -> dict[str, Any]:
    """Of the parameters of `generate_input`. Raises unless the reference has all that a task needs."""
    nodes = list(ast.walk(parse_python(reference.text, reference.path)))
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {*functions, *(node.asname or node.name for node in nodes if isinstance(node, ast.alias))}
    if missing := [name for name in _REQUIRED if name not in bound and "*" not in bound]:
        raise InputError(f"{reference.path} defines no {' or '.join(missing)}, so autotune can't make a task of it")
    if not (function := functions.get("generate_input")):
        return {}
    pairs = zip(reversed(function.args.args), reversed(function.args.defaults), strict=False)
    return {each.arg: default.value for each, default in pairs if isinstance(default, ast.Constant)}


def _cases(file: Path, described: Mapping[str, Any], kind: str) -> list[dict[str, Dim]]:
    listed = described.get(kind) or []
    try:
        if not isinstance(listed, list) or not all(isinstance(case, dict) for case in listed):
            raise ValueError("each must be a mapping, such as {m: 64, seed: 1}")
        if bad := [name for case in listed for name in case if not str(name).isidentifier() or type(name) is not str]:
            raise ValueError(f"{bad[0]!r} can't be the name of an argument")
        return [{name: as_dim(value) for name, value in case.items()} for case in listed]
    except ValueError as error:
        raise InputError(f"{file} has a bad row in `{kind}`: {error}") from error


def as_dim(value: Any) -> Dim:
    if isinstance(value, list) and all(type(each) is int and each >= 0 for each in value):
        return "-".join([_LIST, *map(str, value)])
    if value is None or isinstance(value, int | float | str):
        return value
    raise ValueError("a value must be a number, a word or a list of sizes")


def _as_given(value: Dim) -> Any:
    first, *rest = str(value).split("-")
    return list(map(int, rest)) if first == _LIST and rest and all(map(str.isdecimal, rest)) else value
