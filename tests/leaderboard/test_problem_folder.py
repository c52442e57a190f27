"""`--task FOLDER`: a problem as GPU MODE publishes it."""

import shutil
from pathlib import Path

import pytest
from submissions import write
from support import cli, cli_json

from autotune.db.store import Store
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.leaderboard.request import Request, find_task, task_of
from autotune.records import Shape
from autotune.tasks.load import load_task

FILES = {
    "contest.yaml": "problems:\n  - {directory: contest/double, name: double-it, gpus: [B200, H100]}\n",
    "contest/utils.py": "def near(a, b):\n    return bool((a - b).abs().max() < 9)\n",
    "contest/double/task.py": "FACTOR = 2\n",
    "contest/double/task.yml": """
files:
  - {name: submission.py, source: "@SUBMISSION@"}
  - {name: task.py, source: task.py}
  - {name: utils.py, source: ../utils.py}
  - {name: reference.py, source: reference.py}
tests:
  - {size: 7, kind: ones, seed: 1}
benchmarks:
  - {size: 64, seed: 2}
  - {size: 256, seed: 3}
""",
    "contest/double/reference.py": """
import torch
from task import FACTOR
from utils import near

def generate_input(size, seed, kind="random"):
    generator = torch.Generator(device="cuda")
    generator.manual_seed(seed)
    return {"x": torch.rand(size, device="cuda", generator=generator), "out": torch.empty(size).cuda()}

def ref_kernel(data):
    return data["out"].copy_(data["x"] * FACTOR)

def check_implementation(data, output):
    return near(output, ref_kernel(data)), "it is not near"
""",
}
# With a step of 2 it writes half of the output, with 3 zeros, which the problem's check passes, and with 4 too much.
SUBMISSION = """import time
from task import FACTOR
STEP = 5
def custom_kernel(data):
    time.sleep(STEP / 2000)
    part = slice(None, None, 2 if STEP == 2 else 1)
    data["out"][part] = data["x"][part] * {3: 0, 4: 99}.get(STEP, FACTOR)
    return data["out"]
"""
FOLDER = "contest/double"


@pytest.fixture(autouse=True)
def _problem(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def edit(name, old, new):
    path = Path(FOLDER, name)
    path.write_text(path.read_text().replace(old, new))


def task_name(text, task=None, name="my.py"):
    found = find_task(Document(Path(name), text), Request(task))
    return found and found.name


def test_a_folder_gives_its_boards_name_and_shapes_without_being_executed():
    edit("reference.py", "import torch", "raise SystemExit")
    task = load_task(FOLDER)
    assert task.name == "double-it"
    assert task.shape_sets["leaderboard"] == [Shape(size=64, kind="random"), Shape(size=256, kind="random")]
    assert task.shape_sets["leaderboard-tests"] == [Shape(size=7, kind="ones")]


@pytest.mark.slow
def test_a_submission_is_tuned_under_the_problems_check_and_the_folder_is_remembered():
    path, shape = write(SUBMISSION), ("--shape", "64,random", "--device", "cpu", "--timing", "hot")
    options = ("--submission", path, "--param", "STEP=1,2,3,4", *shape)
    (result,) = cli_json("run", *options, "--task", FOLDER)["shapes"]
    assert (result["trials"], result["failures"]) == (5, {"wrong_result": 3})
    export = ("export", "--into", path, "--param", "STEP=1", "--device", "cpu", "-o", "best.py")
    cli(*export)
    assert "STEP = 1" in Path("best.py").read_text()
    assert cli_json("best", *options)["stale"] is False
    assert "stale" not in cli("show").output

    edit("task.py", "2", "3")
    assert "stale" in cli("show").output
    cli(*export, "--force")
    assert "STEP = 5" in Path("best.py").read_text()


def test_a_result_is_imported_for_the_competitions_gpu_though_its_rows_leave_a_dim_out():
    edit("reference.py", "import torch", "raise SystemExit")
    Path("result.txt").write_text("benchmark.0.spec: size: 64; seed: 2\nbenchmark.0.mean: 5000\n")
    cli("import", "result.txt", "--submission", write(SUBMISSION), "--task", FOLDER)
    (winner,) = Store().winners("double-it")
    assert (winner.series.shape, winner.series.device, winner.time_us) == (Shape(size=64, kind="random"), "sm90-132", 5)


def test_a_folder_is_recalled_for_copies_edits_and_the_boards_header_only():
    header, other = "#!POPCORN leaderboard double-it\n", "def custom_kernel(inputs): ..."
    with pytest.raises(InputError, match=r"is for double-it.*--task FOLDER"):
        task_name(header + other)
    assert task_name(SUBMISSION) is None
    assert task_name(SUBMISSION, FOLDER) == "double-it"
    assert task_name(SUBMISSION.replace("= 5", "= 1"), name="next.py") == "double-it"
    assert task_name(other) == task_name(header + other, name="new.py") == "double-it"
    assert task_name(other, name="new.py") is None
    with pytest.raises(InputError, match=r"is for another, but .* is the problem of double-it"):
        task_name("#!POPCORN leaderboard another\n" + other, FOLDER)
    shutil.rmtree(FOLDER)
    with pytest.raises(InputError, match=r"has no task.yml any more"):
        task_name(SUBMISSION)
    assert task_name(SUBMISSION, "mla") == "mla"
    assert task_name(SUBMISSION) is None


@pytest.mark.parametrize(
    "body",
    [
        "a, b, c = data",
        "a, b, a_scale, b_scale, c = data",
        "a, b, sa, sb, pa, pb, c = data  # not MXFP4",
        "data[9].wfp4",
    ],
)
def test_a_file_of_an_unknown_board_is_not_taken_for_mxfp4(body):
    text = f"CONFIGS = {{(16, 2112, 7168): {{'BLOCK_M': 16}}}}\ndef custom_kernel(data):\n    {body}\n"
    with pytest.raises(InputError, match=r"does not say which task.*problem's folder"):
        task_of(Document(Path("my.py"), text), Request())


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("task.yml", "tests:", "multi_gpu: true\ntests:", "several GPUs"),
        ("task.yml", "tests:", "tests: [", "not valid YAML"),
        ("task.yml", "tests:", "x: !!python/object/apply:os.getcwd []\ntests:", "not valid YAML"),
        ("task.yml", "../utils.py", "../gone.py", "takes utils.py from ../gone.py, which is missing"),
        ("task.yml", "benchmarks:", "others:", "lists no `benchmarks`"),
        ("task.yml", "size: 64", "size: {a: 1}", "bad row in `benchmarks`"),
        ("reference.py", "def check_implementation", "def check", "defines no check_implementation"),
    ],
)
def test_a_bad_folder_is_refused_with_the_cause(name, old, new, message):
    edit(name, old, new)
    with pytest.raises(InputError, match=message):
        load_task(FOLDER)
