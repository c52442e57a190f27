"""aiter's tuned-config files: importing them, and exports that are fit for a pull request."""

import csv
import itertools
import json
import shutil
from pathlib import Path

import pytest
from format_cases import (
    CSV,
    CSV_NAME,
    DEFAULT_NAME,
    GEMM_JSON,
    GEMM_ROWS,
    JSON_NAME,
    files_below,
    gemm_row,
    put_failure,
    put_range,
    save,
    symbol,
)
from support import cli, probe, put_winner, refused, use_aiter, with_aiter

from autotune import get_best_config
from autotune.libraries.aiter.places import files_in
from autotune.spaces.aiter_files import A16WFP4, AFP4WFP4, FAMILIES

JSONS = Path("checkout/aiter/ops/triton/configs")
CSVS = Path("checkout/aiter/configs")
FLAT = JSONS / "gemm" / JSON_NAME


@pytest.fixture
def small_checkout():
    save(FLAT, GEMM_JSON)
    save(JSONS / "gemm" / DEFAULT_NAME, json.dumps({"any": gemm_row(32, BLOCK_SIZE_K=256)}, indent=2))
    save(CSVS / CSV_NAME, CSV.replace("\n", "\r\n"))
    save(
        CSVS / f"model_configs/big_{CSV_NAME}", f"{CSV.splitlines()[0]}\n256,8,512,512,21,0,3,{symbol('32x128')},1,1,0"
    )
    return files_below("checkout")


def served(shape, variant):
    return get_best_config("mxfp4", shape, variant, device="mi355x")


def win(shape, variant, **changes):
    return put_winner("mxfp4", shape, variant, device="mi355x", **changes)


def export(folder="checkout", *options):
    return cli("export", "--task", "mxfp4", "--format", "aiter", "--device", "mi355x", "-o", folder, *options).stderr


def by_m(path, family=A16WFP4, sizes=range(1, 9000)):
    rows = json.loads(Path(path).read_text())
    return {m: rows[family.key_for(rows, m)] for m in sizes}


def tiles(path, n=1024):
    rows = csv.DictReader(Path(path).read_text().splitlines())
    return {int(row["M"]): row["kernelName"].rpartition("_")[2][:-1] for row in rows if row["N"] == str(n)}


def test_a_checkout_is_served_as_aiter_would(small_checkout):
    cli("import", "checkout")
    for m, key in [(4, "M_LEQ_8"), (16, "M_LEQ_64"), (128, "M_LEQ_256"), (8192, "any")]:
        assert served((m, 1024, 2048), "aiter_a16wfp4") == GEMM_ROWS[key]
    assert served((64, 7168, 2048), "aiter_a16wfp4").note == DEFAULT_NAME
    asm = served((64, 3072, 1536), "aiter_a4w4")
    assert (asm, asm.time_us, asm.origin) == ({"tile": "64x128", "log2_k_split": 0}, None, "imported")
    assert served((8, 512, 512), "aiter_a4w4").match == "exact"


def test_a_round_trip_changes_no_byte_wherever_in_the_checkout_it_goes(small_checkout):
    cli("import", "checkout")
    for folder in ("checkout", "checkout/aiter", JSONS, JSONS / "gemm", CSVS):
        assert "No change" in export(folder)
    assert files_below("checkout") == small_checkout


def test_a_round_trip_through_copies_adds_no_key_and_no_file():
    cli("import", save(f"copies/gemm/{JSON_NAME}", GEMM_JSON), save(f"copies/{CSV_NAME}", CSV))
    cli("import", save(DEFAULT_NAME, GEMM_JSON))
    before = files_below("copies")
    export("copies")
    assert files_below("copies") == before
    export("fresh", "--layout", "flat")
    assert json.loads(Path("fresh/gemm", JSON_NAME).read_text()) == GEMM_ROWS
    assert files_below("fresh").keys() == before.keys()


