import math
import random
import statistics
from dataclasses import replace

import pytest
from support import calls, cli_json, refused, write_task

import autotune
from autotune import Space, Task, Variant, get_best_config
from autotune.core.devices import resolve_device
from autotune.core.shapes import parse_range
from autotune.db.store import Store
from autotune.errors import InputError
from autotune.plan import Observer, ShapeResult
from autotune.records import Shape, Status, Trial
from autotune.tuning.jobs import make_job
from autotune.tuning.range_cover import slow_sizes
from autotune.tuning.range_sizes import as_shapes_and_ranges, searched_shapes
from autotune.tuning.ranges import RangeRun
from autotune.workers.pipeline import LocalPipeline

TILES = [1, 4, 16, 64, 256]
SPLITS = [1, 2, 3, 4, 6, 8, 12, 16]


def nothing(*inputs, config=None):
    raise AssertionError("these tasks are timed by a formula")


def task_of(*spaces, **options):
    variants = [Variant(f"v{number}", nothing, space) for number, space in enumerate(spaces)]
    return Task("formula", ("m", "n"), nothing, nothing, variants, **options)


def waves_us(variant, config, m):
    """Programs run in waves of 32, and each split adds to a reduction. v1 is faster for small m only."""
    tile, splits = config["tile"], config.get("splits", 1)
    time_us = math.ceil(math.ceil(m / tile) * splits / 32) * (8 + tile) * 8 / splits + splits
    return time_us * (1 if variant == "v0" else 0.8 if m <= 20 else 1.5)


def every(job):
    return [(name, config) for name, space in job.spaces.items() for config in space.configs(job.shape)]


class Bench:
    """A range's run on the real store, with a formula for a device. Its searches are exhaustive."""

    def __init__(self, task, formula=waves_us):
        self.task, self.formula, self.timed = task, formula, []

    def _trial(self, job, variant, config):
        time_us = self.formula(variant, config, job.shape["m"])
        is_built = any(config["tile"] == other["tile"] for _, other in self.timed)
        self.timed.append((job.shape["m"], config))
        status = Status.OK if time_us else Status.WRONG_RESULT
        return Trial(variant, config, status, time_us, compile_s=0.01 if is_built else 1)

    def _measure(self, job, pairs):
        trials = [self._trial(job, *pair) for pair in pairs]
        return ShapeResult(job.shape, [], trials, len(trials), "")

    def run(self, text, only=None):
        span = parse_range(text, self.task.dims)
        variants = [variant for variant in self.task.variants if only in (None, variant.name)]
        jobs = [
            make_job(self.task, s, resolve_device("cpu"), variants, "cold") for s in searched_shapes(self.task, span)
        ]
        with Store().writing() as writer:
            for job in jobs:
                for trial in self._measure(job, every(job)).trials:
                    writer.put_trial(job.series[trial.variant], trial)

        def probe(probes, share, deadline):
            return [self._measure(job, [(e.variant, e.config) for e in job.also] or every(job)) for job in probes]

        result = RangeRun(span, jobs, Store(), probe, Observer()).run()
        autotune.reload()
        return result

    def best(self, m, **options):
        return get_best_config(self.task, (m, 8), device="cpu", **options)

    def over_optimum(self, m):
        shape, best = Shape(m=m, n=8), self.best(m)
        times = (self.formula(v.name, config, m) for v in self.task.variants for config in v.space.configs(shape))
        assert best.match == "range"
        return self.formula(best.variant, best, m) / min(filter(None, times))


@pytest.mark.parametrize(
    "given",
    [
        "1..64,8",
        "1 .. 64, 8",
        "1..64x8",
        "n=8,m=1..64",
        "(1…64, 8)",
        ("1..64", 8),
        [range(1, 65), 8],
        {"n": 8, "m": "1..64"},
    ],
)
def test_a_range_as_it_is_typed(given):
    assert [str(span) for span in as_shapes_and_ranges(task_of(Space({})), given)] == ["1..64,8"]


