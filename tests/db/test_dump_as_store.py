"""A dump in place of a store, wherever one is only read."""

import os
import shutil
import threading
from pathlib import Path

import pytest
from support import FORMATS, cli, python, refused, run_options, write_task

import autotune
from autotune.db import loaded_dumps
from autotune.db.rows import read_every_winner

TEXT = (FORMATS / "0004.jsonl").read_text()
BEST = "best --task mla --shape 4,1024 --device mi355x --json"
READERS = [BEST, "show --table history --json", "show --trials --csv", "export --task mla --device mi355x", "db dump"]


def answers(db, commands=READERS):
    return [sorted(cli(*each.split(), "--db", db).stdout.replace(str(db), "").splitlines()) for each in commands]


@pytest.mark.parametrize("revision", ["0002", "0003", "0004"])
def test_each_formats_dump_reads_as_the_store_made_of_it_does(revision, db):
    cli("db", "merge", dump := FORMATS / f"{revision}.jsonl")
    assert answers(dump) == answers(db)


def test_as_windows_saves_it_and_under_any_name(db):
    db.write_text(f"\n{TEXT}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert answers(db) == answers(FORMATS / "0004.jsonl")
    assert "1.00x" in cli("show", "--db", FORMATS / "0004.sqlite", "--against", db).stdout


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT[: TEXT.rindex("{")].encode(), "cut short"),
        (TEXT[:1000].encode(), "cut short, within line"),
        (TEXT.replace("0004", "0099", 1).encode(), "newer autotune"),
        (TEXT.replace("\n", "\n<<<<<<< HEAD\n", 1).encode(), "line 2"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=["at a line", "within one", "newer", "in conflict", "UTF-16"],
)
def test_a_bad_one_is_refused_with_the_cause(data, cause, db):
    db.write_bytes(data)
    assert cause in refused(*BEST.split())


def test_nothing_writes_to_it(db):
    db.write_text(TEXT)
    other = FORMATS / "0003.jsonl"
    for command in (
        run_options(write_task()),
        ["db", "merge", other],
        ["import", other],
        ["db", "forget", "--task=mla"],
    ):
        assert f"autotune db merge {db}" in refused(*command)
    assert "not overwritten" in refused("db", "dump", "--winners", "-o", db)
    assert (db.read_text(), sorted(os.listdir())) == (TEXT, [db.name, "toy.py"])


def test_threads_share_one_reading_until_it_changes(db, monkeypatch):
    readings, counts, read = [], [], loaded_dumps.read_dump
    monkeypatch.setattr(loaded_dumps, "read_dump", lambda path: readings.append(path) or read(path))
    db.write_text(TEXT)
    threads = [threading.Thread(target=lambda: counts.append(len(read_every_winner(db)))) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (counts, len(readings)) == ([TEXT.count('{"table":"winners"')] * 8, 1)
    autotune.reload()
    assert read_every_winner(db) and len(readings) == 2
    db.write_text("".join(line for line in TEXT.splitlines(True) if '"table":"winners"' not in line))
    assert read_every_winner(db) == []


def test_the_standard_library_is_enough_also_in_a_fork_and_with_our_modules_hidden():
    code = """
import os, sys, threading, time
from pathlib import Path
from autotune.db.location import reading
from autotune.db.rows import read_task_names
from autotune.serve.startup import hide_our_modules
hide_our_modules({})
sys.modules["autotune"] = sys.modules["sqlalchemy"] = None
path, inside = Path(sys.argv[1]).absolute(), threading.Event()
def hold():
    with reading(path):
        inside.set(), time.sleep(0.05)
threading.Thread(target=hold).start()
assert inside.wait(30)
if not os.fork():
    __import__("signal").alarm(30)
    print("mla" in read_task_names(path), flush=True), os._exit(0)
os.wait()
"""
    assert python("-c", code, shutil.copy(FORMATS / "0002.jsonl", Path("winners"))) == "True\n"
