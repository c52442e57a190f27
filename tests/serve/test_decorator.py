import copy
import pickle
import warnings
from pathlib import Path

import pytest
import torch
import triton
from support import ROOT, cli, python
from triton_support import block_for, write_module  # noqa: F401

import autotune
from autotune import InputError, get_best_config, tune
from autotune.core.devices import CPU
from autotune.db.store import Store
from autotune.lookup import UnusableConfigWarning
from autotune.records import Status, Trial, Winner
from autotune.tuning.jobs import make_job

pytestmark = pytest.mark.filterwarnings("ignore:.*there is no store")

OURS = 'autotune(sizes(16, 32, 64), ["n"])'
TASK = "task = kernel.task(launch, make_inputs, reference)"


@pytest.fixture
def write(write_module):  # noqa: F811
    return lambda *args, after=TASK, **kwargs: write_module(*args, after=after, **kwargs)


def put(task, n, block, status=Status.OK, db=None):
    """A result as `tune` would store it, with no timing to go wrong."""
    job = make_job(task, task.shape(n), CPU, task.variants, "cold")
    config = next(row for row in job.spaces["triton"].configs(job.shape) if row["B"] == block)
    call, series = task.variants[0].bind(job.shape, "cpu", config), job.series["triton"]
    call(*task.make_inputs(job.shape, "cpu", 0))
    with Store(db).writing() as writer:
        writer.put_trial(series, Trial("triton", config, status, 1.0))
        if status == Status.OK:
            writer.put_winner(Winner(series, config, 1.0, 0.1, 1.0, ran=call.what_ran()))
    autotune.reload()


def messages_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = action()
    return result, [str(each.message) for each in caught if each.category is UnusableConfigWarning]


@pytest.mark.slow
def test_the_example_is_tuned_and_a_config_that_adds_into_an_uncleared_output_never_wins(write):
    source = (ROOT / "examples/split_k.py").read_text().replace("(1, 4, 16, 32)", "(1, 2)").replace("(32, 64)", "(32,)")
    Path("kernel.py").write_text(source.replace("=clear_output", "=clear_output if splits > 1 else None"))
    result = tune("kernel.py", (32, 32, 64, "float16"), timing="hot", device="cpu").shapes[0]
    assert (sorted(trial.status for trial in result.trials), result.winner.config["SPLIT_K"]) == (
        ["ok", "wrong_result"],
        2,
    )


def test_with_no_gpu_no_config_is_blamed(write, monkeypatch):
    task = write(OURS).task
    monkeypatch.delenv("TRITON_INTERPRET")
    assert task.variants[0].why_unavailable(CPU) == "needs a GPU, or TRITON_INTERPRET=1"


@pytest.mark.slow
def test_configs_that_differ_only_in_a_type_or_a_hook_are_each_tried(write):
    before = """
    Mode = enum.IntEnum("Mode", "A")
    def spoil(arguments):
        arguments["src"].add_(1)
    CONFIGS = [Config({"B": 64, "V": v}) for v in (1, 1.0, True, Mode.A)]
    CONFIGS.append(Config({"B": 64, "V": 1.0}, pre_hook=spoil))
    def is_wrong(arguments):
        return type(arguments["V"]) is not Mode
    def tuner(fn):
        return autotune(CONFIGS, ["n"])(triton.heuristics({"WRONG": is_wrong})(fn))
    """
    module = write("tuner", before=before, parameters=", V: tl.constexpr, WRONG: tl.constexpr", body="at += WRONG")
    result = tune(module.task, 64, timing="hot").shapes[0]
    assert sorted(trial.status == "ok" for trial in result.trials) == [False] * 4 + [True]
    assert (block_for(module, 64), module.kernel.best_config.kwargs["V"]) == (64, module.Mode.A)
    assert module.kernel.best_config is module.CONFIGS[3]


def test_winners_are_served_by_key_and_dtype(write):
    module = write(OURS)
    assert block_for(module, 100) == 16
    put(module.task, 100, 64)
    put(module.task, 1000, 32)
    assert [block_for(module, n) for n in (100, 120, 1000)] == [64, 16, 32]
    assert block_for(module, 100, dtype=torch.float16) == 16
    assert get_best_config("kernel", 100, device="cpu")["B"] == 64


def test_a_winner_is_lent_only_between_awkward_sizes_that_it_has_passed(write):
    module = write(OURS)
    for n in (64, 101, 301, 1024):
        put(module.task, n, 64)
    assert [block_for(module, n) for n in (80, 200, 500)] == [16, 64, 16]
    assert block_for(module, 200, dtype=torch.float16) == 16


