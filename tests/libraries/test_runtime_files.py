"""The files of the runtimes' own layers: their keys, their export, and their import with no task."""

import itertools
import json
import random
from pathlib import Path

import pytest
from format_cases import files_below, moe_row, save
from runtime_cases import BLOCK_FP8, install, layer_of, rows_of, served, write_layers
from support import cli, python, refused

from autotune.core.devices import Device, resolve_device
from autotune.libraries.runtimes import format as runtime_format
from autotune.libraries.runtimes.file_names import names_of
from autotune.libraries.runtimes.file_places import SHIPPED, running_version
from autotune.libraries.runtimes.file_rows import rows_in_use
from autotune.libraries.runtimes.layers import Stretch
from autotune.libraries.runtimes.nearest_keys import fewest_keys, in_order, steps_of

GPU = "device_name=NVIDIA_H100_80GB_HBM3"
MOE = f"E=8,N=512,{GPU}.json"
GEMM = f"N=512,K=1024,{GPU},dtype=fp8_w8a8,block_shape=[128,128].json"
SPACED_GEMM = GEMM.replace("128,128", "128, 128")
SSM = f"headdim=64,dstate=128,{GPU},cache_dtype=float16.json"
A, B, C, TUNED, DEFAULT = map(moe_row, (16, 32, 64, 128, 256))
ROWS = {64: C, 1: A, 8: B}  # out of order, so that 36 gets C
STRETCHES = [Stretch(1, 9, DEFAULT, False), Stretch(10, 20, TUNED, True), Stretch(21, None, DEFAULT, False)]
SIZES = range(1, 200)
PACKAGES = {
    ("vllm", "moe"): {MOE: {"triton_version": "3.5.0", **ROWS}, "E=1,N=2,device_name=NVIDIA_L40S.json": {4: B}},
    ("vllm", "gemm"): {GEMM: ROWS},
    ("vllm", "ssm"): {SSM: ROWS},
    ("sglang", "moe"): {f"triton_2_9_0/{MOE}": {1: A}, f"triton_2_10_0/{MOE}": ROWS},
    ("sglang", "gemm"): {SPACED_GEMM: ROWS},
}


@pytest.fixture(autouse=True)
def no_runtimes(monkeypatch):
    install(monkeypatch, {})


@pytest.fixture
def tuned(monkeypatch):
    """The layers that the store is said to have."""
    layers = {}
    monkeypatch.setattr(
        runtime_format, "tuned_layers", lambda task, *_: {each: layers[each] for each in layers if each.task == task}
    )
    return layers


def export(*options, form="vllm", folder="out"):
    return cli("export", "--format", form, "--device", "h100", "-o", folder, *options).stderr


def choices(rows):
    return [served(rows, size) for size in SIZES]


def with_tuned(rows):
    return [TUNED if 10 <= size <= 20 else served(rows, size) for size in SIZES]