def test_ranges_among_shapes():
    given = ["4,8", "8x1..64", (range(2, 5), 8)]
    assert list(map(str, as_shapes_and_ranges(task_of(Space({})), given))) == ["4,8", "8,1..64", "2..4,8"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("64..1,8", "not 64..1"),
        ("0..64,8", "not 0..64"),
        ("1..4,1..8", "only one dim"),
        ("1..64", "'1..64' has 1 part"),
        ((range(1, 65, 2), 8), "step"),
    ],
)
def test_a_bad_range(given, cause):
    with pytest.raises(InputError, match=cause):
        autotune.tune(task_of(Space({})), given)
    assert not Store().path.exists()


def test_sizes_that_were_never_timed_are_near_their_optimum():
    space = Space({"tile": TILES, "splits": SPLITS})
    bench = Bench(task_of(space, space))
    result = bench.run("1..2048,8")
    untimed = sorted(set(range(1, 2049)) - {m for m, _ in bench.timed})
    ratios = [bench.over_optimum(m) for m in random.Random(0).choices(untimed, [1 / m for m in untimed], k=60)]
    assert statistics.geometric_mean(ratios) < 1.03
    assert max(ratios) < 1.10
    assert result.is_covered
    assert [piece.span.low for piece in result.pieces] == [1] + [piece.span.high + 1 for piece in result.pieces[:-1]]
    assert (bench.best(20).variant, bench.best(21).variant) == ("v1", "v0")
    assert {bench.best(m, variant=name).match for m in (1, 37, 2048) for name in ("v0", "v1")} == {"range"}
    assert bench.best(2049).match != "range"
    assert get_best_config("formula", (777, 8), device="cpu") == bench.best(777)  # it needs no task at hand


def test_noise_does_not_split_a_range():
    noise = random.Random(0)
    bench = Bench(task_of(Space({"tile": TILES})), lambda variant, config, m: m * noise.uniform(0.99, 1.01))
    assert len(bench.run("1..512,8").pieces) <= 2


def test_configs_that_are_wrong_only_at_odd_sizes_are_never_served():
    def unmasked_us(variant, config, m):
        return None if not config["masks"] and m % 2 else waves_us(variant, config, m) * (1 + config["masks"])

    bench = Bench(task_of(Space({"tile": TILES, "splits": SPLITS, "masks": [False, True]})), unmasked_us)
    result = bench.run("64..1024,8")
    assert result.is_covered
    assert {trial.config["masks"] for _, trial in result.unsound} == {False}
    assert all(bench.best(m)["masks"] and bench.best(m).match == "range" for m in range(64, 1025, 37))


def test_a_range_with_no_sound_config_is_not_stored():
    result = Bench(task_of(Space({"tile": TILES})), lambda variant, config, m: None if m % 2 else 5).run("8..64,8")
    assert (result.pieces, result.is_covered, len(result.unsound)) == ([], False, len(TILES))


