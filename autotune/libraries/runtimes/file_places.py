"""Where the runtimes' config files lie: in their packages, or in a folder of the user's. Standard library only."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.core.toolchain import base_versions, package_folder
from autotune.libraries.runtimes.file_names import SIZES_NAMED, ConfigName

VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}  # the block GEMMs ignore them
SHIPPED = {
    ("vllm", "moe"): Path("model_executor/layers/fused_moe/configs"),
    ("vllm", "gemm"): Path("model_executor/layers/quantization/utils/configs"),
    ("vllm", "ssm"): Path("model_executor/layers/mamba/ops/configs/selective_state_update"),
    ("sglang", "moe"): Path("srt/layers/moe/moe_runner/triton_utils/configs"),
    ("sglang", "gemm"): Path("kernels/ops/gemm/configs"),
}
VERSION_FOLDER = re.compile(r"triton(?:_[0-9]{1,9})+")


def running_version() -> str:
    """The name of the folder in which SGLang looks first."""
    return "triton_" + "_".join(re.findall(r"[0-9]+", base_versions().get("triton", "0.0.0").partition("+")[0])[:3])


def precedence(path: Path) -> tuple[bool, list[int]]:
    """Of the copies of a file, SGLang reads the greatest: that for the running Triton, else the newest."""
    version = path.parent.name
    if not VERSION_FOLDER.fullmatch(version):
        return False, []
    return version == running_version(), [int(number) for number in version.split("_")[1:]]


def version_folders(configs: Path) -> list[Path]:
    return [path for path in sorted(configs.glob("triton_*")) if VERSION_FOLDER.fullmatch(path.name)]


def copies_in(configs: Path | None, name: ConfigName) -> list[Path]:
    folders = [] if configs is None else version_folders(configs) if name.is_versioned else [configs]
    return [folder / str(name) for folder in folders if os.path.exists(folder / str(name))]


def first_read(copies: Iterable[Path]) -> Path | None:
    return max(copies, key=precedence, default=None)


def installed_configs(runtime: str, kind: str) -> Path | None:
    package = package_folder(runtime)
    return package / SHIPPED[runtime, kind] if package else None


def path_in_use(name: ConfigName) -> Path | None:
    """The file that the installed runtime would read in this environment."""
    shipped, chosen = installed_configs(name.runtime, name.kind), os.environ.get(VARIABLES[name.runtime])
    if chosen is None or name.kind == "gemm":
        return first_read(copies_in(shipped, name))
    if name.is_versioned:  # the variable takes the place of the shipped folder
        return first_read(copies_in(Path(chosen, "configs"), name))
    return first_read(copies_in(Path(chosen), name) or copies_in(shipped, name))


@dataclass(frozen=True)
class RuntimeFolder:
    """A folder that holds config files or is to receive them: a runtime's package or checkout, a part, or any other."""

    path: Path

    @cached_property
    def _real(self) -> Path:
        return Path(os.path.realpath(self.path))

    @cached_property
    def version(self) -> str | None:
        """Its name, if it is SGLang's folder for one version of Triton."""
        return self._real.name if VERSION_FOLDER.fullmatch(self._real.name) else None

    @cached_property
    def shipped(self) -> dict[tuple[str, str], Path]:
        """By runtime and kind, the folders of shipped files that it is or holds. Empty outside a package."""
        real = self._real.parent if self.version else self._real
        found = {}
        for (runtime, kind), part in SHIPPED.items():
            parts = [each for (owner, _), each in SHIPPED.items() if owner == runtime]
            for package in (real / runtime, real / "python" / runtime, real, *real.parents):
                if (package / part).is_relative_to(real) and any(os.path.isdir(package / each) for each in parts):
                    found[runtime, kind] = real if self.version else self.path / (package / part).relative_to(real)
                    break
        return found

    def configs(self, runtime: str, kind: str) -> Path | None:
        """Where such files go, or their version folders. None if this folder is no place for them."""
        is_versioned = (runtime, kind) == ("sglang", "moe")
        if self.version:
            return self._above if is_versioned else None
        if self.shipped:
            return self.shipped.get((runtime, kind))
        return self.path / "configs" if is_versioned and not version_folders(self.path) else self.path

    @property
    def _above(self) -> Path:
        return self.path.parent if self.path.name == self.version and not self.path.is_symlink() else self._real.parent

    def files(self) -> list[Path]:
        """Those named like config files. Of SGLang's copies of one file, the one that it reads comes last."""
        if self.version:
            folders = [self.path]
        else:
            tops = dict.fromkeys(filter(None, (self.configs(*place) for place in SHIPPED)))
            nested = (folder for top in tops for folder in version_folders(top))
            folders = [*sorted(nested, key=lambda folder: precedence(folder / "file")), *tops]
        starts = [first for first, _ in SIZES_NAMED.values()]
        return [path for folder in folders for start in starts for path in sorted(folder.glob(f"{start}=*.json"))]
