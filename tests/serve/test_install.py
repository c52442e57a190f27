"""A kernel's identity, and serving captured winners to programs that have never heard of us."""

import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import triton
from support import ROOT
from triton_support import block_for, stand_in_for, write_module  # noqa: F401

import autotune
from autotune.db import task_results
from autotune.db.store import Store
from autotune.launches import hook
from autotune.records import Series, Trial, Winner, encode_config
from autotune.serve.evidence import LaunchEvidence, config_digest, sizes_digest
from autotune.serve.install import install
from autotune.serve.startup import environment_calling
from autotune.tasks.library import toolchain_now
from autotune.tasks.triton_kernel import encode, identify

TRITONS = 'triton.autotune(sizes(16, 32, 64), ["n"], do_bench=bench)'


@pytest.fixture
def write(write_module, monkeypatch):  # noqa: F811
    monkeypatch.setattr(hook, "_listeners", [])
    return write_module


def put(launched, n, config, *, widened=False, listed=(), status="ok", timing="cold", **more):
    """As a capture stores it."""
    kernel, x = identify(launched), torch.ones(n)
    key, code = kernel.key((x, x, n), more), kernel.fingerprint.digest
    series = Series(kernel.name, key, "cpu", timing, "triton", source=code, toolchain=toolchain_now())
    config = config if isinstance(config, dict) else encode(config)
    with Store().writing() as writer:
        writer.put_trial(series, Trial("triton", config, status, 1.0))
        if status == "ok":
            checked = [sizes_digest(kernel.kernel.arguments((x, x, n), more))] * widened
            evidence = LaunchEvidence([config_digest(encode(each)) for each in listed], checked, by_launch=widened)
            writer.put_winner(Winner(series, config, 1.0, 0.1, 1.0, evidence=evidence.as_stored()))
    autotune.reload()


def test_any_constant_and_any_hook_is_stored_and_read_back(write):
    before = """
    Mode = enum.IntEnum("Mode", "A B")
    def zeroing(name):
        return lambda arguments: arguments[name].zero_()
    VALUES = [1, 1.0, True, "1", None, Mode.A, Mode.B, tl.float16, (1, Mode.A), float("inf"), [1], tl.constexpr(1)]
    CONFIGS = [Config({"V": v}) for v in VALUES] + [Config({"V": 1}, pre_hook=zeroing(n)) for n in ("src", "dst")]
    """
    texts = []
    for module in (write('triton.autotune(CONFIGS, ["n"])', before=before) for _ in range(2)):
        kernel = identify(module.kernel)
        texts.append([encode_config(encode(config)) for config in module.CONFIGS])
        for config, text in zip(module.CONFIGS, texts[0], strict=True):
            stored = autotune.records.decode_config(text)
            assert kernel.decode(stored) is config
            wider = kernel.decode(stored | {"num_warps": 8, "waves_per_eu": 2, "maxnreg": None})
            assert (wider.num_warps, wider.kwargs["waves_per_eu"], wider.pre_hook) == (8, 2, config.pre_hook)
            assert repr(wider.kwargs["V"]) == repr(config.kwargs["V"])
    assert len(set(texts[0])) == len(texts[0])
    assert kernel.decode({"V": "<Mode.C>"}) is None


def test_a_key_does_not_depend_on_how_arguments_are_passed(write):
    kernel = identify(write('triton.autotune(sizes(16), ["n", "F"])', parameters=", F: tl.constexpr = False").kernel)
    x, half = torch.ones(1), torch.ones(1).half()
    key = kernel.key((x, half, 0), {})
    assert dict(key) == {"n": 0, "F": False, "dtypes": "src.float32+dst.float16"}
    assert kernel.key((), {"F": False, "n": 0, "dst": half, "src": x, "grid": (1,)}).key == key.key
    assert kernel.key((x, half, 0), {"F": 0}) != key != kernel.key((half, x, 0), {})


