"""Blame and the replacement of workers, against a scripted process and clock."""

import math
from types import SimpleNamespace

import pytest

from autotune import InputError
from autotune.core.devices import CPU
from autotune.errors import Cause
from autotune.records import Candidate, Shape, Status, Trial, Unjudged
from autotune.workers import blame, measuring_worker
from autotune.workers.blame import BlameFinder
from autotune.workers.measuring_worker import Assignment, MeasuringWorker
from autotune.workers.process import WorkerDied, WorkerError, WorkerTimeout
from autotune.workers.transport import Loaded, PackedTask, RunSpec, Workload

TASK = PackedTask("", b"", frozenset(), frozenset())
WORKLOAD = Workload(TASK, Shape(n=1))
TIMEOUT_S = 10
FAILURES = {
    "raises": WorkerError("RuntimeError: sticky fault"),
    "aborts": WorkerDied("the process was killed by SIGABRT"),
    "no memory": WorkerError("OutOfMemoryError: HIP out of memory", cause=Cause.NO_MEMORY),
    "killed": WorkerDied("the process was killed by SIGKILL", cause=Cause.NO_MEMORY),
}


class Machine:
    """`script(name, machine)` says what a config does: a key of FAILURES, "wrong", the seconds it takes, or None."""

    def __init__(self, monkeypatch, script):
        self.script, self.now, self.processes, self.is_crowded = script, 1.0, [], False
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep)
        monkeypatch.setattr(blame, "time", clock)
        monkeypatch.setattr(measuring_worker, "time", clock)
        monkeypatch.setattr(measuring_worker, "Worker", lambda *arguments: Process(self))
        self.finder = BlameFinder(MeasuringWorker(None, RunSpec(TASK, "hot", TIMEOUT_S), "cpu"))
        self.finder.load(WORKLOAD)
        self.verdicts = {}

    def sleep(self, seconds):
        self.now += seconds

    @property
    def earlier(self):
        """The configs that the present process has run."""
        return self.processes[-1].ran

    def measure(self, *names, race_round=None):
        for name in names:
            trial = self.finder.measure(Assignment(WORKLOAD, Candidate("v", {"name": name})), race_round)
            for each in [*(revised for _, revised in self.finder.take_revisions()), trial]:
                self.verdicts[each.config["name"]] = "unjudged" if isinstance(each, Unjudged) else each.status
        return self.verdicts


class Process:
    def __init__(self, machine):
        self.machine, self.alive, self.ran, self.bytes = machine, True, [], 0
        machine.processes.append(self)

    def call(self, method, *args, timeout=lambda: math.inf, pause_for_builds=False):
        assert self.alive
        if method == "step" and args[1] == "measure":
            return self.measure(args[2], timeout())
        answers = {"survey": SimpleNamespace(device=CPU), "load": Loaded(b"", 0), "is_crowded": self.machine.is_crowded}
        return answers.get(method)

    def measure(self, candidate, limit_s):
        effect = self.machine.script(candidate.config["name"], self.machine) or 0.01
        self.ran.append(candidate.config["name"])
        if effect == "wrong":
            return Trial("v", candidate.config, Status.WRONG_RESULT, error="it is off")
        if effect in FAILURES:
            self.alive = not isinstance(FAILURES[effect], WorkerDied)
            raise FAILURES[effect]
        self.machine.sleep(min(effect, limit_s))
        if effect > limit_s:
            self.alive = False
            raise WorkerTimeout("no answer")
        return Trial("v", candidate.config, Status.OK, 1.0, (1.0,))

    def with_log(self, message):
        return message

    def resident_bytes(self):
        return self.bytes

    def close(self):
        self.alive = False


@pytest.fixture
def machine(monkeypatch):
    return lambda script: Machine(monkeypatch, script)


