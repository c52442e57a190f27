"""Where aiter's config files lie, in a checkout or in a folder of copies."""

import os
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.core.devices import MI355X
from autotune.libraries.aiter.checkout_source import CheckoutSource
from autotune.libraries.aiter.file_names import ConfigFile
from autotune.spaces.aiter_files import CONFIGS_FOLDER, FAMILIES, aiter_folder

CSV_NAME = "a4w4_blockscale_tuned_gemm.csv"
WHAT_WE_READ = f"Of aiter's CSV files, autotune reads {CSV_NAME} and those with its columns"
_CSV_FOLDER = "configs"
_MODEL_CSVS = f"model_configs/*{CSV_NAME.removesuffix('.csv')}*.csv"  # aiter merges these with the main one
_JSON_PATTERNS = ("gfx*-*.json", "*/gfx*-*.json", "gemm/*/gfx*-*.json", "gfx*/*/*/*/*.json")


def package_around(folder: Path) -> Path | None:
    """The folder `aiter` of the checkout that `folder` is, or that holds it on the way to its config files."""
    folder = folder.resolve()
    above = (parent for parent in folder.parents if folder.relative_to(parent).parts[0] in ("ops", _CSV_FOLDER))
    return next((each for each in (folder / "aiter", folder, *above) if (each / CONFIGS_FOLDER).is_dir()), None)


def model_csvs(folder: Path) -> list[Path]:
    return sorted(folder.glob(_MODEL_CSVS))


def _json_files_below(configs: Path) -> dict[Path, ConfigFile]:
    paths = sorted({path for pattern in _JSON_PATTERNS for path in configs.glob(pattern) if path.is_file()})
    files = {path.relative_to(configs): file for path in paths if (file := ConfigFile.at(path))}
    # GEMM files in a folder of another name are somebody's spare copies.
    folders = ("gemm", "gluon")
    return {p: f for p, f in files.items() if not f.is_gemm or len(p.parts) != 2 or p.parts[0] in folders}


def files_in(folder: Path) -> list[Path]:
    """The config files that can be imported from a checkout, or from a folder that an export wrote."""
    place = ConfigFolder(folder)
    jsons = [path for path, file in place.json_files.items() if file.arch == MI355X.arch and place.is_read(path)]
    return [*place.csv_folder.glob(CSV_NAME), *model_csvs(place.csv_folder), *jsons]


def left_out_of(folder: Path) -> list[str]:
    """A warning for each kind of config file that `files_in` passes over."""
    place, said = ConfigFolder(folder), []
    if others := [file.arch for file in place.json_files.values() if file.arch != MI355X.arch]:
        said.append(f"{folder}: left out {len(others)} file(s) for {', '.join(sorted(set(others)))}.")
    if dead := [
        path for path, file in place.json_files.items() if file.arch == MI355X.arch and not place.is_read(path)
    ]:
        said.append(f"{folder}: left out {len(dead)} file(s), such as {dead[0].name}, whose family has moved.")
    return said


