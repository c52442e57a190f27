"""Functions that are tuned whole, where they look their config up."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from aiter_checkouts import CONFIGS, OPS, made_up
from format_cases import save
from support import ROOT, cli, refused, start

PROGRAMS = ROOT / "tests/programs"
ONE_SIZE = [
    *("partial_sums", "behind_a_cache", "given", "adds_to_its_output"),
    *("warmed_up_on_zeros", "unrepeatable", "wrong_backward", "custom"),
]
pytestmark = pytest.mark.xdist_group("calls")


def outputs_of(*command, status=0):
    process = start(*command)
    output, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (status, False), errors
    return json.loads(output or "null"), errors


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The run's lines by function, and a folder with the store and a copy of the library."""
    folder = tmp_path_factory.mktemp("calls")
    shutil.copytree(PROGRAMS / "lookuplib", folder / "lookuplib")
    shutil.copy(PROGRAMS / "lookups.py", folder)
    options = [f"--function=lookuplib.ops:{name}" for name in ("drops_the_tail", *ONE_SIZE)]
    options += [f"--lookup=lookuplib.configs:{name}" for name in ("get_config", "plain_config")]
    options += ["--param", "BLOCK=64,128", "--param", "NUM_KSPLIT=1,2", "--timing", "hot", "--device", "cpu"]
    calls = ["drops_the_tail:16,64", *(f"{name}:16" for name in ONE_SIZE)]
    program = [sys.executable, folder / "lookups.py", *calls]
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):  # spinning threads would swamp the times
        result, _ = outputs_of("run", *options, "--db", folder / "store.sqlite", "--json", "--", *program)
    return {line["function"].partition(":")[2]: line for line in result["functions"]}, folder


def served(folder, *calls):
    options = "--db", folder / "store.sqlite", "--log", folder / "log"
    return outputs_of("exec", *options, "--", sys.executable, folder / "lookups.py", *calls)


@pytest.fixture(scope="module")
def configs(tuned):
    calls = ["drops_the_tail:15,16,17,40,64,65", "drops_the_tail/double:16", *(f"{name}:16,17" for name in ONE_SIZE)]
    found, errors = served(tuned[1], *calls, "bystander:16", "custom/compiled:16")
    assert errors == ""
    return found


def blocks(by_size):
    return {int(size): config["BLOCK"] for size, config in by_size.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_SIZE)
def test_the_fastest_right_config_is_served_at_the_one_size_that_was_checked(configs, name):
    assert blocks(configs[name]) == {16: 64, 17: 16}


@pytest.mark.slow
def test_sizes_between_those_seen_are_served_with_a_config_that_is_right_at_awkward_ones(tuned, configs):
    assert blocks(configs["drops_the_tail"]) == {15: 16, 16: 64, 17: 64, 40: 64, 64: 64, 65: 16}
    assert tuned[0]["drops_the_tail"]["wrong"] > 0
    assert configs["drops_the_tail"]["40"]["mode"] == "exact"


@pytest.mark.slow
def test_other_dtypes_and_other_callers_of_the_lookup_keep_the_librarys_config(configs):
    assert blocks(configs["drops_the_tail/double"]) == blocks(configs["bystander"]) == {16: 16}


@pytest.mark.slow
def test_a_custom_op_is_served_inside_a_compiled_graph(configs):
    assert blocks(configs["custom/compiled"]) == {16: 64}


@pytest.mark.slow
def test_a_parameter_that_changes_what_is_returned_is_held_and_a_refused_config_costs_no_trial(tuned, configs):
    line = tuned[0]["partial_sums"]
    assert (line["held"], line["trials"], configs["partial_sums"]["16"]["NUM_KSPLIT"]) == (["NUM_KSPLIT"], 2, 1)