def test_winners_are_served_and_misses_are_tuned_as_ever(write):
    module = write(TRITONS)
    put(module.kernel, 100, module.kernel.configs[2])
    put(module.kernel, 200, triton.Config({"B": 32}, num_warps=8, maxnreg=64))
    install()
    assert (block_for(module, 100), block_for(module, 200), module.benchmarks) == (64, 32, [])
    assert (module.kernel.best_config.num_warps, module.kernel.best_config.maxnreg) == (8, 64)
    assert module.kernel.cache[100, "torch.float32", "torch.float32"] is module.kernel.configs[2]
    assert (block_for(module, 101), block_for(module, 100, dtype=torch.float16), len(module.benchmarks)) == (16, 16, 6)

    assert block_for(write(TRITONS.replace("16,", "16, 128,")), 100) == 64
    assert block_for(write(TRITONS.replace(", 64", "")), 100) == 16  # the winner was taken off the list
    assert block_for(write(TRITONS, body="at += 0"), 100) == 16
    assert block_for(write(TRITONS, "namesake"), 100) == 16


def test_kernels_made_of_one_function_have_their_own_winners(write):
    after = """
    def tuner(*blocks):
        return triton.autotune(sizes(*blocks), ["n"], do_bench=bench)(kernel.fn)
    """
    module = write(TRITONS, after=after)
    put(module.tuner(16, 32), 100, triton.Config({"B": 32}))
    put(module.tuner(16, 32, 128), 100, triton.Config({"B": 128}))
    install()
    lists = [(16, 32), (16, 32, 128), (8, 128), (8, 16)]
    assert [block_for(module, 100, module.tuner(*blocks)) for blocks in lists] == [32, 128, 128, 8]


def test_a_subclass_with_a_run_and_a_pruner_of_its_own(write):
    before = """
    class Own(triton.runtime.Autotuner):
        def prune_configs(self, kwargs):
            return [config for config in super().prune_configs(kwargs) if config.kwargs["B"] <= self.nargs["n"]]

        def run(self, *args, **kwargs):
            self.nargs = dict(zip(self.arg_names, args))
            timings = {each: self._bench(*args, config=each, **kwargs) for each in self.prune_configs(kwargs)}
            self.best_config = min(timings, key=timings.get)
            return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())

    def own(fn):
        return Own(fn, fn.arg_names, sizes(16, 32, 64), ["n"], None, None, do_bench=bench)
    """
    install()
    module = write("own", before=before)
    put(module.kernel, 100, triton.Config({"B": 64}))
    put(module.kernel, 40, triton.Config({"B": 64}, num_warps=8))
    assert (block_for(module, 100), len(module.benchmarks), block_for(module, 40)) == (64, 0, 16)


def test_a_winner_that_is_wrong_pruned_or_too_big_is_not_served(write):
    before = """
    def fits(arguments):
        if arguments["B"] == 512:
            raise triton.OutOfResources(2, 1, "shared memory")

    def tuner(fn):
        prune = {"early_config_prune": lambda configs, named, **_: [c for c in configs if c.kwargs["B"] < named["n"]]}
        fn = triton.heuristics({"FITS": fits})(fn)
        return triton.autotune(sizes(16, 32, 64, 512), ["n"], prune, do_bench=bench)(fn)
    """
    module = write("tuner", before=before, parameters=", FITS: tl.constexpr")
    for n, block in ((100, 64), (50, 64), (600, 512), (200, 128), (120, 128)):
        put(module.kernel, n, triton.Config({"B": block}), widened=block == 128)
    put(module.kernel, 100, triton.Config({"B": 64}), status="wrong_result", timing="hot")
    install()
    assert [block_for(module, n) for n in (100, 50, 600, 200, 120)] == [16, 16, 16, 128, 16]


