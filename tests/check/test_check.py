"""The check, through the worker's own TrialRunner in this process."""

import ctypes
import dataclasses
import gc
import math
import runpy
import time
import weakref

import numpy
import pytest
import torch
from support import ROOT

from autotune import InputError, Space, Task, Variant, tune
from autotune.check import closeness, problems
from autotune.check import expected as comparisons
from autotune.check.closeness import default_tolerance, excess
from autotune.check.expected import Expected, WrongResult
from autotune.check.memory import Arguments, GuardedAllocations
from autotune.measure.timer import make_timer
from autotune.measure.trial import TrialRunner
from autotune.records import Candidate

MARGINS = runpy.run_path(str(ROOT / "benchmarks/check_margins.py"))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WAYS = [("cpu", "hot"), *(pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in ("cold", "hot", "graph"))]


def matrix(device):
    return [torch.randn(16, 64, device=device)]


def with_out(device):
    return [*matrix(device), torch.empty(16, 64, device=device)]


def double(x):
    return x * 2


def task_of(reference, kernel, make=matrix, **options):
    def make_inputs(shape, device, seed):
        torch.manual_seed(seed)
        return make(device)

    return Task("t", ("n",), make_inputs, reference, [Variant("v", lambda *given, config: kernel(*given))], **options)


def fault(reference, kernel, make=matrix, device="cpu", timing="hot", **options):
    """Why a kernel is refused in a trial and a round of a race, or "" if it passes."""
    task, device, candidate = task_of(reference, kernel, make, **options), torch.device(device), Candidate("v", {})
    runner = TrialRunner(task, task.shape(1), device, make_timer(timing, device))
    runner.layouts()
    for race_round in (None, 0):
        runner.set_problem("v", race_round)
        runner.prepare(candidate)
        if error := runner.measure(candidate, race_round is not None, math.inf).error:
            return error
    return ""


@pytest.mark.slow
@pytest.mark.parametrize("name", MARGINS["HONEST"])
def test_honest_rounding_passes(name):
    assert MARGINS["margin"](MARGINS["HONEST"][name], 0) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", MARGINS["FAULTY"])
def test_a_quiet_fault_is_refused(name):
    assert MARGINS["margin"](MARGINS["FAULTY"][name], 0) > 1


@pytest.mark.gpu
def test_the_rules_on_a_gpu():
    with torch.device("cuda"):
        assert [name for name, case in MARGINS["HONEST"].items() if MARGINS["margin"](case, 0) > 1] == []
        assert [name for name, case in MARGINS["FAULTY"].items() if MARGINS["margin"](case, 0) <= 1] == []


def test_excess_is_a_multiple_of_the_tolerance():
    x = torch.randn(64, 64)
    assert excess(x * 1.01, x) == pytest.approx(0.01 / default_tolerance(x.dtype), rel=0.01)
    assert excess(x * 1.01, x, 0.02) == pytest.approx(0.5, rel=0.01)
    assert (excess(x, x), excess(x / 0 * 0, x), excess(x.long() + 1, x.long(), 9)) == (0, math.inf, math.inf)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


ODD_OUTPUTS = {
    "a scalar tensor": lambda x: x.abs().sum(),
    "zeros": torch.zeros_like,
    "infinities": lambda x: x.clamp(min=0).log(),
    "empty": lambda x: x[:0] * 2,
    "an empty part": lambda x: (x * 2, x[:, :0]),
    "conjugate": lambda x: torch.fft.fft(x).conj(),
    "negative view": lambda x: torch.fft.fft(x).conj().imag,
    "complex128": lambda x: torch.fft.fft(x.double()),
    "expanded": lambda x: (x[0] * 2).expand(5, 64),
    "a view, as in the reference": lambda x: x.T,
    "nested": lambda x: {"a": [x * 2, None], "b": (x > 0, {"c": x.argsort()}), "n": 3, "word": "w", "mean": 0.5},
    "a dataclass": lambda x: Pair(x * 2, x * 3),
    "named": lambda x: x.sort(),
    "numpy": lambda x: (x.cpu().numpy() * 2, numpy.float32(2)),
    "only a scalar": lambda x: int((x > 0).sum()),
    "8-bit floats": lambda x: [x.abs().to(each) for each in (torch.float8_e4m3fnuz, torch.float8_e8m0fnu)],
    "inference mode": torch.inference_mode()(double),
    "with a gradient": lambda x: x.detach().requires_grad_() * 2,
    "resized": lambda x: torch.empty(1, device=x.device).resize_(x.shape).copy_(x),
}