@pytest.mark.slow
def test_json_gives_a_functions_configs_by_size(tuned):
    db = tuned[1] / "store.sqlite"
    exported = json.loads(
        cli("export", "--format", "json", "--function", "lookuplib.ops:drops_the_tail", "--db", db).stdout
    )
    assert [(row["low"], row["high"], row["config"]["BLOCK"]) for row in exported["ranges"]] == [
        (17, 32, 64),
        (33, 64, 64),
    ]
    assert [row["shape"]["m"] for row in exported["winners"]] == [16, 32, 64]
    assert "9 functions have winners; give --function" in refused("export", "--format", "json", "--db", db)


@pytest.mark.slow
def test_changed_code_has_no_winner(tuned):
    shutil.copytree(tuned[1], "edited")
    source = Path("edited/lookuplib/ops.py")
    source.write_text(source.read_text().replace("y[-1] = 0", "y[-2] = 0"))
    found, errors = served(Path("edited"), "drops_the_tail:16", "given:16")
    assert (blocks(found["drops_the_tail"]), blocks(found["given"])) == ({16: 16}, {16: 64})
    assert "The code of lookuplib.ops:drops_the_tail has changed" in errors
    miss, hit = map(json.loads, Path("edited/log").read_text().splitlines()[-2:])
    assert (miss["why"], miss["config"]["BLOCK"], hit["config"]["BLOCK"]) == ("its code has changed", 16, 64)
    assert miss["options"] == ["--function", "lookuplib.ops:drops_the_tail", "--lookup", "lookuplib.configs:get_config"]


LIBRARY = """
def lookup(): return None
def function(config=None): return lookup()
def unused(): ...
"""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--function lib", "'lib' must read MODULE:NAME"),
        ("--function __main__:f", "move it into a module"),
        ("--lookup lib:lookup", "--lookup needs --function"),
    ],
)
def test_a_name_that_cannot_be_right_is_refused_before_the_program_runs(options, message):
    assert message in refused("run", *options.split(), "--", "touch", "ran")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_each_name_that_gives_nothing_to_tune_is_explained():
    save(Path("lib.py"), LIBRARY)
    names = "--function lib:function --function lib:unused --function other:f --lookup lib:lookup --lookup lib:more"
    program = ["--", sys.executable, "-c", "import lib; lib.function()"]
    assert "there is no function lib:more" in refused("run", *names.split(), *program)
    message = refused("run", *names.split()[:-2], *program)
    assert "never called lib:unused" in message
    assert "never imported other" in message
    assert "lib:lookup returned None, and no dict" in message
    assert "--param names B, but the program has called no lookup" in refused("run", "--param", "B=1", "--", "true")


OP = """
import json, pathlib, time
from aiter.ops.triton.utils.gemm_config_utils import get_gemm_config
used = []
def _get_config(M, N, K):
    return get_gemm_config("GEMM-X", M, N, K)
def gemm(x, w, config=None, skip_reduce=False):
    if config is None:
        config, _ = _get_config(len(x), *w.shape)
    used.append(config["BLOCK_SIZE_N"])
    time.sleep(0.04 / config["BLOCK_SIZE_N"] + 0.002 / config["NUM_KSPLIT"])
    return (x @ w.T).expand(config["NUM_KSPLIT"], -1, -1) if skip_reduce else x @ w.T
"""
ATTENTION = """
import json, pathlib, time
def _get_config(is_large):
    with (pathlib.Path(__file__).parents[1] / "configs/gfx950-ATTENTION.json").open() as file:
        return dict(json.load(file)["fwd"]["large" if is_large else "small"])
def attend(q, starts):
    time.sleep(0.04 / _get_config(False)["BLOCK_SIZE_N"])
    return q.cumsum(0)[starts[1:] - 1]
"""
SERVER = """
import sys, torch
from aiter.ops.triton.attention.attend import attend
from aiter.ops.triton.gemm.callers import gemm, used
for m in map(int, sys.argv[1:]):
    gemm(torch.randn(m, 16), torch.randn(16, 16))
    gemm(torch.randn(m, 16), torch.randn(16, 16), skip_reduce=True)
for sequences in (1, 2):
    attend(torch.randn(8 * sequences, 4), torch.arange(sequences + 1) * 8)
gemm(torch.randn(4, 16), torch.randn(16, 16), {"BLOCK_SIZE_N": 32, "NUM_KSPLIT": 1})
print(used)
"""


