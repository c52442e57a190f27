"""Every family of aiter's JSON files. An export is judged by what the checkout's own lookup then answers."""

import ast
import json
import random
from pathlib import Path
from unittest.mock import ANY

import pytest
from aiter_checkouts import CONFIGS, NEW_BOUNDS, OLD_BOUNDS, OPS, answers, copied, made_up, utility
from format_cases import DEFAULT_NAME, GEMM_JSON, files_below, gemm_row, save
from support import cli, cli_json, put_winner, refused, use_aiter, with_aiter

from autotune.formats.winners import LARGEST_SIZE
from autotune.libraries.aiter.buckets import BucketTable
from autotune.libraries.aiter.json_files import edited_json_files
from autotune.libraries.aiter.places import ConfigFolder
from autotune.libraries.aiter.rows import FileRow, GemmRow

NAME = "GEMM-A16W16-gated"
FLAT, NESTED = f"gemm/gfx950-{NAME}", "gfx950/triton/gemm/gemm_a16w16_gated"
MHA = "gfx950-MHA-DEFAULT.json"
MHA_TEXT = '{"fwd": {\r\n\t"default" : {"BLOCK":64,  "eps": 1e-3, "inner": {"x": 1}},\r\n\t"a.b": {"BLOCK": 8}}}\r\n'
TUNED = {"warps": 16}


def tile(size, **more):
    return {"BLOCK": size, "warps": 4} | more


ROWS = {"M_LEQ_16": tile(16), "M_LEQ_256": tile(32), "any": tile(64)}


def row(low, high, n=8, k=8, bounds=NEW_BOUNDS, name=NAME, arch="gfx950", **more):
    return GemmRow(arch, name, low, high, bounds, n, k, **more)


def write(folder, rows):
    """Export these rows, and return the warnings. Doing so again must change nothing."""
    warnings = []
    for path, text in edited_json_files(rows, ConfigFolder(Path(folder)), warnings).items():
        save(path, text)
    assert edited_json_files(rows, ConfigFolder(Path(folder)), []) == {}
    return " ".join(warnings)


def tuned(before, *spans, changes=TUNED):
    def is_tuned(m):
        return any(low <= m <= (high or m) for low, high in spans)

    return {m: config | changes if is_tuned(m) else config for m, config in before.items()}


def export(folder, *options):
    return cli("export", "--format", "aiter", "--device", "cpu", "-o", folder, *options).stderr


def old(files=None, callers=""):
    return made_up("old", False, {f"{FLAT}.json": ROWS} | (files or {}), callers)


def new(files=None, callers=""):
    return made_up("new", True, {f"{NESTED}/DEFAULT.json": ROWS} | (files or {}), callers)


@pytest.mark.parametrize("seed", range(4))
def test_any_change_to_any_table_leaves_the_other_sizes_alone(seed):
    draw, bounds, sizes = random.Random(seed), (1, 4, 5, 8, 12), range(1, 15)
    keys = ["any", *(f"M_{side}EQ_{b}" for side in "LG" for b in bounds)]
    for _ in range(150):
        table = BucketTable({key: tile(draw.randrange(3)) for key in ["any", *draw.sample(keys, 3)]}, bounds)
        chosen = {bucket: tile(draw.randrange(3, 5)) for bucket in draw.sample(table.buckets, 2)}
        after = table.giving({m: config for bucket, config in chosen.items() for m in bucket.probes}, seed % 2)
        has_split = any(table.served(inner) != table.served(b) for inner, b in (each.probes for each in table.buckets))
        for m in (*sizes, LARGEST_SIZE):
            meant = next((config for (low, high), config in chosen.items() if low <= m <= high), table.served(m))
            assert after.served(m) == meant or (has_split and after.served(m) == table.served(m))


