"""`db dump --winners` serves just as the whole store does."""

import json
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
from support import FORMATS, cli, refused

from autotune import Space, Task, Variant
from autotune.core.devices import resolve_device
from autotune.db.store import Store
from autotune.errors import Cause
from autotune.records import RangeWinner, Series, Shape, Status, Trial, Winner
from autotune.serve.catalogue import Catalogue
from autotune.tuning.jobs import make_job

SPACE = Space({"B": (2, 4, 8), "w": (1, 2)}, derived={"tiles": lambda config, shape: -(-shape["n"] // config["B"])})
TASK = Task("toy", ("n",), print, print, [Variant("v", lambda x, config: x, SPACE)])
SIZES = (17, 32, 45, 64, 77, 99)
FAILURES = [
    *((status, None) for status in Status if status != Status.OK),
    *((Status.RUN_FAILED, cause) for cause in (Cause.NO_MEMORY, Cause.NOT_CAPTURABLE)),
]


def random_store(rng):
    with Store().writing() as writer:
        for at in range(14):
            shape, device = Shape(n=rng.choice(SIZES)), resolve_device(rng.choice(["h100", "h100", "h200"]))
            series = make_job(TASK, shape, device, TASK.variants, rng.choice(["cold", "hot"])).series["v"]
            series = replace(series, **rng.choice([{}, {}, {}, {"source": "a/b/c"}, {"toolchain": '{"torch": "1"}'}]))
            for config in rng.sample(list(SPACE.configs(shape)), rng.randint(2, 6)):
                status, cause = rng.choice(FAILURES if rng.random() < 0.2 else [("ok", None), ("ok", Cause.RETRIED)])
                error = f"reason {at}\nFile /home/me/toy.py" * (status != "ok")
                writer.put_trial(
                    series, Trial("v", config, status, 1.0, (1.0,), error=error, cause=cause, created_at=at)
                )
            if rng.random() < 0.15:
                writer.put_range(RangeWinner(series, config, 1.0, created_at=at, dim="n", low=shape["n"] - 9))
            elif rng.random() < 0.6:
                writer.put_winner(Winner(series, config, 1.0, rank_us=rng.random(), created_at=at))


def every_answer(db):
    found = []
    for task, device in ((TASK, "h100"), (TASK, "h200"), ("toy", "h100")):
        catalogue = Catalogue(task, device, db=db)
        for size in (*SIZES, 5, 25, 40, 60, 70, 90):
            try:
                found.append([(dict(best), vars(best)) for best in catalogue.in_order(size)])
            except LookupError as error:
                found.append(str(error))
    return repr(found).replace(f" --db {Path(db).absolute()}", "").replace(str(Path(db).absolute()), "")


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOTUNE_FUZZ_SEEDS", "4"))))
def test_every_answer_and_refusal_is_the_same_and_merging_it_back_shortens_no_trial(seed, db):
    random_store(random.Random(seed))
    whole = cli("db", "dump").stdout
    cli("db", "dump", "--winners", "-o", "winners")
    small = Path("winners").read_text()
    assert every_answer("winners") == every_answer(db)
    assert len(small) < len(whole) and "/home/me" not in small
    cli("db", "merge", "winners")
    assert {line for line in whole.splitlines() if '"trials"' in line} <= set(cli("db", "dump").stdout.splitlines())


def captured(sizes, file):
    with Store().writing() as writer:
        for size in sizes:
            series = Series("lib.kernel", Shape(n=size), "cpu", "cold", "triton", source="code", toolchain="{}")
            for block in (16, 32, 64):
                writer.put_trial(series, Trial("triton", {"B": block}, Status.OK, 1.0))
            writer.put_winner(Winner(series, {"B": 32}, 1.0, evidence={"file": str(file)}))
    return [json.loads(line) for line in cli("db", "dump", "--winners").stdout.splitlines()[1:-1]]


def test_a_captured_kernel_keeps_only_the_passes_that_could_lend_it():
    rows = captured([17, 64, 99, 128], "/home/me/lib.py")
    assert [(row["shape"], row["config"]) for row in rows if row["table"] == "trials"] == [
        ("n=17", '{"B":32}'),
        ("n=99", '{"B":32}'),
    ]
    assert rows[-1]["evidence"] == '{"file":""}'


def test_a_file_under_this_folder_is_named_from_here():
    assert [row["evidence"] for row in captured([64], Path("lib/k.py").absolute())] == ['{"file":"lib/k.py"}']


def test_it_can_be_narrowed():
    cli("db", "merge", FORMATS / "0004.jsonl")
    lines = cli("db", "dump", "--winners", "--task", "mla", "--device", "mi355x").stdout.splitlines()[1:-1]
    assert {(row["task"], row["device"]) for row in map(json.loads, lines)} == {("mla", "gfx950-256")}
    assert "no such results" in refused("db", "dump", "--device", "mi300x")
    assert "nothing of the task 'mal'" in refused("db", "dump", "--task", "mal")
