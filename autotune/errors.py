"""Errors whose message is meant for the user, and what is known of a failure besides its message."""

import errno
import signal
from enum import Enum

# Drivers, allocators and compilers report these only in words.
_NO_MEMORY_WORDS = ("out of memory", "can't allocate", "cannot allocate", "alloc_failed")
_NO_DISK_WORDS = ("No space left on device", "Disk quota exceeded")


class Cause(str, Enum):
    """The circumstance behind a trial's outcome, where that changes what the outcome says about its config."""

    NO_MEMORY = "no_memory"
    NO_DISK = "no_disk"
    ABANDONED_LOCK = "abandoned_lock"  # a killed build has left its lock file behind
    NOT_CAPTURABLE = "not_capturable"  # it ran as an ordinary call, but not while a graph was being captured
    PRUNED = "pruned"  # the kernel's own `early_config_prune` leaves it out
    REFUSED = "refused"  # the function that is tuned raises an error for it. It is illegal, and costs no trial.
    RETRIED = "retried"  # it passed under --retry-failed, which overrules its earlier failures
    # A captured kernel's config that is not known to be wrong. It never wins, but Triton may still choose it.
    DISPUTED = "disputed"  # nothing shows it to be right
    SUSPECT = "suspect"  # the program failed while it had this config, or one that gives the same answer


class CircumstanceError(RuntimeError):
    """A failure whose cause is known where it is raised."""

    def __init__(self, message: str, cause: Cause | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class InputError(ValueError):
    """Something the user gave can't be used. The command line prints the message and exits with 2."""


class StoreError(InputError):
    """The store can't be read or written."""


class StoreLockedError(StoreError):
    """Another process has held the store for longer than we would wait."""


class MissError(LookupError):
    """Under `strict`, a key has no winner."""


class UnusableConfigWarning(UserWarning):
    """A stored config was passed over, because its space has changed."""


def summarise(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip()


def cause_of(error: BaseException) -> Cause | None:
    """Judged from the exception and those that it was raised from, never from a traceback or a log."""
    kind, message = type(error).__name__, str(error)
    if isinstance(error, CircumstanceError):
        return error.cause
    if kind.endswith("MemoryError") or any(words in message.partition("\n")[0].lower() for words in _NO_MEMORY_WORDS):
        return Cause.NO_MEMORY
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(each in message for each in _NO_DISK_WORDS):
        return Cause.NO_DISK
    return cause_of(error.__cause__) if error.__cause__ else None


def ending_text(status: int) -> str:
    """How a process ended, from its exit status, which is negative for a signal. Real-time signals have no name."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by {next((each.name for each in signal.Signals if each == -status), f'signal {-status}')}"
