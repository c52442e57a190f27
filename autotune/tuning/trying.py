"""One config in this process, with no worker in between, for a person who must see how it fails."""

import math
from collections.abc import Sequence

from autotune.core.devices import Device
from autotune.core.text import config_text
from autotune.errors import InputError
from autotune.records import Candidate, Config, Shape, Trial
from autotune.tasks.library import BUILT_IN_LIBRARIES, find_library
from autotune.tasks.task import Task, Variant
from autotune.tuning.jobs import choose_variants
from autotune.workers.device_lock import lock_path, turn
from autotune.workers.fork_server import as_a_worker


def _parameters(variant: Variant, shape: Shape, device: Device) -> list[str]:
    space = variant.space_for(device).for_shape(shape)
    return [*space.params, *space.derived]


def _variant_for(config: Config, variants: Sequence[Variant], shape: Shape, device: Device) -> Variant:
    known = {variant: _parameters(variant, shape, device) for variant in variants}
    fitting = [variant for variant in variants if config.keys() <= {*known[variant]}]
    if not fitting:
        offers = "; ".join(f"{variant.name} has {', '.join(names) or 'none'}" for variant, names in known.items())
        raise InputError(f"the config has parameters that its variant does not ({', '.join(config)}): {offers}")
    exact = [variant for variant in fitting if config.keys() == {*known[variant]}]
    if config and len(exact or fitting) > 1:
        raise InputError(f"the config suits {', '.join(each.name for each in exact or fitting)}: give --variant")
    return (exact or fitting)[0]


def complete(task: Task, shape: Shape, device: Device, variant_name: str | None, given: Config) -> Candidate:
    """Parameters that are left out take the default's values. Without a name, the parameters tell the variant."""
    variants, _ = choose_variants(task, device, [variant_name] if variant_name else [], None)
    variant = _variant_for(given, variants, shape, device)
    space = variant.space_for(device).for_shape(shape)
    first_values = {name: values[0] for name, values in space.params.items()}
    config = {**(space.default_config(shape) or first_values), **given}
    if (fitted := space.fit(config, shape)) is None:
        raise InputError(f"{config_text(config)} is not a legal config of {variant.name} for shape {shape}")
    return Candidate(variant.name, fitted)


def try_here(task: Task, shape: Shape, device: Device, timing: str, candidate: Candidate) -> Trial:
    """All that a trial and a round of a race ask of it. Raises WrongResult, or whatever the config raises."""
    import torch

    from autotune.measure.timer import make_timer
    from autotune.measure.trial import TrialRunner

    for name in BUILT_IN_LIBRARIES:
        find_library(name).locate()
    place = torch.device(device.torch_name)
    if device.backend != "cpu":
        torch.cuda.set_device(place)
    with turn(lock_path(device), lambda: None), as_a_worker():
        runner, trials = TrialRunner(task, shape, place, make_timer(timing, place)), []
        for race_round in (None, 0):
            runner.set_problem(candidate.variant, race_round)
            runner.prepare(candidate)
            trials.append(runner.check_and_time(candidate, race_round is not None, math.inf))
    return trials[0]