@pytest.mark.parametrize(("make", "made"), [(old, f"{FLAT}-N=8-K=8.json"), (new, f"{NESTED}/{NAME}-N=8-K=8.json")])
def test_a_new_file_changes_only_the_tuned_sizes_of_its_n_and_k(make, made):
    folder, spans = make(), [(33, 64), (513, 1024), (8193, None)]
    files, before = files_below(folder / CONFIGS), answers(folder, NAME, 8, 8)
    assert write(folder, {row(*span): TUNED for span in spans}) == ""
    assert answers(folder, NAME, 8, 8) == tuned(before, *spans)
    assert files_below(folder / CONFIGS) == files | {made: ANY}


def test_a_row_from_another_commit_is_written_only_where_its_sizes_have_keys():
    sizes, before = range(1, 600), answers(old(), NAME, 8, 8, sizes=range(1, 600))
    new(callers=f"get_gemm_config('{NAME}', M, N, K, bounds=(1, 4, 16, 256, 320, 512))")
    assert write("new", {row(*span, bounds=OLD_BOUNDS): TUNED for span in [(1, 4), (257, 512)]}) == ""
    found = answers("new", NAME, 8, 8, sizes=sizes, bounds=(1, 4, 16, 256, 320, 512))
    assert found == tuned(before, (1, 4), (257, 512))

    said = write("old", {row(2, 4): TUNED, row(257, 320): TUNED, row(5, 8): TUNED, row(9, 16, b=2): TUNED})
    assert "at M=2..4" in said and "at M=257..320" in said and "one file for every B" in said
    assert answers("old", NAME, 8, 8, sizes=sizes) == tuned(before, (5, 8))


def test_a_bucket_above_one_that_m_geq_splits_is_left_out_unless_that_is_tuned_too():
    before = answers(old({f"{FLAT}.json": {"M_GEQ_4096": tile(128), "any": tile(64)}}), NAME, 8, 8)
    assert "at M=4097..8192" in write("old", {row(4097, 8192): TUNED, row(5, 8): TUNED})
    assert answers("old", NAME, 8, 8) == tuned(before, (5, 8))
    assert write("old", {row(2049, 4096): tile(2), row(4097, 8192): tile(2)}) == ""
    assert answers("old", NAME, 8, 8) == tuned(tuned(before, (5, 8)), (2049, 8192), changes=tile(2))


def test_each_kind_of_lookup_gets_the_file_that_it_reads():
    own = {"M_BOUNDS": [6, 24], "M_LEQ_24": tile(2), "any": tile(4)}
    new({f"{NESTED}/{NAME}-N=8-K=8.json": own, f"gemm/gluon/gfx950-{NAME}.json": {"any": tile(1)}, f"{FLAT}.json": {}})
    lookups = {"b": ((8, 8), {"B": 2}), "other b": ((8, 8), {"B": 3}), "other n": ((9, 8), {})}
    lookups |= {"gluon": ((8, 8), {"backend": "gluon"}), "suffix": ((), {"specialized_filename": "N4=1-K=2"})}

    def ask():
        return {key: answers("new", NAME, *n_k, sizes=range(1, 70), **more) for key, (n_k, more) in lookups.items()}

    before = ask()
    rows = [row(7, 24, bounds=(6, 24), b=2), row(9, 16, backend="gluon"), row(2, 4, None, None, suffix="N4=1-K=2")]
    assert write("new", dict.fromkeys(rows, TUNED)) == ""
    spans = {"b": [(7, 24)], "gluon": [(9, 16)], "suffix": [(2, 4)]}
    assert ask() == {key: tuned(found, *spans.get(key, ())) for key, found in before.items()}
    write("new", {row(33, 64, None, None): TUNED})
    assert ask()["other n"] == tuned(before["other n"], (33, 64))


def test_a_named_row_changes_no_other_byte():
    old({MHA: MHA_TEXT, "moe/gfx950-BAD.json": "{,}"})
    changes = {"BLOCK": 128, "inner": {"x": 2}}
    rows = [FileRow(MHA, ("fwd", "default")), FileRow(MHA, ("bwd",)), FileRow("moe/gfx950-BAD.json", ())]
    said = write("old", dict.fromkeys(rows, changes))
    assert "bwd of gfx950-MHA-DEFAULT.json" in said and "is not JSON" in said
    assert files_below("old" / CONFIGS)[MHA].decode() == MHA_TEXT.replace(":64", ":128").replace('"x": 1', '"x": 2')


