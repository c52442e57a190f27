"""Toolchains, GPU models and tasks of one name keep their own winners."""

import base64
import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import cli, cli_json, forget_versions, put_winner, write_task

import autotune
from autotune import get_best_config
from autotune.core import toolchain
from autotune.core.devices import device_from_properties, named_device
from autotune.db.rows import read_every_winner
from autotune.db.store import Store
from autotune.tasks.load import load_task
from autotune.tasks.source import defined_in

DECODE = ("mla", (4, 1024))


@pytest.fixture
def triton(tmp_path, monkeypatch):
    """A small Triton in place of the real one. `install` writes files, and with a name, a wheel's list of them."""
    site, real = tmp_path / "checkout/python", toolchain.package_folder

    def install(files, wheel=None):
        lines = []
        for name, text in files.items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_text(text)
            digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
            lines.append(f"{name},sha256={digest},{len(text)}\n")
        if wheel:
            (site / f"{wheel}-1.dist-info").mkdir(exist_ok=True)
            (site / f"{wheel}-1.dist-info/RECORD").write_text("".join(lines))
        forget()

    def forget():
        toolchain.base_versions.cache_clear()
        forget_versions()
        autotune.reload()

    monkeypatch.setattr(toolchain, "package_folder", lambda name: site / name if name == "triton" else real(name))
    yield install
    forget()


BACKEND = "triton/backends/amd/compiler.py"
WHEEL = {"triton/__init__.py": "__version__ = '3.6.0'", BACKEND: "passes = 1", "triton/_C/libtriton.so": "binary"}


def answer(**options):
    best = get_best_config(*DECODE, **{"device": "h100"} | options)
    return best["num_splits"], best.stale


@pytest.mark.parametrize(
    ("wheel", "files", "fork"),
    [
        ("triton", {BACKEND: "passes = 2"}, None),
        ("triton", {"triton/_C/libtriton.so": "another binary"}, "fork"),
        ("triton", {"triton/backends/new/driver.py": ""}, "fork"),
        (None, {BACKEND: "passes = 2"}, None),
        (None, {"../third_party/amd/backend/compiler.py": "passes = 2"}, None),
    ],
    ids=["a patched wheel", "a fork's compiler", "a fork's backend", "a source build", "its backend outside"],
)
def test_an_altered_triton_is_another_toolchain(triton, wheel, files, fork):
    triton(WHEEL, wheel)
    put_winner(*DECODE, "triton_bf16", num_splits=2)
    triton({"triton/__pycache__/a.pyc": ""})
    assert answer() == (2, False)
    triton(files, fork)
    assert answer() == (2, True)


def test_each_toolchain_keeps_its_winners_also_through_a_merge(triton, db):
    newer = WHEEL | {"triton/__init__.py": "__version__ = '3.7.0'"}
    triton(WHEEL, "triton")
    put_winner(*DECODE, "triton_bf16", 20.0, num_splits=2)
    shutil.move(db, "first")
    triton(newer, "triton")
    put_winner(*DECODE, "triton_bf16", 10.0, num_splits=4)
    put_winner(*DECODE, "triton_fp8", 5.0, num_splits=8)
    cli("db", "merge", "first")
    assert (answer(), answer(lossy=False)) == ((8, False), (4, False))
    triton(WHEEL, "triton")
    assert answer() == (2, False)
    assert [row["config"]["num_splits"] for row in cli_json("show")] == [8, 2]
    assert len({row["toolchain"] for row in cli_json("show", "--table", "history")}) == 2


def gpu(name, mib, cus, arch="", mhz=None):
    clock = {} if mhz is None else {"clock_rate": mhz * 1000}
    reported = {"name": name, "total_memory": mib << 20, "multi_processor_count": cus, "major": 9, "minor": 0}
    return device_from_properties(SimpleNamespace(gcnArchName=arch, **reported, **clock), 0, rocm=bool(arch))


