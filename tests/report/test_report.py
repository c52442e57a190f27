import csv
import io
import itertools
import random
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import cli, cli_json, parse, put_winner, refused, run, write_task

from autotune.db.store import Store
from autotune.records import RangeWinner, Series, Shape, Status, Trial, Winner
from autotune.report.importance import importances
from autotune.report.store_tables import TABLES
from autotune.tasks.mxfp4 import TIMED

HOSTILE = "=</style></svg></pre><script>window.hit=1</script><img src=x onerror=window.hit=1>$\\frac{$ [/bold]"


def planted(name="a"):
    """Time depends much on the first parameter, less on b, and not on c."""
    rng = random.Random(0)
    return [
        Trial("v", {"c": c, "b": b, name: a}, Status.OK, a * (1 + b / 4) * rng.gauss(10, 0.05), created_at=i)
        for i, (a, b, c) in enumerate(itertools.product([8, 4, 1], [2, 0], "xyz"))
    ]


def fill_with_hostile_names():
    series = Series(HOSTILE, Shape(n=4), "cpu", "cold", HOSTILE, source="s", toolchain="{}")
    trials = planted("<b>$x^{$</b>")
    with Store().writing() as writer:
        for trial in trials:
            writer.put_trial(series, trial)
        for i in range(3):
            writer.put_trial(series, Trial("v", {"i": i}, Status.RUN_FAILED, error=f"{i} bytes: {HOSTILE}\nlast line"))
        writer.put_winner(Winner(series, trials[-1].config, 10.0, 0.5, 10.0, default_us=120.0, baseline_us=25.0))
        writer.put_range(RangeWinner(series, trials[-1].config, 10.0, dim="n", low=2))


def test_the_parameters_that_matter_are_found():
    shares = importances(planted())
    assert list(shares) == ["a", "b", "c"]
    assert (shares["a"], shares["c"]) == (pytest.approx(0.95, abs=0.03), pytest.approx(0, abs=0.01))
    twice = [replace(trial, config={**trial.config, "derived": trial.config["a"] * 2}) for trial in planted()]
    assert importances(twice)["derived"] == pytest.approx(0, abs=0.01)


