import sqlite3
from pathlib import Path

import pytest
from format_cases import CSV, CSV_NAME, GEMM_JSON, JSON_NAME, save
from support import SAMPLES, cli, put_winner, refused, sample, write_task

from autotune import get_best_config
from autotune.core.devices import MI355X
from autotune.db.store import Store
from autotune.tasks.mxfp4 import task as mxfp4
from autotune.tuning.jobs import make_job
from autotune.tuning.warm_start import warm_start

SUBMISSION = """#!POPCORN leaderboard amd-mxfp4-mm
#!POPCORN gpu MI355X
CONFIGS = {
    (4, 2880, 512): {"BM": 16, "num_warps": 4},
    (16, 2112, 7168): {"BM": 32, "num_warps": 2},
}

def custom_kernel(data):
    m, k = data[0].shape
    n = data[1].shape[0]
    return kernel[(1,)](*data, **CONFIGS[m, n, k])
"""


def served(task, shape, **options):
    return get_best_config(task, shape, **{"device": "mi355x"} | options)


def contents(db):
    return list(sqlite3.connect(db).iterdump())


def test_the_samples_are_served_as_imported(db):
    files = [sample(number) for number in (661291, 585731, 661453, 719665, 714256)]
    result = cli("import", *files, "--device", "mi355x")
    assert f"{SAMPLES[661453]}: nothing is tuned" in result.stdout
    assert result.stderr.count("which is not Python") == 5

    forced = served("mxfp4", (16, 2112, 7168))
    assert (forced.variant, forced.match, forced.origin, forced.time_us) == ("aiter_a16wfp4", "exact", "imported", None)
    assert (forced["NUM_KSPLIT"], forced["waves_per_eu"], forced.note) == (7, 1, SAMPLES[714256])
    assert served("mxfp4", (4, 2880, 512), variant="aiter_a16wfp4").match != "exact"  # overrides only seed
    fused = served("mxfp4", (16, 2112, 7168), variant="triton_fused")
    assert [fused[name] for name in ("BLOCK_N", "BLOCK_K", "KSPLIT", "STORE_CACHE")] == [64, 512, 14, ".wt"]
    assert served("mxfp4", (64, 7168, 2048), variant="triton_persistent")["BLOCK_N"] == 128
    assert (served("mla", 32).variant, served("mla", 32)["num_splits"]) == ("aiter_fp8_persistent", 16)
    assert (served("mla", 32, lossy=False).variant, served("mla", 32, lossy=False)["num_splits"]) == ("cpp", 32)

    before = contents(db)
    assert cli("import", *reversed(files), "--device", "mi355x").stdout.count("nothing changed") == 4
    assert contents(db) == before


def test_imports_start_searches_and_give_way_to_measurements():
    cli("import", sample(714256))
    job = make_job(mxfp4, mxfp4.shape("4,2880,512"), MI355X, [mxfp4.variant("aiter_a16wfp4")], "cold")
    first = warm_start(job, Store(), Store().winners(), Store().trials(shape=job.shape.key)).first
    assert [candidate.config["BLOCK_SIZE_M"] for candidate in first[:2]] == [4, 8]
    put_winner("mxfp4", (16, 2112, 7168), "triton_fused", 999.0, "mi355x")
    assert served("mxfp4", (16, 2112, 7168)).origin == "measured"


def test_the_device_comes_from_the_header_or_the_name_else_the_option():
    assert "give --device" in refused("import", sample(719665))
    assert "gfx950-256" in cli("import", sample(719665).rename("best_mi355x.py")).stdout
    result = cli("import", sample(714256), "--device", "h100")
    assert "gfx950-256" in result.stdout
    assert "--device is ignored" in result.stderr