def test_only_the_bucket_that_was_tuned_changes(small_checkout):
    before = by_m(FLAT)
    config = win((64, 1024, 2048), "aiter_a16wfp4", **gemm_row(16, num_warps=8))
    export()
    assert by_m(FLAT) == before | dict.fromkeys(range(33, 65), config)
    rows = {"M_LEQ_8": gemm_row(8), "M_LEQ_32": gemm_row(16), "M_LEQ_64": config}
    assert FLAT.read_text() == json.dumps(rows | {"any": gemm_row(64), "M_LEQ_256": gemm_row(32)}, indent=4) + "\n"
    assert files_below("checkout").keys() == small_checkout.keys()


@pytest.mark.parametrize("nested", [False, True])
def test_a_new_file_starts_from_the_default_and_lies_beside_it(nested):
    save(JSONS / A16WFP4.path(nested, None), GEMM_JSON)
    config = win((1000, 512, 1024), "aiter_a16wfp4", num_warps=8)
    export()
    _, written = sorted(files_below(JSONS), key=len)
    assert Path(written) == A16WFP4.path(nested, (512, 1024))
    assert by_m(JSONS / written) == by_m(JSONS / A16WFP4.path(nested, None)) | dict.fromkeys(range(513, 1025), config)


def test_a_csv_keeps_its_other_rows_and_columns(small_checkout):
    lines = [f"{line},{'note' if i == 0 else 'mine'}\r\n" for i, line in enumerate(CSV.splitlines())]
    save(CSVS / CSV_NAME, "".join(lines))
    win((64, 1024, 2048), "aiter_a4w4", tile="32x128")
    win((64, 3072, 1536), "aiter_a4w4", tile="64x128")
    win((4, 512, 512), "aiter_a4w4", tile="128x512", log2_k_split=1)
    win((8, 512, 512), "aiter_a4w4", tile="96x128")
    export()
    lines[2] = f"256,64,1024,2048,21,0,0,{symbol('32x128')},0,0,0,mine\r\n"
    lines.append(f"256,4,512,512,-1,1,0,{symbol('128x512')},0,0,0,\r\n")
    assert (CSVS / CSV_NAME).read_bytes().decode() == "".join(lines)
    assert tiles(CSVS / f"model_configs/big_{CSV_NAME}", 512) == {8: "96x128"}


def test_ranges_fill_the_buckets_and_rows_that_aiter_probes(small_checkout):
    cli("import", "checkout")
    before = by_m(FLAT)
    small = put_range("mxfp4", "1..20,1024,2048", "aiter_a16wfp4", "mi355x", num_warps=2)
    large = put_range("mxfp4", "21..100,1024,2048", "aiter_a16wfp4", "mi355x", num_warps=8)
    exact = win((8, 1024, 2048), "aiter_a16wfp4", num_stages=3)
    put_range("mxfp4", "1..4,1024,2048", "aiter_a4w4", "mi355x", tile="96x128")
    put_range("mxfp4", "5..70,1024,2048", "aiter_a4w4", "mi355x", tile="32x256")
    assert "at 1..20,1024,2048: M=20 gets the config of another M that shares its key, M_LEQ_32" in export()
    expected = {m: exact if 4 < m <= 8 else small if m <= 16 else large for m in range(1, 129)}
    assert by_m(FLAT) == before | expected
    rounded = dict.fromkeys([16, 32, 48, *range(64, 71)], "32x256")
    assert tiles(CSVS / CSV_NAME) == dict.fromkeys([1, 2, 3, 4], "96x128") | rounded | {512: "v"}


def test_a_config_is_not_written_where_it_would_serve_a_size_that_it_failed(small_checkout):
    put_failure("mxfp4", (40, 1024, 2048), "aiter_a16wfp4", win((64, 1024, 2048), "aiter_a16wfp4"), "mi355x")
    put_failure("mxfp4", (30, 1024, 2048), "aiter_a4w4", win((32, 1024, 2048), "aiter_a4w4"), "mi355x")
    said = export()
    assert "it failed at M=40" in said and "it failed at M=30" in said
    assert files_below("checkout") == small_checkout
    put_failure("mxfp4", (200, 1024, 2048), "aiter_a16wfp4", GEMM_ROWS["M_LEQ_256"], "mi355x")
    assert "failed at 200,1024,2048" in export()
    assert [by_m(FLAT)[m] == GEMM_ROWS["M_LEQ_256"] for m in (128, 200)] == [True, False]


