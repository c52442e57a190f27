"""Which edits change a source, and which must not."""

import importlib
import sys
from pathlib import Path

import numpy
import pytest
import torch
from support import python

import autotune
from autotune import Variant
from autotune.tasks.fingerprint import fingerprint
from autotune.tasks.library import versions
from autotune.tasks.load import load_task
from autotune.tasks.source import Source, source_of

HEAD = """import dataclasses, enum, functools, pathlib, torch, triton, triton.language as tl
from autotune import Space, Task, Variant
def inputs(shape, device, seed): return (torch.ones(shape["n"]),)
def reference(x): return x * 2
def run(x, config): return x * 2
space, options, own = Space({"B": [1]}), {}, {}
"""
TAIL = '\ntask = Task("k", ("n",), inputs, reference, [Variant("v", run, space, **own)], **options)\n'
RUN = "\ndef run(x, config): return "
KERNEL = "@triton.jit\ndef kernel(p): tl.store(p, 1)\n"

# The task's file, and after a line of dashes the module `helper`. Each is tried with 2 and with 3 in place of @@.
CODE = {
    "a constant": f"F = @@{RUN}x * F",
    "a default": "def run(x, config, f=@@): return x * f",
    "a partial": "run = functools.partial(lambda x, config, f: x * f, f=@@)",
    "a closure's list": "def make(fs):\n    return lambda x, config: x * fs[0]\nrun = make([@@])",
    "a closure's tensor": "def make(f):\n    return lambda x, config: x * f\nrun = make(torch.tensor(@@))",
    "a tensor": f"F = @@\nW = torch.tensor(F){RUN}x * W",
    "a nested dict": f"F = @@\nD = {{'a': {{1: [F]}}}}{RUN}x * D['a'][1][0]",
    "a dict keyed by numbers": f"D = {{1: @@}}{RUN}x * D[1]",
    "a dict filled by a setter": f"D = {{}}\ndef put(v): D['f'] = v\nput(@@){RUN}x * D['f']",
    "a setting beside a counter": "D = {'n': 0, 'f': @@}\ndef run(x, config):\n    D['n'] += 1\n    return x * D['f']",
    "a set": f"S = {{1, @@}}{RUN}x * max(S)",
    "a registry": f"R = {{}}\ndef add(f): R['f'] = f\n@add\ndef f(x): return x * @@{RUN}R['f'](x)",
    "a static method": f"class C:\n    @staticmethod\n    def f(x): return x * @@{RUN}C.f(x)",
    "a class method": f"class C:\n    @classmethod\n    def _f(cls, x): return x * @@{RUN}C._f(x)",
    "a property": f"class C:\n    @property\n    def f(self): return @@{RUN}x * C().f",
    "a cached property": f"class C:\n    @functools.cached_property\n    def f(self): return @@{RUN}x * C().f",
    "a base's private constant": f"class B: _F = @@\nclass C(B): pass{RUN}x * C._F",
    "a callable's attribute": (
        "class C:\n    def __init__(self, f): self.set(f)\n    def set(self, f): self.f = f\n"
        "    def __call__(self, x, config): return x * self.f\nrun = C(@@)"
    ),
    "an attribute that autograd's context has too": (
        "class F(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x, eps): ctx.eps = eps\n"
        "class C:\n    eps = @@\n    def __call__(self, x, config): return F.apply(x, self.eps)\nrun = C()"
    ),
    "the first value of an attribute that changes": (
        "class C:\n    def __init__(self, f): self.f = f\n    def __call__(self, x, config): self.f += 0\nrun = C(@@)"
    ),
    "a slot": f"@dataclasses.dataclass(slots=True)\nclass C: f: int\nc = C(@@){RUN}x * c.f",
    "an enum": f"class E(enum.Enum): F = @@{RUN}x * E.F.value",
    "a layer's option": f"layer = torch.nn.Sequential(torch.nn.Softmax(@@)){RUN}layer(x)",
    "a function's attribute": f"def f(x): return x * f.by\nf.by = @@{RUN}f(x)",
    "a cached function": f"@functools.cache\ndef f(): return @@{RUN}x * f()",
    "a library's decorator": "@torch.no_grad()\ndef run(x, config): return x * @@",
    "an autograd function": (
        f"class F(torch.autograd.Function):\n    @staticmethod\n    def forward(c, x): return x * @@{RUN}F.apply(x)"
    ),
    "a custom op": (
        "@torch.library.custom_op('edits::a', mutates_args=())\n"
        f"def op(x: torch.Tensor) -> torch.Tensor: return x * @@{RUN}op(x)"
    ),
    "a custom op by its name": (
        f"import helper{RUN}torch.ops.edits.b(x)\n---\nimport torch\n"
        "@torch.library.custom_op('edits' + '::' + chr(98), mutates_args=())\n"
        "def op(x: torch.Tensor) -> torch.Tensor: return x * @@"
    ),
    "an operator of a library": (
        f"import helper{RUN}torch.ops.edits.c(x)\n---\ndef f(x): return x * @@\ndef impl(*_): pass\nimpl('c', f, 'CPU')"
    ),
    "a helper's list": f"from helper import C{RUN}x * C[0]\n---\nC = [@@]",
    "a helper's tensor": f"from helper import W{RUN}x * W\n---\nimport torch\nW = torch.tensor(@@)",
    "a helper's attribute": f"import helper{RUN}helper.f(x)\n---\ndef f(x): return x * @@",
    "a helper by getattr": f"import helper{RUN}getattr(helper, 'f')(x)\n---\ndef f(x): return x * @@",
    "an import in a function": (
        "def run(x, config):\n    from helper import f as g\n    return g(x)\n---\nF = @@\ndef f(x): return x * F"
    ),
    "an import by name": f"import importlib{RUN}importlib.import_module('helper').f(x)\n---\nf = lambda x: x * @@",
    "a jitted callee": f"@triton.jit\ndef f(): return @@\n@triton.jit\ndef k(p): tl.store(p, f()){RUN}k[1,](x)",
    "a constexpr": f"F = tl.constexpr(@@)\n@triton.jit\ndef k(p): tl.store(p, F){RUN}k[1,](x)",
    "a heuristic": f"{KERNEL}k = triton.heuristics({{'H': lambda a: @@}})(kernel){RUN}k[1,](x)",
    "a config's pre_hook": (
        f"{KERNEL}def hook(a): a['p'].fill_(@@)\n"
        f"k = triton.autotune([triton.Config({{}}, pre_hook=hook)], [])(kernel){RUN}k[1,](x)"
    ),
    "an autotuner's list": f"{KERNEL}k = triton.autotune([triton.Config({{'B': @@}})], [])(kernel){RUN}k[1,](x)",
    "a kernel's file": f"P = pathlib.Path('k.cu').absolute()\nP.write_text('@@'){RUN}P.read_text()",
    "code with no source": "exec('def run(x, config): return x * @@')",
}
CHECK = {
    "the reference": "def reference(x): return x * @@",
    "the inputs": "def inputs(shape, device, seed): return (torch.ones(@@),)",
    "more inputs": "options = {'check_inputs': [lambda *_: (@@,)]}",
    "the tolerance": "options = {'tolerance': 0.@@}",
    "a variant's tolerance": "own = {'tolerance': [None, 0.@@]}",
    "a variant's reference": "own = {'reference': lambda x: x * @@}",
    "the acceptance rule": "options = {'accept': lambda a, b: a < @@}",
    "the comparison": "options = {'compare': lambda a, b: a < @@}",
    "one of two lambdas on a line": "reference, run = lambda x: x * @@, lambda x, config: x + x",
}
VALUES = {
    "a value": "space = Space({'B': [1, @@]})",
    "a derived rule": "space = Space({'B': [1]}, derived={'S': lambda config, shape: shape['n'] // @@})",
    "a device's value": "space = lambda device: Space({'B': [@@]})",
}
NOTHING = {
    "a comment": "def run(x, config):\n    '''Words @@'''\n    return x  # @@",
    "an unused name": "shape = x = @@\ndef other(x): return x * @@",
    "a tuned table": f"T = {{(4, 8): {{'B': @@}}}}{RUN}x * len(T)",
    "the default and the rules of a search": "space = Space({'B': [2, 3]}, lambda c, s: @@, default={'B': @@})",
    "the shape lists": "options = {'shape_sets': {'all': [@@]}}",
    "a helper's other function": (
        "def run(x, config):\n    import helper\n    return helper.f(x)\n---\ndef f(x): return x\ndef g(): return @@"
    ),
    "the script's own part": f"W = torch.ones(1){RUN}x * W\nif __name__ == '__main__':\n    print(W, @@)",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a task with a helper that no installer has recorded, and loads both anew."""
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text, shift=""):
        body, _, helper = text.partition("\n---\n")
        Path("k.py").write_text(shift + HEAD + body + TAIL)
        (site / "helper.py").write_text(shift + helper)
        sys.modules.pop("helper", None)
        importlib.invalidate_caches()
        return load_task("k.py")

    yield load
    sys.modules.pop("helper", None)


def source(task):
    autotune.reload()
    return Source.parse(source_of(task, task.variants[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "part"),
    [
        pytest.param(text, part, id=name)
        for edits, part in ((CODE, "code"), (CHECK, "check"), (VALUES, "values"), (NOTHING, None))
        for name, text in edits.items()
    ],
)
def test_an_edit_changes_its_part_of_the_source_and_a_move_changes_none(load, text, part):
    before = source(load(text.replace("@@", "2")))
    assert source(load(text.replace("@@", "2"), shift="# moved\n\n")) == before
    after = source(load(text.replace("@@", "3"), shift="\n"))
    assert [name for name in Source._fields if getattr(before, name) != getattr(after, name)] == [part] * bool(part)


STATE = {
    "a cache": "C = {}\ndef run(x, config): return C.setdefault(len(x), x)",
    "a cache by another name": "C = {}\ndef run(x, config):\n    c = C\n    c['a'] = 1",
    "a cache that a helper fills": f"C = []\ndef note(log): log.append(1){RUN}note(C)",
    "a counter": "def run(x, config):\n    global n\n    n = globals().get('n', 0) + 1",
    "a closure's log": "def make(log):\n    return lambda x, config: log.append(1)\nrun = make([])",
    "an instance's workspace": (
        "class C:\n    def __init__(self): self.seen, self.t = [], torch.rand(2)\n"
        "    @functools.cached_property\n    def size(self): return 1\n"
        "    def _grow(self): self.room = self.size; self.seen.append(1); self.t.add_(1)\n"
        "    def __call__(self, x, config): self._grow()\nrun = C()"
    ),
    "a helper that is imported late": (
        "def run(x, config):\n    import helper\n    helper.f()\n---\nC = []\ndef f(): C.append(1)"
    ),
    "an autograd function": (
        f"class F(torch.autograd.Function):\n    @staticmethod\n    def forward(c, x): return x * 2{RUN}F.apply(x)"
    ),
    "a start time": f"import time\nSTART = time.monotonic(){RUN}START",
    "a layer": f"layer = torch.nn.Linear(4, 4){RUN}layer(x)",
    "code with no source": "C = {}\nexec('def run(x, config): C[\"a\"] = 1')",
}


@pytest.mark.parametrize("text", STATE.values(), ids=STATE)
def test_running_a_variant_or_loading_it_again_does_not_change_its_source(load, text):
    before = source(task := load(text))
    task.variants[0].run(torch.ones(4), {})
    assert source(task) == before == source(load(text))


@pytest.mark.slow
def test_a_kernel_has_one_digest_in_any_process_compiled_or_interpreted_before_and_after_a_launch(load):
    text = """
NAMES, LOG = {"a", "b", "c"}, []
@triton.heuristics({"H": lambda args: len(NAMES)})
@triton.autotune([triton.Config({"B": @@}, pre_hook=lambda args: LOG.append(1))], ["n"])
@triton.jit
def kernel(p, n, B: tl.constexpr, H: tl.constexpr): tl.store(p, tl.sum(tl.arange(0, B)) + H)
"""
    kernel = load(f"{text.replace('@@', '4')}{RUN}kernel").variants[0].run(0, 0)
    digest = fingerprint(kernel).digest
    assert fingerprint(load(f"{text.replace('@@', '8')}{RUN}kernel").variants[0].run(0, 0)).digest == digest
    launch = (
        "\nkernel[1,](torch.ones(1), 1)\nfrom autotune.tasks.fingerprint import *\nprint(fingerprint(kernel).digest)"
    )
    Path("script.py").write_text(HEAD + text.replace("@@", "4") + launch)
    assert python("script.py", TRITON_INTERPRET="1").strip() == digest


# Users' stores hold digests like these. A change to one of them makes their winners stale.
STORED = {
    "a closure's tensor": "e0891dfc891ec3fd",
    "a registry": "64e10dc524879490",
    "a base's private constant": "bdcba9c507203f7b",
    "a custom op": "e8097e2121804857",
    "an import in a function": "390988d63c536b08",
    "a heuristic": "806e167485191a2a",
    "an autotuner's list": "ec844160da047669",
}


@pytest.mark.parametrize("name", STORED)
def test_stored_digests_stay(load, name):
    assert source(load(CODE[name].replace("@@", "2"))) == (STORED[name], "8765a6f122f38eed", "b754e0be9aa81ae9")


def test_stored_digests_of_a_built_in_task_stay():
    task = load_task("mla")
    assert source_of(task, task.variant("triton_bf16")) == "5eb443723e760651/9bdaf8ddc0cd0357/115dc78af2decd36"


def test_only_aiters_variants_depend_on_aiter():
    variants = [variant for name in ("mxfp4", "mla") for variant in load_task(name).variants]
    assert all(variant.all_libraries == ("aiter",) * variant.name.startswith("aiter") for variant in variants)
    assert len({variant.fingerprint.digest for variant in variants}) == len(variants)


def test_a_library_counts_when_declared_or_imported_and_not_when_only_named():
    def imports_it(x, config):
        from aiter.ops import quant

        return quant(x)

    assert Variant("v", imports_it).all_libraries == ("aiter",)
    assert Variant("aiter", lambda x, config: (x, "aiter")).all_libraries == ()
    declared = Variant("v", lambda x, config: x, libraries=["numpy"])
    assert versions(declared.all_libraries)["numpy"] == numpy.__version__
