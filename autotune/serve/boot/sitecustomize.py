"""Python runs this at its start when this folder is on PYTHONPATH: see ../startup.py.

Any Python that the command starts runs it, however old, so it loads nothing of autotune until Triton is imported,
or a package with a function to tune or to serve.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_waiting: "dict[str, list[str]]" = {}  # the functions to call, by package
_startup = None  # the module, once it is loaded


class _Watcher:
    """Acts once Triton is loaded, and before any other package is. A program may look for one without importing it."""

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        package = name.partition(".")[0]
        if package not in _waiting or (package == "triton" and name != package):
            return None
        asked = sys.meta_path[: sys.meta_path.index(self) + 1]
        if package != "triton":
            _call_functions(package)  # which may add a finder
        others = (each for each in list(sys.meta_path) if each not in asked and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if package == "triton" and spec and spec.origin:
            load = spec.loader.exec_module

            def exec_module(module):  # type: ignore[no-untyped-def]
                load(module)
                if module.__name__ == "triton":
                    _call_functions("triton")

            spec.loader.exec_module = exec_module
        return spec


def _call_functions(package: str) -> None:
    import importlib

    global _startup
    origin = getattr(sys.modules.get("autotune"), "__file__", None) or os.sep
    is_new = not _startup and not os.path.isdir(os.path.join(os.path.dirname(origin), "serve", "boot"))
    theirs = _take_modules() if is_new else {}
    try:
        if is_new:
            _load_autotune()
        _startup = _startup or importlib.import_module("autotune.serve.startup")
        with _startup.under_our_name():
            for call in _waiting.pop(package, ()):
                module, _, function = call.partition(":")
                getattr(importlib.import_module(module), function)()
        if is_new:
            _startup.hide_our_modules(theirs)
    except Exception as error:
        if is_new:
            _take_modules()
            sys.modules.update(theirs)
            _waiting.clear()
        sys.stderr.write(f"autotune: process {os.getpid()} runs without it: {type(error).__name__}: {error}\n")


def _take_modules():  # type: ignore[no-untyped-def]
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "autotune"}


def _load_autotune() -> None:
    """From its own folder, since putting that folder's parent on the path could bring another torch with it."""
    import importlib.util

    spec = importlib.util.spec_from_file_location("autotune", os.path.join(_PACKAGE, "__init__.py"))
    assert spec and spec.loader
    sys.modules["autotune"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["autotune"])


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    own = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = own


if __name__ == "sitecustomize":
    for _wish in os.environ.get("AUTOTUNE_ON_IMPORT", "").split():
        _waiting.setdefault(_wish.partition("=")[0], []).append(_wish.partition("=")[2])
    sys.meta_path.insert(0, _Watcher())
    for _package in [each for each in _waiting if each in sys.modules]:  # a .pth file has imported it
        _call_functions(_package)
    _run_hidden_sitecustomize()