def test_an_illegal_tile_is_reported_and_never_exported():
    path = save(CSV_NAME, CSV + f"256,256,2112,7168,54,0,9,{symbol('256x256')},1,1,0\n")
    assert "line 6, shape 256,2112,7168: aiter's 256x256 tile gives wrong results" in cli("import", path).stderr
    win((512, 2112, 7168), "aiter_a4w4", tile="256x256")
    export("fresh")
    assert tiles(f"fresh/{CSV_NAME}", 2112) == {}


def test_with_no_aiter_at_hand_every_m_gets_a_legal_config_and_the_rest_is_said():
    configs = {m: win((m, 1024, 2048), "aiter_afp4wfp4", num_warps=w) for m, w in [(20, 2), (24, 8), (10_000, 2)]}
    win((64, 7168, 2048), "aiter_a4w4", tile="128x512", log2_k_split=1)
    win((4, 2880, 512), "triton_fused")
    said = export("out", "--layout", "nested")
    assert "Can't express aiter_afp4wfp4 at 20,1024,2048" in said
    assert "Can't express the winner of 4,2880,512" in said
    found = by_m(Path("out", AFP4WFP4.path(True, (1024, 2048))), AFP4WFP4, range(1, 10_001))
    assert (found[24], found[10_000]) == (configs[24], configs[10_000])
    assert all((config["BLOCK_SIZE_M"] >= 32) == (m >= 32) for m, config in found.items())
    (row,) = csv.DictReader(Path("out", CSV_NAME).read_text().splitlines())
    assert [row[name] for name in ("gfx", "cu_num", "M", "splitK")] == ["gfx950", "256", "64", "1"]
    assert row["kernelName"] == "_ZN5aiter42f4gemm_bf16_per1x32Fp4_BpreShuffle_128x512E"


@pytest.mark.parametrize("order", list(itertools.permutations(["quick.csv", "slow.csv"])))
def test_files_that_disagree_are_reported_and_the_faster_is_served(order):
    save("quick.csv", CSV)
    save("slow.csv", CSV.replace(f"4.50,{symbol('32x128')}", f"9.0,{symbol('96x128')}"))
    assert "disagree on aiter_a4w4 at 1,1024,2048. That of quick.csv is served" in cli("import", *order).stderr
    assert served((1, 1024, 2048), "aiter_a4w4")["tile"] == "32x128"