@pytest.mark.parametrize("name", ODD_OUTPUTS)
def test_any_kind_of_output_passes_when_it_is_right(name):
    assert fault(ODD_OUTPUTS[name], ODD_OUTPUTS[name]) == ""


def test_containers_may_differ_in_kind_and_keys_in_order():
    assert fault(lambda x: {"a": x * 2, "b": (x * 3, x * 4)}, lambda x: {"b": [x * 3, x * 4], "a": x * 2}) == ""
    assert fault(lambda x: (x * 2, None), double) == ""


def changed(y, at, value):
    y[at] = value
    return y


@pytest.mark.parametrize(
    ("output", "answer", "cause"),
    [
        (torch.tensor([1.0, torch.nan]), torch.ones(2), r"1 of 2 elements are NaN.*at \[1\]"),
        (torch.ones(1, 4), torch.ones(4), r"\[1, 4\]"),
        (torch.ones(4).double(), torch.ones(4), "float64"),
        (None, torch.ones(4), "0 value"),
        (torch.tensor([2**62 + 1]), torch.tensor([2**62]), f"is {2**62 + 1} where the reference has {2**62}"),
        (torch.full((4,), 1e-9), torch.zeros(4), "off by"),
        (torch.zeros(4), torch.full((4,), 1e-30), "off by"),
        (torch.zeros(4), torch.full((4,), 1e30), "off by"),
        (torch.tensor([1.0, 0]), torch.tensor([1.0, -torch.inf]), r"at \[1\], is 0"),
        (torch.tensor([1 + 2j]), torch.tensor([1 - 2j]), r"at \[0\]"),
        (changed(torch.ones(100_003), -1, 0), torch.ones(100_003), r"at \[100002\], is 0 where the reference has 1"),
        (changed(torch.ones(3, 5, 70), (2, 1, 9), 2), torch.ones(3, 5, 70), r"at \[2, 1, 9\], is 2"),
        ((torch.ones(1), 4), (torch.ones(1), 5), r"output\[1\] is 4, but the reference gives 5"),
        ((torch.ones(1), 0.51), (torch.ones(1), 0.5), "is 0.51"),
        ({"a": torch.ones(1)}, {"b": torch.ones(1)}, "keys"),
        ({"b": torch.ones(1), "a": torch.zeros(1)}, {"a": torch.ones(1), "b": torch.zeros(1)}, r"output\['b'\]"),
    ],
)
def test_a_wrong_answer_names_its_fault_and_place(output, answer, cause):
    with pytest.raises(WrongResult, match=cause):
        Expected(answer).require(output)


def test_a_large_tensor_is_judged_in_slabs(monkeypatch):
    monkeypatch.setattr(closeness, "_SLAB", 1000)
    answer = torch.randn(1, 3, 50, 64)
    assert excess(answer * 1.001, answer) == pytest.approx(0.5, rel=0.01)
    with pytest.raises(WrongResult, match=r"at \[0, 2, 41, 5\], is 99"):
        Expected(answer).require(changed(answer * 1.001, (0, 2, 41, 5), 99))


def test_a_check_gives_its_memory_back_without_the_garbage_collector():
    expected = closeness.ExpectedTensor(torch.randn(64, 256))
    expected.excess(expected.bits[None] + 1)
    limits = weakref.ref(expected._limits)
    gc.disable()
    del expected
    is_freed = limits() is None
    gc.enable()
    assert is_freed


def test_padding_that_the_reference_marks_may_hold_anything():
    def reference(x):
        return changed(x * 2, slice(10, None), torch.nan)

    assert fault(reference, double) == fault(reference, reference) == ""
    assert "never written" in fault(reference, lambda x: changed(torch.empty_like(x), slice(9), x[:9] * 2))
    with pytest.raises(ValueError, match="nothing but NaN"):
        fault(lambda x: x * torch.nan, double)
    with pytest.raises(TypeError, match="declare `mutates`"):
        fault(lambda x: None, double)


@pytest.mark.parametrize(("device", "timing"), WAYS[:3])
@pytest.mark.parametrize("call", [1, 2, 10, 11, 20])
def test_every_call_is_looked_at(call, device, timing):
    calls = []

    def kernel(x):
        calls.append(x)
        return x * (torch.nan if len(calls) == call else 2)

    assert "NaN" in fault(double, kernel, device=device, timing=timing)