@pytest.mark.parametrize("edit", [{"body": "at += 0"}, {"after": TASK.replace("reference", "reference, tolerance=0")}])
def test_an_edited_kernel_or_check_has_no_winner_until_it_passes_again(write, edit):
    put(write(OURS).task, 100, 64)
    edited = write(OURS, **edit)
    blocks, (message,) = messages_of(lambda: [block_for(edited, n) for n in (100, 101)])
    assert (blocks, "autotune recheck --task" in message) == ([16, 16], True)
    put(edited.task, 100, 32)
    assert messages_of(lambda: [block_for(edited, n) for n in (100, 101)]) == ([32, 16], [])


def test_editing_the_list(write):
    put(write(OURS).task, 100, 64)
    longer = write('autotune([Config({"B": 8}, maxnreg=64), *sizes(16, 32, 64)], ["n"])')
    assert messages_of(lambda: block_for(longer, 100)) == (64, [])
    assert get_best_config(longer.task, 100, device="cpu")["B"] == 64
    with pytest.warns(UnusableConfigWarning, match="not among its configs"):
        assert block_for(write(OURS.replace(", 64", "")), 100) == 16


def test_neither_a_changed_kernels_winner_nor_a_namesakes_is_used(write):
    put(write(OURS).task, 100, 64)
    with pytest.warns(UnusableConfigWarning, match="code of kernel has changed"):
        assert block_for(write(OURS, body="at += 0", after=""), 100) == 16
    namesake = write(OURS, "namesake", body="at -= 0")
    assert block_for(namesake, 100) == 16
    put(namesake.task, 100, 32)
    assert messages_of(lambda: [block_for(module, 100) for module in (write(OURS), namesake)]) == ([64, 32], [])


def test_an_argument_left_at_its_default_has_the_key_of_that_value(write):
    module = write('autotune(sizes(16, 64), ["n", "F"])', parameters=", F: tl.constexpr = False", after="")
    put(module.kernel.task(module.launch, module.make_inputs, module.reference, ["n"]), 100, 64)
    assert [block_for(module, 100, **more) for more in ({}, {"F": False}, {"F": True})] == [64, 64, 16]


def test_what_does_not_fit_or_is_known_to_be_wrong_is_never_launched(write):
    module = write('autotune(sizes(64, 32, 16, 8), ["n"])', body='tl.static_assert(n % B == 0, "the tile divides n")')
    put(module.task, 128, 32)
    assert [block_for(module, n) for n in (96, 48, 24)] == [32, 16, 8]
    with pytest.raises(triton.TritonError, match="the tile divides n"):
        block_for(module, 7)
    put(module.task, 96, 32, Status.WRONG_RESULT)
    assert [block_for(module, n) for n in (96, 128, 256)] == [16, 32, 64]
    put(module.task, 8, 8, Status.WRONG_RESULT)
    with pytest.raises(triton.TritonError):
        block_for(module, 8)


def test_a_winner_that_is_wrong_for_another_shape_with_its_key_is_not_served(write):
    module = write(OURS, after='task = kernel.task(launch, make_inputs, reference, ["n", "stride"])')
    put(module.task, (100, 1), 64)
    put(module.task, (100, 2), 64, Status.WRONG_RESULT)
    put(module.task, (100, 2), 32)
    assert block_for(module, 100) == 32
    for block in (16, 32):
        put(module.task, (100, 3), block, Status.WRONG_RESULT)
    with pytest.raises(LookupError, match="every config of kernel has failed"):
        block_for(module, 100)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('return [c for c in configs if c.kwargs["B"] <= named["n"]]', [64, 16]),
        ('return [Config({"B": min(c.kwargs["B"], named["n"] // 2)}) for c in configs]', [32, 8]),
        ('return [c.kwargs.update(B=min(c.kwargs["B"], named["n"] // 2)) or c for c in configs]', [32, 8]),
    ],
    ids=["dropping", "rewriting", "in place"],
)
def test_pruners(write, body, expected):
    decorator = 'autotune(sizes(16, 64), ["n"], {"early_config_prune": prune})'
    module = write(decorator, before=f"def prune(configs, named, **_): {body}")
    put(module.task, 64, 64)
    assert [block_for(module, n) for n in (64, 16)] == expected


def test_configs_from_a_space(write):
    space = 'Space({"B": [8, 16, 32, 64], "num_warps": [2]}, lambda c, s: s["n"] % c["B"] == 0, default={"B": 16})'
    module = write(f'autotune({space}, ["n"])')
    assert [block_for(module, n) for n in (128, 24)] == [16, 8]
    put(module.task, 128, 64)
    assert [block_for(module, n) for n in (128, 192, 96)] == [64, 64, 16]
    assert module.kernel.best_config.num_warps == 2


def test_a_library_ships_its_winners_and_imports_are_read(write, db):
    put(write(OURS).task, 100, 64, db=Path("library.sqlite"))
    module = write(OURS.replace('["n"]', '["n"], db="library.sqlite"'))
    assert block_for(module, 100) == 64
    put(module.task, 100, 32, db=Path("other.sqlite"))
    cli("export", "--task", "doubling.py", "--device", "cpu", "--db", "other.sqlite", "--format", "json", "-ot.json")
    cli("import", "t.json")
    autotune.reload()
    assert block_for(module, 100) == 32


