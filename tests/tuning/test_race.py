import itertools
import math
import random
import re
import statistics
from types import SimpleNamespace

import pytest

from autotune import Space, Task, Variant
from autotune.core.devices import CPU
from autotune.records import Candidate, Shape, Status, Trial
from autotune.tuning import race as race_module
from autotune.tuning.jobs import make_job
from autotune.tuning.race import choose_finalists, crown, run_race

TASK = Task("t", ("n",), print, print, [Variant(name, print, Space({"i": range(9)})) for name in "ab"])
JOB = make_job(TASK, Shape(n=1), CPU, TASK.variants, "cold")
DEFAULTS = {candidate.variant: candidate for candidate in JOB.defaults}
NOW = [0.0]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(race_module, "time", SimpleNamespace(monotonic=lambda: NOW[0]))
    NOW[0] = 0.0


def raced(times_us, noise=0.0, slowdown=1.0, samples=5, seed=0, deadline=math.inf):
    """The entrants of a race in which each call takes its time, times a log-normal noise."""
    rng, speed = random.Random(seed), [1.0]

    def measure(candidate, race_round):
        speed[0] *= slowdown
        time_us = times_us[candidate.variant, candidate.config["i"]] * speed[0]
        found = tuple(time_us * rng.lognormvariate(0, noise) for _ in range(samples))
        NOW[0] += sum(found) / 1e6
        return Trial(candidate.variant, candidate.config, Status.OK, statistics.median(found), found)

    finalists = [Trial(variant, {"i": i}, Status.OK, 1.0) for variant, i in times_us]
    return run_race(finalists, measure, deadline, incumbents=DEFAULTS.values())


def race(times_us, **conditions):
    return [(w.series.variant, w.config["i"]) for w in crown(JOB, raced(times_us, **conditions), DEFAULTS)]


def of_a(*times_us):
    return {("a", i): time_us for i, time_us in enumerate(times_us)}


def rounds(entrants):
    return [len(entrant.rounds) for entrant in entrants]


def test_the_incumbent_stays_unless_it_loses_by_more_than_the_noise():
    assert race({("a", 0): 100, ("a", 1): 99.5, ("b", 1): 99.4}) == [("a", 0), ("b", 1)]
    assert race(of_a(100, 98), noise=0.2) == [("a", 0)]
    assert race({("a", 0): 100, ("a", 1): 97, ("b", 1): 90}) == [("b", 1), ("a", 1)]


def scripted(rounds_us):
    """The entrants of a race in which each one's times are given round by round. The last one repeats."""
    left = {key: itertools.chain(times, itertools.repeat(times[-1])) for key, times in rounds_us.items()}

    def measure(candidate, race_round):
        time_us = next(left[candidate.variant, candidate.config["i"]])
        return Trial(candidate.variant, candidate.config, Status.OK, time_us, (time_us,) * 5)

    finalists = [Trial(variant, {"i": i}, Status.OK, 1.0) for variant, i in rounds_us]
    return run_race(finalists, measure, math.inf, incumbents=DEFAULTS.values())


@pytest.mark.parametrize("variant", "ab")
def test_a_slow_first_round_does_not_cost_the_fastest_its_crown(variant):
    steady = {("a", 0): [10_000], **{(variant, i): [i * 1000] for i in range(4, 8)}}
    entrants = scripted(steady | {(variant, 1): [750, 200, 210, 145, 165]})
    winner = crown(JOB, entrants, DEFAULTS)[0]
    assert (winner.series.variant, winner.config) == (variant, {"i": 1})


def test_an_incumbent_also_loses_to_one_who_beat_its_conqueror():
    steady = {("a", 0): [100], **{("b", i): [50] for i in range(1, 5)}}
    entrants = scripted(steady | {("a", 2): [200, 150, 10]})
    assert rounds(entrants)[0] == 4 and not entrants[0].slowdown_to(entrants[-1]).is_loss
    assert [(w.series.variant, w.config["i"]) for w in crown(JOB, entrants, DEFAULTS)] == [("a", 2), ("b", 1)]


