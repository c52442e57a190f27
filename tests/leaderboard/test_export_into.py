import ast
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from submissions import (
    AITER_ROW,
    BY_BATCH,
    CHAINED,
    EXTENSION,
    FORCED,
    changed_lines,
    export,
    opened,
    submit,
    value_in,
    write,
)
from support import cli, put_winner, sample

from autotune.formats.document import Document
from autotune.formats.table import Table
from autotune.leaderboard.opening import Execute
from autotune.leaderboard.rewrite import rewritten
from autotune.leaderboard.submission import Submission
from autotune.tasks.load import load_task

STORED_DIGESTS = {
    585731: "aef09fa57ee043e1+SPLITS_BY_BATCH",
    661291: "29af89a4dd596ce2+NUM_SPLITS",
    714256: "f569028eff3be968",
    719665: "70f9a6cadf1d1b59",
}


@pytest.mark.slow
@pytest.mark.parametrize("number", STORED_DIGESTS)
def test_a_sample_keeps_its_results_and_survives_a_round_trip(number):
    before = (path := sample(number)).read_bytes()
    submission = opened(path, Execute.ALWAYS).submission
    assert submission.findings.own.keys() >= set(submission.timed_shapes)
    assert submission.fingerprint.digest == STORED_DIGESTS[number]
    assert opened(path).submission.fingerprint.digest == STORED_DIGESTS[number]
    # Writing every row again from its config, with the derived fields computed afresh, changes nothing.
    for row in (row for row in submission.rows if not row.seed_only):
        shape = submission.shapes_served(row.table, row.key)[0]
        config = submission.config_of(shape, row.table, row.table.space.fit(row.config, shape))
        assert rewritten(submission, submission.edits(config, shape)).text.encode() == before


@pytest.mark.slow
def test_a_round_trip_changes_nothing():
    path = write(text := f"submission 7\n{CHAINED}")
    cli("import", path)
    put_winner("mxfp4", (4, 2880, 512), "triton_fused", 1.0, "mi355x")  # like the file's kernel, but not it
    result = export()
    assert result.stdout.startswith("No change")
    assert "which is not Python" in result.stderr
    assert path.read_text() == text


@pytest.mark.slow
@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_table_gets_the_best_of_the_kernel_that_it_feeds_and_the_gap_is_told(save):
    path = write(before := save(FORCED))
    path.chmod(0o750)
    put_winner("mxfp4", (16, 2112, 7168), "aiter_a16wfp4", 15.0, "mi355x", **AITER_ROW | {"NUM_KSPLIT": 14})
    put_winner("mxfp4", (16, 2112, 7168), "triton_fused", 10.0, "mi355x")
    put_winner("mxfp4", (64, 7168, 2048), "triton_fused", 10.0, "mi355x")
    result = export()
    assert "+        'NUM_KSPLIT': 14," in result.stdout
    assert "50% slower than triton_fused" in result.stdout
    assert path.read_bytes().decode() == before.replace("'NUM_KSPLIT': 7", "'NUM_KSPLIT': 14")
    assert path.stat().st_mode & 0o777 == 0o750

    added = put_winner("mxfp4", (4, 2880, 512), "aiter_a16wfp4", 5.0, "mi355x")
    before = path.read_bytes().decode()
    export()
    after = path.read_bytes().decode()
    assert value_in(path, "_FORCED_FUSED_CONFIGS")[4, 2880, 512] == added
    assert [line[0] for line in changed_lines(before, after)] == ["+"] * 12
    assert after.count("\r") in (0, after.count("\n"))


@pytest.mark.slow
def test_a_winner_that_belongs_in_another_table_moves_there():
    submit(CHAINED, "", "", {(16, 2112, 7168): 20.0, (64, 7168, 2048): 20.0})
    moved = ("{(64, 7168, 2048): (16, 128, 4, 4, 2)}", "{(16, 2112, 7168): (16, 64, 14, 8, 2)}")
    submit(CHAINED, *moved, {(16, 2112, 7168): 10.0, (64, 7168, 2048): 30.0})
    export(path := write(CHAINED))
    assert changed_lines(CHAINED, path.read_text()) == [
        "- _PERSISTENT_CFGS = {(64, 7168, 2048): (16, 128, 4, 4, 2)}",
        "+ _PERSISTENT_CFGS = {(64, 7168, 2048): (16, 128, 4, 4, 2), (16, 2112, 7168): (16, 64, 14, 8, 2)}",
        "-     (16, 2112, 7168): (16, 32,  7, 2, 2, 1, True),",
        "-     (16, 2112, 7168),",
    ]


