"""`export --into` a library."""

import importlib.util
import linecache
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from support import cli, refused
from triton_support import block_for, stand_in_for

from autotune.db.store import Store
from autotune.errors import Cause
from autotune.formats.shortlists import smallest_cover
from autotune.launches import hook
from autotune.launches.kernel import Kernel
from autotune.launches.launch import Launch
from autotune.records import Series, Status, Trial, Winner
from autotune.serve.evidence import LaunchEvidence, config_digest
from autotune.serve.kernel_choice import LaunchDemand
from autotune.tasks.definitions import definitions_reached
from autotune.tasks.triton_kernel import encode, identify

LIBRARY = '''\
"""A library."""
import torch, triton, triton.language as tl
from triton import autotune as tuned

timed, hooked = [], []
CONFIGS = [triton.Config({{"B": b{values}}}, num_warps=w{options}) for b in (16, 32, 64) for w in (2, 4)]
MORE = dict(do_bench=lambda call, quantiles: timed.append(call()) or [len(timed)] * 3, {more})


# It doubles.
{decorator}
@triton.jit
def kernel(src, dst, n, B: tl.constexpr{parameters}):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(dst + at, tl.load(src + at, mask=at < n) * 2, mask=at < n)

{after}
def launch(x, kernel=kernel, **more):
    y = torch.ones_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["B"]),)](x, y, len(x), **more)
    return y
'''
PARTS = dict.fromkeys(("values", "options", "more", "parameters", "after"), "")
PARTS["decorator"] = '@triton.autotune(CONFIGS, ["n"], **MORE)'
PATH = Path("lib.py")
WRONG = Trial("triton", {}, Status.WRONG_RESULT)


