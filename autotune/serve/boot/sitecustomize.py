"""Python runs this at its start when this folder is on PYTHONPATH: see ../startup.py.

Any Python that the command starts runs it, however old, so it loads nothing of autotune until Triton is imported.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


class _TritonWatcher:
    """Finds Triton as Python would, and acts once it is loaded. A program may look for it without importing it."""

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "triton":
            return None
        others = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.origin:
            load = spec.loader.exec_module

            def exec_module(module):  # type: ignore[no-untyped-def]
                load(module)
                if module.__name__ == "triton":
                    _call_functions()

            spec.loader.exec_module = exec_module
        return spec


def _call_functions() -> None:
    import importlib

    origin = getattr(sys.modules.get("autotune"), "__file__", None) or os.sep
    is_imported = os.path.isdir(os.path.join(os.path.dirname(origin), "serve", "boot"))
    theirs = {} if is_imported else _take_modules()
    try:
        if not is_imported:
            _load_autotune()
        for call in os.environ.get("AUTOTUNE_ON_TRITON", "").split():
            module, _, function = call.partition(":")
            getattr(importlib.import_module(module), function)()
        if not is_imported:
            importlib.import_module("autotune.serve.startup").hide_our_modules(theirs)
    except Exception as error:
        if not is_imported:
            _take_modules()
            sys.modules.update(theirs)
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
    if "triton" in sys.modules:  # a .pth file has imported it
        _call_functions()
    else:
        sys.meta_path.insert(0, _TritonWatcher())
    _run_hidden_sitecustomize()