@pytest.mark.parametrize(
    ("found", "name"),
    [
        (gpu("NVIDIA Graphics Device", 81559, 132), "h100"),
        (gpu("NVIDIA H100", 143771, 132), "h200"),
        (gpu("NVIDIA H100 NVL", 95830, 132), "sm90-132-94gib"),
        (gpu("AMD Radeon Graphics", 294896, 256, "gfx950:xnack-", 2400), "mi355x"),
        (gpu("AMD Instinct MI355X", 294896, 256, "gfx950", 2200), "mi350x"),
        (gpu("AMD Instinct MI350X VF", 294896, 256, "gfx950"), "mi350x"),
        (gpu("", 262128, 304, "gfx942", 2100), "mi325x"),
    ],
)
def test_models_are_told_apart_by_what_the_driver_reports(found, name):
    assert found.key == named_device(name).key == named_device(found.key).key


@pytest.mark.parametrize(("one", "sister"), [("h100", "h200"), ("mi350x", "mi355x")])
def test_a_model_borrows_from_its_sister_until_it_has_a_winner(one, sister):
    put_winner(*DECODE, "triton_bf16", 5.0, device=one, num_splits=2)
    lent = get_best_config(*DECODE, device=sister)
    assert (lent["num_splits"], lent.match, lent.borrowed, lent.device) == (2, "exact", True, named_device(one).key)
    assert get_best_config("mla", (8, 1024), device=sister).match == "nearest"
    with pytest.raises(LookupError, match="borrowed"):
        answer(device=sister, strict=True)
    put_winner(*DECODE, "triton_bf16", 50.0, device=sister, num_splits=4)
    assert [answer(device=each, strict=True)[0] for each in (one, sister)] == [2, 4]
    assert get_best_config(*DECODE, device="gfx950-128").match == "default"


def crown(file, ms):
    """Store a winner as a run would."""
    put_winner(task := load_task(file), 600, "only", device="cpu", ms=ms)
    newest = max(read_every_winner(Store().path), key=lambda winner: winner.created_at)
    with Store().writing() as writer:
        writer.put_winner(replace(newest, defined_in=defined_in(task)))
    autotune.reload()


def test_two_tasks_of_one_name():
    first, second = write_task(name="first.py"), write_task("return x * 3", name="second.py")
    copy = write_task("return x + x", name="copy.py")
    Path(second).write_text(Path(second).read_text().replace("x * 2", "x * 3"))
    crown(first, 6)
    with pytest.warns(UserWarning, match=r"is not used: it is of the task toy in .*first.py"):
        assert get_best_config(second, 600, device="cpu").match == "default"
    with pytest.warns(UserWarning, match=r"autotune recheck --task \S*copy.py"):
        assert get_best_config(copy, 600, device="cpu").match == "default"
    crown(second, 1)
    assert [get_best_config(file, 600, device="cpu", strict=True)["ms"] for file in (first, second)] == [6, 1]
    assert sorted(row["config"]["ms"] for row in cli_json("show")) == [1, 6]
    with pytest.warns(UserWarning, match="Several tasks are called toy"):
        get_best_config("toy", 600, device="cpu")


def test_a_bare_recheck_names_the_tasks_that_it_cannot_find():
    crown(write_task(), 1)
    cli("recheck", "--task", "toy.py")
    (winner,) = Store().winners()
    Path("toy.py").write_text("open('executed', 'w')")
    others = {"fla.ops.some_kernel": ("triton", ""), "scripted": ("v", "/train.py"), "old": ("v", None)}
    with Store().writing() as writer:
        for name, (variant, place) in others.items():
            writer.put_winner(
                replace(winner, series=replace(winner.series, task=name, variant=variant), defined_in=place)
            )
    result = cli("recheck", "--json")
    old, scripted, toy = result.stderr.splitlines()  # a program's own kernel is named only once it is stale
    assert ("--task" in old, "/train.py" in scripted, "no longer defines `task`" in toy) == (True, True, True)
    assert (json.loads(result.stdout), Path("executed").exists()) == ([], False)