def test_another_folder_starts_from_its_copies_or_from_the_aiter_at_hand(monkeypatch):
    rows = {row(33, 64): TUNED, FileRow(MHA, ("fwd", "a.b")): {"BLOCK": 2}}
    assert "no file to start from" in write("empty", rows) and not Path("empty").exists()
    save(f"copies/gfx950-{NAME}.json", json.dumps(ROWS))
    save(f"copies/{MHA}", MHA_TEXT)
    assert write("copies", rows) == ""
    assert files_below("copies").keys() == {MHA, f"gfx950-{NAME}.json", f"gfx950-{NAME}-N=8-K=8.json"}

    use_aiter(monkeypatch, str(new({MHA: MHA_TEXT})))
    assert write("empty", rows) == ""
    assert files_below("empty")[MHA] == files_below("copies")[MHA] != MHA_TEXT.encode()
    before = answers("new", NAME, 8, 8, sizes=range(1, 300))
    for name, content in files_below("empty").items():
        save("new" / CONFIGS / name, content.decode())
    assert answers("new", NAME, 8, 8, sizes=range(1, 300)) == tuned(before, (33, 64))


def test_no_row_leads_outside_the_destination():
    outside = save("outside/gfx950-X.json", json.dumps(ROWS))
    (old() / CONFIGS / "link").symlink_to(outside.parent.resolve())
    names = ["../../../../../outside/gfx950-X.json", str(outside.resolve()), "link/gfx950-X.json", "a\0.json"]
    rows = [FileRow(name, ("any",)) for name in names]
    rows += [row(1, None, **{part: "../../x"}) for part in ("name", "arch", "suffix", "backend")]
    for each in rows:
        warnings = []
        assert edited_json_files({each: TUNED}, ConfigFolder(Path("old")), warnings) == {} and len(warnings) == 1


def test_an_import_shows_every_family_and_passes_over_odd_files():
    sized = {f"{FLAT}-N={n}-K=8.json": ROWS for n in range(1, 10)}
    odd = {"moe/gfx950-BAD.json": "{,}", "gemm/gfx942-GEMM-A8W8.json": ROWS, "gemm/gluon/gfx950-GEMM-A8W8.json": ROWS}
    files = files_below(old(sized | odd | {MHA: MHA_TEXT}))
    result = cli("import", "old")
    assert "gfx950-BAD.json is not valid JSON" in result.stderr and "left out 1 file(s) for gfx942" in result.stderr
    tasks = [line.split()[-1] for line in result.stdout.splitlines()[1:]]
    assert tasks == [f"aiter:{NAME}", "aiter:MHA-DEFAULT", "aiter:gluon/GEMM-A8W8"]
    assert "nothing changed" in cli("import", "old").stdout
    assert {found["task"] for found in cli_json("show")} == set(tasks)
    shown = json.loads(cli("export", "--format", "json", "--task", tasks[0], "--device", "mi355x").stdout)["winners"]
    assert [each["config"] for each in shown if each["shape"] == {"m": 64, "n": 3, "k": 8}] == [tile(32)]
    assert "No change" in export("old") and files_below("old") == files


def test_an_export_carries_imported_rows_to_the_other_layout_and_keeps_to_its_parameters():
    theirs = {"M_LEQ_8": tile(2, gone=1), "M_GEQ_4096": tile(128), "any": tile(8)}
    ours = {key: config | {"added": 1} for key, config in ROWS.items()}
    old({f"{FLAT}-N=8-K=8.json": theirs, MHA: MHA_TEXT, "gemm/gfx950-GEMM-DROPPED.json": ROWS})
    new({f"{NESTED}/DEFAULT.json": ours, MHA: {"fwd": {"default": {"BLOCK": 1, "warps": 2}}}})
    cli("import", "old")
    said = export("new")
    assert f"gone of {NAME}" in said and "GEMM-DROPPED: this checkout has no such family" in said
    meant = {m: tile(config["BLOCK"], added=1) for m, config in answers("old", NAME, 8, 8).items()}
    assert answers("new", NAME, 8, 8) == meant
    found = json.loads(files_below("new" / CONFIGS)[MHA])["fwd"]
    assert (found["default"], found["a.b"]) == ({"BLOCK": 64, "warps": 2}, {"BLOCK": 8})
    assert "No change" in export("new")


