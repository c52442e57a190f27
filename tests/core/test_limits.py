"""The limits on what we read, and our readers on damaged files."""

import gzip
import json
from pathlib import Path

import pytest
from format_cases import CSV, CSV_NAME, GEMM_JSON, JSON_NAME, MOE_JSON, MOE_NAME, MOE_TASK, save
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import cli, refused

from autotune import InputError
from autotune.cli.transfer import FORMATS
from autotune.core.files import MOST_BYTES, MOST_LINES, MOST_NESTING, read_lines, read_text
from autotune.formats.format import File, Importing
from autotune.formats.json_edit import JsonFile
from autotune.formats.shapes_file import read_shapes
from autotune.tasks.mxfp4 import task

KERNEL = "#!POPCORN leaderboard amd-mxfp4-mm\n#!POPCORN gpu MI355X\ndef custom_kernel(data): pass\n"
ROW = "{'variant': 'v', 'config': {'tile': %s}}"
EXPORTED = 'T = {  # autotune: {"task": "t", "device": "cpu", "dims": ["n"]}\n    (4,): ' + ROW + ",\n}\n"


def chain(step, length):
    return "A0 = (1, 1)\n" + "".join(f"A{i + 1} = {step.format(f'A{i}')}\n" for i in range(length))


ODD_FILES = {
    "deep.json": (lambda: "[" * 100_000 + "]" * 100_000, "200 levels"),
    "deeper_than_the_limit.json": (lambda: '{"a":' * 202 + "1" + "}" * 202, "200 levels"),
    "signs.py": (lambda: KERNEL + "X = " + "-" * 100_000 + "1\n", "200 levels"),
    "sum.py": (lambda: KERNEL + "X = 1" + " + 1" * 500 + "\n", "200 levels"),
    "doubling.py": (lambda: KERNEL + chain("({0}, {0})", 40) + "T = {(4, 64, 64): {'B': A40}}", "1,000,000 values"),
    "doubling_export.py": (lambda: chain("dict(a={0}, b=[{0}])", 40) + EXPORTED % "A40", "1,000,000 values"),
    "long_text.py": (lambda: f"S = {'x' * 10**5!r}\nL = ({'S,' * 2000})\n" + EXPORTED % "L", "1,000,000 values"),
    "reused.py": (lambda: chain("({0}, {0})", 12) + "[A12]\n" * 100 + EXPORTED % "1", "1,000,000 values"),
    "long_name.py": (lambda: (EXPORTED % "1").replace('"t"', f'"{"t" * 400}"'), "300 characters"),
    "aliases.py": (lambda: chain("{0}", 2000) + EXPORTED % "A2000", "200 levels"),
    "number.py": (lambda: EXPORTED % ("0x" + "f" * 5000), "1,000 digits"),
    "large.py": (lambda: KERNEL + "X = 1\n" * 400_000, "2 MB of Python"),
    "lines.txt": (lambda: "\n" * (MOST_LINES + 1), "1,000,000 lines"),
    "wide.csv": (lambda: CSV + "x" * 200_000, "line 6 has more than 100,000 characters"),
}


@pytest.mark.parametrize("name", ODD_FILES)
def test_a_file_past_a_limit_is_refused_with_the_limit(db, name):
    make, cause = ODD_FILES[name]
    assert cause in refused("import", save(CSV_NAME, CSV), save(name, make()))
    assert not db.exists()


def test_no_more_than_the_limit_is_read():
    with Path("weights.bin").open("wb") as file:
        file.truncate(1 << 36)
    assert "more than 16 MB" in refused("import", "weights.bin")
    assert "more than 16 MB" in refused("run", "--task", "mxfp4", "--shapes", "weights.bin")
    with pytest.raises(InputError, match="line 1 holds more than 16 MB"):
        list(read_lines(Path("weights.bin")))
    Path("bomb.gz").write_bytes(gzip.compress(bytes(MOST_BYTES + 1), 1))
    with pytest.raises(InputError, match="more than 16 MB"):
        read_text(Path("bomb.gz"), gzipped=True)


def test_a_value_just_within_the_limit_is_stored():
    depth = MOST_NESTING - 10
    cli("import", save("deep.py", EXPORTED % ("(" * depth + "1" + ",)" * depth)))
    assert "(" * depth in cli("export", "--task", "t", "--device", "cpu").stdout


JSON_EXPORT = json.dumps(
    {
        "task": "t",
        "device": "h100",
        "winners": [{"shape": {"n": 4, "dtype": "bf16"}, "variant": "v", "config": {"tile": [1, 2]}}],
        "ranges": [{"shape": {"n": 9}, "dim": "n", "low": 1, "high": 9, "variant": "v", "config": {}}],
    },
    indent=1,
)
SAMPLES = {
    CSV_NAME: CSV,
    JSON_NAME: GEMM_JSON,
    MOE_NAME: MOE_JSON,
    "export.json": JSON_EXPORT,
    "export.py": "B = 2\n" + EXPORTED % "(B, None)",
    "shapes.csv": "m,n,k\n4,2880,512  # small\n16,2112,7168\n",
}
ODD_TEXT = [
    *"{}[](),:;\"'#\n\r\t\0-.0 ",
    "null",
    "NaN",
    "1e999",
    "9" * 30,
    "9" * 5000,
    '"\\ud800"',
    "[]",
    "{}",
    "..",
    "٣",
]
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(["", *ODD_TEXT])), max_size=3)
SEEDED = settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))


def damaged(text, edits):
    for place, length, inserted in edits:
        start = int(place * len(text))
        text = text[:start] + inserted + text[start + length :]
    return text


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
@SEEDED
@given(EDITS)
def test_a_damaged_file_is_read_or_refused_by_name(name, edits):
    path = save(name, damaged(SAMPLES[name], edits))
    importing = Importing(MOE_TASK, dims={"k": 64, "topk": 1})
    try:
        if name == "shapes.csv":
            found = read_shapes(task, name)
        else:
            found = [row for form in FORMATS if form.recognises(File(path)) for row in form.read(File(path), importing)]
    except InputError as error:
        assert edits and name in str(error)
    else:
        assert found or edits


VALUES = st.none() | st.booleans() | st.integers() | st.text(max_size=4)
ROWS = st.dictionaries(st.text(max_size=3), st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=4)


@pytest.mark.slow
@SEEDED
@given(ROWS, ROWS, st.sampled_from([None, 0, 2, "\t"]), st.sampled_from(["\n", "\r\n"]))
def test_an_edit_of_json_sets_its_rows_in_the_files_own_style(rows, changes, indent, line_end):
    text = f"{json.dumps(rows, indent=indent)} \n".replace("\n", line_end)
    edited = JsonFile.of(text, "a file").with_rows(changes, str)
    assert json.loads(edited) == rows | changes
    assert not rows or JsonFile.of(text, "a file").with_rows(rows, str) == text
    assert not rows or line_end == "\n" or "\n" not in edited.replace("\r\n", "")
