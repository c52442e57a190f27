"""Inside a worker: finding out about a saved call what its tuning must know, and making it at other sizes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from autotune.capture.calls.replay import CallReplay
from autotune.capture.calls.saving import CallSaving, split_result
from autotune.capture.draws import holds_indices
from autotune.capture.folder import CaptureFolder, Findings, LaunchFolder, Unreplayable
from autotune.check.closeness import excess
from autotune.check.tensors import as_bits
from autotune.launches.notes import noting_launches
from autotune.libraries.aiter.row_finding import row_of, rows_beside, seeds_for
from autotune.records import Config, Shape
from autotune.serve.calls.form import is_tensor, leaves_of, rules_in
from autotune.tasks.definitions import code_of_function


class Surveyor:
    """tensors: gives the call's tensors as they were saved."""

    def __init__(self, replay: CallReplay, tensors: Callable[[], list[torch.Tensor]]) -> None:
        self._replay, self._tensors = replay, tensors

    def look(self, is_the_programs: bool, with_values: bool) -> Findings:
        """Make the call as the program did. One that was made from it has no kernels yet, and launches none.

        with_values: also read all files of its family.
        """
        replay, call, tensors = self._replay, self._replay.call, self._tensors()
        source = replay.captured.source
        if replay.recipe.is_moved and source and code_of_function(replay.function).digest != source.digest:
            raise Unreplayable("its code has changed since it was captured")
        answers = replay.answers(replay.own, replay.arguments_of(tensors)[0])
        with noting_launches(skips=not is_the_programs) as launches:
            replay.results(replay.own, tensors, answers)
        asked = [(each.lookup, each.key) for each in answers.questions]
        if asked[: len(call.questions)] != [(each.lookup, each.key) for each in call.questions]:
            raise Unreplayable("outside the program it makes other lookups, so something in the program changes it")
        if (
            call.launches
            and launches is not None
            and [each[:2] for each in launches[: len(call.launches)]] != call.launches
        ):
            raise Unreplayable("outside the program it launches other kernels, so something in the program changes it")
        if not call.aiter:
            return Findings()
        pairs = zip(call.questions, answers.asked, strict=False)
        rows = [row_of(call.aiter, question.lookup, *asked) for question, asked in pairs]
        values: dict[str, list[Any]] = {}
        for row in filter(None, rows) if with_values else ():
            for name, value in (item for each in rows_beside(call.aiter, row) for item in each.items()):
                values.setdefault(name, []).append(value)
        seeds = seeds_for(call.aiter, rows[0]) if rows[0] else []
        return Findings([] if None in rows else list(filter(None, rows)), values, seeds)

    def effects(self, start: Config, others: Mapping[str, Sequence[Any]]) -> dict[str, str]:
        """For each parameter, what its other values change: the `result`, the `launches`, or `nothing` that is seen."""

        def outcome(config: Config) -> tuple[str, Any]:
            arguments = replay.arguments_of(tensors)[0]
            with noting_launches(skips=True) as launches:
                result = replay.answers(config, arguments).during(replay.function, *replay.positioned(arguments))
            return split_result(result)[1], launches

        replay, tensors, found = self._replay, self._tensors(), {}
        returned, launches = outcome(start)
        for name, values in others.items():
            outcomes = []
            for value in values:
                with suppress(Exception):  # it refuses the value
                    outcomes.append(outcome({**start, name: value}))
            is_idle = launches and len(outcomes) == len(values) and all(each[1] == launches for each in outcomes)
            changes_result = any(each[0] != returned for each in outcomes)
            found[name] = "result" if changes_result else "nothing" if is_idle else "launches"
        return found

    def resize(self, capture: Path, target: Path, template: Shape, old: int, new: int) -> None:
        """Save the call at another size, made by cutting or repeating rows."""
        replay, arguments = self._replay, self._resized(template, old, new)
        answers = replay.answers({}, arguments)
        saving = CallSaving(
            CaptureFolder(capture), LaunchFolder(target), replay.captured.kernel, arguments, answers, ()
        )
        saving.run(replay.function, *replay.positioned(arguments), like=replay.captured)

    def has_rows(self, template: Shape, old: int, new: int) -> bool:
        """Whether a guess at the batch is right: only the lookup's M follows it, and the rows of the results stay."""
        replay, sides = self._replay, []
        for size, skips in ((new, True), (new, False), (old, False)):
            arguments = self._resized(template, old, size)
            answers = replay.answers(replay.own, arguments)
            with noting_launches(skips):
                results = split_result(answers.during(replay.function, *replay.positioned(arguments)))[0]
            if answers.questions[0].key != Shape(replay.call.questions[0].key, M=size):
                return False
            sides.append([*results, *filter(is_tensor, leaves_of(arguments).values())])
        return all(map(_agree_where_they_overlap, *sides[1:]))

    def _resized(self, template: Shape, old: int, new: int) -> dict[str, Any]:
        tensors, rules = self._tensors(), rules_in(template)
        arguments = self._replay.arguments_of(tensors)[0]
        leaves, sizes = leaves_of(arguments), dict[int, list[int]]()
        numbers = {(each.data_ptr(), each.shape, each.stride()): number for number, each in enumerate(tensors)}
        integers = {}
        for (name, place), (factor, more) in rules.items():
            if is_tensor(leaf := leaves[name]):
                number = numbers[leaf.data_ptr(), leaf.shape, leaf.stride()]
                sizes.setdefault(number, list(leaf.shape))[place] = factor * new + more
            elif type(arguments.get(name := name if name in arguments else name[:-1])) is int:
                integers[name] = factor * new + more
            else:
                raise Unreplayable(f"its argument {name} can't be made for another size")
        resized = [_with_size(each, sizes.get(number)) for number, each in enumerate(tensors)]
        for before, after in zip(tensors[: self._replay.call.results.start], resized, strict=False):
            if holds_indices(before) and before.numel() and not _suit(before, after, rules.values(), old, new):
                raise Unreplayable("its indices would not suit another size")
        return self._replay.arguments_of(resized)[0] | integers


def _suit(before: torch.Tensor, after: torch.Tensor, rules: Collection[tuple[int, int]], old: int, new: int) -> bool:
    """Whether indices or lengths stay within each dim that they were within. Offsets can be cut, but not repeated."""
    if new > old:
        return set(rules) == {(1, 0)} and int(before.max()) != old
    then, now = int(before.max()), int(after.max())
    lengths = ((factor * old + more, factor * new + more) for factor, more in rules)
    return all(then > was or now < length or (then, now) == (was, length) for was, length in lengths)


def _with_size(tensor: torch.Tensor, size: Sequence[int] | None) -> torch.Tensor:
    """Its dims keep their order in memory."""
    if size is None:
        return tensor
    bits = as_bits(tensor)
    for dim, (old, new) in enumerate(zip(tensor.shape, size, strict=True)):
        bits = bits if old == new else bits.index_select(dim, torch.arange(new, device=bits.device) % old)
    order = sorted(range(tensor.ndim), key=lambda dim: (-tensor.stride()[dim], dim))
    resized = torch.empty_permuted(size, order, dtype=tensor.dtype, device=tensor.device)
    as_bits(resized).copy_(bits)
    return resized


def _agree_where_they_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.ndim != b.ndim or not (a.numel() and b.numel()):
        return a.ndim == b.ndim
    both = tuple(slice(min(pair)) for pair in zip(a.shape, b.shape, strict=True))
    return torch.equal(as_bits(a[both]), as_bits(b[both])) or excess(a[both], b[both]) <= 1