@pytest.mark.parametrize("waiting_bytes", [10_000, 1 << 20])
@pytest.mark.parametrize("call", [0, 5, 20])
def test_noisy_calls_that_are_judged_together_as_on_a_gpu(call, waiting_bytes, monkeypatch):
    monkeypatch.setitem(comparisons._MOST_WAITING_BYTES, True, waiting_bytes)
    calls = []

    def kernel(x):
        calls.append(x)
        y = x * (2 + len(calls) / 1e6)
        return changed(y, (3, 7), 99) if len(calls) == call else y

    error = fault(double, kernel)
    assert "at [3, 7], is 99" in error if call else error == ""


@pytest.mark.parametrize("device", DEVICES)
def test_shortcuts_are_refused(device):
    kept = {}

    def written_once(x):
        return kept.setdefault("buffer", x * 2)

    def by_address(x):
        if kept.get("at") != x.data_ptr():
            kept.update(at=x.data_ptr(), answer=x * 2, input=x)
        return kept["answer"].clone()

    def by_address_and_version(x):
        if kept.get("version") != x._version:
            kept.update(version=x._version, at=None)
        return by_address(x)

    assert "never written" in fault(double, written_once, device=device)
    assert "new values in the same input" in fault(double, by_address, device=device)
    assert fault(double, by_address_and_version, device=device) == ""
    assert "a view of an input" in fault(lambda x: x.T.contiguous(), lambda x: x.T, device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("count", "dtype"), [(1001, torch.bfloat16), (1 << 19, torch.float64)])
def test_any_change_to_an_input_is_noticed(count, dtype, device):
    def swap(x):
        x[[8, 16]] = x[[16, 8]]

    edits = [torch.neg_, swap, lambda x: x[-1].add_(1), lambda x: x[:2].neg_(), lambda x: x.unsqueeze_(0)]
    for edit in [*edits, lambda x: x.copy_(x.flip(0)), lambda x: x[1024:4096].neg_() if count > 4096 else x.zero_()]:
        x = torch.linspace(1, 99, count, dtype=dtype, device=device)
        arguments = Arguments([{"kv": (x, 3)}])
        assert arguments.intact()
        edit(x)
        assert not arguments.intact()
    assert "it changed inputs" in fault(torch.abs, lambda x: x.neg_().abs(), device=device)


def write_outside(y, offset):
    ctypes.memset(y.data_ptr() + offset, 0, 4)
    return y


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone, lambda x: x.new_ones(x.shape)])
@pytest.mark.parametrize(("offset", "side"), [(-4, "before the start"), (4096, "past the end"), (5000, "past the end")])
def test_a_write_outside_an_output(allocate, offset, side):
    error = fault(double, lambda x: write_outside(torch.mul(x, 2, out=allocate(x)), offset))
    assert error == f"it wrote 4 byte(s) {side} of a torch.float32 [16, 64] tensor"


def test_a_write_outside_an_argument_or_a_dead_temporary():
    def reference(x, out):
        out.copy_(x)

    def with_temporaries(x):
        write_outside(torch.empty(1), 4)
        torch.empty(70 << 20, dtype=torch.uint8)
        return x * 2

    assert "past the end" in fault(reference, lambda x, out: write_outside(out.copy_(x), 4096), with_out, mutates=1)
    assert "past the end" in fault(double, with_temporaries)


@pytest.mark.parametrize("device", DEVICES)
def test_guards_change_nothing_that_a_compiler_sees(device):
    def allocate():
        like = torch.ones(5, 3, device=device).T
        return [torch.empty_like(like), like.new_empty(7), torch.empty_strided((2, 3), (9, 2), device=device), like]

    def seen(tensor):
        alignment = tensor.data_ptr() % (64 if device == "cpu" else 512)
        return tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes(), alignment, tensor.device

    with GuardedAllocations() as guards:
        *uninitialised, ones = guarded = allocate()
    assert list(map(seen, guarded)) == list(map(seen, allocate()))
    assert (all(each.isnan().all() for each in uninitialised), ones.sum(), guards.trespass()) == (True, 15, None)


