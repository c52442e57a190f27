"""Stores and dumps of every released format, in today's."""

import json
import shutil
from pathlib import Path

import pytest
from support import FORMATS, cli, cli_json

import autotune
from autotune import get_best_config
from autotune.db.location import current_revision
from autotune.db.store import Store
from autotune.db.tables import REVISIONS
from autotune.tasks.fingerprint import Fingerprint
from autotune.tasks.source import has_changed

pytestmark = pytest.mark.filterwarnings("ignore::autotune.errors.UnusableConfigWarning")
ADDED = ("cause", "migrated", "evidence", "variant_file")
ON_CPU = {"device": "cpu", "timing": "hot"}


def rows(dump):
    found = [json.loads(line) for line in dump.splitlines()[1:]]
    return [{name: value for name, value in row.items() if name not in ADDED} for row in found]


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_store_of_every_format_opens_whole_and_is_migrated_only_by_a_write(db, revision):
    shutil.copy(FORMATS / f"{revision}.sqlite", db)
    before, read = db.read_bytes(), cli("db", "dump").stdout
    assert get_best_config("mxfp4", (8, 256, 512), device="cpu").match == "exact"
    assert (rows(read), db.read_bytes()) == (rows((FORMATS / "0002.jsonl").read_text()), before)
    winners = Store().winners()
    Store().create()
    assert (cli("db", "dump").stdout, Store().winners(), current_revision(db)) == (read, winners, REVISIONS[-1])


@pytest.mark.parametrize("revision", REVISIONS[1:])
def test_a_dump_of_every_format_is_merged_whole_and_once(revision):
    dump = FORMATS / f"{revision}.jsonl"
    cli("db", "merge", dump)
    merged = cli("db", "dump").stdout
    assert [row for row in rows(merged) if "row" not in row] == [r for r in rows(dump.read_text()) if "row" not in r]
    assert len(rows(merged)) == len(rows(dump.read_text()))
    cli("db", "merge", dump, FORMATS / "0001.sqlite")
    assert cli("db", "dump").stdout == merged


@pytest.fixture
def old_task(db):
    """Tuned by the release of format 0002, whose digests can no longer be computed. `ms=12` gave a wrong result."""
    shutil.copy(FORMATS / "first_rule.sqlite", db)
    return str(shutil.copy(FORMATS / "first_rule_task.py", "old.py"))


@pytest.mark.slow
@pytest.mark.parametrize("renew", ["run", "recheck"])
def test_a_winner_whose_identity_is_lost_is_served_as_unknown_until_it_is_renewed(old_task, renew):
    best = get_best_config(old_task, "8,True", **ON_CPU)
    assert (best, best.match) == ({"ms": 0}, "exact")
    assert best.stale is not False
    cli_json(renew, "--task", old_task, "--shape", "8,True", "--device", "cpu", "--timing", "hot")
    autotune.reload()
    assert get_best_config(old_task, "8,True", strict=True, **ON_CPU) == {"ms": 0}


@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_config_that_was_wrong_stays_barred(old_task, is_migrated):
    if is_migrated:
        Store().create()
    Path(old_task).write_text(Path(old_task).read_text().replace("[4, 0, 8, 12]", '[12], "new": [1]'))
    assert get_best_config(old_task, "8,True", "closure", **ON_CPU) == {"ms": 12, "new": 1}
    Path(old_task).write_text(
        (FORMATS / "first_rule_task.py").read_text().replace("12]})", "12]}, lambda c, s: c['ms'] == 12)")
    )
    autotune.reload()
    with pytest.raises(LookupError, match="wrong_result"):
        get_best_config(old_task, "8,True", "closure", **ON_CPU)


WALKED, SUMMARISED = Fingerprint("a"), Fingerprint("a", is_summarised=True)


@pytest.mark.parametrize(
    ("stored", "migrated", "today", "changed"),
    [
        ("a/a/a", True, [SUMMARISED, WALKED, WALKED], False),
        ("b/a/a", True, [WALKED] * 3, True),
        ("b/a/a", True, [SUMMARISED, WALKED, WALKED], None),
        ("b/b/a", True, [SUMMARISED, WALKED, WALKED], True),
        ("b/a/a", None, [SUMMARISED, WALKED, WALKED], True),
        ("b", True, [WALKED] * 3, None),
        ("b", True, [WALKED], True),
    ],
)
def test_freshness_is_unknown_only_where_a_digest_cannot_be_computed(stored, migrated, today, changed):
    assert has_changed(stored, migrated, today) is changed


@pytest.mark.parametrize(
    ("timing", "error", "cause"),
    [
        ("cold", "OutOfMemoryError: CUDA out of memory", "no_memory"),
        ("graph", "RuntimeError: it waits for the device, so it can't be captured in a graph", "not_capturable"),
        ("graph", "CUDA error: operation not permitted when stream is capturing", "not_capturable"),
        ("graph", 'an illegal memory access\n  File "capture/task.py"\nout of memory', None),
        ("hot", "ValueError: early_config_prune leaves this config out", "pruned"),
        ("hot", "passed when it was tried again", "retried"),
    ],
)
def test_what_an_error_said_becomes_a_field(timing, error, cause):
    lines = [json.loads(line) for line in (FORMATS / "0003.jsonl").read_text().splitlines()]
    trial = next(row for row in lines if row.get("table") == "trials" and row["origin"] == "measured")
    kept = [lines[0], trial | {"timing": timing, "error": error}, lines[-1]]
    Path("old.jsonl").write_text("\n".join(map(json.dumps, kept)))
    cli("db", "merge", "old.jsonl")
    assert [(trial.error, trial.cause) for _, trial in Store().trials()] == [(error, cause)]
