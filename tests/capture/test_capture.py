"""`autotune run -- COMMAND`, on real programs: in Triton's interpreter, or on the GPU where there is one."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from support import ROOT, cli, cli_json, refused, start

from autotune.capture.folder import CapturedKernel, Wanted
from autotune.capture.program import capture_folder
from autotune.capture.space import OPTIONS, Climb
from autotune.core.devices import MI355X, named_device
from autotune.records import Shape, Status, Trial

FORMS = [sys.executable, ROOT / "tests/programs/forms.py"]
QUICK = ("--timing", "hot", "--trials", 4)
pytestmark = pytest.mark.xdist_group("capture")


def by_kernel(result):
    return {row["kernel"].removeprefix("forms.").removesuffix("_kernel"): row for row in result["kernels"]}


def tuned(*launches, options=(), expect=0):
    return by_kernel(json.loads(cli("run", *QUICK, *options, "--json", "--", *FORMS, *launches, expect=expect).stdout))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """One run of most forms, with its store."""
    db = tmp_path_factory.mktemp("capture") / "store.sqlite"
    launches = [
        "first_is_wrong",
        "wrapped",
        "wrapped",
        "child",
        "with_scratch",
        "split",
        "addresses",
        "crashing",
        "plain",
    ]
    process = start("run", *QUICK, "--db", db, "--json", "--", *FORMS, *launches)
    output, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (1, False), errors  # one kernel has no majority
    return by_kernel(json.loads(output)), db


def trials_of(db, kernel):
    return cli_json("show", "--trials", "--db", db, "--task", f"forms.{kernel}_kernel")


@pytest.mark.slow
def test_a_wrong_config_is_named_and_never_wins_though_it_is_first_and_its_buffer_was_right(whole):
    row = whole[0]["first_is_wrong"]
    assert [wrong["config"]["SKIPS"] for wrong in row["wrong"]] == [True]
    assert row["winner"]["config"]["SKIPS"] is False


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["wrapped", "summing", "with_scratch"])
def test_honest_kernels_of_every_form_pass_with_all_their_configs(whole, kernel):
    rows, db = whole
    assert rows[kernel]["winner"], rows[kernel]["remark"]
    assert [trial["status"] for trial in trials_of(db, kernel)] == ["ok"] * 4
    assert rows[kernel]["not_compared"] == (["partial_sums"] if kernel == "with_scratch" else [])


@pytest.mark.slow
def test_a_pruners_own_configs_are_tuned_and_then_other_launch_options(whole):
    rows, db = whole
    configs = [trial["config"] for trial in trials_of(db, "wrapped")]
    assert {config["B"] for config in configs} == {64, 128}
    assert {config["num_warps"] for config in configs} > {4}
    assert rows["wrapped"]["launches"] == 2
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1)


@pytest.mark.slow
def test_with_no_majority_nothing_is_stored(whole):
    rows, db = whole
    assert rows["split"]["remark"].startswith("no majority: out differs")
    assert not [trial for trial in cli_json("show", "--trials", "--db", db) if "split" in trial["task"]]


@pytest.mark.slow
def test_what_cannot_be_replayed_is_skipped_and_a_crash_costs_only_its_config(whole):
    rows, db = whole
    assert "table holds addresses" in rows["addresses"]["remark"]
    failed = {trial["config"]["B"]: trial["status"] for trial in trials_of(db, "crashing") if trial["status"] != "ok"}
    assert (failed, bool(rows["crashing"]["winner"]), "plain" in rows) == ({256: "run_failed"}, True, False)


@pytest.mark.slow
def test_a_repeated_command_resumes_and_a_failing_program_keeps_its_launches(whole):
    chosen = ("--db", whole[1], "--kernel", "first_*", "--kernel", "crash", "--keep-gb", 0.001)
    result = cli("run", *QUICK, *chosen, "--", *FORMS, "first_is_wrong", "summing", "large", "fail", expect=1)
    assert "exited with status 3" in result.stderr
    assert all(text in result.stdout for text in ("4 (0 new)", "Wrong, unlike most", "SKIPS=True", "too large to keep"))
    assert "summing" not in result.stdout


@pytest.mark.slow
def test_widening_takes_in_a_plain_launch_and_exec_serves_its_tiles():
    (row,) = tuned("plain", options=["--widen"]).values()
    tried = [trial["config"] for trial in cli_json("show", "--trials")]
    assert {4, 8, 16} <= {config["BLOCK"] for config in tried}
    assert not any("FACTOR" in config for config in tried)
    output = start("exec", "--", *FORMS, "plain").communicate()[0]
    assert output.split() == ["BLOCK", str(row["winner"]["config"]["BLOCK"])]


@pytest.mark.slow
def test_a_server_is_captured_until_ctrl_c_and_its_tensors_are_removed():
    (scratch := Path("scratch").resolve()).mkdir()
    process = start("run", *QUICK, "--", *FORMS, "summing", "serve", env=os.environ | {"TMPDIR": str(scratch)})
    assert process.stdout.readline() == "serving\n"
    assert list(scratch.glob("autotune-capture-*/launches/*/*.bytes"))
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate()
    assert (process.returncode, "Stored in" in output) == (0, True), errors
    assert not list(scratch.glob("autotune-capture-*"))


def test_the_folder_of_a_killed_run_is_removed_but_not_that_of_a_live_one(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    (left := Path("autotune-capture-left")).mkdir()
    (left / "in-use").touch()
    with capture_folder(Wanted()) as live, capture_folder(Wanted()):
        assert (live.path.exists(), left.exists()) == (True, False)


def test_bad_commands_and_options(db):
    assert "can't run no-such-program" in refused("run", "--", "no-such-program")
    assert "--task does not go with a command" in refused("run", "--task", "mla", "--", "true")
    assert "--widen needs a command" in refused("run", "--task", "mla", "--shape", "4,64", "--widen")
    assert "launched no autotuned Triton kernel" in cli("run", "--", "true", expect=1).stderr
    assert not db.exists()


@pytest.mark.parametrize(
    ("device", "best"),
    [
        (named_device("h100"), {"num_warps": 8, "num_stages": 1, "maxnreg": 168}),
        (MI355X, {"num_warps": 8, "num_stages": 1, "waves_per_eu": 2, "matrix_instr_nonkdim": 16}),
    ],
)
def test_the_climb_reaches_options_that_are_several_steps_from_the_list(device, best):
    listed = [{"B": size, "num_warps": 8, "num_stages": 2} for size in (32, 64)]
    barred = {"B": 64, "num_warps": 4, "num_stages": 2}  # by the pruner
    widening = Climb(
        CapturedKernel("k", Shape(n=1), device, listed=listed, barred=[barred], free_options=OPTIONS), share=1.0
    )
    trials, asked = {}, widening.listed
    while asked:
        for candidate in asked:
            misses = sum(candidate.config.get(name) != value for name, value in {"B": 64, **best}.items())
            trials[candidate] = Trial(candidate.variant, candidate.config, Status.OK, 1.2**misses)
        asked = widening.next_round(trials)
    assert min(trials.values(), key=lambda trial: trial.time_us).config == {"B": 64, **best}
    assert {name for candidate in trials for name in candidate.config} == {"B", *best}
    assert barred not in [candidate.config for candidate in trials]


@pytest.mark.slow
def test_a_sampler_goes_beyond_the_list_on_several_devices():
    device = "cuda:0" if torch.cuda.is_available() else "cpu"  # where the program runs
    options = ["--sampler", "random", "--trials", 7, "--device", device, "--device", device]
    (row,) = tuned("summing", options=options).values()
    configs = [trial["config"] for trial in cli_json("show", "--trials")]
    assert (len(configs), bool(row["winner"]), len({str(config) for config in configs})) == (7, True, 7)
    assert {config["num_warps"] for config in configs} - {2, 4, 8} or {c["num_stages"] for c in configs} - {1, 2, 3, 4}


ODD_KERNELS = """
import inspect, os, signal, torch, triton, triton.language as tl
from triton.runtime import interpreter
from helpers import squared