@pytest.fixture(autouse=True)
def _interpreter(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("lib", None)


def load(path=PATH):
    linecache.cache.pop(str(path.absolute()), None)
    spec = importlib.util.spec_from_file_location("lib", path.absolute())
    spec.loader.exec_module(sys.modules.setdefault("lib", importlib.util.module_from_spec(spec)))
    return sys.modules["lib"]


def write(**parts):
    PATH.write_text(LIBRARY.format(**PARTS | parts))
    return load()


def put(tuner, n, times, device="cpu", timing="cold", raced=None, toolchain=""):
    """As a run stores a key. `times` are by B and warps, and the first is the winner's."""
    identity, function, x = identify(tuner), Kernel.of(tuner).function, torch.ones(n)
    key, file = identity.key((x, x, n), {}), function.__code__.co_filename
    series = Series(
        identity.name, key, device, timing, "triton", source=identity.fingerprint.digest, toolchain=toolchain
    )
    listed = list(map(encode, tuner.configs))

    def trial(which, outcome):
        config = listed[0] | dict(zip(("B", "num_warps"), which, strict=True))
        if isinstance(outcome, Trial):
            return Trial("triton", config, outcome.status, cause=outcome.cause)
        return Trial("triton", config, Status.OK, outcome)

    trials = [trial(*each) for each in times.items()]
    best_listed = next(each.config for each in trials if each.config["B"] <= 64)
    evidence = LaunchEvidence(
        listed=sorted(map(config_digest, listed)),
        best_listed=best_listed if best_listed != trials[0].config else None,
        file=file,
        definitions=definitions_reached(file, [function]),
    )
    with Store().writing() as writer:
        for each in trials:
            writer.put_trial(series, each)
        writer.add_finalists(series, [trial(*each) for each in (raced or {}).items()])
        writer.put_winner(Winner(series, trials[0].config, trials[0].time_us, evidence=evidence.as_stored()))


def export(*options, into=PATH, device="cpu"):
    return cli("export", "--into", into, "--device", device, *options).stdout


def offered(tuner, n=100):
    """The B and warps of what Triton would time at a launch."""
    tuner.nargs = {"src": (x := torch.ones(n)), "dst": x, "n": n}
    return [(each.kwargs["B"], each.num_warps) for each in tuner.prune_configs({"grid": (1,), "warmup": False})]


def test_the_fewest_configs_are_written_and_launched():
    tuner = write().kernel
    put(tuner, 10, {(16, 2): 10, (32, 8): 10.2, (64, 2): 30})
    put(tuner, 100, {(32, 4): 20, (32, 8): 20.1})
    put(tuner, 200, {(64, 2): 5, (32, 8): 5.1, (32, 4): 9}, raced={(32, 8): 5.5})
    put(tuner, 300, {(16, 4): 1}, timing="hot")
    before, printed = PATH.read_text(), export()
    assert "kernel: 6 configs -> 2; 3 of 4 key(s) within 3%; at worst 2.0% over a winner" in printed
    assert "+@_autotune_shortlist\n @triton.autotune(" in printed
    assert re.sub(r"(?s)# Begin.*# End shortlists.\n\n\n|@_autotune_shortlist\n", "", PATH.read_text()) == before
    module = load()
    assert (block_for(module, 77), module.kernel.best_config.num_warps, len(module.timed)) == (32, 8, 2)
    assert export().endswith("No change to lib.py.\n")


def test_the_cover_is_smaller_than_a_greedy_one():
    rows = {"a": (0, 1, 2), "b": (3, 4, 5), "greedy": (1, 2, 3, 4)}
    assert smallest_cover([{row: 1.0 for row in rows if key in rows[row]} for key in range(6)]) == ["a", "b"]


def test_a_widened_tile_is_not_written_and_its_loss_is_told():
    put(write().kernel, 100, {(128, 4): 10, (64, 4): 12, (32, 4): 12.1})
    assert "0 of 1 key(s) within 3%; at worst 20.0% over a winner; 1 key(s) won by a tile from beyond" in export()
    assert offered(load().kernel) == [(64, 4)]


def test_what_is_wrong_at_one_key_is_used_at_none():
    prune = "prune_configs_by={'early_config_prune': lambda cs, a, **k: [c for c in cs if a['n'] % c.kwargs['B']]}"
    tuner = write(more=prune).kernel
    put(tuner, 100, {(64, 8): 1, (64, 4): 1, (32, 4): 2})  # the winner was never tried where its tile is wrong
    put(tuner, 10, {(32, 4): 1, (64, 4): WRONG}, device="gfx950-256")
    assert "at worst 100.0% over a winner" in export()
    assert offered(load().kernel) == [(32, 4)]
    assert offered(load().kernel, 32) == [(64, 2)]  # the pruner leaves none of ours
    put(tuner, 20, {(16, 4): 1, (32, 4): Trial("triton", {}, Status.WRONG_RESULT, cause=Cause.SUSPECT)}, timing="hot")
    assert "kernel keeps its whole list: each config" in export()
    assert "_shortlist" not in PATH.read_text()


def test_the_librarys_pruner_judges_options_from_beyond_its_list():
    prune = "{'early_config_prune': lambda cs, a, **k: [c for c in cs if c.num_warps <= a['n']]}"
    put(write(more=f"prune_configs_by={prune}").kernel, 100, {(32, 8): 1})
    export()
    assert (offered(load().kernel), offered(load().kernel, 2)) == ([(32, 8)], [(16, 2), (32, 2), (64, 2)])


def test_hooks_objects_and_resets_survive():
    parts = {"values": ', "T": tl.float16', "parameters": ", T: tl.constexpr", "more": 'reset_to_zero=["dst"]'}
    put(write(options=", pre_hook=lambda args: hooked.append(args['T'])", **parts).kernel, 100, {(32, 8): 1})
    export()
    module = load()
    assert block_for(module, 50) == 32
    assert set(module.hooked) == {triton.language.float16}
    assert module.timed  # or Triton would not have cleared `dst`
    assert module.kernel.early_config_prune is None  # with one, torch.compile would forget `reset_to_zero`


def test_each_gpu_keeps_its_own_and_others_get_the_whole_list(monkeypatch):
    tuner = write().kernel
    for device, block in (("gfx950-256", 16), ("sm90-132-h200", 32), ("gfx950-256", 64)):
        Store().path.unlink(missing_ok=True)
        put(tuner, 100, {(block, 4): 1}, device)
        assert f"tuned only for --device {device}" in export()
        export(device=device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("asked during the import"))
    tuner = load().kernel

    def on(hip=None, **properties):
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties))
        return offered(tuner)

    assert on("7.0", gcnArchName="gfx950:sramecc+:xnack-", multi_processor_count=256) == [(64, 4)]
    assert on(major=9, minor=0, multi_processor_count=132) == [(32, 4)]
    assert len(on(major=9, minor=0, multi_processor_count=13)) == 6


def test_the_whole_list_is_back_where_ours_do_not_compile(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    stand_in_for("h100", monkeypatch)
    tuner = write().kernel
    put(tuner, 100, {(32, 3): 1})
    export()
    assert len(offered(load().kernel)) == 6
    put(tuner, 10, {(16, 8): 1})
    export()
    assert offered(load().kernel) == [(16, 8)]


def test_a_rewritten_kernel_is_tuned_and_served_as_before(db):
    tuner = write().kernel
    put(tuner, 10, {(16, 2): 1, (32, 4): 1.01})
    put(tuner, 100, {(32, 4): 1})
    export()
    module, x = load(), torch.ones(10)
    assert len(Launch.of(module.kernel, (x, x, 10), {"warmup": False}).as_triton_prunes()) == 6

    class Serving(hook.Listener):
        hears_misses = True

        def missed(self, launch):
            return next(LaunchDemand(launch, [db]).configs("exact"), None)

    with hook.listening(Serving()):
        assert (block_for(module, 10), block_for(module, 11)) == (16, 32)


@pytest.mark.parametrize("is_inside", [False, True])
def test_torch_compile_traces_it(monkeypatch, is_inside):
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # Dynamo knows Triton only beside a GPU
    layers = ['@triton.heuristics({"E": lambda args: True})', '@tuned(CONFIGS, ["n"])'][:: -1 if is_inside else 1]
    kernel = write(decorator="\n".join(layers), parameters=", E: tl.constexpr").kernel
    put(kernel if is_inside else kernel.fn, 100, {(32, 8): 1})
    export()
    graphs = []
    torch.compile(load().launch, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda x: (x,)))(
        torch.ones(64)
    )
    configs = kernel_side_table.get_kernel(int(re.search(r"kernel_idx = (\d+)", graphs[0].code)[1])).configs
    found = [(each.kwargs["B"], each.num_warps) for each in configs]
    assert len(found) == 6 if is_inside else found == [(32, 8), (16, 2)]