def test_the_first_launch_resets_what_it_would_have_without_us(write):
    body = "tl.atomic_add(dst + at, tl.load(src + at, mask=at < n) * 2, mask=at < n); return"
    module = write(TRITONS.replace("do_bench", 'reset_to_zero=["dst"], do_bench'), body=body)
    put(module.kernel, 100, triton.Config({"B": 64}))
    install()
    assert block_for(module, 100) == 64


def test_an_only_config_gets_better_launch_options(write):
    module = write('triton.autotune(sizes(16), ["n"])')
    put(module.kernel, 100, triton.Config({"B": 16}, num_warps=2))
    install()
    for n, warps in ((100, 2), (101, 4), (100, 2)):
        assert (block_for(module, n), module.kernel.best_config.num_warps) == (16, warps)


def test_a_plain_launch_gets_other_tiles_only_if_its_grid_follows_them(write):
    module, x, seen = write("(lambda fn: fn)"), torch.ones(100), []
    put(module.kernel, 100, {"B": 64, "num_warps": 2}, widened=True, B=16)
    untuned = write("(lambda fn: fn)", "other")
    install()
    for kernel in (module.kernel, write("(lambda fn: fn)").kernel):
        for n, args, kwargs in ((100, (), {"B": 16}), (100, (16,), {}), (99, (16,), {}), (100, (32,), {})):
            y = torch.zeros(100)
            kernel[lambda meta, n=n: seen.append(meta["B"]) or (triton.cdiv(n, meta["B"]),)](x, y, n, *args, **kwargs)
            assert y.sum() == 2 * n
    assert seen == [64, 64, 16, 32] * 2

    def run(kernel):  # as FlagGems' libentry does, which keeps the grid for later launches
        kernel.run(x, y, 100, 16, grid=lambda meta: seen.append(meta["B"]) or (1,), warmup=False)

    run(write("(lambda fn: fn)").kernel)
    assert seen[-1] == 16
    kernel[(1,)](x, y := torch.zeros(100), 100, 16)
    assert (y.sum(), "run" in vars(untuned.kernel)) == (32, False)


def test_a_plain_winner_reaches_no_launch_of_another_type_shape_or_form(write, monkeypatch):
    monkeypatch.setattr(task_results, "_MOST_LISTED", 1)  # as in a large store, where each key is looked up
    module, x, seen = write("(lambda fn: fn)", parameters=", F: tl.constexpr = 1"), torch.ones(100), []
    put(module.kernel, 100, {"B": 64}, widened=True, B=16, F=1)
    install()
    launch = module.kernel[lambda meta: seen.append(meta["B"]) or (1,)]
    for _ in range(2):
        launch(x, x.clone(), 100, B=16, F=1)
        launch(x, x.clone(), 100, 16)
        launch(F=1, n=100, dst=x.clone(), src=x, B=16)
        launch(x, x.clone(), 100, B=16, F=True)
        launch(x, x.clone(), 100, B=16, F=1.0)
        launch(x, x.half(), 100, B=16, F=1)
        launch(x, torch.ones(200), 100, B=16, F=1)
        launch(x, x.clone(), 100, B=16, F=1, num_warps=2)
    assert seen == [64, 64, 64, 16, 16, 16, 16, 16] * 2
    with pytest.raises(TypeError, match="'n'"):
        launch(x, x, B=16)


def test_a_plain_winner_overrules_an_option_with_the_compilers_default(write, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    launches, module = stand_in_for("mi355x", monkeypatch), write("(lambda fn: fn)")
    put(module.kernel, 100, {"B": 16, "num_warps": 4, "num_stages": 3, "num_ctas": 1}, B=16, num_warps=8)
    install()
    module.launch(torch.ones(100), B=16, num_warps=8)
    assert [(metadata.num_warps, metadata.num_stages) for metadata, *_ in launches] == [(4, 3)]


def test_a_compiled_kernel_is_served_with_no_benchmark(write, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    launches = stand_in_for("mi355x", monkeypatch)
    module = write(TRITONS.replace("do_bench", "cache_results=True, do_bench"))
    put(module.kernel, 100, triton.Config({"B": 64, "waves_per_eu": 2}))
    install()
    module.launch(torch.ones(100))
    assert [(metadata.waves_per_eu, grid, rest[-1]) for metadata, grid, *rest in launches] == [(2, 2, 64)]


def test_a_damaged_store_warns_once_and_stops_nothing(write, db):
    db.write_text("not a database" * 100)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        install()
        module = write(TRITONS)
        assert (block_for(module, 100), block_for(module, 101)) == (16, 16)
    assert ["not an autotune store" in str(each.message) for each in caught] == [True]


def start(*command):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "autotune", "exec", *command], env=environment, text=True, **pipes)