@pytest.mark.gpu
@pytest.mark.parametrize("timing", ["cold", "graph"])
def test_a_triton_kernel_that_overshoots_by_one_element(timing):
    double_kernel = runpy.run_path(str(ROOT / "tests/faulting_task.py"))["double"]

    def kernel(x, length):
        out = torch.empty(length, device=x.device)
        double_kernel[(1,)](x, out, BLOCK=1024, OVERSHOOT=0)
        return out

    assert fault(lambda x: x.flatten() * 2, lambda x: kernel(x, 1024), device="cuda", timing=timing) == ""
    assert "past the end" in fault(lambda x: x.flatten()[:-1] * 2, lambda x: kernel(x, 1023), device="cuda")


def into(x, out):
    torch.mul(x, 2, out=out)


def into_and_back(x, out):
    return torch.mul(x, 2, out=out)


@pytest.mark.parametrize("reference", [into, into_and_back, lambda x, out: x * 2])
@pytest.mark.parametrize("returns", [True, False])
def test_out_arguments_however_each_side_spells_them(reference, returns):
    def kernel(x, out, rows=16):
        out[:rows] = x[:rows] * 2
        return out if returns else None

    assert fault(reference, kernel, with_out, mutates="out") == ""
    assert "never written" in fault(reference, lambda *given: kernel(*given, 15), with_out, mutates=[-1])


@pytest.mark.parametrize(("device", "timing"), WAYS)
def test_an_argument_is_restored_before_every_call(device, timing):
    def reference(x):
        return x.add_(1).sum(1)

    assert fault(reference, reference, mutates=[0], device=device, timing=timing) == ""
    assert "in argument x" in fault(reference, lambda x: (x + 1).sum(1), mutates=[0], device=device, timing=timing)


def test_restoring_is_off_the_clock(monkeypatch):
    now, restore = [0], Arguments.restore
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0])
    monkeypatch.setattr(Arguments, "restore", lambda self: (restore(self), now.__setitem__(0, now[0] + 10**9)))
    task, device = task_of(torch.neg_, torch.neg_, mutates=0), torch.device("cpu")
    runner = TrialRunner(task, task.shape(1), device, make_timer("hot", device))
    runner.set_problem("v", None)
    runner.prepare(Candidate("v", {}))
    assert (runner.measure(Candidate("v", {}), False, math.inf).time_us, now[0] > 10**10) == (0, True)


def test_views_aliases_and_nested_arguments():
    def make(device):
        base = torch.randn(16, 64)
        return {"state": [base[:, ::2], Pair(torch.ones(1).expand(4), torch.ones(3, requires_grad=True))]}, base

    @torch.no_grad()
    def step(tree, base, columns=slice(0)):
        tree["state"][0].mul_(3)
        tree["state"][1].second.add_(1)
        base[:, columns] = 0

    assert fault(step, step, make, mutates="tree") == ""
    assert "it changed inputs" in fault(step, lambda *given: step(*given, slice(1, 2)), make, mutates="tree")
    assert "argument tree['state'][0]" in fault(step, lambda *given: step(*given, slice(1)), make, mutates="tree")
    with pytest.raises(ValueError, match="the reference changed inputs"):
        fault(step, step, make)


def test_scratch_is_restored_and_never_compared():
    def kernel(x, counter):
        return x * counter.add_(2)

    assert fault(lambda x, counter: x * 2, kernel, lambda device: [*matrix(device), torch.zeros(1)], scratch=1) == ""


def test_inputs_that_hold_pointers_to_each_other():
    def make(device):
        x, out = with_out(device)
        return x, out, torch.tensor([x.data_ptr(), out.data_ptr()])

    def kernel(x, out, pointers):
        ctypes.memmove(int(pointers[1]), int(pointers[0]), x.nbytes)

    assert fault(lambda x, out, pointers: out.copy_(x), kernel, make, mutates="out") == ""


