"""`try --from DIR`: one key of a kept capture, as a task with a right answer."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

from autotune.capture.compiles import EarlyCompiles
from autotune.capture.election import Election
from autotune.capture.folder import Unreplayable, Wanted
from autotune.capture.judge import Judge
from autotune.capture.kept import KeptCapture
from autotune.capture.keys import outcome_of_each_key, witnesses_in
from autotune.capture.program import capture_folder
from autotune.capture.task import task_of
from autotune.core.devices import Device
from autotune.db.names import match_key, match_name
from autotune.errors import InputError
from autotune.records import Config, Shape
from autotune.spaces.space import Space
from autotune.tasks.task import Task
from autotune.workers.process import DEFAULT_TIMEOUT_S


@contextmanager
def captured_task(
    kept: KeptCapture, name: str, key: str | None, device: Device, config: Config
) -> Iterator[tuple[Task, Shape]]:
    """Its configs vote first, in a worker. config: a function's space is its library's own config with these values."""
    with capture_folder(kept.wanted(Wanted())) as folder:
        kept.restore(folder, device)
        saved = witnesses_in(folder)
        if not (kernel := match_name(name, names := sorted({each.captured.kernel for each in saved}))):
            raise InputError(f"{kept.path} has no kernel {name}; it has {', '.join(names) or 'none'}")
        ours = [each for each in saved if each.captured.kernel == kernel]
        shape = match_key(key, (each.captured.key for each in ours), kernel)
        outcomes, _ = outcome_of_each_key([each for each in ours if each.captured.key == shape], folder)
        if why := outcomes[0].remark if outcomes else "no such launch was captured":
            raise InputError(f"{kernel} can't be tried at {shape.key}: {why.removeprefix('skipped: ')}")
        with (
            closing(EarlyCompiles(folder, None)) as compiles,
            closing(Election(device, DEFAULT_TIMEOUT_S, lambda: None)) as election,
        ):
            judge = Judge(outcomes[0].witnesses, election, compiles)
            try:
                judge.find_reference({}, math.inf)
            except Unreplayable as reason:
                judge.dispute = str(reason)
        if judge.dispute:
            raise InputError(f"{kernel} has no right answer to compare with: {judge.dispute}")
        captured = outcomes[0].captured
        space = Space({each: [config.get(each, value)] for each, value in captured.listed[0].items()})
        yield task_of(outcomes[0].folder.path, **{"space": space} if captured.call else {}), shape