def test_each_size_gets_the_best_config_that_is_legal_there():
    space = Space(
        {"tile": [4, 16, 64]},
        lambda config, shape: shape["m"] % config["tile"] == 0,
        derived={"grid": lambda config, shape: shape["m"] // config["tile"]},
    )
    bench = Bench(task_of(space), lambda variant, config, m: 1 + config["grid"])
    assert bench.run("1..1000,8").is_covered
    for m, tile in [(4, 4), (20, 4), (80, 16), (320, 64), (832, 64), (848, 16), (1000, 4)]:
        assert (bench.best(m), bench.best(m).match) == ({"tile": tile, "grid": m // tile}, "range")
    with pytest.raises(LookupError):
        bench.best(21)


def test_only_sizes_that_the_task_takes_are_timed():
    def validate(shape):
        if shape["m"] % 24:
            raise ValueError("m must be a multiple of 24")

    bench = Bench(task_of(Space({"tile": TILES}), validate=validate))
    assert bench.run("1..1000,8").is_covered
    assert {m % 24 for m, _ in bench.timed} == {0}
    assert bench.best(984).match == "range"


def test_a_later_run_replaces_only_what_it_covers():
    space = Space({"tile": TILES})
    bench = Bench(task_of(space, space), lambda variant, config, m: config["tile"] + (variant == "v1"))
    bench.run("1..512,8", only="v0")
    bench.run("1..512,8", only="v1")
    assert (bench.best(99).variant, bench.best(99).bounds) == ("v0", (1, 512))
    bench.run("30..60,8", only="v0")
    assert [bench.best(m).bounds for m in (29, 30, 61)] == [(1, 29), (30, 60), (61, 512)]


def test_a_changed_kernel_has_no_range():
    bench = Bench(task_of(Space({"tile": TILES})))
    bench.run("1..8,8")
    changed = replace(bench.task, variants=[replace(bench.task.variants[0], run=lambda x, config: x)])
    with pytest.warns(UserWarning, match="autotune run --task FILE.py --shape 1..8,8 --device cpu"):
        assert (bench.best(5).match, get_best_config(changed, (5, 8), device="cpu").match) == ("range", "default")


def test_with_no_rule_a_narrow_interval_is_checked_at_awkward_sizes_too():
    def formula(variant, config, m):  # the fast tile is right only just past a round size, or at an even one
        return 9.0 if config["tile"] == 1 else 1.0 if m % 2 == 0 or m % 16 == 1 else None

    bench = Bench(task_of(Space({"tile": [1, 64]})), formula)
    bench.run("257..320,8")
    assert {bench.best(m)["tile"] for m in range(259, 320, 16)} == {1}


@pytest.mark.slow
def test_a_range_from_the_command_line():
    body = """
    time.sleep(0.012 * (config["wide"] != (len(x) > 10)))
    return x * 2
    """
    command = ["run", "--task", write_task(body, '{"wide": [False, True]}'), "--device", "cpu", "--timing", "hot"]
    assert "not 9..3" in refused(*command, "--shape", "9..3")
    (result,) = cli_json(*command, "--shape", "7..16")["ranges"]
    kept = [(each["low"], each["high"], each["config"]["wide"]) for each in result["intervals"]]
    assert kept == [(7, 10, False), (11, 16, True)]
    answers = [get_best_config("toy.py", n, device="cpu") for n in (9, 13, 16)]
    assert [(best.match, best["wide"]) for best in answers] == [("range", False), ("range", True), ("exact", True)]
    before = calls()
    assert cli_json(*command, "--shape", "7..16")["ranges"][0]["intervals"] == result["intervals"]
    assert calls() == before


@pytest.mark.slow
def test_only_the_sizes_that_race_spend_calls_on_a_yardstick(monkeypatch):
    gauged, gauge = set(), LocalPipeline.gauge

    def noting(pipeline, workload, candidate):
        gauged.add(workload.shape)
        gauge(pipeline, workload, candidate)

    monkeypatch.setattr(LocalPipeline, "gauge", noting)
    task = write_task(space='{"i": range(6), "j": range(3)}')
    result = autotune.tune(task, "7..40", device="cpu", timing="hot", sampler="grid")
    assert result.ranges[0].new_trials > 20
    assert set() < gauged <= {each.shape for each in result.shapes}


def test_a_size_is_searched_again_where_its_time_stands_above_the_line_between_others():
    best_us = {size: 10 + size / 10 for size in (64, 128, 129, 140, 256, 257, 384, 512)}
    assert slow_sizes(best_us, best_us, [], 3) == []
    best_us |= {129: 30, 140: 30, 257: 60}
    assert slow_sizes(best_us, best_us, [], 3) == [257, 129]
    assert slow_sizes(best_us, best_us, [], 1) == [257]
    assert slow_sizes(best_us, best_us, [250], 3) == slow_sizes(best_us, [64, 129], [], 3) == [129]


def test_a_config_that_is_slow_at_every_round_size_is_found_for_the_sizes_between():
    def formula(variant, config, m):
        if config["tile"] == 4:
            return (10 + m) * (1 if 256 < m <= 512 else 3)
        return (10 + m) * (2 if 256 < m <= 512 else 1) * (1 + TILES.index(config["tile"]) / 20)

    bench = Bench(task_of(Space({"tile": TILES})), formula)
    bench.run("1..4096,8")
    assert [bench.over_optimum(m) for m in (200, 300, 450, 700)] == [1, 1, 1, 1]
