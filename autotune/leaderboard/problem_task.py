"""The task of a problem's folder. Its one input is what `generate_input` returns, and only workers execute its code."""

from functools import partial
from pathlib import Path
from typing import Any

from autotune.core.devices import DEVICE_NAMES, named_device
from autotune.leaderboard.boards import Board, add_board
from autotune.leaderboard.problem_folder import ProblemFolder, remember_folder
from autotune.records import Shape
from autotune.tasks.load import FILES, RECIPES
from autotune.tasks.task import Task, Variant

_GEMM = ("m", "n", "k")


def task_in(folder: Path) -> Task:
    """For a folder that the user names."""
    problem = ProblemFolder.read(folder)
    remember_folder(problem.name, problem.path)
    return task_of_problem(problem)


def task_of_problem(problem: ProblemFolder) -> Task:
    reference = partial(_in_worker, problem, "reference")
    own = Variant("reference", prepare=partial(_in_worker, problem, "as_variant"), precompile=False)
    task = Task(
        problem.name,
        problem.dims,
        partial(_in_worker, problem, "make_inputs"),
        reference,
        [own],
        scratch=[0],  # the leaderboard lets a call write to any of it, and it often holds the output's buffer
        compare=partial(_compare, problem),
        validate=partial(_validate, problem),
        shape_sets={"leaderboard": problem.timed, "leaderboard-tests": problem.tested},
    )
    RECIPES[task], FILES[task] = partial(task_of_problem, problem), problem.path
    gpu = min(problem.gpus, key=lambda name: (name.lower() not in DEVICE_NAMES, not named_device(name)), default="")
    tiled = _GEMM if set(_GEMM) <= set(problem.dims) else ()
    add_board(Board(problem.name, task.name, tiled_dims=tiled, gpu=gpu, problem=problem))
    return task


def _in_worker(problem: ProblemFolder, method: str, *args: Any) -> Any:
    from autotune.leaderboard.problem_code import code_of

    return getattr(code_of(problem), method)(*args)


def _compare(problem: ProblemFolder, output: Any, expected: Any, data: Any) -> bool:
    return _in_worker(problem, "compare", output, expected, data)


def _validate(problem: ProblemFolder, shape: Shape) -> None:
    for dim, value in shape.items():
        listed = [each[dim] for each in (*problem.timed, *problem.tested)]
        if all(type(each) is int and each > 0 for each in listed) and not (type(value) is int and value > 0):
            raise ValueError(f"{dim} must be a positive whole number, not {value!r}")
