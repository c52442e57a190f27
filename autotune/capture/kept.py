"""A capture that outlives its run: `--keep DIR` writes it, and `--from DIR` reads it.

Later releases must read it, so it names nothing of ours. A field that is renamed here needs a new VERSION.
"""

import hashlib
import importlib.util
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from autotune.capture.folder import (
    PREFIX,
    CapturedCall,
    CapturedKernel,
    CaptureFolder,
    CountsTable,
    LaunchCounts,
    LaunchFolder,
    Note,
    Wanted,
)
from autotune.capture.program import Ending
from autotune.core.devices import CPU, Device
from autotune.core.files import first_bytes, parse_json_object, read_lines, write_atomically
from autotune.core.toolchain import base_versions
from autotune.errors import InputError, summarise
from autotune.libraries.aiter.lookups import PACKAGE, AiterCopy
from autotune.records import Shape, config_from_json
from autotune.serve.calls.lookups import Question
from autotune.tasks.fingerprint import Fingerprint
from autotune.tasks.library import find_library, library_versions

FORMAT, VERSION = "autotune capture", 1
MANIFEST = "manifest.json"
_DATA, _MARK = "launches-", "part-of-a-capture"
_ASKED = ("patterns", "widen", "functions", "lookups", "params", "keys")


def holds_text(path: Path) -> str:
    return f"{path} holds the program's tensors, and code that --from executes"