def test_a_shared_row_is_chosen_by_the_geometric_mean_and_its_cost_is_told():
    times = {16: (10.0, 100.0), 2: (5.0, 300.0), 8: (6.0, 110.0), 32: (30.0, 60.0), 4: (1.0, None)}
    for splits, (short, long) in times.items():
        submit(BY_BATCH, "32: 16", f"32: {splits}", {(32, 1024): short, (32, 8192): long})
    submit(BY_BATCH, "64: 16", "64: 2", {(64, 1024): 1.0})
    submit(BY_BATCH, "256: 1", "256: 8", {(256, 1024): 1.0, (256, 8192): 1.0})
    said = export(path := write(BY_BATCH)).stdout
    assert value_in(path, "SPLITS_BY_BATCH") == {4: 16, 32: 8, 64: 16, 256: 1}
    assert "64,1024 and 64,8192 share a row" in said
    assert "32,8192 shares SPLITS_BY_BATCH with 32,1024, which costs it 83%" in said


def test_a_value_that_fails_on_another_shape_is_not_written_nor_are_times_of_other_code():
    submit(EXTENSION, "= 32", "= 8", {(4, 1024): 5.0})
    submit(EXTENSION, "= 32", "= 4", {(4, 1024): 1.0, (32, 8192): None})
    edited = write(EXTENSION, "threads: 256", "threads: 128", "next.py")
    assert "has changed since it was timed" in export(edited).stderr
    assert value_in(edited, "NUM_SPLITS") == 32
    assert "also serve shapes on which they were not timed" in export(path := write(EXTENSION)).stdout
    assert value_in(path, "NUM_SPLITS") == 8


def test_values_that_the_file_would_fail_with_are_not_written():
    text = f"{EXTENSION}    assert len(data[0]) < 256 or NUM_SPLITS > 8\n"
    submit(text, "= 32", "= 8", {(4, 1024): 5.0})
    result = cli("export", "--into", write(text), expect=2)
    assert "the file would fail for 256,1024 (line 10: AssertionError" in result.stderr
    assert Path("my.py").read_text() == text


def rewrite(text, rows):
    submission = Submission(Document(Path("my.py"), text), load_task("mla"), [Table("T", key=("batch", "kv_len"))])
    return rewritten(submission, {("T", key): row for key, row in rows.items()}).text


def test_comments_stay_with_their_rows():
    before = """BASE = {"B": 1}
T = {  # head
    # about 1
    (1, 1): {"B": 1},  # one
    # about 2
    (2, 2): dict(B = 2),  # two
    (3, 3): {**BASE},  # three
    (4, 4): {'B': 4}  # four
    # tail
}
"""
    after = """BASE = {"B": 1}
T = {  # head
    # about 1
    # about 2
    (2, 2): dict(B = 20),  # two
    (3, 3): {"B": 30},  # three
    (4, 4): {'B': 4},  # four
    # tail
    (5, 5): {'B': "it's \\"x\\"\\n"}
}
"""
    assert rewrite(before, {(1, 1): None, (2, 2): {"B": 20}, (3, 3): {"B": 30}, (5, 5): {"B": 'it\'s "x"\n'}}) == after


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.sampled_from(["", " ", "\n  ", "  # note\n\n\t"]),
    st.sampled_from(["", ","]),
    st.dictionaries(st.integers(1, 6), st.none() | st.integers(0, 9)),
)
def test_any_edit_of_any_layout_reads_back(keys, gap, last_comma, changes):
    text = (
        "T = {"
        + ",".join(f"{gap}({key}, 1): {{'B': {i}}}" for i, key in enumerate(keys))
        + f"{last_comma}{gap}}}  # end"
    )
    rows = {(key, 1): None if value is None else {"B": value} for key, value in changes.items()}
    after = rewrite(text, rows)
    expected = {key: row for key, row in (ast.literal_eval(text[4:]) | rows).items() if row}
    assert ast.literal_eval(after[4:]) == expected
    assert after.endswith("}  # end")
