import ast
from pathlib import Path

import pytest
from submissions import (
    BY_BATCH,
    CHAINED,
    EXTENSION,
    FORCED,
    GEMM_HEADER,
    MLA_HEADER,
    TRITON,
    export,
    opened,
    value_in,
    write,
)
from support import ROOT, cli, cli_json, report_times


def configs_in(path):
    """Reading a file also checks that each of its rows is legal."""
    submission = opened(path).submission
    return {tuple(shape.values()): submission.current(shape) for shape in submission.timed_shapes}


def suggest(*options, path="my.py", expect=0):
    return cli("suggest", "--submission", path, "-o", "next.py", "--no-run", *options, expect=expect)


@pytest.mark.slow
@pytest.mark.parametrize("text", [BY_BATCH, EXTENSION, FORCED, CHAINED], ids=["batch", "constant", "aiter", "chain"])
def test_each_round_has_an_untried_legal_config_for_each_shape(text):
    path = write(f"submission 7\n{text}open('ran', 'w')\n")
    original, rounds = path.read_text(), [configs_in(path)]
    shapes = list(rounds[0])[-3:-1]
    for round_ in range(2):
        suggest("--no-screen", *(f"--shape={','.join(map(str, shape))}" for shape in shapes))
        assert Path("next.py").read_text().startswith("submission 7\n")
        rounds.append(configs_in("next.py"))
        report_times("next.py", dict.fromkeys(shapes, 10.0 + round_))
    assert path.read_text() == original
    assert not Path("ran").exists()
    for shape in shapes:
        is_ignored = text == BY_BATCH and shape[0] == 256
        assert len({str(configs[shape]) for configs in rounds}) == (1 if is_ignored else 3)


IF_CHAIN = f"""{MLA_HEADER}from aiter.mla import mla_decode_fwd

def custom_kernel(data):
    if data[4]["kv_seq_len"] > 4000:  # «long»
        label, splits = "é", 16
    else:
        splits = 4
    return mla_decode_fwd(*data[:4], max_seqlen_q=1, num_kv_splits=splits)
"""


@pytest.mark.slow
def test_literals_in_code_go_round_by_round_to_the_best_and_no_other_byte_changes():
    def saved(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    def submit(path):
        long, short = (node.value for node in ast.walk(ast.parse(Path(path).read_bytes())) if is_split(node))
        long, short = (long, short) if f'"é", {long}' in Path(path).read_text() else (short, long)
        times = {(b, kv): 10.0 + (abs(long - 32) if kv > 4000 else abs(short - 4)) for b, kv in configs_in(path)}
        report_times(path, times)
        return long, short

    def is_split(node):
        return isinstance(node, ast.Constant) and type(node.value) is int and node.lineno in (7, 9)

    write(saved(IF_CHAIN))
    rounds = [submit("my.py")]  # before anything is known of the file
    for path in ("my.py", "next.py"):
        assert "splits=" in suggest(path=path).stdout
        rounds.append(submit("next.py"))
    assert [len(set(values)) for values in zip(*rounds, strict=True)] == [3, 3]
    assert {trial["variant"] for trial in cli_json("show", "--trials")} == {"submission:my"}
    best = min((long for long, _ in rounds), key=lambda long: abs(long - 32))
    assert "4,8192 shares splits with 32,8192; 64,8192 and 256,8192" in export("next.py").stdout
    assert Path("next.py").read_bytes().decode() == saved(IF_CHAIN.replace("16", str(best)))

    write(saved(IF_CHAIN), "max_seqlen_q=1", "max_seqlen_q=2")  # no parameter, so the results are of another file
    assert export().stdout.startswith("No change")


@pytest.mark.slow
def test_a_dict_of_plain_numbers_gets_a_row_for_each_shape_whatever_its_keys_order():
    text = f"""{MLA_HEADER}PIECES = {{(1024, 4): 8, (8192, 4): None}}
def custom_kernel(data):
    return PIECES.get((data[4]["kv_seq_len"], data[4]["batch_size"])) or 4
"""
    write(text)
    suggest()
    rows = value_in("next.py", "PIECES")
    assert rows.keys() == {(kv, batch) for kv in (1024, 8192) for batch in (4, 32, 64, 256)}
    assert rows[1024, 4] != 8
    assert all(type(row) is int and row != 4 for key, row in rows.items() if key != (1024, 4))
    first = Path("next.py").read_text()
    suggest()
    assert Path("next.py").read_text() == first


def test_a_row_that_would_change_another_shapes_launches_is_not_added():
    write(f"""{GEMM_HEADER}ROWS = {{(4, 2880, 512): {{"BLOCK": 4}}}}
BY_N = {{n: row for (m, n, k), row in ROWS.items()}}
def custom_kernel(data):
    return BY_N.get(len(data[1]))
""")
    suggest("--shape", "32,2880,512", "--shape", "64,7168,2048")
    assert list(value_in("next.py", "ROWS")) == [(4, 2880, 512), (64, 7168, 2048)]


@pytest.mark.slow
def test_a_config_that_does_not_compile_is_passed_over():
    calls = "fill(data[0], TILE, 32 * 2, 2 * 2)"
    write(f"{TRITON}TILE = 16\ndef custom_kernel(data):\n    try: {calls}\n    except Exception: pass\n")
    options = ("--shape", "1,16,64", "--param")
    assert "no untried config compiles" in suggest(*options, "TILE=24", expect=1).stdout
    assert "compiles" in suggest(*options, "TILE=24,32").stdout
    assert value_in("next.py", "TILE") == 32


@pytest.mark.slow
def test_the_example_is_screened_before_it_is_suggested():
    assert "compiles" in suggest("--shape", "4,2880,512", path=ROOT / "examples/submission.py").stdout


@pytest.mark.slow
def test_an_exhausted_space_is_reported():
    write("MODES = {0: {'lanes': 16}, 1: {'lanes': 32}}\nN = 1\ndef custom_kernel(data): return N, MODES[0]\n")
    options = ("--task", "mla", "--param", "N=1,2")
    suggest(*options)
    assert Path("next.py").read_text() == Path("my.py").read_text().replace("N = 1", "N = 2")
    Path("result.txt").write_text("batchsize: 4; qseqlen: 1; kvseqlen: 1024\n ⏱ 11.3 µs\n")
    cli("import", "--task", "mla", "--submission", "next.py", "--device", "mi355x", "result.txt")
    assert "every legal config has been tried" in suggest(*options, expect=1).stdout
