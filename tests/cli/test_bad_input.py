import sqlite3
from pathlib import Path

import pytest
from support import refused, write_task


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--task nope --shape 1", "unknown task 'nope'"),
        ("--task missing.py --shape 1", "No such file"),
        ("--task mxfp4", "give --shape m,n,k"),
        ("--task mxfp4 --shape 64,7168", "needs 3"),
        ("--task mxfp4 --shape 0,64,64", "m must be positive"),
        ("--task mxfp4 --shape=-4,64,64", "m must be positive"),
        ("--task mxfp4 --shape 4,64,64 --shape 4,9999999,9999936", "does not fit"),
        ("--task mla --shape 999999,999999", "does not fit"),
        ("--task mxfp4 --shapes nowhere", "neither a file nor one of leaderboard"),
        ("--task mxfp4 --shape 4,64,64 --device cuda:63", "cuda:63 is not there"),
        ("--task mxfp4 --shape 4,64,64 --device mi355x", "not there to run on"),
        ("--task mxfp4 --shape 4,64,64 --device tpu", "unknown device"),
        ("--task mxfp4 --shape 4,64,64 --variant nope", "no variant 'nope'"),
        ("--task mxfp4 --shape 4,64,64 --variant triton_fused --device cpu", "needs a GPU"),
        ("--task mxfp4 --shape 4,64,64 --timing graph --device cpu", "needs a GPU"),
        ("--task mxfp4 --shape 4,64,64 --trials 0", "trials must be a positive"),
        ("--task mxfp4 --shape 4,64,64 --seconds nan", "seconds must be a positive"),
    ],
)
def test_bad_options(db, options, cause):
    assert cause in refused("run", *options.split())
    assert not db.exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1\nraise OSError('boom')", "line 2: OSError: boom"),
        ("raise ValueError('two\\nlines')", "ValueError: two"),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("def (", "line 1: not valid Python"),
        ("task = 3", "must define `task"),
    ],
)
def test_a_task_file_that_raises(db, source, cause):
    Path("bad.py").write_text(source)
    assert cause in refused("run", "--task", "bad.py", "--shape", 4)
    assert not db.exists()


@pytest.mark.parametrize(
    ("space", "shape", "cause"),
    [
        ('{"ms": [1]}', 10**13, "does not fit"),
        ('{"ms": [1]}', "word", "make_inputs"),
        ('{"ms": [1]}, lambda config, shape: False', 4, "space is empty"),
        ('{"ms": [1]}, lambda config, shape: config["typo"]', 4, "KeyError"),
    ],
)
def test_a_task_that_cannot_take_the_shape(db, space, shape, cause):
    assert cause in refused("run", "--task", write_task(space=space), "--shape", shape, "--device", "cpu")
    assert not db.exists()


@pytest.mark.parametrize("command", ["run --shape 4,64,64", "best --shape 4,64,64", "show", "export"])
@pytest.mark.parametrize("kind", ["text", "one byte", "other database"])
def test_a_file_that_is_not_a_store(db, command, kind):
    if kind == "other database":
        sqlite3.connect(db).executescript("CREATE TABLE winners (x)").connection.close()
    else:
        db.write_text("my notes\n" * 100 if kind == "text" else "\n")
    before = db.read_bytes()
    assert "not an autotune store" in refused(*command.split(), "--task", "mxfp4", "--device", "cpu")
    assert db.read_bytes() == before
