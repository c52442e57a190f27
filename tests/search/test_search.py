import math
import random
import statistics
from dataclasses import replace

import numpy as np
import optuna
import pytest
from optuna import samplers
from optuna.trial import TrialState
from support import write_task

import autotune
from autotune import Space
from autotune.core.devices import resolve_device
from autotune.db.store import Store
from autotune.errors import InputError
from autotune.records import Candidate, Origin, Shape, Status, Trial, Winner
from autotune.search.budget import Budget
from autotune.search.domain import Branch, Domain, FeatureEncoder
from autotune.search.kernels import run_time_names
from autotune.search.model import RelatedSearches
from autotune.search.sampler import GuidedSampler
from autotune.search.study import Experience, Search
from autotune.tasks.load import load_task
from autotune.tuning.jobs import SAMPLERS, make_job

SHAPE = Shape(n=64)
SIZES = [2**power for power in range(10)]


def bowl(config, centre=32):
    return 1 + sum(math.log2(value / centre) ** 2 for value in config.values()) / 10


def outcome(candidate, time_us):
    return Trial(candidate.variant, candidate.config, Status.OK if time_us else Status.RUN_FAILED, time_us)


def drive(search, objective, trials):
    done = []
    while len(done) < trials and (candidate := search.ask()):
        done.append(outcome(candidate, objective(candidate)))
        search.tell(done[-1])
    return done


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_legal_config_once_and_then_none(sampler):
    spaces = {
        "sparse": Space({"a": range(1, 21), "b": range(1, 21)}, lambda c, shape: c["a"] == c["b"]),
        "capped": Space({"a": [1, 2, 4, 8], "pair": [(1, 2)]}, effective=lambda c, shape: c | {"a": min(c["a"], 2)}),
        "bare": Space({}),
    }
    search = Search(spaces, SHAPE, sampler)
    search.remember(outcome(Candidate("sparse", {"a": 3, "b": 3}), 1.0))
    done = drive(search, lambda candidate: candidate.config.get("a", 1) % 5, 100)
    assert sorted(t.config["a"] for t in done if t.variant == "sparse") == [a for a in range(1, 21) if a != 3]
    assert sorted(min(t.config["a"], 2) for t in done if t.variant == "capped") == [1, 2]
    assert len(done) == 22


@pytest.mark.parametrize("sampler", ["default", "tpe", "random"])
def test_a_seed_repeats_a_search(sampler):
    def configs(seed):
        search = Search({"v": Space(dict.fromkeys("abc", SIZES))}, SHAPE, sampler, seed)
        return [trial.config for trial in drive(search, lambda candidate: bowl(candidate.config), 15)]

    assert configs(1) == configs(1) != configs(2)


def test_a_few_rows_of_a_vast_grid():
    rows, asked = [dict.fromkeys("abcdefgh", size) for size in SIZES], []
    space = Space(dict.fromkeys("abcdefgh", SIZES), lambda config, shape: asked.append(config) or config in rows)
    space.rows = rows
    done = drive(Search({"v": space}, SHAPE), lambda candidate: bowl(candidate.config), len(rows))
    assert sorted(trial.config["a"] for trial in done) == SIZES
    assert len(asked) < 1000


def test_a_billion_points():
    space = Space(dict.fromkeys("abcdefghi", SIZES), lambda c, shape: c["a"] * c["b"] <= 4096)
    best = {
        sampler: min(t.time_us for t in drive(Search({"v": space}, SHAPE, sampler), lambda c: bowl(c.config), 100))
        for sampler in ("default", "random")
    }
    assert best["default"] < 1.35 < 2 < best["random"]


def test_trials_go_to_the_promising_variant_and_away_from_failures():
    def objective(candidate):
        return (
            None if candidate.config["a"] > 32 else bowl(candidate.config) * (1 if candidate.variant == "fast" else 9)
        )

    done = drive(Search({name: Space(dict.fromkeys("abc", SIZES)) for name in ("slow", "fast")}, SHAPE), objective, 60)
    assert sum(trial.variant == "fast" for trial in done) > 40  # at random, 30
    assert sum(trial.time_us is None for trial in done) < 15  # at random, 24


def test_a_batch_has_no_config_twice():
    search = Search({"v": Space(dict.fromkeys("ab", SIZES))}, SHAPE)
    done = drive(search, lambda candidate: bowl(candidate.config), 10)
    assert len({*(search.ask() for _ in range(90)), *(trial.candidate for trial in done)} - {None}) == 100


