"""Checkouts of aiter to export into, made up or copied, and a way to ask their own lookups."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from format_cases import save

OPS = Path("aiter/ops/triton")
CONFIGS = OPS / "configs"
OLD_BOUNDS = tuple(2**power for power in range(2, 14))
NEW_BOUNDS = (1, *OLD_BOUNDS)

_LOOKUP = """
import functools, json, pathlib
STANDARD_M_BOUNDS = {standard}
@functools.cache
def rows_of(name, suffixes, backend):
    configs = pathlib.Path(__file__).parents[1] / "configs"
    nested = [configs / "gfx950" / each / "gemm" / name.lower().replace("-", "_") for each in ("triton", "gluon")]
    places = [(each, "DEFAULT", name) for each in nested if {is_new} and backend in (None, each.parts[-3])]
    places += [(configs / "gemm" / each, f"gfx950-{{name}}", f"gfx950-{{name}}") for each in (backend or "", "")]
    folder, default, stem = next(place for place in places if (place[0] / f"{{place[1]}}.json").exists())
    paths = [folder / f"{{stem}}-{{suffix}}.json" for suffix in suffixes] + [folder / f"{{default}}.json"]
    return json.loads(next(path for path in paths if path.exists()).read_text())
def get_gemm_config(name, M, N=None, K=None, bounds=None, specialized_filename=None{more}):
    {absent}
    rows = rows_of(name, (specialized_filename or f"B={{B}}-N={{N}}-K={{K}}", f"N={{N}}-K={{K}}"), backend)
    bounds = bounds or {own} STANDARD_M_BOUNDS
    keys = [f"M_LEQ_{{b}}" for b in bounds if M <= b] + [f"M_GEQ_{{b}}" for b in bounds[::-1] if M >= b] + ["any"]
    return next(rows[key] for key in keys if key in rows), True
"""


def made_up(folder, is_new, files, callers=""):
    """A checkout with a lookup of our own, which behaves as aiter's older or newer one does."""
    newer = {"standard": NEW_BOUNDS, "more": ", backend=None, B=None", "absent": "", "own": 'rows.get("M_BOUNDS") or'}
    older = {"standard": OLD_BOUNDS, "more": "", "absent": "backend = B = None", "own": ""}
    save(Path(folder, OPS, "utils/gemm_config_utils.py"), _LOOKUP.format(is_new=is_new, **(newer if is_new else older)))
    save(Path(folder, OPS, "gemm/callers.py"), callers)
    for name, rows in files.items():
        save(Path(folder, CONFIGS, name), rows if isinstance(rows, str) else json.dumps(rows, indent=2))
    return Path(folder)


def copied(checkout, folder):
    """The Triton ops of a real checkout."""
    shutil.copytree(Path(checkout, OPS), Path(folder, OPS), ignore=shutil.ignore_patterns("aot", "__pycache__"))
    return Path(folder)


def _load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module


def utility(checkout, name, arch="gfx950"):
    """One of a checkout's modules in `utils`, with empty caches, on a machine that it takes for `arch`."""
    utils, package = Path(checkout, OPS, "utils").resolve(), "aiter.ops.triton.utils"
    arch_info = SimpleNamespace(get_arch=lambda: arch)
    stand_ins = {f"{package}._triton": SimpleNamespace(arch_info=arch_info), "triton": mock.MagicMock()}
    with mock.patch.dict(sys.modules, stand_ins):
        if (utils / "core.py").exists():
            _load(f"{package}.core", utils / "core.py")
        return _load(f"{package}.{name}", utils / f"{name}.py")


def answers(checkout, name, *n_k, sizes=range(1, 8200), arch="gfx950", **options):
    """By M, what the checkout's `get_gemm_config` returns."""
    lookup = utility(checkout, "gemm_config_utils", arch).get_gemm_config
    return {m: lookup(name, m, *n_k, **options)[0] for m in sizes}