def test_keys_serve_every_size_as_asked_and_no_fewer_could():
    sizes = range(1, 8)
    least = {}  # by the sizes at which the row changes; keys with one row may lie side by side
    for count in range(1, 8):
        for keys in itertools.combinations(range(1, 14), count):
            cuts = [(below + key) // 2 + 1 for below, key in itertools.pairwise(keys)]
            possible = [cut for cut in cuts if cut in sizes]
            for number in range(len(possible) + 1):
                for chosen in itertools.combinations(possible, number):
                    least.setdefault(chosen, count)
    assert len(least) == 2**6
    for cuts, count in least.items():
        rows = fewest_keys({low: {"from": low} for low in (1, *cuts)}, preferred=[4, 9])
        assert len(rows) == count
        for size in range(1, 20):
            assert served(rows, size) == {"from": max(low for low in (1, *cuts) if low <= size)}


def test_keys_in_any_order_are_read_with_their_ties():
    draw = random.Random(0)
    for _ in range(40):
        rows = {key: draw.choice([A, B, C]) for key in draw.sample(range(1, 40), draw.randint(1, 9))}
        assert choices(in_order(rows)) == choices(fewest_keys(steps_of(rows))) == choices(rows)


@pytest.mark.parametrize("task", ["vllm_moe", "vllm_gemm", "sglang_moe", "sglang_gemm"])
def test_other_sizes_keep_the_folders_rows_else_the_shipped_ones_else_the_default(monkeypatch, task):
    layers = {layer_of(task): STRETCHES}
    (path,) = write_layers(layers, "bare")
    assert choices(rows_of(path)) == with_tuned({1: DEFAULT})
    install(monkeypatch, PACKAGES)
    (path,) = write_layers(layers)
    assert choices(rows_of(path)) == with_tuned(ROWS)
    assert write_layers(layers) == []
    save(path, json.dumps({"triton_version": "3", 1: C, 100: A}))
    write_layers(layers)
    assert choices(rows_of(path)) == with_tuned({1: C, 100: A})
    assert ("triton_version" in path.read_text()) == (task == "vllm_moe")


def test_a_state_update_file_is_keyed_by_batch_times_heads(monkeypatch):
    install(monkeypatch, PACKAGES)
    layer, sizes = layer_of("vllm_ssm", nheads=3), range(1, 60)
    before = [served(ROWS, 3 * size) for size in sizes]
    assert [served(rows_in_use(layer, resolve_device("h100")), size) for size in sizes] == before
    assert write_layers({layer: STRETCHES}) == [Path("out", SSM)]
    assert choices(rows_of(Path("out", SSM))) == [TUNED if 30 <= key <= 60 else served(ROWS, key) for key in SIZES]


@pytest.mark.parametrize(("runtime", "folder"), [("vllm", ""), ("sglang", "triton_2_0_0/")])
def test_a_down_file_serves_the_tuned_config_too(monkeypatch, runtime, folder):
    block = "[128, 128]" if folder else "[128,128]"
    down = f"E=8,N=512,{GPU},dtype=fp8_w8a8,block_shape={block}_down.json"
    install(monkeypatch, {(runtime, "moe"): {folder + down: ROWS}})
    written = {path.name: rows_of(path) for path in write_layers({layer_of(f"{runtime}_moe", **BLOCK_FP8): STRETCHES})}
    assert choices(written.pop(down)) == with_tuned(ROWS)
    assert [choices(rows) for rows in written.values()] == [with_tuned({1: DEFAULT})]


@pytest.mark.parametrize(
    ("task", "dims", "given", "written"),
    [
        ("vllm_moe", {"dtype": "int8_w8a16", "block_k": 64}, {"USE_TMA": True}, {"SPLIT_K": 1}),
        ("vllm_moe", BLOCK_FP8, {"BLOCK_SIZE_K": 256}, {"BLOCK_SIZE_K": 256}),
        ("sglang_moe", BLOCK_FP8, {"BLOCK_SIZE_K": 256, "SPLIT_K": 1}, {"BLOCK_SIZE_K": 128}),
        ("vllm_gemm", {}, {"BLOCK_SIZE_K": 256, "SPLIT_K": 1}, {"BLOCK_SIZE_K": 128}),
        ("sglang_gemm", {}, {"SPLIT_K": 1, "SWAP_AB": False}, {}),
        ("sglang_gemm", {}, {"SPLIT_K": 4}, {"SPLIT_K": 4}),
    ],
)
def test_a_row_is_one_that_its_kernel_accepts(task, dims, given, written):
    (path,) = write_layers({layer_of(task, **dims): [Stretch(1, None, A | given, True)]})
    assert rows_of(path) == {1: A | written}


@pytest.mark.parametrize(
    ("task", "gpu", "names"),
    [
        ("vllm_moe", Device("sm90", 132, "NVIDIA H200 NVL", 0), ["NVIDIA_H200"]),
        ("vllm_gemm", Device("sm90", 132, "NVIDIA H200 NVL", 0), ["NVIDIA_H200_NVL"]),
        ("sglang_moe", Device("sm90", 132, "NVIDIA H200 NVL", 0), ["NVIDIA_H200_NVL"]),
        (
            "vllm_ssm",
            Device("gfx942", 304, "AMD Instinct MI300X VF", 0),
            ["AMD_Instinct_MI300X", "AMD_Instinct_MI300X_VF"],
        ),
    ],
)
def test_a_gpu_at_hand_is_named_as_each_lookup_names_it(task, gpu, names):
    assert [name.gpu for name in names_of(layer_of(task), gpu)] == names


def test_the_rows_in_use_follow_each_runtimes_variable(monkeypatch):
    def in_use():
        tasks = ("vllm_moe", "vllm_gemm", "sglang_moe", "sglang_gemm")
        return [rows_in_use(layer_of(task), resolve_device("h100")) for task in tasks]

    assert in_use() == [{}] * 4
    install(monkeypatch, PACKAGES)
    assert in_use() == [ROWS] * 4
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "mine")
    monkeypatch.setenv("SGLANG_MOE_CONFIG_DIR", "mine")
    assert in_use() == [ROWS, ROWS, {}, ROWS]
    for name in (MOE, GEMM, SPACED_GEMM, f"configs/{running_version()}/{MOE}"):
        save(f"mine/{name}", json.dumps({2: C}))
    save(f"mine/configs/triton_99_0_0/{MOE}", json.dumps({2: A}))
    assert in_use() == [{2: C}, ROWS, {2: C}, ROWS]


