"""How our code behaves inside a captured program, whose work it must never stop."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from autotune.capture.folder import CapturedKernel, CaptureFolder, LaunchFolder, Unreplayable
from autotune.errors import summarise
from autotune.serve.reading import warn_once
from autotune.serve.startup import CAPTURE_VARIABLE, under_our_name


def folder_in_use() -> CaptureFolder | None:
    """None in a process that has outlived the command."""
    path = os.environ.get(CAPTURE_VARIABLE)
    return CaptureFolder(Path(path)) if path and os.path.isdir(path) else None


@contextlib.contextmanager
def harmless() -> Iterator[None]:
    """No fault of ours may stop the program. If the fault is the program's own, its launch is about to meet it too."""
    try:
        yield
    except OSError as error:
        warn_once(f"Launches can't be saved for tuning: {error.strerror}.")
    except Exception as error:
        warn_once(f"A launch is left out of the tuning: {summarise(error).splitlines()[0]}")


@cache
def imported(name: str) -> Any:
    """A module beside this one that needs torch. Each import under our name goes through all of `sys.modules`."""
    with under_our_name():
        return importlib.import_module(f"autotune.capture.{name}")


@contextlib.contextmanager
def skipped_on_error(captured: CapturedKernel, folder: LaunchFolder) -> Iterator[None]:
    """The reason is kept for the run's table."""
    with under_our_name():
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, Unreplayable) else f"it can't be saved: {summarise(error)}"
            with contextlib.suppress(Exception):
                folder.drop_storages()
                folder.describe(replace(captured, skipped=reason))