@pytest.mark.parametrize(
    ("effect", "status"),
    [(math.inf, "timeout"), ("wrong", "wrong_result"), *((effect, "run_failed") for effect in FAILURES)],
)
def test_a_config_that_always_fails_is_blamed_alone(machine, effect, status):
    verdicts = machine(lambda name, _: name == "bad" and effect).measure("a", "b", "bad", "c")
    assert verdicts == {"a": "ok", "b": "ok", "bad": status, "c": "ok"}


@pytest.mark.parametrize("effect", ["raises", "aborts", "wrong", math.inf])
@pytest.mark.parametrize("order", ["a breaker b c", "breaker a b", "a b breaker c"])
def test_a_config_that_breaks_its_process_is_blamed_for_the_next_ones_failure(machine, effect, order):
    verdicts = machine(lambda name, at: name != "breaker" and "breaker" in at.earlier and effect).measure(
        *order.split()
    )
    assert verdicts == {name: "run_failed" if name == "breaker" else "ok" for name in order.split()}


def test_a_config_that_is_wrong_once_gets_no_second_chance_in_a_sound_process(machine):
    effects = ["wrong"]
    verdicts = machine(lambda name, _: name == "bad" and effects and effects.pop()).measure("a", "b", "bad")
    assert verdicts["bad"] == "wrong_result"


def test_a_crash_that_does_not_repeat_is_forgiven_once(machine):
    effects = []
    scripted = machine(lambda name, _: name == "b" and effects and effects.pop())
    for status in ("ok", "run_failed"):
        effects.append("aborts")
        assert scripted.measure("a", "b") == {"a": "ok", "b": status}


@pytest.mark.parametrize("effect", ["no memory", "killed"])
@pytest.mark.parametrize("race_round", [None, 0])
def test_nothing_is_blamed_while_another_program_holds_the_memory(machine, effect, race_round):
    scripted = machine(lambda name, at: 100 < at.now < 400 and effect)
    scripted.measure("a", "b")
    scripted.sleep(100)
    assert set(scripted.measure("b" if race_round == 0 else "c", "a", race_round=race_round).values()) == {"ok"}
    assert 400 < scripted.now < 402


def test_memory_that_runs_out_during_an_inquiry_blames_none(machine):
    effects = ["killed"] * 4 + ["raises"]
    verdicts = machine(lambda name, _: name == "b" and effects and effects.pop()).measure("a", "b", race_round=0)
    assert verdicts == {"a": "ok", "b": "ok"}


def test_with_no_witness_or_on_a_crowded_device_there_is_no_verdict(machine):
    scripted = machine(lambda name, _: name != "small" and "no memory")
    assert scripted.measure("first", "small")["first"] == "unjudged"
    scripted.is_crowded = True
    assert scripted.measure("large")["large"] == "unjudged"


def test_the_wait_for_memory_ends_after_an_hour(machine):
    scripted = machine(lambda name, at: at.now > 100 and "no memory")
    scripted.measure("a")
    scripted.sleep(100)
    with pytest.raises(InputError, match="no config was blamed"):
        scripted.measure("b")


@pytest.mark.parametrize("builds_in_each_process", [True, False])
def test_a_first_build_is_no_timeout_though_a_hang_is(machine, builds_in_each_process):
    def script(name, at):
        if not at.earlier and (builds_in_each_process or len(at.processes) == 1):
            return 5 * TIMEOUT_S
        return name == "hangs" and math.inf

    scripted = machine(script)
    assert scripted.measure("a", "hangs", "b") == {"a": "ok", "hangs": "timeout", "b": "ok"}
    assert scripted.now < 20 * TIMEOUT_S


def test_a_process_is_replaced_when_it_is_old_or_has_grown_but_not_in_a_race(machine):
    scripted = machine(lambda name, _: None)
    scripted.measure(*range(1520))
    assert [len(process.ran) for process in scripted.processes] == [1500, 20]
    scripted.processes[-1].bytes = 1 << 30
    scripted.measure(0, race_round=0)
    scripted.measure(1)
    assert [len(process.ran) for process in scripted.processes] == [1500, 21, 1]
