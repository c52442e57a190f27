"""A GPU kernel autotuner with a persistent config database. Importing it loads only the standard library."""

# First, so that an early Ctrl-C ends the command quietly.
import autotune.core.command_start as _command_start  # noqa: F401

# isort: split
from autotune import ops
from autotune.errors import InputError
from autotune.formats.table import Table
from autotune.leaderboard.literals import submission_changed
from autotune.lookup import get_best_config, reload
from autotune.serve.catalogue import BestConfig
from autotune.serve.decorator import autotune
from autotune.serve.install import install
from autotune.serve.staleness import SOURCE_JUDGES
from autotune.spaces.space import Space
from autotune.tasks.task import Task, Variant, Work
from autotune.tune import tune

SOURCE_JUDGES.append(submission_changed)

__all__ = [
    "BestConfig",
    "InputError",
    "Space",
    "Table",
    "Task",
    "Variant",
    "Work",
    "autotune",
    "get_best_config",
    "install",
    "ops",
    "reload",
    "tune",
]