def test_a_later_import_says_what_it_replaces():
    cli("import", save(f"old/{JSON_NAME}", GEMM_JSON))
    newer = save(JSON_NAME, json.dumps(GEMM_ROWS | {"M_LEQ_8": gemm_row(4)}))
    assert "disagree on aiter_a16wfp4 at 4,1024,2048; aiter_a16wfp4 at 8,1024,2048." in cli("import", newer).stderr
    assert served((8, 1024, 2048), "aiter_a16wfp4") == gemm_row(4)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_each_name_is_its_own_kernels(family):
    for nested in (False, True):
        path = save(family.path(nested, (1024, 2048)), GEMM_JSON)
        assert f"({family.variant} on gfx950-256)" in cli("import", path, "--db", f"{nested}.sqlite").stdout


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tuned.json", GEMM_JSON, "is not named as aiter names its files"),
        ("gfx950-GEMM-A16WFP4 (1).json", GEMM_JSON, "is not named as aiter names its files"),
        ("gfx950-GEMM-A8W8.json", '{"any": 3}', "bad row any: it must be a dict"),
        ("gfx950-GEMM-A8W8.json", '{"any": {"BLOCK": {}}}', "bad row any: BLOCK must be a number"),
        ("gfx950-GEMM-A8W8.json", '{"any": {"BLOCK_M": "64"}}', "BLOCK_M must be a whole number, not '64'"),
        ("gfx950-GEMM-A8W8.json", '{"small": {}}', "bad row small: its key must be"),
        ("gfx950-GEMM-A8W8.json", '{"M_BOUNDS": [8, 4], "any": {}}', "bad row M_BOUNDS"),
        ("gfx950-MHA-DEFAULT.json", '{"fwd": {"default": {"BLOCK": NaN}}}', "bad row fwd.default: BLOCK must be"),
        ("gfx1250-GEMM-A16WFP4.json", GEMM_JSON, "is for gfx1250"),
        (JSON_NAME, GEMM_JSON.replace('"num_warps": 4', '"num_warps": 3'), "bad row M_LEQ_8"),
        (JSON_NAME, GEMM_JSON.replace('"NUM_KSPLIT"', '"SPLIT"'), "NUM_KSPLIT is missing"),
        (JSON_NAME, GEMM_JSON.replace("M_LEQ_64", "M_LE_64"), "bad row M_LE_64"),
        (JSON_NAME, GEMM_JSON.replace("},", "}", 1), "not valid JSON"),
        ("b.csv", CSV.replace("cu_num,", "cu_num,B,").replace("\n256,", "\n256,16,"), "a batched GEMM: it has the col"),
        ("a8.csv", CSV.replace("a4w4_block", "a8w8_block"), "another of aiter's GEMMs"),
        ("a4w4_blockscale_untuned_gemm.csv", "M,N,K\n1,512,4096\n", "run --shapes"),
        (CSV_NAME, CSV.replace("64,3072", '64,"3,072"'), "line 4: bad row: N must be a whole number"),
        (CSV_NAME, CSV.replace("64,3072", "64,3,072"), "line 4: bad row: it has 12 cells"),
        (CSV_NAME, CSV.replace("64x128E", "65x128E"), "line 3: bad row: unknown kernelName"),
        (CSV_NAME, CSV.replace("256,64,1024", "256,1,1024"), "line 2 gives shape 1,1024,2048 another kernel"),
        (CSV_NAME, CSV.replace("splitK", "split"), "needs one column splitK"),
    ],
    ids=lambda value: value[:30] if "\n" not in value else "",
)
def test_a_renamed_file_or_a_bad_one_is_named(db, name, text, cause):
    assert cause in refused("import", save(f"good/{CSV_NAME}", CSV), save(name, text))
    assert not db.exists()


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "Tuned GEMMs, March\n\n" + text.replace("\n", "\n,,,\n"),
        lambda text: "gfx," + text.rstrip().replace("\n", "\ngfx950,"),
        lambda text: text.replace(",", "\t").replace("cu_num", '"CU Num"'),
    ],
)
def test_a_csv_as_people_save_it(resave):
    cli("import", save(CSV_NAME, CSV))
    copy = save(f"copy/{CSV_NAME}", resave(CSV))
    assert "nothing changed" in cli("import", copy).stdout
    win((1, 1024, 2048), "aiter_a4w4", tile="96x128")
    export("copy")
    old, new = resave(CSV).splitlines(keepends=True), copy.read_bytes().decode().splitlines(keepends=True)
    assert ["96x128" in after for before, after in zip(old, new, strict=True) if before != after] == [True]


@pytest.mark.slow
@with_aiter
def test_a_real_checkout_is_unchanged_by_a_round_trip_and_then_finds_our_configs(checkout, monkeypatch):
    use_aiter(monkeypatch, checkout)
    skipped = shutil.ignore_patterns("aot", "moe", "conv", "gfx9[04]*", "gfx1*", "*A8W8*", "*a8w8*", "*bf16*", "*moe*")
    for folder in (JSONS, CSVS):
        shutil.copytree(Path(checkout, folder.relative_to("checkout")), folder, ignore=skipped)
    before = files_below("checkout")
    main, *others = files_in(Path("checkout"))
    assert len(others) > 50
    cli("import", save("part.csv", "".join(main.read_text().splitlines(keepends=True)[::10])), *others[::5])
    export()
    assert files_below("checkout") == before

    sizes = {1: {"num_warps": 2}, 24: {"num_warps": 8}, 64: {"num_stages": 3}, 10_000: {"waves_per_eu": 8}}
    configs = {(f, m): win((m, 2112, 7168), f.variant, **sizes[m]) for f in (A16WFP4, AFP4WFP4) for m in sizes}
    export()
    asked = [
        ["own_configs", f.variant.replace("aiter", "gemm"), [(m, 2112, 7168)], str(JSONS.resolve())] for f, m in configs
    ]
    assert [found for (found,) in probe(checkout, *asked)] == list(configs.values())