@pytest.mark.slow
def test_aiter_is_found_with_no_option_and_its_rows_get_only_what_suits_all_their_callers():
    row, tile = {"BLOCK_SIZE_N": 16, "NUM_KSPLIT": 1}, {"BLOCK_SIZE_N": 16}
    files = {"gemm/gfx950-GEMM-X.json": {"any": row}, "gfx950-ATTENTION.json": {"fwd": {"large": tile, "small": tile}}}
    checkout = made_up(".", True, files, OP)
    lookup = checkout / OPS / "utils/gemm_config_utils.py"
    source = lookup.read_text().replace("def get_gemm_config(name,", "def get_gemm_config(config_name,")
    save(
        lookup,
        source.replace("    rows = rows_of(name,", "    rows = rows_of(config_name,")
        + "from ._triton import arch_info",
    )
    save(checkout / OPS / "utils/_triton/arch_info.py", "def get_arch(): return 'gfx950'")
    save(checkout / OPS / "attention/attend.py", ATTENTION)
    save(checkout / "aiter/__init__.py", "")
    save(Path("server.py"), SERVER)
    options = [
        "--timing",
        "hot",
        "--device",
        "cpu",
        "--param",
        "BLOCK_SIZE_N=64",
        "--param",
        "NUM_KSPLIT=1,2",
        "--json",
    ]
    _, errors = outputs_of("run", *options, "--", sys.executable, "server.py", 16)
    assert "gives aiter.ops.triton.gemm.callers:gemm a config of its own, so those calls are left alone" in errors
    used, _ = outputs_of("exec", "--", sys.executable, "server.py", 8, 9, 17)
    assert used == [16, 16, 64, 64, 16, 16, 32]

    cli("export", "--format", "aiter", "--device", "cpu", "-o", checkout)
    rows = json.loads((checkout / CONFIGS / "gemm/gfx950-GEMM-X-N=16-K=16.json").read_text())
    assert rows == {"M_LEQ_8": row, "M_LEQ_16": row | {"BLOCK_SIZE_N": 64}, "any": row}  # with no split
    attention = json.loads((checkout / CONFIGS / "gfx950-ATTENTION.json").read_text())
    assert attention == {"fwd": {"large": tile, "small": {"BLOCK_SIZE_N": 64}}}

    save(checkout / OPS / "__init__.py", "")
    save(checkout / OPS / "gemm/callers.py", OP.replace("w.T", "w"))
    assert (
        "gemm was tuned with other code" in cli("export", "--format", "aiter", "--device", "cpu", "-o", checkout).stderr
    )


ON_A_GPU = """
import torch
from lookuplib import gemm
x, w = torch.randn(16, 16384, device="cuda").half(), torch.randn(16384, 64, device="cuda").half()
sums = {16384: gemm.product(x, w, torch.tensor([7, 9], device="cuda"))}
sums[8192] = gemm.needs_the_device(x[:, :8192].contiguous(), w[:8192])
print(max(float((y - x[:, :k].float() @ w[:k].float()).norm() / y.float().norm()) for k, y in sums.items()))
"""


@pytest.mark.gpu
def test_compiling_is_parallel_through_a_custom_op_and_the_run_says_where_it_is_not(monkeypatch):
    shutil.copytree(PROGRAMS / "lookuplib", "lookuplib")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("cache").resolve()))
    names = [f"--function=lookuplib.gemm:{name}" for name in ("product", "needs_the_device")]
    program = ["--", sys.executable, "-c", ON_A_GPU]
    result, errors = outputs_of("run", *names, "--lookup=lookuplib.gemm:get_config", "--trials", 10, "--json", *program)
    (warning,) = [line for line in errors.splitlines() if "one at a time" in line]
    assert "lookuplib.gemm:needs_the_device" in warning
    (product,) = [line for line in result["functions"] if line["function"].endswith(":product")]
    assert product["buckets"][0]["winner"]["config"]["SPLITS"] > 1
    assert outputs_of("exec", *program)[0] < 1e-3
