import json
from pathlib import Path

import pytest
from submissions import BY_BATCH, CHAINED, FORCED, GEMM_HEADER, write
from support import cli, cli_json, refused, report_times

from autotune import get_best_config
from autotune.leaderboard.results import parse_result

SPECS = ["k: 512; m: 4; n: 2880; seed: 4565", "n: 2112; k: 7168; m: 16; seed: 15"]


def raw(*means_ns):
    entries = {"benchmark-count": "2", "check": "pass"}
    for i, (spec, mean) in enumerate(zip(SPECS, means_ns, strict=True)):
        entries |= {f"benchmark.{i}.spec": spec, f"benchmark.{i}.mean": str(mean), f"benchmark.{i}.best": "1"}
    return entries


def block(title, *means):
    shapes = "\n".join(f"{spec}\n ⏱ {mean}\n ⚡ 10.8 µs 🐌 15.1 µs\n" for spec, mean in zip(SPECS, means, strict=True))
    return f"## {title}:\n```\n{shapes}```\n"


RIGHT, OTHER = raw(1900.0, 2.5e6), raw(7000, 7000)
TEXT = block("Benchmarks", "7 µs", "7 µs") + block("Ranked Benchmark", "1900 ± 2.5 ns", "2.50 ms")
RUNS = {"runs": {"leaderboard": {"run": {"result": RIGHT}}, "benchmark": {"run": {"result": OTHER}}}}


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(f"{key}: {value}" for key, value in RIGHT.items()),
        "\ufeffMy run\r\n\r\n" + "\r\n".join(f"{key}: {value}" for key, value in RIGHT.items()),
        json.dumps(RIGHT),
        json.dumps(RUNS, indent=2),
        f"event: status\ndata: {{}}\n\nevent: result\ndata: {json.dumps({'results': [RUNS]})}\n\n",
        json.dumps({"runs": [{"mode": "test", "result": {}}, {"mode": "benchmark", "result": RIGHT}]}),
        TEXT,
        f'"{TEXT}"',
        json.dumps(TEXT),
        json.dumps({"reports": {"MI355X": TEXT}}),
        block("Benchmarks", "1.90 ± 0.02 µs", "2.50 ± 0.001 ms").replace("\n", "\r\n"),
        TEXT.replace("⏱", ":stopwatch:").replace("\n", "\n> "),
        TEXT.replace("\n", " "),
        json.dumps(TEXT)[:-20],
    ],
)
def test_every_form_gives_the_same_times(text):
    Path("result").write_bytes(text.encode())
    said = cli("import", "result", "--submission", write(FORCED))
    trials = cli_json("show", "--trials", "--variant", "submission:my")
    assert not said.stderr.count("can be read")
    if len(trials) == 4:
        assert [trial["time_us"] for trial in trials if trial["mode"] == "benchmark"] == [7, 7]
        trials = [trial for trial in trials if trial["mode"] == "ranked"]
    assert [(trial["shape"]["m"], trial["time_us"]) for trial in trials] == [(4, pytest.approx(1.9)), (16, 2500)]
    assert [trial["config"].get("NUM_KSPLIT") for trial in trials] == [None, 7]


def test_a_failed_shape_in_the_text_form():
    text = f"```\n{SPECS[0]}\n ⏱ 11.3 µs\n\n❌ {SPECS[1]} failed testing:\n\nmismatch found! 12 elements\n```"
    assert [(timing.dims["m"], timing.status) for timing in parse_result(text).timings] == [
        ("4", "ok"),
        ("16", "wrong_result"),
    ]


def test_a_result_is_served_for_the_kernel_that_the_table_feeds_until_it_fails():
    submitted = write(FORCED)
    cli("import", write(CHAINED, name="chained.py"), "--device", "mi355x")
    report_times(submitted, {(16, 2112, 7168): 12.0})
    before = cli_json("show", "--trials")
    report_times(submitted, {(16, 2112, 7168): 12.0})
    assert cli_json("show", "--trials") == before
    best = get_best_config("mxfp4", (16, 2112, 7168), device="mi355x")
    assert (best.variant, best.origin, best.time_us, best["NUM_KSPLIT"]) == ("aiter_a16wfp4", "leaderboard", 12, 7)
    report_times(submitted, {(16, 2112, 7168): None})
    assert cli_json("best", "--task", "mxfp4", "--shape", "16,2112,7168", "--device", "mi355x")["origin"] == "imported"