@pytest.mark.slow
def test_the_page_in_a_browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    fill_with_hostile_names()
    for shape in TIMED:
        put_winner("mxfp4", shape, "triton_fused", 20.0)
    cli("report", "-o", "report.html")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page, seen = browser.new_context(offline=True, bypass_csp=True).new_page(), []
        page.on("request", lambda request: seen.append(request.url))
        page.on("pageerror", lambda error: seen.append(error))
        page.goto(address := Path("report.html").absolute().as_uri())
        assert (seen, page.evaluate("window.hit"), page.locator("script, img").count()) == ([address], None, 0)

        own, built_in = page.locator("#section-1"), page.locator("#section-2")
        assert own.locator("h2").inner_text() == f"{HOSTILE} on cpu, cold timing"
        assert own.locator("tbody td").all_inner_texts()[:5] == ["4", HOSTILE, "10.00 ± 0.50 µs", "12.00x", "2.50x"]
        assert own.locator("svg").bounding_box()["height"] > 300
        labels = own.locator("svg text").all_text_contents()
        assert {"<b>$x^{$</b>", "Best time against trials", "Best time against wall time", "Variants"} <= {*labels}
        assert sum("★" in label for label in labels) == 2  # the winner's cell, and the key to it
        assert built_in.locator(".figures b").all_inner_texts() == ["20.00 µs"]
        assert "3.35 TB/s" in built_in.inner_text()

        (group,) = page.locator("#failures tbody tr").all()
        assert not group.locator("pre").is_visible()
        group.locator("summary").click()
        assert group.locator("pre").inner_text() == f"2 bytes: {HOSTILE}\nlast line"
        page.set_viewport_size({"width": 420, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 420


@pytest.mark.parametrize("name", TABLES)
def test_every_table_in_the_terminal_and_as_csv(name):
    fill_with_hostile_names()
    put_winner("mxfp4", TIMED[0], "triton_fused")
    header, *rows = csv.reader(io.StringIO(cli("show", "--table", name, "--csv").stdout))
    assert len(rows) == len(cli_json("show", "--table", name)) - (name == "winners") > 0  # JSON has the range too
    assert {row[header.index("task")] for row in rows} <= {"mxfp4", f"'{HOSTILE}"}
    assert rows[0][header.index("task")].lstrip("'") in cli("show", "--table", name).stdout


def test_the_geometric_mean_needs_every_shape():
    for shape, time_us in zip(TIMED[:5], (2, 8, 4, 4, 1), strict=True):
        put_winner("mxfp4", shape, "triton_fused", time_us)
    assert "none yet, with 5 of its 6 shapes timed" in cli("show").stdout
    put_winner("mxfp4", TIMED[5], "triton_fused", 16)
    put_winner("mxfp4", TIMED[5], "torch_blocked", 99)
    put_winner("mxfp4", (1, 64, 64), "triton_fused", 1000)
    assert cli_json("show", "--table", "means")[0]["time_us"] == pytest.approx(4)


def test_the_distance_from_the_limits():
    put_winner("mla", (256, 8192), "triton_fp8", 500.0)
    put_winner("mxfp4", (4096, 4096, 4096), "triton_fused", 100.0, device="mi355x")
    decode, gemm = cli_json("show", "--table", "limits")
    assert (decode["bound"], decode["of_memory_limit"]) == ("memory", pytest.approx(0.726, abs=0.001))
    assert (gemm["bound"], gemm["of_compute_limit"]) == ("compute", pytest.approx(0.1374, abs=0.001))
    assert (
        cli_json("show", "--table", "limits", "--memory-tb-s", 6.7)[0]["of_memory_limit"]
        == decode["of_memory_limit"] / 2
    )


def test_two_stores_shape_by_shape(db):
    put_winner("mla", (4, 64), "cpp", 10.0, num_splits=1)
    put_winner("mla", (4, 128), "cpp")
    shutil.move(db, "old")
    put_winner("mla", (4, 64), "cpp", 5.0, num_splits=2)
    put_winner("mla", (4, 64), "cpp", timing="hot")
    rows = cli_json("show", "--against", "old")
    assert [(row["gain"], row["change"]) for row in rows] == [
        (2, "num_splits=1->2"),
        (None, "only in A"),
        (None, "only in B"),
    ]
    assert "B is 2.000 times as fast" in cli("show", "--against", "old").stdout
    assert "no store at" in refused("show", "--against", "missing")


@pytest.mark.slow
def test_a_real_run_with_a_baseline_and_one_with_no_winner():
    task = write_task()
    Path(task).write_text(Path(task).read_text().replace("), ])", "), ], baseline=lambda x: time.sleep(0.02))"))
    run(task)
    assert 20_000 < cli_json("show")[0]["baseline_us"] < 60_000
    cli("report", "--task", task)
    assert len(re.findall("<svg", Path("report.html").read_text())) == 1

    run(write_task("return x * 0"), "--db", "failed", expect=1)
    cli("report", "--db", "failed")
    assert "wrong_result" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("time_us", "allowed", "status"), [(10.4, "5%", 0), (10.6, "5%", 1), (10.6, "10", 0), (10.15, "1%", 0), (5, "0", 0)]
)
def test_a_slowdown_fails_only_beyond_the_limit_and_the_noise(db, time_us, allowed, status):
    put_winner("mla", (4, 64), "cpp", 10.0)  # each has a spread of 0.1
    shutil.move(db, "old")
    put_winner("mla", (4, 64), "cpp", time_us)
    result = cli("show", "--against", "old", "--fail-over", allowed, expect=status)
    assert ("mla at 4,64 on sm90-132 (cold) is 6.0% slower" in result.stderr) == bool(status)


@pytest.mark.parametrize("words", ["--against x --fail-over 0.05", "--against x --fail-over nan%", "--fail-over 5%"])
def test_a_limit_that_is_unclear_is_refused(words):
    assert "--fail-over" in refused("show", *words.split())


def test_the_trials_say_how_to_try_a_failure():
    put_winner("mla", (4, 64), "cpp", num_splits=1)
    series = Store().winners()[0].series
    with Store().writing() as writer:
        writer.put_trial(series, Trial("cpp", {"word": "it's"}, Status.WRONG_RESULT, created_at=0))
    words = shlex.split(cli("show", "--trials").stdout.splitlines()[-1])
    assert words[2:] == ["--task", "mla", "--shape", "4,64", "--variant", "cpp", "--config", '{"word": "it\'s"}']
    parse(words[1:])


def test_ranges_are_shown_as_intervals_that_do_not_overlap():
    series = Series("toy", Shape(m=64, k=8), "cpu", "cold", "v", toolchain="{}")
    with Store().writing() as writer:
        writer.put_range(RangeWinner(series, {"B": 64}, 2.0, created_at=1, dim="m"))
        writer.put_range(RangeWinner(replace(series, shape=Shape(m=16, k=8)), {"B": 16}, 1.0, created_at=2, dim="m"))
    assert [(row["range"], row["config"]["B"]) for row in cli_json("show")] == [("1..16,8", 16), ("17..64,8", 64)]
    assert [row["low"] for row in cli_json("show", "--task", "toy", "--shape", "20,8")] == [17]
    cli("report")
    assert "17..64,8" in cli("show").stdout
    assert "17..64,8" in Path("report.html").read_text()


def test_a_captured_kernel_shows_only_the_dims_that_vary():
    name, dims = "fla.ops.gla.chunk.some_kernel", {f"FLAG_{i}": bool(i % 2) for i in range(20)} | {"q": "bfloat16"}
    with Store().writing() as writer:
        for size in (64, 128):
            series = Series(name, Shape(K=size, **dims), "sm90-132", "cold", "triton", toolchain="{}")
            writer.put_winner(Winner(series, {"BK": size}, 5.0))
    _, _, first, second, note = cli("show").stdout.splitlines()
    assert (first.split()[2], second.split()[2], "FLAG" in first) == ("K=64", "K=128", False)
    assert note.endswith("FLAG_19=True q=bfloat16")
    assert [row["shape"] for row in cli_json("show", "--task", "some_kernel", "--shape", series.shape)] == [
        series.shape
    ]
    cli("report")
    assert Path("report.html").read_text().count("FLAG_19=True") == 1
