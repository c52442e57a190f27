from types import SimpleNamespace

import pytest
import torch
from support import cli, cli_json, python, write_task

from autotune.core.devices import MI355X, device_from_properties, named_device, resolve_device
from autotune.kernels.fp8 import fp8_dtype
from autotune.report.diagnostics import differences_from_leaderboard


def amd(arch, cus=256, name="AMD Instinct MI355X"):
    return SimpleNamespace(gcnArchName=arch, multi_processor_count=cus, name=name, total_memory=1, major=9, minor=5)


def test_a_device_is_its_architecture_and_cu_count():
    keys = [
        device_from_properties(properties, 0, rocm=True).key
        for properties in (amd("gfx950:sramecc+:xnack-"), amd("gfx950", name="AMD Radeon Graphics"), amd("gfx950", 128))
    ]
    assert keys == [MI355X.key, MI355X.key, "gfx950-128"]
    assert [named_device(name).key for name in ("MI355X", "gfx950", "gfx950-128")] == keys


@pytest.mark.parametrize(
    ("name", "cus", "gib", "mhz", "key"),
    [
        ("MI355X", 128, 144, 2400, "gfx950-128"),
        ("MI350X", 128, 144, 2200, "gfx950-128-mi350x"),
        ("MI350 OAM", 32, 36, 0, "gfx950-32-mi350x"),
        ("Radeon Graphics", 64, 72, 2200, "gfx950-64-mi350x"),
        ("MI355 OAM", 256, 288, 0, "gfx950-256"),
        ("MI350 OAM", 256, 288, 0, "gfx950-256-mi350x"),
        ("MI300X", 38, 48, 2100, "gfx942-38"),
        ("MI325X", 38, 32, 2100, "gfx942-38-mi325x"),
        ("MI300A", 38, 24, 2100, "gfx942-38-mi300a"),
        ("Radeon Graphics", 152, 96, 2100, "gfx942-152"),
        ("Radeon Graphics", 152, 128, 2100, "gfx942-152-mi325x"),
        ("MI325X", 304, 256, 2100, "gfx942-304-mi325x"),
        ("MI300A", 228, 128, 2100, "gfx942-228"),
    ],
)
def test_unlike_amd_models_have_unlike_keys_whole_or_partitioned(name, cus, gib, mhz, key):
    properties = amd(key[:6], cus, f"AMD {name}")
    vars(properties).update(total_memory=gib << 30, clock_rate=mhz * 1000)
    assert device_from_properties(properties, 0, rocm=True).key == named_device(key).key == key


def test_under_rocm_torch(monkeypatch):
    """HIP_VISIBLE_DEVICES is applied by the runtime, so torch's numbering is the one to follow."""
    visible = [amd("gfx942:sramecc+:xnack-", 304), amd("gfx950:sramecc+:xnack-")]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "6,3")
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    for name, value in {"is_available": True, "device_count": 2, "current_device": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda d: visible[d if isinstance(d, int) else d.index])
    assert [(d.key, d.torch_name) for d in map(resolve_device, ["cuda:0", None])] == [
        ("gfx942-304", "cuda:0"),
        ("gfx950-256", "cuda:1"),
    ]
    assert [fp8_dtype(torch.device("cuda", i)) for i in (0, 1)] == [torch.float8_e4m3fnuz, torch.float8_e4m3fn]
    with pytest.raises(ValueError, match="cuda:3 is not there"):
        resolve_device("cuda:3")


@pytest.mark.slow
def test_doctor_says_why_a_variant_is_unavailable(db):
    report = cli_json("doctor", "--device", "cpu")
    working = {row["variant"] for row in report["variants"] if row["status"] == "ok"}
    assert working == {"torch_blocked", "torch_bmm", "torch_sdpa"}
    assert all(row["reason"] for row in report["variants"] if row["variant"] not in working)
    assert not db.exists()


def test_doctor_reports_a_wrong_variant():
    task = write_task(extra='Variant("broken", lambda x, config: x)')
    text = cli("doctor", "--task", task, "--shape", 8, "--device", "cpu", expect=1).stdout
    assert "wrong_result" in text
    assert "on the leaderboard" in text


def test_differences_from_the_leaderboard():
    found = {"gpu": "gfx950-256", "torch": "2.10.0+rocm7.1", "hip": "7.2.1", "triton": "3.6.0+abc"}
    assert [line.split(":")[0] for line in differences_from_leaderboard(found)] == ["hip", "aiter"]


def test_the_strangers_aiter_is_not_imported(tmp_path):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter/__init__.py").write_text("raise SystemExit('imported')")
    code = """
from autotune.core.devices import MI355X
from autotune.tasks.mxfp4 import task
print(task.variant("aiter_a16wfp4").why_unavailable(MI355X))
"""
    assert "unrelated package" in python("-c", code)


@pytest.mark.gpu
def test_every_variant_that_is_not_aiters_passes_doctor():
    rows = cli_json("doctor")["variants"]
    assert {row["status"] for row in rows if not row["variant"].startswith("aiter")} == {"ok"}
