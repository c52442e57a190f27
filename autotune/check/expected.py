"""Whether a call did what the reference does: all that it returned, and all that it wrote."""

import cmath
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy
import torch

from autotune.check.closeness import ExpectedTensor, default_tolerance
from autotune.check.memory import Arguments, poison
from autotune.check.tensors import (
    Path,
    address,
    as_bits,
    copy_of,
    layout,
    leaves,
    parts,
    snapshot,
    tensors_in,
    with_tensors,
)

# By whether they are on the CPU. On a GPU, copies are judged together, since each verdict stalls the host.
_MOST_WAITING_BYTES = {False: 64 << 20, True: 0}
Output = tuple[Collection[Any], Any]  # what a dict of tolerances may call it, and its value


class WrongResult(Exception):
    """A call's result differs from the reference's. The message says where, and by how much."""

    pass


def results_in(value: Any) -> dict[Path, Any]:
    """The tensors and scalars in an output."""
    found = {}
    for path, leaf in leaves(value):
        if isinstance(leaf, numpy.ndarray | numpy.generic):
            leaf = torch.from_numpy(leaf.copy()) if isinstance(leaf, numpy.ndarray) else leaf.item()
        if isinstance(leaf, torch.Tensor | int | float | complex | str):
            found[path] = leaf
    return found


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)} on {value.device}" if hasattr(value, "device") else repr(value)


