"""The direction of the imports, and what they load."""

import ast
import graphlib
import importlib
import re
import sys
from collections import Counter
from functools import cache

import pytest
from support import ROOT, python

from autotune.tasks.fingerprint import canonical

# From the ground up. A part imports only from the floors below its own, and from itself.
FLOORS = [
    "errors kernels",
    "records",
    "core",
    "plan spaces launches",
    "emulator tasks",
    "db",
    "serve",
    "lookup ops",
    "check",
    "workers",
    "search measure",
    "tuning",
    "tune",
    "formats",
    "libraries",
    "leaderboard",
    "capture",
    "report",
    "cli",
    "__init__ __main__",
]
FLOOR_OF = {part: number for number, floor in enumerate(FLOORS) for part in floor.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("autotune/**/*.py")
}


def part_of(module):
    return [*module.split("."), "__init__"][1]


@cache
def imports_of(module):
    """Those inside functions count too."""
    named = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            named |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            named |= {each if each in FILES else node.module for each in whole}
    return named & FILES.keys()


def test_the_command_line_loads_nothing_heavy_before_a_run_can_start_its_workers():
    code = "import sys, autotune.cli; print({'torch', 'triton', 'sqlalchemy', 'optuna', 'numpy'} & set(sys.modules))"
    assert python("-c", code).strip() == "set()"


def test_imports_only_go_down():
    upward = [
        (module, needed)
        for module in FILES
        for needed in imports_of(module)
        if part_of(needed) != part_of(module) and FLOOR_OF[part_of(needed)] >= FLOOR_OF[part_of(module)]
    ]
    assert upward == []


def test_no_imports_go_in_a_circle():
    assert len(list(graphlib.TopologicalSorter({name: imports_of(name) for name in FILES}).static_order())) == len(
        FILES
    )


def test_few_modules_lie_at_the_top():
    assert len(list(ROOT.glob("autotune/*.py"))) <= 8


@pytest.mark.slow
def test_the_lower_floors_decide_nothing_by_a_built_in_name():
    built_in = (
        "db.upgrade",
        "emulator",
        "kernels",
        "launches.standin.interpreter",  # fp8 is a format there
        "ops",
        "spaces.aiter",
        "spaces.m",
        "tasks.aiter",
        "tasks.availability",
        "tasks.m",
    )
    words = re.compile("aiter|mxfp4|mla|fp8|(?<!--)submission", re.IGNORECASE)  # a message may name the option
    found = []
    for module, path in FILES.items():
        if FLOOR_OF[part_of(module)] < FLOOR_OF["formats"] and not module.partition(".")[2].startswith(built_in):
            statements = ast.parse(path.read_text()).body
            code = canonical([each for each in statements if not ast.unparse(each).startswith("BUILT_IN")])
            found += [(module, word) for word in words.findall(code)]
    assert found == []


def test_the_public_names_keep_their_paths():
    public = {
        "": "BestConfig InputError Space Table Task Variant Work autotune get_best_config ops reload tune",
        ".errors": "InputError StoreError summarise",
        ".records": "Candidate Compiled Origin Series Shape Status Trial Winner decode_config encode_config",
        ".ops": "mla_decode mxfp4_gemm",
        ".plan": "Observer RunResult",
        ".lookup": "UnusableConfigWarning get_best_config reload",
        ".search.sampler": "GuidedSampler",
    }
    for module, names in public.items():
        assert set(names.split()) <= vars(importlib.import_module(f"autotune{module}")).keys()


def test_every_class_has_a_name_of_its_own():
    trees = (ast.parse(path.read_text()) for path in FILES.values())
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.slow
def test_only_one_folder_knows_tritons_insides():
    insides = re.compile(
        r"triton\.(runtime|compiler|backends|knobs|testing|JITFunction)\b|\.(nargs|arg_names|base_fn)\b"
    )
    others = (module for module in FILES if part_of(module) not in ("launches", "kernels"))
    assert [module for module in others if insides.search(ast.unparse(ast.parse(FILES[module].read_text())))] == []


def test_importing_the_package_loads_only_the_standard_library():
    code = (
        "import sys; old = set(sys.modules); import autotune; print(*{m.split('.')[0] for m in set(sys.modules) - old})"
    )
    assert set(python("-c", code).split()) - sys.stdlib_module_names == {"autotune"}