def test_reading_the_rows_in_use_loads_only_the_standard_library():
    code = (
        "import sys, autotune.libraries.runtimes.file_rows; print({'torch', 'click', 'sqlalchemy'} & set(sys.modules))"
    )
    assert python("-c", code).strip() == "set()"


def test_an_export_writes_each_runtimes_layers_and_says_how_to_use_them(tuned):
    assert "the store has no config for vLLM or SGLang" in refused(
        "export", "--format", "vllm", "--device", "h100", "-o", "x"
    )
    tuned |= {layer_of(task): STRETCHES for task in ("vllm_moe", "vllm_gemm", "vllm_ssm", "sglang_gemm")}
    tuned[layer_of("sglang_moe", n=64)] = STRETCHES
    of_sglang = {SPACED_GEMM, f"configs/{running_version()}/{MOE.replace('512', '64')}"}
    said = export()
    assert files_below("out").keys() == {MOE, GEMM, SSM, *of_sglang}
    for variable in ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR"):
        assert f"set {variable}={Path('out').absolute()}\n" in said
    assert f"to vllm/{SHIPPED['vllm', 'gemm']}. `autotune exec`" in said
    export(form="sglang", folder="one")
    export("--task", "vllm_ssm", folder="two")
    assert (files_below("one").keys(), files_below("two").keys()) == (of_sglang, {SSM})


def test_layers_that_share_a_name_are_chosen_among_and_the_others_written(tuned):
    other = [Stretch(1, None, C, True)]
    tuned |= {layer_of("vllm_moe"): STRETCHES, layer_of("vllm_moe", topk=4): other}
    choose = "choose with --dim topk=2 or --dim topk=4"
    assert choose in refused("export", "--format", "vllm", "--device", "h100", "-o", "out")
    tuned[layer_of("vllm_gemm")] = STRETCHES
    assert choose in export()
    assert files_below("out").keys() == {GEMM}
    export("--dim", "topk=4")
    assert rows_of(Path("out", MOE)) == {1: C}