def prepare_to_keep(path: Path) -> None:
    """Before the program runs. An earlier capture is replaced only once the new one is whole."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        is_ours = FORMAT.encode() in first_bytes(path / MANIFEST)
        names = (each.name for each in path.iterdir() if not (each.name == MANIFEST and is_ours))
        if other := next((name for name in names if not _is_left_by_us(path / name)), None):
            raise InputError(f"--keep needs a folder of its own, and {path} holds {other}")
        path.chmod(0o700)
    except OSError as error:
        raise InputError(f"can't keep the capture in {path}: {error.strerror}") from error


def _is_left_by_us(path: Path) -> bool:
    return path.name.startswith(PREFIX) or (path.name.startswith(_DATA) and (path / _MARK).is_file())


def keep(folder: CaptureFolder, ending: Ending, path: Path) -> int:
    """Returns the bytes that it takes. The live folder is inside `path`, so its files are only linked to."""
    try:
        data = Path(tempfile.mkdtemp(prefix=_DATA, dir=path))
        (data / _MARK).touch()
        launches = [_kept_launch(each, data) for each in folder.launch_folders() if each.captured()]
    except OSError as error:
        raise InputError(f"can't keep the capture in {path}: {error.strerror}") from error
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "python": platform.python_version(),
        "bytecode": importlib.util.MAGIC_NUMBER.hex(),
        "ending": asdict(ending),
        "asked": {name: getattr(folder.wanted, name) for name in _ASKED},
        "notes": sorted(folder.notes()),
        "counts": {name: asdict(counts) for name, counts in folder.counts().items()},
        "folder": data.name,
        "launches": launches,
    }
    write_atomically(path / MANIFEST, json.dumps(manifest, indent=1, default=_as_json))
    (path / MANIFEST).chmod(0o600)
    for earlier in (each for each in path.glob(f"{_DATA}*") if each.name != data.name and _is_left_by_us(each)):
        shutil.rmtree(earlier, ignore_errors=True)
    return sum({(found := each.stat()).st_ino: found.st_size for each in data.glob("*/*")}.values())


def _as_json(value: Any) -> Any:
    if isinstance(value, range):
        return [value.start, value.stop]
    return str(value) if isinstance(value, Path) else sorted(value)


def _kept_launch(launch: LaunchFolder, data: Path) -> dict[str, Any]:
    captured, files = launch.captured(), [launch.recipe, *launch.storages()] if launch.is_whole() else []
    assert captured
    (data / launch.name).mkdir(0o700)
    for file in files:
        file.chmod(0o600)
        try:
            os.link(file, data / launch.name / file.name)
        except OSError:  # some shared file systems have no links
            shutil.copy(file, data / launch.name)
    described = {name: value for name, value in asdict(captured).items() if name not in ("layouts", "seeds", "drawn")}
    return described | {
        "name": launch.name,
        "given": launch.config(),
        "files": {file.name: file.stat().st_size for file in files},
        "recipe_sha256": _digest(launch.recipe) if files else None,
    }


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@dataclass(frozen=True)
class _KeptLaunch:
    """files: none if it could not be saved. given: the config that the program ran it with."""

    name: str
    captured: CapturedKernel
    given: Mapping[str, Any] | None
    files: Sequence[Path]


class KeptCapture:
    """Making one checks that the folder is whole, and executes nothing."""

    def __init__(self, path: Path) -> None:
        self.path, manifest = path, _read_manifest(path)
        try:
            self.ending, self._asked = Ending(**manifest["ending"]), Wanted(**manifest["asked"])
            self._notes = [Note(*each) for each in manifest["notes"]]
            self._counts = {name: LaunchCounts(**each) for name, each in manifest["counts"].items()}
            self._launches = [self._launch(each, path.absolute() / manifest["folder"]) for each in manifest["launches"]]
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise InputError(f"{path / MANIFEST} is damaged: {summarise(error)}") from error

    def _launch(self, found: Mapping[str, Any], data: Path) -> _KeptLaunch:
        found, folder = dict(found), LaunchFolder(data / Path(found["name"]).name)
        _, given, sizes, digest = map(found.pop, ("name", "given", "files", "recipe_sha256"))
        files = {folder.path / Path(name).name: size for name, size in sizes.items()}
        for file, size in files.items():
            if not os.access(file, os.R_OK):
                raise InputError(f"the capture {self.path} is cut short: {file} is missing or can't be read")
            if (has := file.stat().st_size) != size:
                raise InputError(f"the capture {self.path} is cut short: {file} has {has} of its {size} bytes")
        if files and _digest(folder.recipe) != digest:
            raise InputError(f"the capture {self.path} is damaged: {folder.recipe} has changed")
        return _KeptLaunch(folder.name, _captured(found), given and config_from_json(given), list(files))

    def wanted(self, now: Wanted) -> Wanted:
        """What was asked for then, with what the options can still change."""
        if now.widen and not self._asked.widen:
            raise InputError(f"{self.path} was captured without --widen, and other tiles are planned as a program runs")
        params = {name: list(values) for name, values in {**self._asked.params, **now.params}.items()}
        return replace(self._asked, patterns=now.patterns, keys=now.keys or self._asked.keys, params=params)

    def restore(self, folder: CaptureFolder, device: Device) -> None:
        """As if the program had just run on this device. Its files are only linked to, and never changed."""
        from autotune.capture.snapshot import Recipe

        if device == CPU and (gpus := [each.captured.device for each in self._launches if each.captured.device != CPU]):
            raise InputError(f"{self.path} was captured on {gpus[0]}, so it needs a GPU on this machine")
        table = CountsTable(folder)
        for note in self._notes:
            folder.note(note)
        for name, counts in self._counts.items():
            table.put(folder.named(name), counts)
        for kept in self._launches:
            launch, captured = folder.named(kept.name), _moved(kept.captured, device)
            launch.claim()
            for file in kept.files:
                if file.name == launch.recipe.name:
                    (recipe := Recipe.read(LaunchFolder(file.parent)).moved(device == CPU)).write(launch)
                    captured = replace(
                        captured, layouts=recipe.layouts(captured.call.results.start if captured.call else None)
                    )
                else:
                    (launch.path / file.name).symlink_to(file)
            launch.describe(captured)
            if kept.files:
                launch.note_config(kept.given or {})
                launch.mark_whole()


def _read_manifest(path: Path) -> dict[str, Any]:
    if not os.access(path, os.R_OK | os.X_OK):
        why = "only its owner may read it" if os.path.exists(path) else "there is no such folder"
        raise InputError(f"can't read the capture {path}: {why}")
    if not (file := path / MANIFEST).exists():
        raise InputError(f"{path} has no {MANIFEST}: it is no capture, or its run was cut short")
    manifest = parse_json_object("".join(line for _, line in read_lines(file)), file, "is cut short", "is damaged")
    if manifest.get("format") != FORMAT:
        raise InputError(f"{file} is not the manifest of a capture")
    if (version := manifest.get("version")) != VERSION:
        raise InputError(f"{path} has format {version}, from a newer autotune; upgrade autotune to read it")
    if manifest.get("bytecode") != importlib.util.MAGIC_NUMBER.hex():
        theirs = ".".join(str(manifest.get("python")).split(".")[:2])
        raise InputError(
            f"{path} holds code compiled by Python {theirs}, which Python {platform.python_version()} can't read; "
            f"run autotune under Python {theirs}, or capture again"
        )
    return manifest


def _captured(found: Mapping[str, Any]) -> CapturedKernel:
    source, call = found["source"], found["call"]
    return replace(
        CapturedKernel(**found),
        key=Shape(found["key"]),
        device=Device(**found["device"]),
        source=source and Fingerprint(**source | {name: frozenset(source[name]) for name in ("imports", "libraries")}),
        listed=list(map(config_from_json, found["listed"])),
        barred=list(map(config_from_json, found["barred"])),
        widened=list(map(config_from_json, found["widened"])),
        plans=set(found["plans"]),
        call=call and _call(call),
    )


def _call(found: Mapping[str, Any]) -> CapturedCall:
    places, aiter, launches = found["results"], found["aiter"], found["launches"]
    return replace(
        CapturedCall(**found),
        questions=[
            Question(each["lookup"], Shape(each["key"]), config_from_json(each["own"])) for each in found["questions"]
        ],
        results=range(*places),
        launches=launches and list(map(tuple, launches)),
        aiter=aiter and AiterCopy(**aiter | {"folder": Path(aiter["folder"])}),
    )


def _moved(captured: CapturedKernel, device: Device) -> CapturedKernel:
    """To this machine's device and toolchain."""
    then, call = captured.device, captured.call
    captured = replace(captured, device=device, versions=base_versions())
    if not (call and captured.source):
        return captured
    if then.key != device.key:
        return replace(
            captured, skipped=f"its library chose its configs for {then}, so it must be captured on {device}"
        )
    libraries = {key: value for name in captured.source.libraries for key, value in library_versions(name).items()}
    aiter = call.aiter and replace(call.aiter, folder=find_library(PACKAGE).folder() or call.aiter.folder)
    return replace(captured, call=replace(call, libraries=libraries, aiter=aiter))