def test_related_results_start_a_search_near_the_optimum():
    space = Space(dict.fromkeys("abcde", SIZES))
    configs = space.sample(SHAPE, random.Random(0), 200)
    related = Experience(1.0, [outcome(Candidate("v", config), bowl(config, centre=45)) for config in configs])

    def best(seed, experiences):
        search = Search({"v": space}, SHAPE, seed=seed)
        search.learn_from(experiences)
        return min(trial.time_us for trial in drive(search, lambda candidate: bowl(candidate.config), 10))

    assert max(best(seed, [related]) for seed in range(3)) < 1.35 < statistics.mean(best(seed, []) for seed in range(3))


def test_a_plain_optuna_study_stops_when_its_space_is_exhausted():
    sampler = GuidedSampler({"a": SIZES[:4], "b": SIZES[:4]}, legal=lambda params: params["a"] < params["b"], seed=0)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    study.optimize(lambda trial: math.prod(trial.suggest_categorical(name, SIZES[:4]) for name in "ab"), n_trials=50)
    finished = [tuple(trial.params.values()) for trial in study.trials if trial.value is not None]
    assert sorted(finished) == [(1, 2), (1, 4), (1, 8), (2, 4), (2, 8), (4, 8)]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_plain_optuna_study_with_ranges(sign):
    def objective(trial):
        x, rate = trial.suggest_int("x", 0, 100, step=5), trial.suggest_float("rate", 1e-4, 1, log=True)
        return sign * (abs(x - 35) / 20 + abs(math.log10(rate) + 2) + (trial.suggest_categorical("c", "pq") == "p"))

    study = optuna.create_study(sampler=GuidedSampler(seed=0), direction="minimize" if sign > 0 else "maximize")
    study.optimize(objective, n_trials=40)
    assert abs(study.best_value) < 0.15
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 40


def test_related_searches_say_which_parameters_matter():
    domain = Domain([Branch("v", dict.fromkeys("ab", SIZES), lambda params: params)], np.random.default_rng(0))
    features = FeatureEncoder(domain)
    results = [(point, 1.0 + (point[1] - 3) ** 2) for point in map(tuple, domain.points.tolist())]
    a, _, b, _ = RelatedSearches(domain, features, [(1.0, results)]).feature_weights
    assert a > 5 * b
    assert np.array_equal(RelatedSearches(domain, features, []).feature_weights, features.prior_weights)


def ended(times_us, compile_s=1.0, trials=None, on_gpu=True, is_warm=False):
    done = [Trial("v", {}, Status.OK, time_us, compile_s=compile_s) for time_us in times_us]
    return Budget(trials, None, on_gpu, is_warm).ended(done, math.inf)


def test_with_no_budget_a_search_ends_when_real_gains_do():
    assert ended([100] + [99] * 140) == "no recent gain"
    assert ended([100] * 70 + [80] * 140) is None
    assert ended([100] * 90 + [95] * 50) is None
    assert ended([100] * 90 + [95] * 51) == ended([100] * 51, is_warm=True) == "no recent gain"
    assert ended([100] * 200, trials=201) is None


def test_a_warm_search_waits_longer_the_later_its_start_was_beaten():
    def wait_after(times_us, compile_s=1.0):
        return next(n for n in range(200) if ended(times_us + times_us[-1:] * n, compile_s, is_warm=True))

    assert [wait_after([100] * before + [97]) for before in (0, 10, 30, 45)] == [48, 58, 70, 70]
    assert wait_after([100] * 30 + [99]) == 48 - 30  # that may be noise
    assert wait_after([100], compile_s=0.01) == 95


def test_a_warm_search_that_a_range_is_built_on_waits_longer():
    done = [Trial("v", {}, Status.OK, 100, compile_s=1)] * 55
    assert Budget(None, None, True, True).ended(done, math.inf)
    assert not Budget(None, None, True, True, is_thorough=True).ended(done, math.inf)


def test_a_search_is_settling_well_before_it_ends_but_never_under_a_count_of_trials():
    done = [Trial("v", {}, Status.OK, 100, compile_s=1)] * 100
    budget = Budget(None, None, True, False)
    assert (budget.is_settling(done[:30]), budget.is_settling(done), budget.ended(done, math.inf)) == (
        False,
        True,
        None,
    )
    assert not Budget(101, None, True, False).is_settling(done)


def test_trials_whose_kernel_was_built_count_for_less():
    assert (ended([100] * 410, compile_s=0.01), ended([100] * 430, compile_s=0.01)) == (None, "no recent gain")
    assert ended([100] * 141, compile_s=0) == "no recent gain"  # a variant that compiles nothing


def test_on_a_cpu_slow_calls_get_fewer_trials():
    assert ended([200_000] * 11, on_gpu=False) is ended([1000] * 20, on_gpu=False) is None
    assert ended([200_000] * 12, on_gpu=False) == "budget for slow calls reached"
    assert ended([200_000] * 12, on_gpu=False, trials=20) is None