@pytest.mark.gpu
def test_it_is_used_on_a_gpu_eagerly_and_by_inductor():
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    from autotune.core.devices import resolve_device

    put(write(decorator='@tuned(CONFIGS, ["n"])').kernel, 100, {(32, 8): 1}, resolve_device("cuda").key)
    export(device="cuda")
    module, x = load(), torch.randn(1000, device="cuda")
    assert torch.equal(module.launch(x), x * 2)
    assert module.kernel.best_config.num_warps == 8
    assert torch.equal(torch.compile(module.launch, fullgraph=True)(x), x * 2)
    lists = (getattr(each, "configs", ()) for each in kernel_side_table.id_to_kernel.values())
    assert [8, 2] in [[config.num_warps for config in configs] for configs in lists]


def test_calls_factories_and_wrappers_of_any_name():
    after = """
def make(scale):
    @(lambda function: tuned(CONFIGS, ["n"], **MORE)(function))
    @triton.jit
    def inner(src, dst, n, B: tl.constexpr):
        tl.store(dst, scale)
    return inner

é = "é"; kernel = tuned(CONFIGS, ["n"], **MORE)(kernel)
"""
    module = write(decorator="", after=after)
    put(module.kernel, 100, {(32, 4): 1})
    put(module.make(2), 100, {(64, 4): 1})
    export()
    assert (offered(load().kernel), offered(load().make(2))) == ([(32, 4)], [(64, 4)])
    PATH.write_text(PATH.read_text().replace("(dst, scale)", "(dst, -scale)"))
    put(module.kernel, 100, {(16, 4): 1})
    export()
    assert offered(load().kernel) == [(16, 4)]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
        lambda text: f"# coding: latin-1\n# é\n{text}".encode("latin-1"),
    ],
)
def test_no_other_byte_changes(save):
    put(write().kernel, 100, {(32, 4): 1})
    PATH.write_bytes(before := save(PATH.read_text()))
    export("-o", "new.py")
    after = Path("new.py").read_bytes()
    assert (
        re.sub(rb"(?s)# Begin.*# End shortlists.\s*|@_autotune_shortlist\s*", b"", after) == before == PATH.read_bytes()
    )
    assert after.count(b"\r\n") in (0, after.count(b"\n"))
    assert offered(load(Path("new.py")).kernel) == [(32, 4)]


def test_a_folder_is_not_executed_and_copies_are_told_from_edits():
    put(write().kernel, 100, {(32, 4): 1})
    text = PATH.read_text() + "raise SystemExit('executed')  # no custom_kernel here\n"
    for name, new in {
        "vendored/lib.py": text,
        "other_backend.py": text,
        "edited/lib.py": text.replace("* 2", "* 3"),
        "unknown.py": text.replace("kernel", "other"),
        "decorated.py": text.replace("from triton import", "from autotune import").replace(
            "@triton.autotune", "@tuned"
        ),
        "broken.py": text + "(",
    }.items():
        Path("copy", name).parent.mkdir(exist_ok=True, parents=True)
        Path("copy", name).write_text(new)
    printed = export(into="copy")
    assert re.findall("Wrote (.*)", printed) == ["copy/vendored/lib.py"]
    for words in ("code has changed", "was tuned as lib.kernel", "autotune's own decorator", "1 kernel(s) in other"):
        assert words in printed
    assert "Wrote" in export(into="copy/other_backend.py")


def test_bad_input_loses_nothing():
    put(write().kernel, 100, {(32, 4): 1})
    shutil.copy(PATH, "mine.py")
    assert "--force" in refused("export", "--into", PATH, "--device", "cpu", "-o", "mine.py")
    assert "-o names one file" in refused("export", "--into", ".", "-o", "new.py")
    assert "can't read" in refused("export", "--into", PATH, "--into", "missing.py", "--device", "cpu")
    assert "takes no --task" in refused("export", "--into", PATH, "--task", "mla")
    assert "_shortlist" not in PATH.read_text()
    export()
    PATH.write_text(edited := PATH.read_text().replace("# End", "mine = 1\n# End"))
    assert "has been edited" in refused("export", "--into", PATH, "--device", "cpu")
    assert PATH.read_text() == edited
