import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, python

pytest.importorskip("hatchling")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_when_installed_outside_the_checkout(source, tmp_path):
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, requirement)
    environment = {
        "PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}",
        "AUTOTUNE_DB": "store",
        "HOME": str(tmp_path),
    }
    where = subprocess.check_output(
        [sys.executable, "-c", "import autotune; print(autotune.__file__)"], env=environment
    )
    assert where.decode().startswith(str(site))
    best = ["best", "--task", "mxfp4", "--shape", "64,7168,2048", "--device", "mi355x"]
    assert b"shipped with autotune" in subprocess.check_output([site / "bin/autotune", *best], env=environment)
    subprocess.run([site / "bin/autotune", "report", "--shipped"], env=environment, check=True)
    for command in ("run --shape 4,64,64 --trials 1", "export --format submission"):
        options = [*command.split(), "--task", "mxfp4", "--device", "cpu"]
        assert b"torch_blocked" in subprocess.check_output([site / "bin/autotune", *options], env=environment)
