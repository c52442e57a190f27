"""The identity of code that calls an installed library or a large checkout."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest
from support import forget_versions, python, use_aiter

import autotune
from autotune.core.toolchain import libraries_in, record_hash, toolchain_changed
from autotune.tasks import packages
from autotune.tasks.fingerprint import fingerprint
from autotune.tasks.fingerprint.walk import BUDGET_BYTES
from autotune.tasks.library import current_toolchain
from autotune.tasks.load import load_task
from autotune.tasks.source import source_of

KERNEL = "import triton, triton.language as tl\n@triton.jit\ndef kernel(p): tl.store(p, 2)\n"
OPS = """import torch
from first.kernels import kernel
FACTOR = 2
def scale(x): return x * FACTOR
def make(by): return lambda x, config=None: x * by
def indirect(x):
    from middle import call
    return call(x)
class Scaler:
    def __init__(self, by): self.by, self.calls, self.seen = by, 0, {}
    def __call__(self, x, config=None):
        self.calls += 1
        self.seen[len(x)] = 1
        return x * self.by
"""
FIRST = {"first/__init__.py": "from first.ops import *\n", "first/ops.py": OPS, "first/kernels.py": KERNEL}
PADDING = "# a long file\n" * (BUDGET_BYTES // 20)
CALLS = {
    "imported at the top": "from first import scale\ndef run(x, config): return scale(x)",
    "as an attribute": "import first.ops\ndef run(x, config): return first.ops.scale(x)",
    "imported in the function": "def run(x, config):\n    from first import scale\n    return scale(x)",
    "as an operator": "import first\ndef run(x, config): return torch.ops.first.scale(x)",
    "by an instance": "import first\nscaler = first.Scaler(2)\ndef run(x, config): return scaler(x)",
}
CALL = CALLS["imported at the top"]


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    for name in ("site-packages", "checkout"):
        (tmp_path / name).mkdir()
        monkeypatch.syspath_prepend(tmp_path / name)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.split(".")[0] in ("first", "middle", "second", "mine")]:
        del sys.modules[name]
    importlib.invalidate_caches()


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def install(name, files, version="1.0"):
    for record in Path("site-packages").glob(f"{name}-*/RECORD"):
        record.unlink()
    rows = [f"{file},{record_hash(text.encode())},{len(text)}\n" for file, text in files.items()]
    write("site-packages", files | {f"{name}-{version}.dist-info/RECORD": "".join(rows)})


def edit(path, old="2", new="3"):
    """It keeps the file's size, and dates it clearly after the install."""
    path = Path(path)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, (later := path.stat().st_mtime + 5, later))


def load(body):
    head = "import torch\nfrom autotune import Task, Variant\n"
    Path("k.py").write_text(f"{head}{body}\ntask = Task('k', ('n',), max, max, [Variant('v', run)])\n")
    forget_modules()
    return load_task("k.py")


def identity_of(task):
    autotune.reload()
    forget_versions()
    return source_of(task, task.variants[0]), current_toolchain(task.variants[0].all_libraries)


def identity(body):
    return identity_of(load(body))


@pytest.mark.parametrize("body", CALLS.values(), ids=CALLS)
def test_an_upgrade_is_toolchain_and_an_edit_in_site_packages_is_code(body):
    install("first", FIRST)
    source, toolchain = identity(body)
    assert json.loads(toolchain)["first:files"].startswith("1.0+")
    assert load(body).variants[0].fingerprint.is_summarised

    edit("site-packages/first/kernels.py")
    edited, same_toolchain = identity(body)
    assert edited != source and same_toolchain == toolchain

    for version in ("1.0", "2.0"):  # another build, then another release
        install("first", {name: text.replace("2", "4") for name, text in FIRST.items()}, version)
        upgraded, other_toolchain = identity(body)
        assert upgraded == source and toolchain_changed(toolchain, other_toolchain)


def test_a_file_added_to_an_installed_package_is_code_unless_it_was_built():
    install("first", FIRST)
    before = identity(CALL)
    write("site-packages", {"first/jit.so": "", "first/build/made.py": ""})
    assert identity(CALL) == before
    write("site-packages", {"first/more.py": KERNEL})
    assert identity(CALL)[0] != before[0]


@pytest.mark.parametrize("where", ["site-packages", "checkout", "past the budget"])
def test_a_kernel_of_a_library_that_another_imports_counts(where, monkeypatch):
    install("first", FIRST)
    install("middle", {"middle.py": "def call(x):\n    import os, second\n"})
    second = {"second/__init__.py": "", "second/kernels.py": KERNEL + "#" * 5000}
    write("checkout", second) if where == "checkout" else install("second", second)
    if where == "past the budget":
        monkeypatch.setattr(packages, "_MOST_BYTES_READ", 4000)
    source, toolchain = identity(CALL)
    assert libraries_in(toolchain) == ("first:files", "second:files")[: 1 if where == "checkout" else 2]
    edit("checkout/second/kernels.py" if where == "checkout" else "site-packages/second/kernels.py")
    assert identity(CALL)[0] != source


