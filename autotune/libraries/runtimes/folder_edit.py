"""The changes that one export makes to a folder of the runtimes' config files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.core.files import read_text
from autotune.formats.format import require_read_back
from autotune.formats.json_edit import NO_FILE, JsonFile
from autotune.libraries.runtimes.file_names import ConfigName
from autotune.libraries.runtimes.file_places import (
    SHIPPED,
    VARIABLES,
    RuntimeFolder,
    copies_in,
    first_read,
    installed_configs,
    running_version,
    version_folders,
)
from autotune.libraries.runtimes.file_rows import NO_ROW, accepted, checked_rows, rows_at
from autotune.libraries.runtimes.layers import RUNTIMES, Stretch
from autotune.libraries.runtimes.nearest_keys import Rows, Steps, fewest_keys, merged, overlaid, steps_of

_KINDS = {"moe": "MoE", "gemm": "block-GEMM", "ssm": "state-update"}


class FolderEdit:
    """Files are planned with `put`, each on top of those before it. `texts` then gives those that change.

    left_out: why some configs could not be written.
    """

    def __init__(self, path: Path, warnings: list[str]) -> None:
        self.folder, self.warnings = RuntimeFolder(path), warnings
        self.left_out: list[str] = []
        self.planned: dict[ConfigName, dict[Path, Rows]] = {}
        self._tuned: set[Path] = set()

    def takes(self, name: ConfigName) -> bool:
        """False if the folder is a part of a runtime that is no place for this file."""
        if not (has_place := self._configs(name) is not None):
            kind = f"{RUNTIMES[name.runtime]}'s {_KINDS[name.kind]} files"
            self.left_out.append(f"{kind} are left out, since they are not read from {self.folder.path}")
        return has_place

    def _configs(self, name: ConfigName) -> Path | None:
        return self.folder.configs(name.runtime, name.kind)

    def path_of(self, name: ConfigName, version: str = "") -> Path:
        configs = self._configs(name)
        assert configs
        if name.is_versioned:
            configs /= self.folder.version or version or running_version()
        return configs / str(name)

    def shipped_copies(self, name: ConfigName) -> list[Path]:
        in_folder = self._configs(name) if self.folder.shipped else None
        return copies_in(in_folder or installed_configs(name.runtime, name.kind), name)

    def rows_before(self, name: ConfigName, version: str = "") -> Rows:
        """What serves the layer so far: the planned file, else the folder's, else the shipped one.

        With `version`, what a copy for that Triton would replace or hide on the disk.
        """
        planned, wanted = {} if version else self.planned.get(name, {}), self.path_of(name, version).parent.name
        copies = copies_in(self._configs(name), name) or self.shipped_copies(name)
        copies = [*planned, *copies] if name.is_versioned else [*planned] or copies
        path = first_read([path for path in copies if path.parent.name == wanted] or copies)
        return planned[path] if path in planned else rows_at(path)

    def put(self, name: ConfigName, rows: Rows, is_tuned: bool, version: str = "") -> None:
        self.planned.setdefault(name, {})[path := self.path_of(name, version)] = rows
        if is_tuned:
            self._tuned.add(path)

    def steps_with(self, name: ConfigName, stretches: Sequence[Stretch], before: Rows) -> Steps:
        """The tuned stretches, and elsewhere what `before` serves. Only if it is empty do the other stretches count."""
        steps = overlaid(steps_of(before), (each for each in stretches if each.is_tuned or not before))
        return merged({low: accepted(name, row, self.warnings) for low, row in steps.items()})

    def put_stretches(self, name: ConfigName, stretches: Sequence[Stretch], before: Rows) -> None:
        self.put(name, fewest_keys(self.steps_with(name, stretches, before), before), is_tuned=True)

    def put_second_gemm(self, name: ConfigName, stretches: Sequence[Stretch]) -> None:
        """A config was timed in both GEMMs of its layer, so a `_down` file that serves the second gets it too."""
        down = replace(name, down=True)
        if name.reads_down and stretches and (before := self.rows_before(down)):
            if name.runtime == "vllm":  # in this file the flag would switch to a path that was not timed
                stretches = [
                    s._replace(config={n: v for n, v in s.config.items() if n != "USE_TMA"}) for s in stretches
                ]
            self.put_stretches(down, stretches, before)

    def texts(self) -> dict[Path, str]:
        files = {}
        for name, copies in self.planned.items():
            for path, rows in copies.items():
                present = JsonFile.read(path) if os.path.exists(path) else NO_FILE
                if (text := self._text(name, path, present, rows)) != present.text:
                    files[path] = text
        versioned = (path for name, copies in self.planned.items() if name.is_versioned for path in copies)
        if not self.folder.shipped and any(path in files or path in self._tuned for path in versioned):
            files |= self._carried_over()
        return files

    def _text(self, name: ConfigName, path: Path, present: JsonFile, rows: Rows) -> str:
        served = steps_of(checked_rows(path, present.rows))
        if steps_of(rows) == served and path not in self._tuned:
            return present.text
        rows = {key: accepted(name, row, self.warnings) for key, row in rows.items()}
        is_tolerated = name.runtime == "vllm" and name.kind != "gemm"  # the other lookups take every key for a number
        members = {NO_ROW: present.rows[NO_ROW]} if NO_ROW in present.rows and is_tolerated else {}
        if steps_of(rows) == served and (members or NO_ROW not in present.rows):
            return present.text.removeprefix("\ufeff")  # no runtime reads a file that has this mark
        members |= {str(key): dict(row) for key, row in rows.items()}
        text = present.with_only(members).removeprefix("\ufeff")
        require_read_back(list(checked_rows(path, JsonFile.of(text, path).rows).items()), list(rows.items()))
        return text

    def _carried_over(self) -> dict[Path, str]:
        """SGLang's variable takes the place of its own folder, whose files would be lost unless they are copied."""
        shipped, configs = installed_configs("sglang", "moe"), self.folder.configs("sglang", "moe")
        if not (shipped and configs):
            return {}
        present = {path.name for folder in version_folders(configs) for path in folder.glob("E=*.json")}
        present |= {path.name for path in self._tuned if path.parent.parent == configs}
        files = {}
        for source in RuntimeFolder(shipped).files():
            if source.name not in present and (name := ConfigName.parse(source.name, "sglang")):
                path = self.path_of(name, source.parent.name).with_name(source.name)
                if path not in self.planned.get(name, ()):
                    files[path] = self._copy(name, source)
        return files

    def _copy(self, name: ConfigName, source: Path) -> str:
        if not name.block_k:
            return read_text(source)
        file = JsonFile.read(source)
        rows = {str(key): accepted(name, row, self.warnings) for key, row in checked_rows(source, file.rows).items()}
        return file.text if rows == file.rows else file.with_only(rows)

    def advice(self) -> Iterator[str]:
        """What the user must do for the runtimes to read the files."""
        kinds = {(name.runtime, name.kind) for name in self.planned}
        for runtime, title in RUNTIMES.items() if not self.folder.shipped else ():
            own = {kind for owner, kind in kinds if owner == runtime}
            if own - {"gemm"} and (configs := self.folder.configs(runtime, "moe")):
                folder = configs.absolute()
                if runtime == "vllm":
                    yield f"For {title}, set {VARIABLES[runtime]}={folder}"
                elif folder.name == "configs":
                    yield f"For {title}, set {VARIABLES[runtime]}={folder.parent}"
                else:
                    yield f"For {title}, rename {folder} to configs, and set {VARIABLES[runtime]}={folder.parent}"
            installed = installed_configs(runtime, "gemm")
            if "gemm" in own:
                yield (
                    f"{title} ignores {VARIABLES[runtime]} for the block GEMM: copy the N=*.json files to "
                    f"{installed or runtime / SHIPPED[runtime, 'gemm']}. "
                    "`autotune exec` serves tuned layers regardless."
                )
            if own and not installed:
                hidden = "every MoE file that it ships" if "moe" in own and runtime == "sglang" else "a shipped file"
                yield f"{title} is not installed here, so this folder may hide {hidden}. Export where it is installed."