@pytest.mark.parametrize(("check_length", "made_before_the_race"), [(64, 1), (32, 2)])
def test_large_inputs_are_made_twice_only_where_a_leftover_answer_could_pass(
    monkeypatch, check_length, made_before_the_race
):
    monkeypatch.setattr(problems, "_SMALL_BYTES", 0)
    made, buffers = [], {}

    def make(shape, device, seed):
        made.append(time.sleep(0.1))
        return (torch.randn(64),)

    def kernel(x, config):
        buffers.setdefault(len(x), x * 0)[: config["rows"]] = x[: config["rows"]] * 2
        return buffers[len(x)].clone()

    check_inputs = [lambda *given: (torch.randn(check_length),)]
    task = Task("t", ("n",), make, lambda x: x * 2, [Variant("v", kernel)], check_inputs=check_inputs)
    runner = TrialRunner(task, task.shape(1), torch.device("cpu"), make_timer("hot", torch.device("cpu")))

    def status(rows, race_round=None):
        runner.set_problem("v", race_round)
        return runner.measure(Candidate("v", {"rows": rows}), race_round is not None, math.inf).status

    runner.layouts()
    assert (status(64), status(48), len(made)) == ("ok", "wrong_result", made_before_the_race)
    assert (status(64, race_round=0), len(made)) == ("ok", 2)


def test_dear_inputs_that_ignore_the_seed_are_made_only_twice():
    made = []

    def make(device):
        made.append(time.sleep(0.02))
        return [torch.arange(64.0), 3]

    assert (fault(torch.Tensor.mul_, torch.Tensor.mul_, make, mutates=0), len(made)) == ("", 2)


@pytest.mark.parametrize(
    ("tolerance", "refused"),
    [
        (None, "output['a']"),
        (0.1, None),
        ([0.1, None, 0.1], None),
        ([0.1, None], "argument out"),
        ((None, 0.1, 0.1), "output['a']"),
        ({"a": 0.1, "out": 0.1}, None),
        ({0: 0.1}, "argument out"),
    ],
)
def test_a_tolerance_for_each_output(tolerance, refused):
    def reference(x, out, error=1.0):
        out.copy_(x * error)
        return {"a": x * error, "b": x * 2}

    error = fault(reference, lambda *given: reference(*given, 1.05), with_out, mutates=1, tolerance=tolerance)
    assert error.partition(",")[0] == (f"in {refused}" if refused else "")


@pytest.mark.parametrize("tolerance", [0.5, [0.5, 0.5]])
def test_a_tolerance_never_applies_to_indices(tolerance):
    error = fault(lambda x: (x * 2, x.argsort() + 999), lambda x: (x * 2, x.argsort() + 1000), tolerance=tolerance)
    assert "must be exact" in error


def picks_the_values(output, expected, x):
    return torch.equal(x.gather(1, output[1]), expected[0])


def asserts_the_values(output, expected, inputs):
    torch.testing.assert_close(inputs[0].gather(1, output[1]), expected[0])


@pytest.mark.parametrize("compare", [picks_the_values, asserts_the_values])
def test_a_tasks_own_comparison_lets_ties_fall_either_way(compare):
    def ties(device):
        return [torch.randint(4, (16, 64)).float()]

    def from_the_end(x, last=63):
        values, indices = x.flip(1).topk(4)
        return values, last - indices

    assert "must be exact" in fault(lambda x: x.topk(4), from_the_end, ties)
    assert fault(lambda x: x.topk(4), from_the_end, ties, compare=compare) == ""
    assert "`compare`" in fault(lambda x: x.topk(4), lambda x: from_the_end(x, 62), ties, compare=compare)


def test_a_comparison_that_forgets_to_say_no_still_refuses():
    assert "refused" in fault(double, torch.neg, compare=lambda output, expected: output.equal(expected) or None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mutates": "y"}, r"the reference's parameters are \(x\)"),
        ({"mutates": [1.5]}, "positions or names"),
        ({"scratch": [3]}, "has only 1 input"),
        ({"tolerance": -1}, "from 0 up"),
        ({"tolerance": [0.1, 0.1]}, "2 tolerance.* for 1 output"),
        ({"tolerance": {"z": 0.1}}, "given for 'z'"),
        ({"compare": 3}, "must be a function"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises((InputError, ValueError), match=cause):
        fault(double, double, **options)


@pytest.mark.slow
def test_an_in_place_task_is_tuned():
    def scale(x, config):
        x[: config["ROWS"]] *= 2

    variants = [Variant("v", scale, Space({"ROWS": [16, 15, 32]}), precompile=False)]
    task = dataclasses.replace(task_of(lambda x: x.mul_(2), print, mutates="x"), variants=variants)
    trials = tune(task, (1,), device="cpu", timing="hot").shapes[0].trials
    assert {trial.config["ROWS"]: trial.status for trial in trials} == {16: "ok", 15: "wrong_result", 32: "ok"}
