"""What keeps a large store quick must not change an answer, lose a row, or keep a reader out."""

import itertools
import json
import math
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import cli, put_winner, refused

from autotune import get_best_config
from autotune.core.shapes import serving_distance
from autotune.db.imported import ImportBatch
from autotune.db.shape_index import ShapeIndex
from autotune.db.store import Store
from autotune.records import Shape
from autotune.serve.catalogue import Catalogue
from autotune.serve.choice import PassedShapes, is_bracketed

ODD = [0, -3, -64, 1, 1.0, 2.0, 9.0, 0.5, math.inf, True, None, "fp16", "a b", "bf16.4x8", "bf16.16x8", 10**30]
LAYOUTS = {
    "many m": lambda rng: (rng.randint(1, 5000), rng.choice([64, 4096]), 512),
    "many n and k": lambda rng: (rng.choice([16, 256]), 64 * rng.randint(1, 99), 64 * rng.randint(1, 99)),
    "ties": lambda rng: tuple(2 ** rng.randint(0, 6) for _ in range(3)),
    "any value": lambda rng: tuple(rng.choice([rng.choice(ODD), rng.randint(1, 12)]) for _ in range(3)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_index_gives_the_order_of_a_full_sort(layout):
    rng = random.Random(layout)
    shapes = list({Shape(zip("mnk", LAYOUTS[layout](rng), strict=True)) for _ in range(200)})
    index = ShapeIndex([*sorted(shape.key for shape in shapes), "m=4", "k=1,n=1,m=1", ""], "mnk")
    for draw in (*LAYOUTS.values(), *[LAYOUTS[layout]] * 8):
        asked = Shape(zip("mnk", draw(rng), strict=True))
        expected = sorted((serving_distance(asked, shape), shape.order) for shape in shapes)
        found = [(distance, shape.order) for distance, shape in index.by_nearness(asked)]
        assert found == [pair for pair in expected if pair[0] < math.inf]


def test_a_lookup_lends_the_nearest_admitted_winner():
    rng = random.Random(0)
    sizes = sorted({(2 ** rng.randint(0, 8), 256 * rng.randint(1, 4), 2048) for _ in range(20)})
    timings = {size: rng.choice(["cold", "hot"]) for size in sizes}
    for size, timing in timings.items():
        put_winner("mxfp4", size, "torch_blocked", device="cpu", timing=timing)
    for timing, m, n in itertools.product([None, "hot"], (3, 48, 999), (128, 640)):
        asked = Shape(m=m, n=n, k=2048)
        admitted = [Shape(zip("mnk", size, strict=True)) for size in sizes if timing in (None, timings[size])]
        expected = sorted(admitted, key=lambda shape: (serving_distance(asked, shape), shape.order))
        answers = Catalogue("mxfp4", "cpu", timing=timing).in_order(asked)
        assert [each.tuned_shape for each in itertools.islice(answers, len(expected))] == expected


def test_the_passes_around_a_shape_vouch_as_all_of_them_do():
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        asked, *passed = (Shape(m=rng.choice([3, 7, 16, 21, 32, 45]), n=rng.choice([5, 9, 64, "x"])) for _ in range(7))
        outcomes.add(expected := is_bracketed(asked, {"B": 7}, passed))
        assert is_bracketed(asked, {"B": 7}, PassedShapes(passed).around(asked)) == expected
    assert outcomes == {True, False}


def export_of(name, configs):
    rows = [{"shape": {"m": m}, "variant": "v", "config": config} for m, config in enumerate(configs, 1)]
    Path(name).write_text(json.dumps({"task": "mine", "device": "h100", "winners": rows}))
    return name


def test_readers_see_the_old_rows_until_a_large_import_commits(db, monkeypatch):
    cli("import", export_of("old.json", [{"B": 1}]))
    save, seen = ImportBatch.save, []

    def save_and_read(batch):
        save(batch)  # several times what SQLite's cache holds
        with closing(sqlite3.connect(db, timeout=0)) as reader:
            seen.extend(reader.execute("SELECT config FROM winners"))

    monkeypatch.setattr(ImportBatch, "save", save_and_read)
    cli("import", export_of("new.json", [{"B": 2, "padding": "x" * 5000}] * 1000))
    assert seen == [('{"B":1}',)]
    assert [get_best_config("mine", m, device="h100")["B"] for m in (1, 1000)] == [2, 2]


def test_an_import_that_fails_in_its_last_statement_changes_nothing(db):
    cli("import", export_of("old.json", [{"B": 1}] * 2))
    with closing(sqlite3.connect(db)) as connection:
        connection.execute(
            "CREATE TRIGGER stop BEFORE INSERT ON winners WHEN new.shape = 'm=3' BEGIN SELECT raise(ABORT, 'no'); END"
        )
    before = Store().contents()
    assert "can't use the store" in refused("import", export_of("new.json", [{"B": 2}] * 3))
    assert Store().contents() == before