@pytest.mark.parametrize(
    "body",
    [
        "import first\nrun = first.make(@@)",
        "import first\nrun = first.Scaler(@@)",
        "import first\nf = first.make(@@)\ndef run(x, config): return f(x)",
        "import first\nfor by in [@@]: run = (lambda f: lambda x, config: f(x))(first.Scaler(by))",
        "import first\nclass Mine(first.Scaler): pass\nrun = Mine(@@)",
        "import first\nfirst.ops.FACTOR = @@\ndef run(x, config): return first.scale(x)",
    ],
)
@pytest.mark.parametrize("is_installed", [True, False], ids=["installed", "large"])
def test_what_the_user_gives_to_a_library_counts_and_its_state_does_not(body, is_installed):
    install("first", FIRST) if is_installed else write("checkout", FIRST | {"first/ops.py": OPS + PADDING})
    before = identity_of(task := load(body.replace("@@", "2")))
    task.variants[0].run([1], {})
    assert identity_of(task) == before
    assert identity(body.replace("@@", "3"))[0] != before[0]


@pytest.mark.parametrize("launch", ["from first import kernel as k", "import first\nk = 0"])
def test_a_kernel_met_directly_is_code_wherever_it_lies(launch):
    body = f"{launch}\ndef run(x, config): {'k' if 'as k' in launch else 'first.kernels.kernel'}[1,](x)"
    install("first", FIRST)
    before = identity(body)[0]
    install("first", FIRST | {"first/kernels.py": KERNEL.replace("2", "3")}, "2.0")
    assert identity(body)[0] != before


def test_a_kernel_as_the_root_has_one_digest_installed_or_not():
    files = FIRST | {"first/rules.py": "from first.ops import scale\nrule = lambda args: scale(1)\n"}

    def found():
        forget_modules()
        autotune.reload()
        return fingerprint(importlib.import_module("first").kernel, importlib.import_module("first.rules").rule)

    write("site-packages", files)
    plain = found()
    install("first", files)
    assert found() == plain and not plain.is_summarised


@pytest.mark.parametrize("body", [CALL, CALLS["imported in the function"]])
def test_a_large_checkout_counts_whole_with_the_rest_of_its_project(body):
    write(
        "checkout", FIRST | {"middle.py": "LIMIT = 2\n", "first/unused.py": "A = 2\n", "mine.py": "A, B = 1, 1\nC = 2"}
    )
    body = f"from mine import A\n{body} * A"
    small = identity(body)
    edit("checkout/first/unused.py")
    assert identity(body) == small and not load(body).variants[0].fingerprint.is_summarised

    write("checkout", {"first/ops.py": OPS + PADDING})
    sources = [identity(body)]
    assert load(body).variants[0].fingerprint.is_summarised and sources[0][1] == small[1]
    edit("checkout/mine.py")  # a small module is still followed by name
    assert identity(body) == sources[0]
    for file, old in [("first/kernels.py", "2"), ("first/unused.py", "3"), ("middle.py", "2"), ("mine.py", "1")]:
        edit(f"checkout/{file}", old, "5")
        sources.append(identity(body))
    assert len(set(sources)) == len(sources)


def test_many_small_modules_that_pass_the_budget_together_count_whole():
    count, padding = 8, PADDING[: len(PADDING) // 70 * 14]
    chain = {f"step{n}.py": f"from step{n + 1} import f as g\ndef f(x): return g(x)\n{padding}" for n in range(count)}
    write("checkout", chain | {f"step{count}.py": "def f(x): return x * 2\n"})
    body = "def run(x, config):\n    from step0 import f\n    return f(x)"
    before = identity(body)
    assert load(body).variants[0].fingerprint.is_summarised
    edit(f"checkout/step{count}.py")
    assert identity(body) != before


def test_a_folder_of_data_is_not_searched_to_its_end_and_a_link_is_followed_once(monkeypatch):
    write("checkout/first", {"a.py": "", "data/1/x.png": "", "data/1/y.png": "", "data/2/b.py": "", "ops/c.py": "#"})
    Path("checkout/first/ops/again").symlink_to("..")
    Path("checkout/first/data/2/b.py").write_text("##")
    assert packages.Package("first", [Path("checkout/first")]).python_bytes == 3
    monkeypatch.setattr(packages, "_MOST_OTHER_FILES", 1)
    assert packages.Package("first", [Path("checkout/first")]).python_bytes == 1


@pytest.mark.slow
def test_a_summarised_digest_is_equal_in_another_process():
    write("checkout", FIRST | {"first/ops.py": OPS + PADDING})
    install("middle", {"middle.py": KERNEL})
    edit("site-packages/middle.py")
    task = load(CALLS["imported in the function"])
    task.variants[0].run(1, {})
    code = (
        "from autotune.tasks import load, source; t = load.load_task('k.py'); print(source.source_of(t, t.variants[0]))"
    )
    paths = os.pathsep.join([*map(os.path.abspath, ["checkout", "site-packages"]), os.environ.get("PYTHONPATH", "")])
    assert python("-c", code, PYTHONPATH=paths).strip() == identity_of(task)[0]


def test_a_toolchain_that_was_stored_without_a_package_has_not_changed_for_that():
    without = current_toolchain()
    install("first", FIRST)
    with_it = identity(CALL)[1]
    assert toolchain_changed(without, with_it) is False
    assert toolchain_changed(with_it, without) is True


def test_any_kernel_of_aiter_is_in_the_toolchain_of_a_variant_that_imports_it(monkeypatch):
    write("theirs", {"aiter/__init__.py": "", "aiter/ops/triton/norm.py": KERNEL})
    use_aiter(monkeypatch, os.path.abspath("theirs"))
    body = "def run(x, config):\n    from aiter.ops.triton.norm import kernel\n    kernel[1,](x)"
    before = identity(body)[1]
    edit("theirs/aiter/ops/triton/norm.py")
    assert toolchain_changed(before, identity(body)[1])