class TensorComparison:
    """Compares one tensor of each call with the reference's.

    Most calls repeat an answer bit for bit, so only those that differ from the last right one are judged.
    """

    def __init__(self, label: str, expected: ExpectedTensor) -> None:
        self.label, self.expected = label, expected
        self._right = expected.bits
        self._waiting: list[torch.Tensor] = []
        self.must_repeat = False

    def watch(self, output: Any) -> None:
        wanted = self.expected
        if not torch.is_tensor(output) or (output.shape, output.dtype, output.device) != wanted.form:
            raise WrongResult(f"{self.label} is {_describe(output)}, but the reference gives {_describe(wanted)}")
        if output.nbytes > _MOST_WAITING_BYTES[output.is_cpu]:
            if not torch.equal(as_bits(output), self._right):
                self._require(snapshot(output)[None])
        else:
            self._waiting.append(snapshot(output))
            if len(self._waiting) * output.nbytes > _MOST_WAITING_BYTES[output.is_cpu]:
                self.judge()

    def judge(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            calls = torch.stack(waiting) if len(waiting) > 1 else waiting[0][None]
            if not torch.equal(calls, self._right.expand_as(calls)):
                self._require(calls)

    def forget(self) -> None:
        self._waiting = []

    def _require(self, calls: torch.Tensor) -> None:
        if self.expected.excess(calls) > 1:
            raise WrongResult(f"in {self.label}, {self.expected.mismatch(calls)}")
        if self.must_repeat:
            raise WrongResult(f"{self.label} changes between calls on the same inputs")
        self._right = calls[0] if len(calls) == 1 else calls[-1].clone()


class ScalarComparison:
    """Compares a number or string that a call returned with the reference's."""

    def __init__(self, label: str, value: Any, tolerance: float | None) -> None:
        self._label, self._value = label, value
        self._tolerance = default_tolerance(torch.float32) if tolerance is None else tolerance

    def watch(self, output: Any) -> None:
        if isinstance(self._value, float | complex) and isinstance(output, int | float | complex):
            is_right = cmath.isnan(self._value) or cmath.isclose(output, self._value, rel_tol=self._tolerance)
        else:
            is_right = not torch.is_tensor(output) and output == self._value
        if not is_right:
            raise WrongResult(f"{self._label} is {_describe(output)}, but the reference gives {self._value!r}")


class CustomComparison:
    """Applies a task's own `compare`, which may return a verdict or assert, and may take the inputs too."""

    def __init__(self, compare: Callable[..., Any], answer: Any, inputs: Sequence[Any]) -> None:
        self._compare, self._answer, self._inputs = compare, answer, inputs
        self._right: dict[Path, Any] | None = None

    @cached_property
    def _further_arguments(self) -> Sequence[Any]:
        try:
            parameters = list(inspect.signature(self._compare).parameters.values())
        except ValueError:  # a built-in function has no signature
            return ()
        wanted = [each for each in parameters if each.kind <= each.VAR_POSITIONAL and each.default is each.empty][2:]
        is_one = len(wanted) == 1 and wanted[0].kind != wanted[0].VAR_POSITIONAL
        if is_one and (wanted[0].name in ("inputs", "args") or len(self._inputs) > 1):
            return [tuple(self._inputs)]
        return self._inputs if wanted else ()

    def _verdict(self, output: Any) -> Any:
        verdict = self._compare(output, self._answer, *self._further_arguments)
        return verdict.all() if isinstance(verdict, torch.Tensor | numpy.ndarray) else verdict

    @cached_property
    def _asserts(self) -> bool:
        return self._verdict(self._answer) is None

    def _repeats(self, found: dict[Path, Any]) -> bool:
        def is_same(a: Any, b: Any) -> bool:
            if torch.is_tensor(a) and torch.is_tensor(b):
                return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(as_bits(a), as_bits(b))
            return type(a) is type(b) and a == b

        right = self._right
        return bool(
            found and right and found.keys() == right.keys() and all(map(is_same, found.values(), right.values()))
        )

    def require(self, output: Any) -> None:
        """`output` is a copy, which is kept."""
        found = results_in(output)
        if self._repeats(found):
            return
        try:
            verdict = self._verdict(output)
        except AssertionError as error:
            raise WrongResult(f"the task's `compare` refused the output: {' '.join(str(error).split())}") from error
        except (IndexError, RuntimeError) as error:  # such as an index that was never written
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise WrongResult(f"the task's `compare` failed on the output: {error}") from error
        if not (self._asserts if verdict is None else verdict):
            raise WrongResult("the task's `compare` refused the output")
        self._right = found


def named_parts(value: Any) -> list[Output]:
    """The items of an output, each with the keys that may name it. A value that is no container is its only item."""
    items = parts(value)
    if items is None:
        return [((0,), value)]
    fields = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
    return [((key, at, *fields[at : at + 1]), item) for at, (key, item) in enumerate(items)]


def spread(tolerance: Any, outputs: Sequence[Output], required: int | None = None) -> list[float | None]:
    """One tolerance for each leaf of the outputs. A list may end after the first `required` outputs."""
    count = sum(1 for _, value in outputs for _ in leaves(value))
    if isinstance(tolerance, Mapping):
        chosen: list[Any] = [None] * len(outputs)
        for key, each in tolerance.items():
            at = next((at for at, (names, _) in enumerate(outputs) if key in names), None)
            if at is None:
                known = ", ".join(repr(next(iter(names))) for names, _ in outputs)
                raise ValueError(f"a tolerance is given for {key!r}, but the outputs are {known}")
            chosen[at] = each
    elif not isinstance(tolerance, list | tuple):
        return [tolerance] * count
    elif len(tolerance) in (len(outputs), required):
        chosen = [*tolerance, *[None] * (len(outputs) - len(tolerance))]
    elif len(tolerance) == count and all(parts(each) is None for each in tolerance):
        return list(tolerance)
    else:
        raise ValueError(f"{len(tolerance)} tolerance(s) are given for {len(outputs)} output(s)")
    return [
        found for each, (_, value) in zip(chosen, outputs, strict=True) for found in spread(each, named_parts(value))
    ]


def _label(start: str, path: Path) -> str:
    return start + "".join(f"[{key!r}]" for key in path)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return address(tensor), layout(tensor)


def copied(value: Any) -> Any:
    return with_tensors(value, map(copy_of, tensors_in(value)))


class ReferenceAnswer:
    """A copy of what the reference returned and wrote. Making it restores the arguments."""

    def __init__(self, returned: Any, arguments: Arguments) -> None:
        self.arguments = arguments
        tensors = {path: leaf for path, leaf in results_in(returned).items() if torch.is_tensor(leaf)}
        mutated = {_place(tensor): at for at, tensor in enumerate(arguments.mutated)}
        self.views = {path for path, tensor in tensors.items() if address(tensor) in arguments.addresses}
        self.handed_back = {path: mutated[_place(each)] for path, each in tensors.items() if _place(each) in mutated}
        self.returned = copied(returned)
        self.written = copied([arguments.values[at] for at in arguments.mutated_positions])
        self.right = self._either(self.returned, self.written)
        arguments.restore()

    def _either(self, returned: Any, written: Sequence[Any]) -> Any:
        if self.returned is not None or not written:
            return returned
        return written[0] if len(written) == 1 else tuple(written)

    def shown(self, output: Any, used: Arguments) -> Any:
        """What a task's own rules see of a call: its output, or what it wrote if the reference returns nothing."""
        return self._either(output, [used.values[at] for at in used.mutated_positions])


class Expected:
    """Checks calls against the reference's answer. `watch` each output, then `judge`; either may raise WrongResult."""

    def __init__(
        self, answer: Any, tolerance: Any = None, compare: Callable[..., Any] | None = None, names: Sequence[str] = ()
    ) -> None:
        """`answer` is a ReferenceAnswer, or just what the reference returned. `names` are those of the arguments."""
        answer = answer if isinstance(answer, ReferenceAnswer) else ReferenceAnswer(answer, Arguments(()))
        self._answer, self._arguments = answer, answer.arguments
        self._wanted = results_in(answer.returned)
        labels = [(names[at], at) if at < len(names) else (at,) for at in answer.arguments.mutated_positions]
        returned = [] if answer.returned is None else named_parts(answer.returned)
        tolerances = spread(tolerance, [*returned, *zip(labels, answer.written, strict=True)], len(returned) or None)
        paths = [path for path, _ in leaves(answer.returned)] if returned else []
        by_path = dict(zip(paths, tolerances, strict=False))
        self._written = self._argument_checks(labels, tolerances[len(paths) :], by_path)
        self._returned = {path: self._check_of(path, value, by_path[path]) for path, value in self._wanted.items()}
        every = dict.fromkeys([*self._returned.values(), *self._written])
        self._tensor_checks = [check for check in every if isinstance(check, TensorComparison)]
        self._own = None
        if compare:
            self._own = CustomComparison(compare, answer.right, answer.arguments.values)
        elif not self._wanted and not self._written:
            raise TypeError(
                f"the reference returned {answer.returned!r}; it must return tensors, or the task declare `mutates`"
            )
        else:
            self._require_values()

    def _argument_checks(
        self, labels: Sequence[tuple[Any, ...]], tolerances: Sequence[float | None], by_path: dict[Path, float | None]
    ) -> list[TensorComparison]:
        as_returned = {at: by_path[path] for path, at in self._answer.handed_back.items()}
        checks: list[TensorComparison] = []
        for ((at, *path), after), tolerance in zip(leaves(self._answer.written), tolerances, strict=True):
            if torch.is_tensor(after):
                tolerance = as_returned.get(len(checks)) if tolerance is None else tolerance
                expected = ExpectedTensor(after, tolerance, self._arguments.before(len(checks)))
                checks.append(TensorComparison(_label(f"argument {labels[int(at)][0]}", tuple(path)), expected))
        return checks

    def _check_of(self, path: Path, value: Any, tolerance: float | None) -> TensorComparison | ScalarComparison:
        label = _label("output", path) if path else "the output"
        if path in self._answer.handed_back:
            return self._written[self._answer.handed_back[path]]
        if torch.is_tensor(value):
            return TensorComparison(label, ExpectedTensor(value, tolerance))
        return ScalarComparison(label, value, tolerance)

    def _require_values(self) -> None:
        filled = [check.expected for check in self._tensor_checks if check.expected.bits.numel()]
        if filled and all(expected.is_all_padding() for expected in filled):
            raise ValueError("the reference gives nothing but NaN, which marks padding, so any output would pass")

    @cached_property
    def _left_alone(self) -> list[int]:
        """A reference may return its answer where the kernel writes it to an argument."""
        return [at for at, check in enumerate(self._written) if check.expected.is_unchanged()]

    def watch(self, output: Any, used: Arguments | None = None) -> None:
        """Take in a call's results. Then spoil them and restore its arguments, so that the next must do it all."""
        used = used or self._arguments
        try:
            self._watch(output, used)
        except BaseException:
            self.forget()
            raise
        finally:
            used.restore()
            for tensor in tensors_in(output):
                if address(tensor) not in used.addresses:
                    poison(tensor)

    def _watch(self, output: Any, used: Arguments) -> None:
        if used.mutated:
            output = self._as_the_reference_returns(output, used)
        found = results_in(output) if self._own else self._pair(results_in(output))
        for path, leaf in found.items():
            is_view = torch.is_tensor(leaf) and leaf.numel() and address(leaf) in used.addresses
            if is_view and path not in self._answer.views and address(leaf) not in used.writable_addresses:
                raise WrongResult("it returned a view of an input, where the reference makes a copy")
            if not self._own:
                self._returned[path].watch(leaf)
        if used.mutated and not (self._own and self._answer.returned is None):
            self._watch_arguments(tensors_in(output), used)
        if self._own:
            shown = copied(self._answer.shown(output, used))
            used.restore()
            self._own.require(shown)

    def _as_the_reference_returns(self, output: Any, used: Arguments) -> Any:
        """Of two functions that write an argument, one may also return it while the other returns nothing."""
        if not self._wanted:
            return None
        if results_in(output) or not all(map(torch.is_tensor, self._wanted.values())):
            return output
        spare, handed_back = iter(self._left_alone), self._answer.handed_back
        places = [handed_back[path] if path in handed_back else next(spare, -1) for path in self._wanted]
        return output if -1 in places else with_tensors(self._answer.returned, [used.mutated[at] for at in places])

    def _watch_arguments(self, returned: Sequence[torch.Tensor], used: Arguments) -> None:
        """Each is judged once: as an output where it is one."""
        places, handed_back = set(map(_place, returned)), self._answer.handed_back.values()
        for at, (check, tensor) in enumerate(zip(self._written, used.mutated, strict=True)):
            if at in handed_back and _place(tensor) in places:
                continue
            if not (address(tensor) in map(address, returned) and at in self._left_alone):
                check.watch(tensor)

    def _pair(self, found: dict[Path, Any]) -> dict[Path, Any]:
        """A call's results under the reference's paths: by key where both have keys, and otherwise in order."""
        if all(map(torch.is_tensor, self._wanted.values())):
            found = {path: leaf for path, leaf in found.items() if torch.is_tensor(leaf) or path in self._wanted}
        if found.keys() == self._wanted.keys():
            return found
        ours, theirs = (
            {key for path in each for key in path if isinstance(key, str)} for each in (found, self._wanted)
        )
        if ours and theirs and ours != theirs:
            raise WrongResult(f"it returned the keys {sorted(ours)}, but the reference returns {sorted(theirs)}")
        if len(found) != len(self._wanted):
            raise WrongResult(f"it returned {len(found)} value(s), but the reference returns {len(self._wanted)}")
        return dict(zip(self._wanted, found.values(), strict=True))

    @contextmanager
    def repeating(self, is_required: bool) -> Iterator[None]:
        """Inside it, each call must give the very bits of the last one that was right."""
        try:
            for check in self._tensor_checks:
                check.must_repeat = is_required
            yield
        finally:
            for check in self._tensor_checks:
                check.must_repeat = False

    def judge(self) -> None:
        try:
            for check in self._tensor_checks:
                check.judge()
        finally:
            self.forget()

    def forget(self) -> None:
        for check in self._tensor_checks:
            check.forget()

    def require(self, output: Any, used: Arguments | None = None) -> None:
        self.watch(output, used)
        self.judge()