@pytest.mark.parametrize(
    "text",
    [
        'Geomean score (public) on MI355X: 1.25e-05 s\nGeomean score (secret) on MI355X: 9 s\n{"submission_id": 1}',
        json.dumps(
            {
                "runs": [
                    {"mode": "leaderboard", "secret": s, "runner": "MI355X", "score": t}
                    for s, t in [(False, 1.25e-5), (True, 9)]
                ]
            }
        ),
    ],
)
def test_a_geometric_mean_is_kept_against_the_whole_file(text):
    Path("result").write_text(text)
    message = cli("import", "result", "--submission", write(CHAINED, name="chained.py")).stdout
    assert "12.50 µs" in message
    assert "popcorn-cli before v1.3.16" in message
    assert "12.50 µs" in cli("show").stdout
    assert cli_json("show", "--trials") == []


@pytest.mark.parametrize("end", ["", " ⏱ ", " ⏱ 25.0 ± 0.1 µ", "cut in the spec", "cut before it"])
def test_a_shape_whose_time_is_cut_off_is_named(end):
    second = {"cut in the spec": SPECS[1][:14], "cut before it": ""}.get(end, f"{SPECS[1]}\n{end}")
    Path("result").write_text(f"{SPECS[0]}\n ⏱ 11.9 ± 0.02 µs\n\n{second}", encoding="utf-8")
    said = cli("import", "result", "--submission", write(FORCED))
    assert "16,2112,7168" in said.stderr
    assert "4,2880,512: 11.90 µs" in said.stdout


def test_a_spec_may_have_words_floats_and_flags():
    (timing,) = parse_result("dist: log_normal; eps: 1e-05; nomask: True; seed: 1\n ⏱ 3 ms").timings
    assert timing.dims == {"dist": "log_normal", "eps": "1e-05", "nomask": "True", "seed": "1"}


def run(**entries):
    return json.dumps({"success": True, "error": "", "runs": {"benchmark": {"run": {"passed": False, **entries}}}})


CRASH = "# Running failed\nCommand ```bash\npython3 eval.py```\n"


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        (f"{CRASH}exited with error code **1** after 4 s.\n```\nKeyError: 3```", "crashed (KeyError: 3)"),
        (json.dumps({"MI355X": f"Hostname: `a`\n{CRASH}**timed out** after 420.00 seconds."}), "timed out"),
        ("**MI355X on GitHub ✅ success**\n> :x: Running benchmarks failed (timeout)", "timed out"),
        (run(success=False, exit_code=114, stderr=""), "timed out"),
        (run(success=False, exit_code=-11, stderr=""), "crashed"),
        (json.dumps({"runs": [{"mode": "test", "passed": True}, {"mode": "benchmark", "passed": False}]}), "failed"),
        ("Application error: Submission 12 timed_out: hard timeout reached", "timed out"),
        ("**MI355X on GitHub ❌ failure**\n> Could not download artifacts", ""),
        (json.dumps({"success": False, "error": "Could not download artifacts", "runs": {}}), ""),
        (run(success=False, exit_code=111, stderr=""), ""),
        (f"{CRASH}exited with error code **1**\nRuntimeError: No HIP GPUs are available", ""),
        ("Error: Submission 12 failed: worker crashed while processing submission", ""),
        ("Error: Server returned status 502 Bad Gateway: ", ""),
    ],
)
def test_a_run_that_died_is_told_from_a_service_that_failed(text, failure):
    result = parse_result(text)
    assert (result.failure, bool(result.outage)) == (failure, not failure)


def test_bad_results(db):
    Path("result").write_text(json.dumps(RIGHT))
    assert "--submission" in refused("import", "result")
    assert "no shape of task mla" in refused("import", "result", "--submission", write(BY_BATCH))
    Path("result").write_text(json.dumps(raw(1900, "nan")))
    assert "benchmark.1.mean must be a positive number" in refused("import", "result", "--submission", write(FORCED))
    assert not db.exists()


def test_a_table_is_imported_only_if_its_keys_dims_are_certain():
    write(f"""{GEMM_HEADER}BY_DEPTH = {{512: {{"B": 1}}, 7168: {{"B": 2}}, 2048: None}}
BY_TILE = {{16: {{"W": 1}}, 32: {{"W": 2}}}}
TUPLES = {{(4, 2880, 512): (1, 2)}}
def custom_kernel(data):
    return BY_DEPTH[data[0].shape[1]], BY_TILE[tile], TUPLES
""")
    said = cli("import", "my.py").stderr
    assert "line 4: BY_TILE is passed over, since nothing says which dims" in said
    assert "line 5: TUPLES is passed over" in said
    rows = {tuple(trial["shape"].values()): trial["config"]["B"] for trial in cli_json("show", "--trials")}
    assert rows == {(4, 2880, 512): 1, (32, 4096, 512): 1, (32, 2880, 512): 1, (16, 2112, 7168): 2}
