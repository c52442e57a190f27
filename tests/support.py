"""What several test files share."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager
from pathlib import Path

import click
import psutil
import pytest
from click.testing import CliRunner

import autotune
from autotune.cli import main
from autotune.core.devices import MI355X, resolve_device
from autotune.db.store import Store
from autotune.records import Trial, Winner
from autotune.tasks import library
from autotune.tasks.load import load_task
from autotune.tuning.jobs import make_job
from autotune.workers.compile_pool import CompilePool
from autotune.workers.process import Crew
from autotune.workers.transport import pack

ROOT = Path(__file__).parents[1]
FORMATS = ROOT / "tests/formats"  # a store and a dump as each release wrote them; they are never made again
_SHARED = ROOT.parent / "shared"
_CHECKOUTS = [path for path in os.environ.get("AUTOTUNE_TEST_AITER", "").split(os.pathsep) if path]

with_aiter = pytest.mark.parametrize(
    "checkout",
    _CHECKOUTS or [pytest.param(None, marks=pytest.mark.skip(reason="AUTOTUNE_TEST_AITER names no aiter checkout"))],
)


def forget_versions():
    library.library_versions.cache_clear()
    library.current_toolchain.cache_clear()


def use_aiter(monkeypatch, checkout):
    monkeypatch.setenv("AUTOTUNE_AITER", checkout)
    forget_versions()


def shared(name):
    if not _SHARED.is_dir():
        pytest.skip("needs the folder ../shared")
    return _SHARED / name


def cli(*args, expect=0):
    """A command in this process; its workers are real processes."""
    autotune.reload()
    result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result


def parse(words):
    """Raise if click would refuse this command line, without running it."""
    command, words = main, list(words)
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    command.make_context("autotune", words)


def cli_json(*args, expect=0):
    return json.loads(cli(*args, "--json", expect=expect).stdout)


def refused(*args):
    """The one line that bad input gets."""
    result = cli(*args, expect=2)
    assert result.stdout == ""
    (message,) = [line for line in result.stderr.splitlines() if not line.startswith("Warning:")]
    return message


def python(*args, **environment):
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths} | environment
    result = subprocess.run([sys.executable, *map(str, args)], env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def write_task(body="return x * 2", space='{"ms": [9, 6, 1]}', extra="", name="toy.py"):
    """A CPU task that doubles a vector. A config sleeps for its `ms`, logs itself, and then runs `body`."""
    source = f"""
import os, time, torch
from autotune import Space, Task, Variant

state = {{}}

def make_inputs(shape, device, seed):
    return (torch.randn(shape["n"], device=device, generator=torch.Generator(device).manual_seed(seed)),)

def run(x, config):
    with open("calls.log", "a") as log:
        print(os.getpid(), config, file=log)
    time.sleep(config.get("ms", 0) / 1000)
{textwrap.indent(textwrap.dedent(body), "    ")}

task = Task("toy", ("n",), make_inputs, lambda x: x * 2, [Variant("only", run, Space({space})), {extra}])
"""
    Path(name).write_text(source)
    return name


@contextmanager
def compile_pool(task, spare_cores=99):
    """Real workers that compile for the MI355X."""
    with (
        closing(Crew(True)) as server,
        closing(CompilePool(server, pack(task), MI355X, None, spare_cores)) as pool,
    ):
        yield pool


def calls():
    return Path("calls.log").read_text().splitlines() if Path("calls.log").exists() else []


def run(task, *options, expect=0):
    return cli_json(*run_options(task), *options, expect=expect)


def run_options(task):
    return ["run", "--task", task, "--shape", "600", "--device", "cpu", "--timing", "hot"]


def start(*args, **options):
    """A command in a process of its own."""
    return psutil.Popen(
        [sys.executable, "-m", "autotune", *map(str, args)],
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def verdicts(key):
    return {trial["config"][key]: trial for trial in cli_json("show", "--trials")}


def statuses(key):
    return {value: trial["status"] for value, trial in verdicts(key).items()}


def put_winner(task, shape, variant, time_us=10.0, device="h100", timing="cold", **changes):
    """Store a measured winner: the variant's default config with `changes`."""
    task, device = load_task(task), resolve_device(device)
    chosen = task.variant(variant)
    job = make_job(task, task.shape(shape), device, [chosen], timing)
    config = {**job.defaults[0].config, **changes}
    with Store().writing() as writer:
        writer.put_trial(job.series[variant], Trial(variant, config, "ok", time_us))
        labels = {"lossy": chosen.lossy, "opt_in": chosen.opt_in}
        writer.put_winner(Winner(job.series[variant], config, time_us, 0.1, time_us, **labels))
    autotune.reload()
    return config


SAMPLES = {
    585731: "585731-mla-aiter.txt",
    661291: "661291-mla-hip.txt",
    661453: "661453-mla-torch.txt",
    714256: "714256-mxfp4-aiter.txt",
    719665: "719665-mxfp4-triton.txt",
}


def sample(number, old="", new=""):
    """A copy of a sample submission in the test's folder, with one piece of text replaced."""
    text = shared(f"submissions/{SAMPLES[number]}").read_text()
    assert old in text
    Path(SAMPLES[number]).write_text(text.replace(old, new, 1))
    return Path(SAMPLES[number])


def report_times(submitted, times_us):
    """Import a leaderboard result, in the raw form, for the shapes in `times_us`. None is a wrong result."""
    lines = [f"benchmark-count: {len(times_us)}"]
    for i, (shape, time_us) in enumerate(times_us.items()):
        spec = "k: {2}; m: {0}; n: {1}" if len(shape) == 3 else "batchsize: {0}; qseqlen: 1; kvseqlen: {1}"
        lines.append(f"benchmark.{i}.spec: {spec.format(*shape)}; seed: 1")
        failure = [f"benchmark.{i}.status: fail", f"benchmark.{i}.error: mismatch found"]
        lines += [f"benchmark.{i}.mean: {time_us * 1000}"] if time_us else failure
    Path("result.txt").write_text("\n".join(lines))
    return cli("import", "result.txt", "--submission", submitted, "--device", "mi355x")


def probe(checkout, *requests):
    output = python(ROOT / "tests/aiter_probe.py", json.dumps(requests), AUTOTUNE_AITER=checkout)
    return json.loads(output.splitlines()[-1])
