import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine
from support import FORMATS, put_winner, python, refused

from autotune import InputError
from autotune.db import schema
from autotune.db.store import Store
from autotune.db.tables import REVISIONS
from autotune.records import Series, Shape, Status, Trial

SERIES = Series("toy", Shape(n=4, dtype="bf16"), "cpu", "cold", "only")


def test_the_migrations_build_the_schema(db):
    Store().create()
    with create_engine(f"sqlite:///{db}").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_trial_reads_back_whole():
    trial = Trial(
        "only", {"a": None, "b": (1, 2), "c": True}, Status.OK, 1.5, (1.0, 2.0), True, "é", {"a": 1}, "t", 0.5
    )
    with Store().writing() as writer:
        writer.put_trial(SERIES, trial)
    assert Store().trials(task="toy") == [(SERIES, trial)]
    assert Store().trials(task="other") == []


def test_a_failed_write_leaves_nothing():
    with pytest.raises(ZeroDivisionError), Store().writing() as writer:
        writer.put_trial(SERIES, Trial("only", {}, Status.OK, 1.0))
        raise ZeroDivisionError
    assert Store().trials() == []


@pytest.mark.slow
def test_writers_that_start_at_once_lose_nothing():
    code = """
import sys
from autotune.db.store import Store
from autotune.records import *
import alembic.command
print(flush=True), input()
for i in range(10):
    with Store().writing() as writer:
        writer.put_trial(Series("t", Shape(n=1), "cpu", "cold", "v"), Trial("v", {"i": i, "w": sys.argv[1]}, Status.OK))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", code, str(n)], bufsize=0, **pipes) for n in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(Store().trials()) == 40


def test_a_newer_format_is_refused_and_left_alone(db):
    put_winner("mla", (4, 64), "cpp")
    with sqlite3.connect(db) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    before = db.read_bytes()
    with pytest.raises(InputError, match="newer autotune"):
        Store()
    assert db.read_bytes() == before


@pytest.mark.parametrize("kept", [0.001, 0.3, 0.5, 0.99, "foreign", "text"])
def test_a_damaged_or_foreign_file_is_refused_and_left_alone(db, kept):
    if kept == "foreign":
        with closing(sqlite3.connect(db)) as connection:
            connection.execute("CREATE TABLE winners (x)")
    else:
        whole = (FORMATS / "0002.sqlite").read_bytes()
        db.write_bytes(b"my notes" if kept == "text" else whole[: int(len(whole) * kept)])
    before, shape = db.read_bytes(), ["--task", "mxfp4", "--shape", "8,256,512", "--device", "cpu"]
    merges = (["db", "merge", FORMATS / "0002.jsonl"], ["db", "merge", db, "--db", "other"])
    for command in (["show"], ["best", *shape], ["run", *shape], ["recheck"], ["report"], ["db", "dump"], *merges):
        assert str(db) in refused(*command)
    assert (db.read_bytes(), os.listdir()) == (before, [db.name])


@pytest.mark.slow
@pytest.mark.parametrize("revision", REVISIONS)
def test_lookups_from_a_read_only_folder(revision):
    code = """
import os, sys
from autotune import get_best_config
from autotune.tasks import mla
if os.getuid() == 0:  # who may write anywhere
    os.setuid(65534)
assert not os.access(os.path.dirname(sys.argv[1]), os.W_OK)
print(get_best_config("mla", (4, 1024), device="mi355x", db=sys.argv[1]).match)
"""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(shutil.copy(FORMATS / f"{revision}.sqlite", f"{folder}/store"), 0o444)
        os.chmod(folder, 0o555)
        assert python("-c", code, f"{folder}/store") == "exact\n"
