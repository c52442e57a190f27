"""Having every Python process of a command call a function of ours when it first imports some package.

Such a program has not asked for this package, and may have an `autotune` of its own. So our modules are kept out of
`sys.modules` until the program imports them itself.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.tasks.library import BUILT_IN_LIBRARIES, find_library

_CALLS = "AUTOTUNE_ON_IMPORT"  # read by boot/sitecustomize.py
CAPTURE_VARIABLE = "AUTOTUNE_CAPTURE"  # the folder in which a command's processes save their launches
_hidden: dict[str, ModuleType] = {}
_BOOT = str(Path(__file__).with_name("boot"))


def environment_calling(
    function: str, environment: Mapping[str, str] = os.environ, packages: Iterable[str] = ("triton",)
) -> dict[str, str]:
    """The environment for such a command. `function` is `module:name`, and is called with no arguments.

    It is called for each of the packages: after Triton is loaded, and before any other is.

    The command's Python need not have autotune or its dependencies, so that module may import only the standard
    library, torch and Triton.
    """
    paths = environment.get("PYTHONPATH", "")
    if _BOOT not in paths.split(os.pathsep):
        paths = os.pathsep.join(filter(None, [_BOOT, paths]))
    calls = dict.fromkeys([*environment.get(_CALLS, "").split(), *(f"{each}={function}" for each in packages)])
    return {**environment, "PYTHONPATH": paths, _CALLS: " ".join(calls)}


def _swap(modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    """Put these in the place of all that `sys.modules` has under our name, and return what it had."""
    taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "autotune"}
    sys.modules.update(modules)
    return taken


def hide_our_modules(theirs: Mapping[str, ModuleType]) -> None:
    for name in BUILT_IN_LIBRARIES:  # serving may need them, and can import nothing of ours from now on
        find_library(name)
    _hidden.update(_swap(theirs))
    sys.meta_path.insert(0, _NameFinder())


@contextmanager
def under_our_name() -> Iterator[None]:
    """For importing or pickling something of ours."""
    theirs = _swap(_hidden) if _hidden else None
    try:
        yield
    finally:
        if theirs is not None:
            _hidden.update(_swap(theirs))


class _NameFinder:
    """Gives `import autotune` what Python would find. If that is this package, or nothing, it gives the loaded one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "autotune" or not _hidden:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.origin and not Path(spec.origin).with_name("serve").joinpath("boot").is_dir():
            return spec
        return ModuleSpec(name, self, origin=_hidden[name].__file__)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        _swap(_hidden)  # Python hands the program whatever `sys.modules` then has
        _hidden.clear()
