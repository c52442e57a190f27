"""How the command's process ends, also on an early Ctrl-C. The package imports this first; it needs nothing else."""

import atexit
import gc
import os
import sys
from types import TracebackType

INTERRUPTED = 130


def _is_the_command() -> bool:
    """A program that only imports autotune keeps its own tracebacks."""
    program, *arguments = getattr(sys, "argv", None) or [""]
    module = sys.orig_argv[-len(arguments) - 1] if program == "-m" else ""
    return os.path.basename(program) == "autotune" or module in ("autotune", "-mautotune")


def _without_traceback(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    # Python before 3.12 wraps an interrupt that falls within the making of a class.
    if not isinstance(error.__cause__ or error, KeyboardInterrupt):
        return sys.__excepthook__(kind, error, traceback)
    print("Interrupted.", file=sys.stderr, flush=True)
    os._exit(INTERRUPTED)


def _skip_last_collection() -> None:
    """It takes half a second. A task's file needs it: Triton would report the objects that are left as leaks."""
    if not {"torch", "triton"} & sys.modules.keys():
        gc.freeze()


if _is_the_command():
    sys.excepthook = _without_traceback
    atexit.register(_skip_last_collection)