@pytest.mark.slow
def test_an_entrant_that_dropped_out_never_wins():
    rng, with_dropouts = random.Random(0), 0
    for _ in range(200):
        rounds_us = {}
        for key in itertools.product("ab", range(rng.randint(2, 3))):
            time_us, noise = 10 ** rng.uniform(2, 4), rng.choice([0.005, 0.005, 0.1, 1])
            rounds_us[key] = [time_us * rng.lognormvariate(0, noise) for _ in range(24)]
        entrants = scripted(rounds_us)
        winner = crown(JOB, entrants, DEFAULTS)[0]
        stayed = [each.trial.candidate for each in entrants if len(each.rounds) == max(rounds(entrants))]
        assert Candidate(winner.series.variant, winner.config) in stayed
        with_dropouts += len(stayed) < len(entrants)
    assert with_dropouts > 100


def test_a_clear_race_ends_early_but_a_cheap_winner_is_checked_in_every_round():
    assert rounds(raced(of_a(2e5, 1e5, 1.5e5, 1.3e5), noise=0.01, samples=1)) == [2] * 4
    assert rounds(raced(of_a(1e5, 1e5), noise=0.0005)) == [2, 2]
    assert rounds(raced(of_a(200, 100, 150), noise=0.01)) == [2, 8, 2]


def test_dear_rounds_go_on_only_while_the_incumbent_is_in_doubt():
    assert rounds(raced(of_a(3e5, 2e5, 2e5, 2e5), noise=0.03, samples=1))[1:] == [4] * 3
    assert rounds(raced(of_a(2.06e5, 2e5, 2e5, 2e5), noise=0.03, samples=1))[0] >= 8


@pytest.mark.parametrize("samples", [1, 5])
def test_noise_seldom_unseats_the_default_and_seldom_hides_a_real_gain(samples):
    def winners(times_us, noise):
        return [race(times_us, noise=noise, samples=samples, seed=seed)[0][1] for seed in range(10)]

    assert winners(of_a(*[1e5] * 5), 0.5).count(0) >= 9
    assert winners(of_a(130, 125, 100, 120), 0.1).count(2) >= 9
    assert winners(of_a(103, 102, 100, 104), 0.005).count(2) == 10


def test_a_noisy_race_is_longer_and_says_why_the_default_was_kept():
    noisy = raced(of_a(100, 99, 98), noise=0.8)
    assert rounds(noisy) == [24] * 3
    assert re.fullmatch(
        "timings were too noisy to rank .*, so the default was kept", crown(JOB, noisy, DEFAULTS)[0].note
    )
    assert "the earlier winner was kept" in crown(JOB, noisy, DEFAULTS | {"a": Candidate("a", {"i": 1})})[0].note
    assert "timings were noisy" in crown(JOB, raced(of_a(900, 100), noise=0.8), DEFAULTS)[0].note
    assert crown(JOB, raced(of_a(100, 99.9), noise=0.02), DEFAULTS)[0].note == ""


def test_noise_makes_a_race_of_slow_calls_long_only_if_there_are_seconds_to_spend():
    slow = of_a(5e5, 5e5, 5e5)
    assert rounds(raced(slow, noise=0.8, samples=1)) == [8] * 3
    assert rounds(raced(slow, noise=0.8, samples=1, deadline=1000)) == [24] * 3


def test_the_deadline_ends_a_noisy_race_after_two_rounds_at_the_least():
    assert rounds(raced(of_a(1e5, 1e5), noise=0.3, deadline=5)) in ([4, 4], [5, 5])
    assert rounds(raced(of_a(1e5, 1e5), noise=0.3, deadline=0)) == [2, 2]


def test_a_drifting_machine_does_not_favour_the_first_entrant():
    assert race({("b", 1): 100, ("b", 2): 101, ("b", 3): 102, ("b", 4): 95}, slowdown=1.01) == [("b", 4)]


def test_finalists_differ_and_include_each_variant_and_the_incumbent():
    trials = [Trial("a", {"i": i}, Status.OK, 10 + i, trace=str(max(i, 1))) for i in range(9)]
    trials += [Trial("b", {"i": 0}, Status.WRONG_RESULT), Trial("b", {"i": 1}, Status.OK, 99)]
    finalists = choose_finalists(trials, [Candidate("a", {"i": 8})])
    assert [(t.variant, t.config["i"]) for t in finalists] == [*(("a", i) for i in (8, 0, 2, 3, 4, 5)), ("b", 1)]