def compiled(search, built, trials, centre=32):
    """Trials of a kernel that takes `c` at run time."""
    done = []
    for _ in range(trials):
        config = search.ask().config
        kernel = config["a"], config["b"], config["d"]
        done.append(Trial("v", config, Status.OK, bowl(config, centre), compile_s=0.01 if kernel in built else 1))
        built.add(kernel)
        search.tell(done[-1])
    return done


def test_a_search_whose_trials_are_not_counted_prefers_kernels_that_are_built():
    spaces, kernels = {"v": Space(dict.fromkeys("abcd", SIZES[2:8]))}, {False: set(), True: set()}
    for saves, built in kernels.items():
        first = compiled(Search(spaces, SHAPE, trials=None if saves else 60), built, 60)
        later = Search(spaces, SHAPE, trials=None if saves else 30)
        later.learn_from([Experience(1.0, first)])
        assert min(trial.time_us for trial in compiled(later, built, 30, centre=16)) < 1.25
    assert run_time_names([first]) == {("v", "c")}
    assert len(kernels[True]) < 0.85 * len(kernels[False])


def test_the_best_config_is_found_at_the_edge_of_what_fits():
    def time_us(candidate):
        m, n, k, stages = candidate.config.values()
        return None if (m + n) * k * stages > 2**16 else 1 / m + 1 / n + 0.1 / k + 0.01 / stages

    space = Space({"m": SIZES[4:], "n": SIZES[4:], "k": SIZES[4:], "stages": [2, 3, 4, 5]})
    times = [time_us(Candidate("v", config)) for config in space.configs(SHAPE)]
    for seed in range(3):
        done = drive(Search({"v": space}, SHAPE, seed=seed), time_us, 45)
        assert min(trial.time_us or 1 for trial in done) == min(filter(None, times))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [samplers.RandomSampler, samplers.BruteForceSampler, samplers.NSGAIISampler, GuidedSampler]
)
def test_any_optuna_sampler_gives_each_legal_config_once(make):
    spaces = {"p": Space({"a": [1, 2, 4], "b": [1, 2]}, lambda c, shape: c["a"] > c["b"]), "q": Space({"a": [3, 5]})}
    search = Search(spaces, SHAPE, make(seed=0))
    search.try_first([Candidate("q", {"a": 5})])
    done = drive(search, lambda candidate: candidate.config["a"] % 4, 100)
    assert sorted(tuple(trial.config.values()) for trial in done) == [(2, 1), (3,), (4, 1), (4, 2), (5,)]


@pytest.mark.slow
def test_a_run_with_an_optuna_sampler_as_an_optuna_study():
    task = write_task('return x * (2 if config["ms"] else 3)', '{"ms": [5, 0, 1, 2, 3], "pair": [(1, 2)]}')
    grid = samplers.GridSampler({"ms": [0, 2]})
    result = autotune.tune(task, 8, sampler=grid, device="cpu", timing="hot")
    result.study(storage="sqlite:///optuna.db")
    study = optuna.load_study(study_name=None, storage="sqlite:///optuna.db")
    times = {trial.params["ms"]: trial.value for trial in study.trials}
    assert times == {trial.config["ms"]: trial.time_us for trial in result.shapes[0].trials}
    assert times.keys() == {5, 0, 2}  # the default, and the sampler's grid
    assert [t.user_attrs["status"] for t in study.get_trials(states=[TrialState.FAIL])] == ["wrong_result"]
    with pytest.raises(InputError, match="already has a study"):
        result.study(8, storage="sqlite:///optuna.db")
    with pytest.raises(InputError, match="one of the run's shapes"):
        result.study(9)
    with pytest.raises(InputError, match="or an Optuna sampler"):
        autotune.tune(task, 8, sampler=samplers.GridSampler)


def test_an_imported_config_is_raced_though_its_trial_was_slow():
    task = write_task(space='{"ms": [1], "other": [0, 1, 2, 3, 4, 5, 6, 7]}')
    job = make_job(load_task(task), Shape(n=8), resolve_device("cpu"), load_task(task).variants, "hot")
    imported = Winner(replace(job.series["only"], origin=Origin.IMPORTED, timing=""), {"ms": 1, "other": 7})
    with Store().writing() as writer:
        writer.put_winner(imported)
        for other in range(8):
            writer.put_trial(job.series["only"], Trial("only", {"ms": 1, "other": other}, Status.OK, 1000 + other))
    autotune.tune(task, 8, device="cpu", timing="hot")
    raced = [trial.config["other"] for _, trial in Store().finalists()]
    assert 7 in raced
    assert 6 not in raced