def test_a_nested_default_and_a_later_import_reach_a_flat_checkout():
    cli("import", save(f"gfx950-{NAME}.json", json.dumps({"M_GEQ_4096": tile(1), "any": tile(2)})))
    cli("import", new({f"{NESTED}/DEFAULT.json": {"M_LEQ_32": tile(4), "any": tile(8)}, f"{FLAT}.json": ROWS}))
    export(old())
    assert answers("old", NAME) == answers("new", NAME)


def test_a_folder_that_an_export_wrote_is_imported_again():
    cli("import", old({f"{FLAT}-B=2-N=8-K=8.json": {"M_LEQ_320": tile(1), "M_GEQ_4096": tile(2), "any": tile(4)}}))
    cli("import", save(f"gfx950-{NAME}-N=9-K=9.json", json.dumps({"M_LEQ_320": tile(1), "any": tile(4)})))
    export("out", "--layout", "nested")
    written = BucketTable(json.loads(Path("out", NESTED, f"{NAME}-N=9-K=9.json").read_text()), (16, 256, 320))
    assert [written.served(m)["BLOCK"] for m in (1, 256, 320, 321)] == [1, 1, 1, 4]
    assert [line.split(": ")[1] for line in cli("import", "out").stdout.splitlines()] == [
        "already imported; nothing changed."
    ] * 3


def test_with_no_task_the_edits_add_up_and_the_measured_win(monkeypatch):
    fp4 = "GEMM-A16WFP4_PRESHUFFLED"
    old({f"gemm/{DEFAULT_NAME}": GEMM_JSON})
    assert "no config for aiter's files" in refused("export", "--format", "aiter", "--device", "mi355x", "-o", "old")
    before, before_fp4 = answers("old", NAME, 8, 8, sizes=range(1, 300)), answers("old", fp4, 1024, 2048)
    cli("import", save(f"gfx950-{NAME}-N=8-K=8.json", json.dumps(ROWS | {"M_LEQ_16": tile(2)})))
    own = put_winner("mxfp4", (64, 1024, 2048), "aiter_a16wfp4", device="mi355x", **gemm_row(16, num_warps=8))
    put_winner("mxfp4", (32, 1024, 2048), "aiter_a16wfp4", device="mi355x", **own)
    rows = {row(9, 16): TUNED, row(33, 64, 1024, 2048, name=fp4): {"num_warps": 2}}
    monkeypatch.setattr("autotune.libraries.aiter.format.tuned_rows", lambda exporting: rows)
    export("old", "--device", "mi355x")
    assert answers("old", NAME, 8, 8, sizes=before) == tuned(tuned(before, (1, 16), changes=tile(2)), (9, 16))
    meant = tuned(tuned(before_fp4, (17, 64), changes=own), (33, 64), changes={"num_warps": 2})
    assert answers("old", fp4, 1024, 2048) == meant
    assert "No change" in export("old", "--device", "mi355x")


def real_lookups(folder):
    """Each GEMM family of a real checkout, with the options that aiter's wrappers give its lookup."""
    lookup = utility(folder, "gemm_config_utils")
    flat = (path.stem.removeprefix("gfx950-") for path in (folder / CONFIGS).glob("gemm/gfx950-*.json"))
    nested = (path.name.partition("-N=")[0] for path in (folder / CONFIGS).glob("gfx950/triton/gemm/*/*=*.json"))
    found = {(name, None): {} for name in sorted({*flat, *nested}) if "=" not in name}
    for path in (folder / OPS).rglob("*.py"):
        for node in ast.walk(ast.parse(text)) if "get_gemm_config(" in (text := path.read_text()) else ():
            if isinstance(node, ast.Call) and ast.unparse(node).startswith("get_gemm_config('"):
                given = {each.arg: ast.unparse(each.value) for each in node.keywords}
                options = {name: ast.literal_eval(given[name]) for name in ("bounds", "backend") if name in given}
                options |= {"B": 4} if "B" in given else {}
                options |= {"specialized_filename": "N8=512-N16=256-K=7168"} if "specialized_filename" in given else {}
                found[node.args[0].value, options.get("backend")] = options
    return [(name, options.get("bounds", lookup.STANDARD_M_BOUNDS), options) for (name, _), options in found.items()]


