"""Triton's verdicts on a config: whether it compiles and loads, and the reason where it does not."""

import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from autotune.errors import summarise

_REFUSALS = ("CompilationError", "OutOfResources", "PTXASError")
_TRITONS_FRAME = re.compile(r'File "[^"]*/triton/')  # of a crash's stack. A warning names Triton's files too.


def load(compiled: Any) -> None:
    """Loading is what finds that a kernel needs too much shared memory. The interpreter compiles none."""
    if compiled:
        compiled[1, 1, 1]


def relauncher(compiled: Any, grid: Sequence[int]) -> Callable[..., None]:
    """Launches a compiled kernel with none of Triton's binding: `launch(*arguments, stream=current_stream(0))`."""
    return compiled[(*grid, 1, 1)[:3]]


def stream_getter() -> Callable[[int], int]:
    """Gives the current stream of a GPU, by its index."""
    import triton

    return triton.runtime.driver.active.get_current_stream


def is_compile_error(error: BaseException) -> bool:
    """Triton's own verdicts, and failures of its compiler passes, which arrive as plain RuntimeErrors."""
    if any(cls.__name__ in _REFUSALS for cls in type(error).__mro__):
        return True
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    in_backend = bool(files) and "/triton/backends/" in files[-1] and files[-1].endswith("compiler.py")
    return in_backend and isinstance(error, RuntimeError)


def is_misfit(error: BaseException) -> bool:
    """Whether Triton refused a config before it ran, so that another may be launched in its place."""
    if is_compile_error(error):
        return True
    while error.__cause__:  # the interpreter wraps what it raises, once for each call level
        error = error.__cause__
    raised_in = [frame for frame in traceback.extract_tb(error.__traceback__)[-1:] if "/triton/" in frame.filename]
    return any("static_assert" in frame.name or frame.filename.endswith("/compiler.py") for frame in raised_in)


def crashed_in_triton(stack: str) -> bool:
    """From the stack that a process printed as it died, which is all that it leaves."""
    return bool(_TRITONS_FRAME.search(stack))


def explain(error: BaseException) -> str:
    """The innermost cause first: Triton wraps it in one excerpt of source for each call level."""
    while error.__cause__ and type(error).__name__ == "CompilationError":
        error = error.__cause__
    message = getattr(error, "error_message", None)
    return f"{type(error).__name__}: {message}\n{error}" if message else summarise(error)