@pytest.mark.slow
def test_exec_serves_a_script_in_a_child_process(write, db):
    after = """
    if __name__ == "__main__":
        launch(torch.ones(100))
        print(kernel.best_config.kwargs["B"], len(benchmarks))
    """
    put(write(TRITONS, after=after).kernel, 100, triton.Config({"B": 64}))
    db.rename("moved.sqlite")
    program = start("--db", "moved.sqlite", "--", "sh", "-c", f"cd / && {sys.executable} {Path.cwd()}/doubling.py")
    assert program.communicate() == ("64 0\n", "")


def test_exec_passes_status_streams_and_signals_through():
    echo, waiting = start("sh", "-c", "cat; yes | head -1 >&2; exit 7"), start("--", "sh", "-c", "echo; read line")
    missing = start("--", "no-such-program", "--help")
    assert (echo.communicate("typed"), echo.returncode) == (("typed", "y\n"), 7)
    waiting.stdout.readline()
    waiting.terminate()
    assert waiting.wait() == -signal.SIGTERM
    assert ("can't run 'no-such-program'" in missing.communicate()[1], missing.returncode) == (True, 127)


def test_a_python_with_only_triton_and_a_sitecustomize_of_its_own():
    site = Path("site")
    (site / "triton").mkdir(parents=True)
    (site / "triton/__init__.py").write_text("print('triton')")
    (site / "sitecustomize.py").write_text("print('theirs')")
    (site / "ours.py").write_text("def call():\n    import autotune.serve.install\n    print('called')")
    program = "import importlib.util as u, sys; u.find_spec('triton'); print('autotune' in sys.modules); import triton"
    environment = environment_calling("ours:call", {"PYTHONPATH": str(site)})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    result = subprocess.run(["bare/bin/python", "-c", program], env=environment, capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["theirs", "False", "triton", "called"], "")


@pytest.mark.slow
@pytest.mark.parametrize("own", ["autotune.py", "autotune/errors.py", None])
def test_exec_leaves_the_name_autotune_to_the_program(own):
    module = (own or "autotune.py").removesuffix(".py").replace("/", ".")
    if own:
        (path := Path("tools", own)).parent.mkdir(parents=True)
        path.write_text("mine = 1")
        path.with_name("__init__.py").touch()
    program = f"import sys, triton; sys.path.insert(0, 'tools'); import {module} as m; print('mine' in dir(m))"
    also = "" if own else "; print(m.install is sys.modules['autotune.serve.install'].install)"
    assert start("--", sys.executable, "-c", program + also).communicate()[0].split() == (
        ["True"] if own else ["False", "True"]
    )


def test_triton_never_tunes_a_config_that_is_known_to_be_wrong(write):
    module = write(TRITONS)
    put(module.kernel, 100, triton.Config({"B": 16}), status="wrong_result")
    install()
    assert [block_for(module, n) for n in (100, 101)] == [32, 16]


def test_launch_options_from_beyond_the_list_do_not_override_one_that_was_cut_down(write):
    module = write(TRITONS)
    for n in (100, 101):
        put(module.kernel, n, triton.Config({"B": 32}, num_warps=8), listed=module.kernel.configs)
    install()
    assert block_for(module, 100) == 32
    module.kernel.configs = module.kernel.configs[:2]
    assert block_for(module, 101) == 16