def test_sglangs_other_files_are_carried_over_but_never_outrank_the_users(monkeypatch):
    mine, wrong = "E=2,N=2,device_name=X.json", "E=3,N=3,device_name=X,dtype=fp8_w8a8,block_shape=[32, 32].json"
    shipped = PACKAGES["sglang", "moe"] | {f"triton_2_9_0/{name}": {1: A} for name in (mine, wrong)}
    install(monkeypatch, {("sglang", "moe"): shipped})
    save(f"out/configs/triton_1_0_0/{mine}", json.dumps({1: B}))
    _, *carried = write_layers({layer_of("sglang_moe", n=64): STRETCHES})
    assert {str(path.relative_to("out/configs")): rows_of(path) for path in carried} == {
        **PACKAGES["sglang", "moe"],
        f"triton_2_9_0/{wrong}": {1: A | {"BLOCK_SIZE_K": 32}},
    }


def test_in_a_package_each_file_goes_where_it_is_read(monkeypatch, tuned):
    install(monkeypatch, PACKAGES)
    tuned |= {layer_of(f"{runtime}_{kind}"): STRETCHES for runtime, kind in SHIPPED if kind != "ssm"}
    before = files_below("site").keys()
    assert "SGLang's MoE files are left out" in export(folder="site/vllm")
    assert files_below("site").keys() == before
    assert "set " not in export(folder="site")
    for layer in tuned:
        assert choices(rows_in_use(layer, resolve_device("h100"))) == with_tuned(ROWS)


def test_packages_import_whole_and_are_written_again(monkeypatch):
    foreign = {MOE.replace(".json", ",backend=flydsl.json"): {1: {"tile_m": 16}}}
    install(monkeypatch, PACKAGES | {("vllm", "moe"): PACKAGES["vllm", "moe"] | foreign})
    before = files_below("site")
    assert "passed over 1 file(s)" in cli("import", "site", "--device", "h100").stderr
    assert "imported 1" not in cli("import", "site/sglang").output
    assert "No change" in cli("export", "--format", "vllm", "--device", "h100", "-o", "site").stderr
    assert files_below("site") == before
    install(monkeypatch, {})
    export()
    nested = {f"configs/{name}": rows for name, rows in PACKAGES["sglang", "moe"].items()}
    expected = dict.fromkeys([MOE, GEMM, SPACED_GEMM, SSM], ROWS) | nested
    assert {name: choices(rows_of(Path("out", name))) for name in files_below("out")} == {
        name: choices(rows) for name, rows in expected.items()
    }
    listed = cli("export", "--format", "json", "--task", "vllm:moe-file", "--device", "gpu:nvidia_l40s").stdout
    assert [winner["config"] for winner in json.loads(listed)["winners"]] == [B]
    assert "vllm:ssm-file" in cli("show").stdout


def test_tuned_sizes_lie_on_the_latest_import_and_that_on_the_shipped_file(monkeypatch, tuned):
    install(monkeypatch, {("vllm", "moe"): {MOE: ROWS}})
    for rows in ({1: A, 5: DEFAULT}, {1: DEFAULT, 30: A}):
        cli("import", save(MOE, json.dumps(rows)))
    tuned[layer_of("vllm_moe")] = STRETCHES
    export()
    assert choices(rows_of(Path("out", MOE))) == with_tuned(rows)[:30] + choices(ROWS)[30:]
    assert "No change" in export()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (GEMM, '{"1": {"BLOCK_SIZE_M": 16}, "2": null}', "bad row 2: it must be a dict"),
        (GEMM, '{"1": {"BLOCK_SIZE_M": 16}, "2": {}}', "bad row 2: it has no BLOCK_SIZE_M"),
        (SSM, '{"0": {"BLOCK_SIZE_M": 16}}', "bad row 0"),
        (SSM, '{"1": {"BLOCK_SIZE_M": 16}', "is not valid JSON"),
        (f"triton_3_1_0/{GEMM}", json.dumps(ROWS), "SGLang never asks for a file of that name"),
    ],
)
def test_a_bad_file_stops_its_folders_import(db, name, text, cause):
    assert cause in refused("import", save(f"in/{name}", text).parent)
    assert not db.exists()
