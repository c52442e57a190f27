"""Makes the `autotune` command end quietly on an early Ctrl-C, and exit quickly. The package imports this first."""

import atexit
import gc
import os
import sys
from types import TracebackType

INTERRUPTED = 130


def _is_the_command() -> bool:
    """Whether this process is the `autotune` command. A program that only imports autotune keeps its tracebacks."""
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
    """Skip the garbage collection at exit, which takes half a second. Without it Triton would report leaks, though."""
    if not {"torch", "triton"} & sys.modules.keys():
        gc.freeze()


if _is_the_command():
    sys.excepthook = _without_traceback
    atexit.register(_skip_last_collection)