def test_importing_executes_nothing():
    Path("my.py").write_text('open("ran", "w")\nT = {(4, 64, 64): {"B": 1}}\ndef custom_kernel(data): ...\n')
    assert "does not say which task" in cli("import", "my.py", "--device", "mi355x").stderr
    cli("import", "my.py", "--device", "mi355x", "--task", "mxfp4")
    assert served("mxfp4", (4, 64, 64), variant="submission:my") == {"B": 1}
    assert served("mxfp4", (4, 64, 64)).match == "default"
    Path("my.py").write_text('T = {(4, 64, 64): {"B": open("ran", "w")}}\ndef custom_kernel(data): ...\n')
    assert "is not a literal" in refused("import", "my.py", "--device", "mi355x", "--task", "mxfp4")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("number", "old", "new", "cause"),
    [
        (
            719665,
            "(16, 128, 4, 4, 2)",
            "(16, 128, 4, 4)",
            "_PERSISTENT_CFGS[(64, 7168, 2048)]: it must be a tuple of 5",
        ),
        (719665, "(16, 128, 4, 4, 2)", "(128, 128, 4, 4, 2)", "can't run these values on shape 64,7168,2048"),
        (719665, "(16, 128, 4, 4, 2)", "(16, 128, 3, 4, 2)", "should be KI=4"),
        (719665, "(16, 128, 4, 4, 2)", "(0, 128, 4, 4, 2)", "can't run these values"),
        (719665, "(16, 128, 4, 4, 2)", "('16', 128, 4, 4, 2)", "BM must be a whole number"),
        (719665, "1, 1, 4, 1, False)", "1, 1, 4, 1, True)", "line 220: bad row _FUSED_CFGS[(4, 2880, 512)]"),
        (714256, '"NUM_KSPLIT": 14,', "", "NUM_KSPLIT is missing"),
        (714256, '"BLOCK_SIZE_N": 256,', '"BLOCK_SIZE_N": 200,', "_FORCED_FUSED_CONFIGS[(256, 3072, 1536)]"),
        (714256, "(256, 3072, 1536): {", "(256, 3072): {", "its key must be (m, n, k)"),
        (585731, "32: 16", "32: 'many'", "SPLITS_BY_BATCH[32]"),
        (585731, "32: 16", "-32: 16", "must be positive"),
        (661291, "NUM_SPLITS = 32", "NUM_SPLITS = 0", "bad row NUM_SPLITS"),
        (585731, "import sys", "import sys(", "line 8: not valid Python"),
    ],
)
def test_one_bad_row_is_named_and_nothing_is_imported(db, number, old, new, cause):
    assert cause in refused("import", save(CSV_NAME, CSV), sample(number, old, new), "--device", "mi355x")
    assert not db.exists()


@pytest.mark.parametrize(("name", "text"), [(JSON_NAME, GEMM_JSON), ("mine.txt", SUBMISSION)], ids=["json", "python"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends_change_nothing(name, text, end):
    assert "imported" in cli("import", save(name, text)).stdout
    assert "nothing changed" in cli("import", save(name, "\ufeff\r\n" + text.replace("\n", end))).stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"just some words", "is not a submission"), (b"\xff\xfe4\x00", "not UTF-8")],
)
def test_a_file_of_no_known_kind(content, cause):
    Path("file.txt").write_bytes(content)
    assert cause in refused("import", "file.txt")


@pytest.mark.parametrize("form", ["dict", "json", "submission"])
def test_our_own_exports(form):
    config = put_winner("mla", (4, 1024), "triton_fp8", num_splits=3)
    cli("export", "--task", "mla", "--device", "h100", "--format", form, "-o", "exported")
    cli("import", "exported", "--db", "other.sqlite")
    again = served("mla", (4, 1024), device="h100", db="other.sqlite")
    assert (again, again.origin, again.lossy) == (config, "imported", True)


@pytest.mark.parametrize("form", ["dict", "json"])
def test_exports_of_a_users_task(form):
    config = put_winner(task := write_task(space='{"tile": [(1, 2)]}'), 4, "only")
    cli("export", "--task", task, "--device", "h100", "--format", form, "-o", "exported")
    cli("import", "exported", "--db", "other.sqlite")
    assert served("toy", 4, device="h100", db="other.sqlite") == config