class Variadic(interpreter.InterpretedFunction):  # the interpreter can't pass *args, which the JIT can
    def run(self, out, n, *inputs, grid, warmup, **kwargs):
        warmup or out.copy_(sum(inputs))

def total(out, n, *inputs, B: tl.constexpr): ...

def square(x, out, n, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)  # too small for shmem
    tl.store(out + at, squared(tl.load(x + at)))

tuned = triton.autotune([triton.Config({"B": size}) for size in (64, 128)], key=["n"])
x, out, grid = torch.randn(128), torch.empty(128), lambda meta: (128 // meta["B"],)
tuned(Variadic(total))[grid](out, 128, x, x)
assert out.equal(x + x)
import sys; sys.path.insert(0, "tools")
from autotune import mine
tuned(triton.jit(square))[grid](x, out, 128)
os.kill(os.getpid(), signal.SIGRTMIN + 3)
"""


@pytest.mark.slow
def test_a_program_with_star_args_a_helper_file_an_autotune_of_its_own_and_a_rare_death(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    Path("tools").mkdir()
    Path("tools/autotune.py").write_text("mine = 1")
    Path("helpers.py").write_text(
        "import triton, triton.language as tl\n@triton.jit\ndef squared(x):\n    return x * x"
    )
    Path("program.py").write_text(ODD_KERNELS)
    result = cli("run", *QUICK, "--json", "--", sys.executable, "program.py", expect=1)
    rows = {row["kernel"].partition("#")[0]: row for row in json.loads(result.stdout)["kernels"]}
    assert f"was killed by signal {signal.SIGRTMIN + 3}" in result.stderr
    assert rows["program.total"]["remark"] == "skipped: it takes a variable number of arguments, *inputs"
    assert rows["program.square"]["winner"], rows["program.square"]["remark"]