@pytest.mark.parametrize("contents", [None, "not a database" * 100])
def test_a_missing_or_damaged_store_warns_once(write, db, contents):
    module = write(OURS)
    if contents:
        db.write_text(contents)
    blocks, (message,) = messages_of(lambda: [block_for(module, n) for n in (100, 101)])
    assert (blocks, str(db) in message) == ([16, 16], True)
    autotune.reload()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnusableConfigWarning)
        assert block_for(module, 100) == 16


def test_winners_of_format_0002_are_served(write, db):
    """The dump was made by tuning this module's kernel with the release that wrote that format."""
    cli("db", "merge", ROOT / "tests/formats/0002_decorator.jsonl")
    before = 'CONFIGS = [Config({"B": b, "T": tl.float32}, pre_hook=lambda arguments: None) for b in (16, 64)]'
    parameters = ", T: tl.constexpr, F: tl.constexpr = 3"
    after = 'task = kernel.task(launch, make_inputs, reference, ["n"])'
    module = write('autotune(CONFIGS, ["n", "F"])', before=before, parameters=parameters, after=after)
    launches = ((512, {}), (512, {"F": 3}), (600, {}), (512, {"dtype": torch.float16}))
    blocks, messages = messages_of(lambda: [block_for(module, n, **more) for n, more in launches])
    assert (blocks, [message for message in messages if "torch or Triton" not in message]) == ([64, 64, 16, 16], [])
    assert get_best_config(module.task, 512, device="cpu")["B"] == 64


def test_it_is_an_autotuner(write):
    module = write('autotune(sizes(16, 64), ["n"], None, ["dst"], restore_value=["src"], do_bench=bench)')
    kernel, x = module.kernel, torch.ones(8)
    assert isinstance(kernel, triton.runtime.Autotuner)
    assert (kernel.base_fn.__name__, kernel.reset_to_zero, kernel.restore_value) == ("kernel", ["dst"], ["src"])
    assert len(kernel.warmup(x, y := torch.zeros(8), 8, grid=(1,))) == 2
    kernel.cache[9, "torch.float32", "torch.float32"] = kernel.configs[1]
    assert (y.any(), block_for(module, 8), block_for(module, 9), module.benchmarks) == (False, 16, 64, [])
    assert kernel.cache[8, "torch.float32", "torch.float32"] is kernel.configs[0]
    assert pickle.loads(pickle.dumps(kernel)) is kernel is not copy.copy(kernel)
    for options, message in (
        ({"restore_value": ["out"]}, "restore_value names 'out'"),
        ({"reset_to_zeros": []}, "did you mean 'reset_to_zero'"),
        ({"prune_configs_by": {"early_prune": None}}, "did you mean 'early_config_prune'"),
    ):
        with pytest.raises(InputError, match=message):
            autotune.autotune([], [], **options)(kernel.fn)


@pytest.mark.parametrize("configs", ["sizes(16, 64)", 'Space({"B": [16, 64, 128]}, lambda c, s: c["B"] <= s["n"])'])
def test_torch_compile_traces_it_as_one_graph(write, monkeypatch, configs):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # Dynamo knows Triton only beside a GPU
    module, graphs = write(f'autotune({configs}, ["n"])'), []
    torch.library.wrap_triton(module.kernel)
    torch.compile(module.launch, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda x: (x,)))(
        torch.ones(64)
    )
    assert ["grid = [(4, 1, 1), (1, 1, 1)]" in graph.code for graph in graphs] == [True]


@pytest.mark.gpu
def test_split_k_on_a_gpu():
    program = f"""
import sys, torch, autotune
sys.path.append("{ROOT}/examples")
from split_k import make_inputs, matmul, reference, split_k_kernel, task
result = autotune.tune(task, (32, 32, 32768, "float16")).shapes[0]
assert ([trial.status for trial in result.trials], result.winner.config["SPLIT_K"] > 1) == (["ok"] * 8, True)
for dtype, splits in (("float16", result.winner.config["SPLIT_K"]), ("bfloat16", 1)):
    inputs = make_inputs(dict(M=32, N=32, K=32768, dtype=dtype), torch.device("cuda"), 0)
    torch.testing.assert_close(matmul(*inputs), reference(*inputs), rtol=1e-2, atol=1e-1)
    assert split_k_kernel.best_config.kwargs["SPLIT_K"] == splits
"""
    python("-c", program)


@pytest.mark.gpu
def test_inductor_runs_it_on_a_gpu(write, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    module, x = write(OURS), torch.randn(1000, device="cuda")
    assert torch.equal(torch.compile(module.launch, fullgraph=True)(x), x * 2)
    assert torch.equal(module.launch(x), x * 2)