@dataclass(frozen=True)
class ConfigFolder:
    """A folder that holds aiter's config files or is to receive them: a checkout, a part of one, or any other.

    layout: `flat` for the JSON files together in `gemm/`, `nested` for a folder for each kernel, None to detect it.
    """

    folder: Path
    layout: str | None = None

    @cached_property
    def package(self) -> Path | None:
        """None unless the folder is a checkout or a part of one."""
        return package_around(self.folder)

    @cached_property
    def _package_at_hand(self) -> Path | None:
        return self.package or aiter_folder()

    @cached_property
    def source(self) -> CheckoutSource:
        return CheckoutSource.of(self._package_at_hand)

    def _within(self, part: Path | str) -> Path | None:
        """Where a part of the checkout lies, unless that is outside the folder, where nothing is written."""
        within = Path(os.path.relpath(self.package / part, self.folder.resolve())) if self.package else Path("..")
        return None if ".." in within.parts else self.folder / within

    @property
    def csv_folder(self) -> Path:
        return self._within(_CSV_FOLDER) or self.folder

    @cached_property
    def _holds_flat_files(self) -> bool:
        return any(file and file.is_gemm for file in map(ConfigFile.at, self.folder.glob("gfx*-*.json")))

    def json_path(self, name: Path) -> Path:
        """The place in this folder of a file that aiter keeps at `name` below its `configs`."""
        if path := self._within(CONFIGS_FOLDER / name):
            return path
        if name.parts[0] == "gemm":
            return self.folder / (name.relative_to("gemm") if self._holds_flat_files else name)
        is_loose = name.name.startswith("gfx") and (self.folder / name.name).exists()
        return self.folder / (name.name if is_loose else name)

    def holds(self, name: Path) -> bool:
        """False if this folder is a part of a checkout, and that file belongs in another part."""
        return not self.package or bool(self._within(CONFIGS_FOLDER / name))

    def at_hand(self, name: Path) -> Path | None:
        """That file in the checkout around this folder, else in the aiter that is installed or named."""
        path = self._package_at_hand and self._package_at_hand / CONFIGS_FOLDER / name
        return path if path and path.exists() else None

    @cached_property
    def json_files(self) -> dict[Path, ConfigFile]:
        """Those in this folder, of every architecture."""
        if not self.package:
            return {self.folder / name: file for name, file in _json_files_below(self.folder).items()}
        found = _json_files_below(self.package / CONFIGS_FOLDER).items()
        return {path: file for name, file in found if (path := self._within(CONFIGS_FOLDER / name))}

    @cached_property
    def json_names(self) -> dict[Path, ConfigFile]:
        """The files that an edit can start from, by their paths below `configs`. Those at hand come last."""
        found = {} if self.package else _json_files_below(self.folder)
        return found | (_json_files_below(self._package_at_hand / CONFIGS_FOLDER) if self._package_at_hand else {})

    def is_read(self, path: Path) -> bool:
        """False for one of `json_files` that is left over from before its family was moved."""
        file = self.json_files[path]
        if not (self.package and file.is_gemm) or path.name != file.flat().name:
            return True
        return not self.at_hand(file.default.nested())

    @cached_property
    def is_aiters(self) -> bool:
        """Whether aiter's own files are here. If so, a new file that only repeats them is not written."""
        defaults = (self.json_path(family.path(nested, None)) for family in FAMILIES for nested in (False, True))
        return self.package is not None or any(path.exists() for path in defaults)

    def gemm_names(self, file: ConfigFile) -> list[Path]:
        """Below `configs`, in the layout that was asked for, else that here, else that at hand, else both."""
        (flat, nested), family = file.usual_paths, file.mxfp4_family
        if self.layout == "flat" or (self.layout == "nested" and family and family.moved_first):
            return [nested if self.layout == "nested" else flat]
        places = list(zip(file.paths, file.default.paths, strict=True))
        return (
            [name for name, default in places if self.json_path(default).exists()][:1]
            or [name for name in reversed(file.paths) if self.json_path(name).exists()]
            or [name for name, default in places if self.at_hand(default)][:1]
            or ([nested] if self.layout and not family else [flat, nested])
        )

    def gemm_base(self, file: ConfigFile, name: Path, edited: Container[Path] = ()) -> Path | None:
        """The file that serves these lookups now. A new file replaces it whole, so it starts from that.

        edited: the files of this export so far, which may not be on the disk yet.
        """
        place = file.paths.index(name)
        read = next((index for index, default in enumerate(file.default.paths) if self.at_hand(default)), place)
        here = [self.json_path(each.paths[place]) for each in file.fallbacks]
        at_hand = [self.at_hand(each.paths[read]) for each in file.fallbacks]
        if file.mxfp4_family:
            candidates = [*here, *map(self.json_path, file.default.usual_paths), *at_hand]
        else:  # a default file here may be from an export, and then says nothing of this N and K
            candidates = [path for pair in zip(here, at_hand, strict=True) for path in pair]
        return next((path for path in candidates if path and (path in edited or path.exists())), None)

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