@pytest.mark.slow
@with_aiter
def test_aiters_own_lookup_finds_the_tuned_buckets_of_every_family_and_nothing_else_changed(checkout):
    folder = copied(checkout, "copy")
    lookups = [each for each in real_lookups(folder) if "B" not in each[2] or "backend" not in each[2]]
    assert len(lookups) > 20
    for number, (name, bounds, options) in enumerate(lookups):
        ends = list(zip([1, *(b + 1 for b in bounds)], [*bounds, None], strict=True))
        # Where M_GEQ_4096 splits a bucket, those above it can only be changed together with it.
        spans = (
            [*ends[number % 3 : -3 : 3], *ends[-3:]] if number % 2 or "BATCHED" in name else [*ends[1:-1:4], ends[-1]]
        )
        spans += [(2049, 4096)] * ((2049, 4096) in ends and name == "GEMM-A16W16")
        fields = {
            "b": options.get("B"),
            "suffix": options.get("specialized_filename"),
            "backend": options.get("backend"),
        }
        before, others = answers(folder, name, 2112, 7168, **options), files_below(folder / CONFIGS)
        rows = {row(*span, 2112, 7168, bounds, name, **fields): {"num_warps": 16 + span[0]} for span in spans}
        assert write(folder, rows) == ""
        for low, high in spans:
            config = before[high or 8199] | {"num_warps": 16 + low}
            before |= dict.fromkeys(range(low, (high or 8199) + 1), config)
        assert answers(folder, name, 2112, 7168, **options) == before, name
        (changed,) = [file for file, content in files_below(folder / CONFIGS).items() if others.get(file) != content]
        assert "=" in changed


@pytest.mark.slow
@with_aiter
def test_aiters_own_loaders_find_named_rows(checkout):
    import torch

    def ask():
        moe = utility("copy", "moe_config_utils").get_optimal_moe_config
        return [{m: moe(torch.bfloat16, use_fp8_w8a8=is_fp8, M=m) for m in range(1, 1100)} for is_fp8 in (True, False)]

    files = files_below(copied(checkout, "copy") / CONFIGS)
    fp8, default = ask()
    named = {
        "moe/gfx950-MOE-FP8_W8A8.json": ("medium_M",),
        MHA: ("fwd", "default"),
        "gfx950-GMM.json": ("gmm", "default"),
    }
    assert write("copy", {FileRow(*each): {"num_warps": 16} for each in named.items()}) == ""
    assert ask() == [tuned(fp8, (256, 1023), changes={"num_warps": 16}), default]
    for name, content in files_below("copy" / CONFIGS).items():
        lines = zip(files[name].splitlines(), content.splitlines(), strict=True)
        assert [b'"num_warps": 16' in line for was, line in lines if was != line] == [True] * (name in named)


@pytest.mark.slow
@with_aiter
def test_a_real_checkout_survives_a_round_trip_and_gets_its_own_files_back(checkout):
    files = files_below(copied(checkout, "copy"))
    cli("import", "copy")
    assert "Can't express" not in export("copy", "--device", "mi355x") and files_below("copy") == files
    lost = [path for path in ("copy" / CONFIGS).glob("gemm/gfx950-*-N=*.json") if "FP4" not in path.name][::4]
    asked = [(name, *map(int, n_k.split("-K="))) for name, n_k in (path.stem[7:].split("-N=") for path in lost)]
    before = [answers("copy", *each) for each in asked]
    for path in lost:
        path.unlink()
    export("copy")
    for each, meant in zip(asked, before, strict=True):
        assert all(meant[m].items() <= config.items() for m, config in answers("copy", *each).items()), each
