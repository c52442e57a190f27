"""A capture that is kept, and tuned, rechecked and tried later with no program."""

import hashlib
import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support import FORMATS, ROOT, cli, cli_json, refused, start

from autotune.capture.folder import Wanted
from autotune.capture.kept import KeptCapture
from autotune.capture.keys import witnesses_in
from autotune.capture.program import capture_folder
from autotune.capture.snapshot import Recipe
from autotune.core.devices import CPU, MI355X
from autotune.db.store import Store
from autotune.errors import InputError
from autotune.records import Series, Shape, Winner

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kept")]
CAPTURE = FORMATS / "capture-1"
is_readable = sys.version_info[:2] == (3, 11)


def program(*numbers):
    return [sys.executable, "-c", f"import service; service.main{numbers}"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_from_a_capture_to_winners_and_through_an_upgrade(db):
    shutil.copy(ROOT / "tests/programs/service.py", ".")
    said = cli("run", "--keep", "kept", "--no-tune", "--widen", "--", *program(60, 90217, 4413871)).stderr
    assert "kept holds the program's tensors, and code that --from executes" in said
    assert "service.note has more keys than are kept: its 43 lightest" in said and not db.exists()
    before = contents("kept")
    assert not any(path.stat().st_mode & 0o077 for path in (Path("kept"), Path("kept/manifest.json")))
    assert not any(b"autotune." in data for data in before.values())

    Path("service.py").rename("elsewhere")
    shutil.rmtree("__pycache__", ignore_errors=True)
    options = ["--from", "kept", "--device", "cpu", "--timing", "hot"]
    found = cli_json("run", *options, "--trials", 3, "--kernel", "heavy", "--kernel", "dropout")["kernels"]
    winners = {each["kernel"]: (each["key"].get("seed"), each["winner"]["config"]["BLOCK"]) for each in found}
    assert len(found) == 2 and winners["service.heavy"] == (None, 512) and winners["service.dropout#jit"][0] == "any"

    cli("db", "dump", "--winners", "-o", "winners.jsonl")
    Path("elsewhere").rename("service.py")
    served = start("exec", "--db", "none", "--db", "winners.jsonl", "--strict", "--", *program(0, 1, 7730519))
    assert json.loads(served.communicate()[1].splitlines()[-1]) == [winners["service.dropout#jit"][1], 512] != [32, 512]

    Path("old.jsonl").write_text(cli("db", "dump").stdout.replace(version("triton"), "3.1.0"))
    db.unlink()
    cli("db", "merge", "old.jsonl")
    assert [row["stale"] for row in cli_json("show")] == [True, True]
    assert "2 stale winner(s) could not be rechecked" in cli("recheck").stdout
    assert len(cli_json("recheck", *options)[0]["kernels"]) == 2
    assert not any(row["stale"] for row in cli_json("show")) and "No winner of this" in cli("recheck").stdout
    assert "give --from DIR" in refused("try", "--task", "heavy")
    assert contents("kept") == before


@pytest.mark.skipif(not is_readable, reason="its code was compiled by Python 3.11")
def test_a_capture_of_the_first_format_can_be_tried():
    tried = start("try", "--from", CAPTURE, "--task", "heavy", "--device", "cpu", "--config", '{"BLOCK": 64}', "--json")
    output, errors = tried.communicate()
    assert (json.loads(output)["status"], json.loads(output)["config"]["BLOCK"]) == ("ok", 64), errors


@pytest.mark.skipif(not is_readable, reason="its code was compiled by Python 3.11")
def test_a_capture_moves_from_the_interpreter_to_a_gpu_but_not_back():
    with capture_folder(Wanted()) as folder:
        KeptCapture(CAPTURE).restore(folder, MI355X)
        (witness,) = witnesses_in(folder)
        assert witness.captured.device == MI355X and "TRITON_INTERPRET" not in Recipe.read(witness.folder).environment
    manifest = Path(shutil.copytree(CAPTURE, "kept"), "manifest.json")
    manifest.write_text(manifest.read_text().replace('"arch": "cpu"', '"arch": "gfx950"'))
    with capture_folder(Wanted()) as folder, pytest.raises(InputError, match="needs a GPU"):
        KeptCapture(Path("kept")).restore(folder, CPU)


@pytest.mark.skipif(not is_readable, reason="its code was compiled by Python 3.11")
def test_a_machine_on_which_nothing_runs_costs_no_winner():
    manifest = Path(shutil.copytree(CAPTURE, "kept"), "manifest.json")
    (launch,), recipe = json.loads(manifest.read_text())["launches"], next(Path("kept").rglob("recipe"))
    edited(b"zero_", b"zerox")(recipe)  # the hook of every config now raises
    edited(launch["recipe_sha256"].encode(), hashlib.sha256(recipe.read_bytes()).hexdigest().encode())(manifest)
    code, old = launch["source"]["digest"], json.dumps({"triton": "3.1.0"})
    series = Series(launch["kernel"], Shape(launch["key"]), "cpu", "cold", "triton", source=code, toolchain=old)
    with Store().writing() as writer:
        writer.put_winner(Winner(series, launch["listed"][2], 1.0, 0.1, 1.0))
    assert "none of its configs runs" in cli("recheck", "--from", "kept", "--device", "cpu").stdout
    assert [row["stale"] for row in cli_json("show")] == [True]


def edited(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.skipif(not is_readable, reason="its code was compiled by Python 3.11")
@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("manifest.json", Path.unlink, "has no manifest.json"),
        ("manifest.json", lambda path: os.truncate(path, 300), "is cut short"),
        ("manifest.json", edited(b'"version": 1', b'"version": 2'), "from a newer autotune"),
        ("manifest.json", edited(b'"bytecode": "', b'"bytecode": "0'), "compiled by Python 3.11"),
        ("manifest.json", edited(b'"listed"', b'"other"'), "is damaged"),
        ("0.bytes", Path.unlink, "0.bytes is missing"),
        ("0.bytes", lambda path: os.truncate(path, 10), "has 10 of its 2000 bytes"),
        ("recipe", edited(b"heavy", b"light"), "recipe has changed"),
    ],
)
def test_a_capture_that_cannot_be_read_is_refused_with_the_cause(db, name, damage, cause):
    damage(next(Path(shutil.copytree(CAPTURE, "kept")).rglob(name)))
    assert cause in refused("run", "--from", "kept") and cause in refused("recheck", "--from", "kept")
    assert not db.exists()


def test_keeping_costs_no_file_of_the_users_and_no_earlier_capture():
    before = contents(shutil.copytree(CAPTURE, "kept"))
    cli("run", "--keep", "kept", "--no-tune", "--", "false", expect=1)
    assert contents("kept") == before
    assert "holds kept" in refused("run", "--keep", ".", "--", "true")
    assert "needs --keep" in refused("run", "--no-tune", "--", "true")
    assert "does not go with --from" in refused("run", "--from", "kept", "--keep", "other")
