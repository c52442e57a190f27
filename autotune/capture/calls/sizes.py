"""Which of a function's calls differ only in their batch, and which buckets their sizes fall into."""

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from autotune.capture.judge import Witness
from autotune.libraries.aiter.lookups import GEMM_LOOKUP
from autotune.records import Shape
from autotune.serve.calls.form import Position, following, numbers_in, skeleton_of, with_numbers
from autotune.serve.calls.lookups import Question

_BATCH = re.compile(r"m_?|bs?|batch(_size)?|(n|num)_?(tokens|rows)|tokens|rows", re.IGNORECASE)
_MOST_GUESSES = 16


@dataclass
class SizedCalls:
    """The saved calls of one template, by size. Without an `M` in the template there is one size."""

    template: Shape
    by_size: dict[int, list[Witness]]


def first_question(witness: Witness) -> Question:
    assert witness.captured.call
    return witness.captured.call.questions[0]


def gemm_size(witness: Witness) -> int | None:
    """The M with which a call asks aiter's lookup for GEMMs."""
    question = first_question(witness)
    return question.key.get("M") if question.lookup.endswith(f":{GEMM_LOOKUP}") else None


def _kind(witness: Witness) -> Hashable:
    captured, question = witness.captured, first_question(witness)
    assert captured.call
    file = Shape(question.key, M=0) if gemm_size(witness) else None
    lookups = tuple(each.lookup for each in captured.call.questions)
    return captured.kernel, captured.device.key, tuple(captured.knobs.items()), skeleton_of(captured.key), lookups, file


def _leading(form: Shape) -> list[Position]:
    """The dims of its tensors that may be a batch: all but the last of several."""
    numbers = numbers_in(form)
    of_tensors = (position for position in numbers if isinstance(form[position[0]], str))
    return [(name, place) for name, place in of_tensors if not place or (name, place + 1) in numbers]


def _batch_of(calls: Sequence[Witness]) -> tuple[list[int], dict[Position, str]] | None:
    """Their sizes, with the numbers that follow those. It is the first number by which some of the calls are one."""
    forms, keys = [each.captured.key for each in calls], [first_question(each).key for each in calls]
    numbers = list(map(numbers_in, forms))
    columns = {position: [each[position] for each in numbers] for position in numbers[0]}
    asked = [[key.get(name) for key in keys] for name in keys[0] if _BATCH.fullmatch(name)]
    candidates = [sizes for sizes in columns.values() if sizes in asked]
    if not gemm_size(calls[0]):  # a table of where sequences start has one entry more than there are sequences
        candidates += [[n - more for n in columns[position]] for more in (0, 1) for position in _leading(forms[0])]
    for sizes in (sizes for sizes in candidates if min(sizes) > 0):
        rules = following(list(zip(sizes, forms, strict=True)))
        if len({with_numbers(form, rules) for form in forms}) < len(set(forms)):
            return sizes, rules
    return None


def by_template(witnesses: Sequence[Witness]) -> Iterator[SizedCalls]:
    kinds: dict[Hashable, list[Witness]] = {}
    for witness in witnesses:
        kinds.setdefault(_kind(witness), []).append(witness)
    for calls in kinds.values():
        batch, found = _batch_of(calls), dict[Shape, SizedCalls]()
        for number, call in enumerate(calls):
            form = call.captured.key
            template, numbers = with_numbers(form, batch[1]) if batch else form, numbers_in(form)
            size = batch[0][number] if batch else gemm_size(call) or next(map(numbers.get, _leading(form)), 1) or 1
            found.setdefault(template, SizedCalls(template, {})).by_size.setdefault(size, []).append(call)
        yield from found.values()


def guessed_templates(form: Shape, size: int) -> Iterator[Shape]:
    """For a call that was seen at one size: in each argument one number that equals it, or none. The most first."""
    choices: dict[str, list[Position | None]] = {}
    for position, number in numbers_in(form).items():
        if number == size:
            choices.setdefault(position[0], [None]).insert(-1, position)
    guesses = itertools.islice(itertools.product(*choices.values()), _MOST_GUESSES**2)
    for guess in sorted(filter(any, guesses), key=lambda guess: guess.count(None))[:_MOST_GUESSES]:
        yield with_numbers(form, dict.fromkeys(filter(None, guess), "M"))
