"""Where aiter's config files lie, in a checkout or in a folder of copies."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.core.devices import MI355X
from autotune.errors import InputError
from autotune.spaces.aiter_files import CONFIGS_FOLDER, FAMILIES, ConfigFamily, aiter_folder

CSV_NAME = "a4w4_blockscale_tuned_gemm.csv"
WHAT_WE_READ = (
    f"Of aiter's files, autotune reads {CSV_NAME}, and gfx950-NAME.json and gfx950-NAME-N=<N>-K=<K>.json (or their "
    f"nested forms) where NAME is one of {', '.join(family.name for family in FAMILIES)}"
)
_CSV_FOLDER = "configs"
_MODEL_CSVS = f"model_configs/*{CSV_NAME.removesuffix('.csv')}*.csv"  # aiter merges these with the main one
_JSON_NAME = re.compile(r"(?:(gfx[0-9a-f]+)-)?(.*?)(?:-N=([0-9]{1,18})-K=([0-9]{1,18}))?\.json", re.IGNORECASE)

NK = tuple[int, int]


def json_kind(path: Path) -> tuple[ConfigFamily, NK | None, bool]:
    """The kernel that a JSON file is for, its N and K unless it is a default, and whether it names its device."""
    folders = [folder.name for folder in path.resolve().parents][:4]
    is_nested = folders[1:2] == ["gemm"] and len(folders) == 4 and folders[3].startswith("gfx")
    match = _JSON_NAME.fullmatch(path.name)
    arch, name, n, k = match.groups() if match else (None, path.name, None, None)
    by_name = {family.name: family for family in FAMILIES}
    if name == "DEFAULT":
        by_name, name = {family.path(True, None).parent.name.upper(): family for family in FAMILIES}, folders[0]
    if (family := by_name.get(name.upper()) if match else None) is None:
        raise InputError(f"{path} is, by its name, for the kernel {name}. {WHAT_WE_READ}")
    if folders[2 if is_nested else 0] == "gluon":
        raise InputError(f"{path} is for aiter's Gluon kernel, not the Triton one of that name. {WHAT_WE_READ}")
    arch = arch or (folders[3] if is_nested else None)
    if arch and arch.lower() != MI355X.arch:
        raise InputError(f"{path} is for {arch}, but these kernels are only known for {MI355X.arch}")
    return family, (int(n), int(k)) if n and k else None, bool(arch)


def is_default_name(name: str) -> bool:
    match = _JSON_NAME.fullmatch(name)
    return bool(match and not match[3] and match[2].upper() in ("DEFAULT", *(family.name for family in FAMILIES)))


def _package_around(folder: Path) -> Path | None:
    """The folder `aiter` of the checkout that `folder` is, or that holds it on the way to its config files."""
    folder = folder.resolve()
    above = (parent for parent in folder.parents if folder.relative_to(parent).parts[0] in ("ops", _CSV_FOLDER))
    return next((each for each in (folder / "aiter", folder, *above) if (each / CONFIGS_FOLDER).is_dir()), None)


def model_csvs(folder: Path) -> list[Path]:
    return sorted(folder.glob(_MODEL_CSVS))


def files_in(folder: Path) -> list[Path]:
    """The config files that can be imported from a checkout, or from a folder that an export wrote."""
    place = ConfigFolder(folder)
    found = [*place.csv_folder.glob(CSV_NAME), *model_csvs(place.csv_folder)]
    for family in FAMILIES:
        for nested in (False, True):
            default, other = place.json_path(family, nested, None), place.json_path(family, nested, (0, 0))
            found += default.parent.glob(default.name)
            found += sorted(other.parent.glob(other.name.replace("=0", "=*")))
    return found


@dataclass(frozen=True)
class ConfigFolder:
    """A folder that holds aiter's config files or is to receive them: a checkout, a part of one, or any other.

    layout: `flat` for the JSON files together in `gemm/`, `nested` for a folder for each kernel, None to detect it.
    """

    folder: Path
    layout: str | None = None

    @cached_property
    def _package(self) -> Path | None:
        return _package_around(self.folder)

    def _below(self, part: Path | str) -> Path:
        """Where a part of the checkout lies, or the folder itself if that is outside it, where nothing is written."""
        within = Path(os.path.relpath(self._package / part, self.folder.resolve())) if self._package else Path("..")
        return self.folder if ".." in within.parts else self.folder / within

    @property
    def csv_folder(self) -> Path:
        return self._below(_CSV_FOLDER)

    @cached_property
    def _json_folder(self) -> Path:
        return self._below(CONFIGS_FOLDER)

    @cached_property
    def _holds_flat_files(self) -> bool:
        return any(self._json_folder.glob(f"{MI355X.arch}-GEMM-*.json"))

    def json_path(self, family: ConfigFamily, nested: bool, n_k: NK | None) -> Path:
        path = family.path(nested, n_k)
        return self._json_folder / (path.name if self._holds_flat_files and not nested else path)

    @cached_property
    def is_aiters(self) -> bool:
        """Whether aiter's own files are here. If so, a new file that only repeats them is not written."""
        defaults = (self.json_path(family, nested, None) for family in FAMILIES for nested in (False, True))
        return self._package is not None or any(path.exists() for path in defaults)

    @property
    def _package_at_hand(self) -> Path | None:
        return self._package or aiter_folder()

    def json_paths(self, family: ConfigFamily, n_k: NK) -> list[Path]:
        """In the layout that was asked for, else the one that is here, else that of the aiter at hand, else both."""
        if self.layout == "flat" or (self.layout == "nested" and family.moved_first):
            return [self.json_path(family, self.layout == "nested", n_k)]
        here = [nested for nested in (True, False) if self.json_path(family, nested, None).exists()][:1]
        here = here or [nested for nested in (False, True) if self.json_path(family, nested, n_k).exists()]
        at_hand = family.nested_at_hand(self._package / CONFIGS_FOLDER if self._package else self.folder)
        return [
            self.json_path(family, nested, n_k) for nested in here or ([False, True] if at_hand is None else [at_hand])
        ]

    def json_base(self, family: ConfigFamily, n_k: NK, path: Path) -> Path | None:
        """The file that serves this N and K now. A new file replaces the default whole, so it starts from that."""
        candidates = [path, self.json_path(family, True, None), self.json_path(family, False, None)]
        if package := self._package_at_hand:
            configs = package / CONFIGS_FOLDER
            candidates += [configs / family.path(family.is_nested(configs), each) for each in (n_k, None)]
        return next((each for each in candidates if each.exists()), None)

    def csv_bases(self) -> dict[Path, Path | None]:
        """Each CSV that may be written, the main one first, with the file that it starts from."""
        source = self.csv_folder
        if not (source / CSV_NAME).exists() and self._package_at_hand:
            source = self._package_at_hand / _CSV_FOLDER
        bases = {self.csv_folder / CSV_NAME: source / CSV_NAME if (source / CSV_NAME).exists() else None}
        for base in model_csvs(source) if self.is_aiters or source == self.csv_folder else ():
            path = self.csv_folder / base.relative_to(source)
            bases[path] = path if path.exists() else base
        return bases
