"""Python packages as whole sets of files, for code that is too large to follow name by name. Nothing is imported.

An installed package is known by its version and its RECORD, the list of files and hashes that the installer wrote. Its
*edits* are the source files that differ from that list. A checkout has no such list, so all its files are edits.
"""

import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from autotune.core.toolchain import record_hash, short_hash

# The toolchain's versions cover the first two. The rest hold no kernels of the user's, and are large.
GENERAL_PACKAGES = frozenset({
    *("torch", "triton", "autotune", *sys.stdlib_module_names),
    *("numpy", "scipy", "einops", "pandas", "sympy", "matplotlib", "jax", "tensorflow"),
    *("packaging", "typing_extensions", "pytest", "_pytest", "IPython"),
})  # fmt: skip
_BINARIES = (".so", ".hsaco", ".cubin")
_GPU_FILES = (".cu", ".cuh", ".hip", ".ptx", ".hsaco", ".cubin")
KERNEL_FILES = (".c", ".cc", ".cpp", ".h", ".hpp", ".s", ".so", *_GPU_FILES)

_KERNEL_LANGUAGES = {"triton", "tilelang", "cutlass", "helion"}
_INSTALLERS = {"pip", "setuptools", "distutils"}  # merely looking for these changes how setuptools behaves
_MOST_BYTES_READ = 100 << 20  # of Python source, in search of the packages that others import
_MOST_OTHER_FILES = 50_000
_LARGEST_WRAPPER = 256 << 10
_LARGEST_BINARY_READ = 4 << 20
# Each pattern starts with a literal, which makes the search several times faster than one anchored to a line's start.
_FROM = re.compile(rb"from (\w+)[\w.]* import\b")
_IMPORT = re.compile(rb"import(?:(?:(?<=\nimport)|(?<=[ \t:;] import)|(?<=\timport)) |_module\(\s*['\"])([\w., ]+)")


class _PythonFiles(NamedTuple):
    hashes: dict[str, str]
    imports: set[str]
    has_triton_kernels: bool


class Package:
    """A top-level package or module. `paths` are its folders, or its one file."""

    def __init__(self, name: str, paths: Iterable[Path]) -> None:
        self.name, self._paths = name, list(paths)
        self._records = [record for path in self._paths for record in _records_in(path.parent).get(name, ())]
        self.is_installed = bool(self._records)

    @cached_property
    def version(self) -> str:
        """Of an installed package: its version numbers, with a hash of RECORD that tells builds apart."""
        numbers = {record.parent.stem.partition("-")[2] for record in self._records}
        return f"{','.join(sorted(numbers))}+{short_hash(repr(sorted(self._recorded.items())).encode())}"

    @cached_property
    def python_bytes(self) -> int:
        return sum(stat.st_size for name, (_, stat) in self._files.items() if name.endswith(".py"))

    @property
    def python_digest(self) -> str:
        return short_hash(repr(sorted(self._python.hashes.items())).encode())

    @property
    def imports(self) -> set[str]:
        """The top-level names that its files import, anywhere in them."""
        return self._python.imports

    @cached_property
    def has_kernels(self) -> bool:
        suffixes = _GPU_FILES + (".so",) * ("torch" in self.imports)
        has_files = any(name.endswith(suffixes) for name in self._files)
        return has_files or self._python.has_triton_kernels or not self.imports.isdisjoint(_KERNEL_LANGUAGES)

    @property
    def may_have_kernels(self) -> bool:
        """A guess from its files' names, for a package that is not read."""
        return any(name.endswith(_GPU_FILES) or "triton" in name or "kernel" in name for name in self._files)

    @property
    def may_launch_kernels(self) -> bool:
        """Its own or another package's. A large package that does not use torch is a general one."""
        return self.has_kernels or "torch" in self.imports or self.python_bytes <= _LARGEST_WRAPPER

    @cached_property
    def edits(self) -> str:
        """A digest of the files that differ from RECORD; empty for an untouched install."""
        return self._digest_of_edits(self._python.hashes)

    @cached_property
    def edits_by_date(self) -> str:
        """Like `edits`, but a file with its recorded size that is no newer than RECORD is not read."""
        return self._digest_of_edits({})

    def _digest_of_edits(self, hashes: dict[str, str]) -> str:
        installed_at = min((record.stat().st_mtime_ns for record in self._records), default=0)
        edits = []
        for name, (path, stat) in self._files.items():
            recorded, size = self._recorded.get(name, ("", ""))
            is_large = name.endswith(_BINARIES) and stat.st_size > _LARGEST_BINARY_READ
            if self.is_installed and not recorded and not name.endswith(".py"):
                continue  # built as the package ran
            if name not in hashes and size == str(stat.st_size) and (is_large or stat.st_mtime_ns <= installed_at):
                continue
            # The linker puts a hash of the whole binary near its start.
            found = hashes.get(name) or record_hash(_read(path, _LARGEST_BINARY_READ if is_large else -1))
            if found != recorded:
                edits.append((name, found, stat.st_size))
        return hashlib.sha256(repr(sorted(edits)).encode()).hexdigest() if edits else ""

    @cached_property
    def _recorded(self) -> dict[str, tuple[str, str]]:
        """Each file's hash and size, without the scripts and notes that differ from one installer to another."""
        lines = (line for record in self._records for line in _read(record).decode(errors="replace").splitlines())
        rows = (line.rsplit(",", 2) for line in lines if ",sha256=" in line and ".dist-info/" not in line)
        return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3 and not row[0].startswith(("../", "bin/"))}

    @cached_property
    def _files(self) -> dict[str, tuple[str, os.stat_result]]:
        """By their names in RECORD."""
        found = {}
        for top in self._paths:
            above = len(os.path.join(top.parent, ""))
            for path in _source_files(top):
                try:
                    found[path[above:]] = path, os.stat(path)
                except OSError:  # a broken link
                    continue
        return found

    @cached_property
    def _python(self) -> _PythonFiles:
        named: set[bytes] = set()
        hashes, has_kernels = {}, False
        for name, (path, _) in self._files.items():
            if name.endswith(".py"):
                hashes[name] = record_hash(text := _read(path))
                named.update(_FROM.findall(text), _IMPORT.findall(b"\n" + text))
                has_kernels = has_kernels or b"triton.jit" in text
        names = (re.split("[. ]", each.strip())[0] for listed in named for each in listed.decode().split(","))
        return _PythonFiles(hashes, set(filter(str.isidentifier, names)), has_kernels)


def _read(path: str | Path, size: int = -1) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(size)
    except OSError:
        return b""


def _source_files(top: Path) -> list[str]:
    """Outside build folders and environments. A folder of data may bear a package's name, so the search is limited."""
    found, links, others = [], {os.path.realpath(top)}, 0

    def search(folder: str) -> None:
        nonlocal others
        _, folders, names = next(os.walk(folder), ("", [], []))
        if "pyvenv.cfg" in names or (os.path.basename(folder) == "build" and "__init__.py" not in names):
            return
        sources = [f"{folder}/{name}" for name in names if name.endswith((".py", *KERNEL_FILES))]
        found.extend(sources)
        others += len(names) - len(sources)
        for path in (f"{folder}/{name}" for name in sorted(folders) if name != "__pycache__" and name[0] != "."):
            if others > _MOST_OTHER_FILES and not sources:
                return
            if os.path.islink(path):
                if (target := os.path.realpath(path)) in links:
                    continue
                links.add(target)
            search(path)

    search(str(top))
    return [str(top)] if top.is_file() else found


@cache
def _records_in(folder: Path) -> dict[str, list[Path]]:
    """The RECORD files of a folder such as site-packages, by the top-level names that they list."""
    found: dict[str, list[Path]] = {}
    for record in sorted(folder.glob("*.dist-info/RECORD")):
        for name in set(re.findall(rb"\n(\w+)[/.]", b"\n" + _read(record))):
            found.setdefault(name.decode(), []).append(record)
    return found


def locate(name: str) -> tuple[Path | None, list[Path]]:
    """A top-level module's file, and the folders of its submodules."""
    try:
        spec = None if "." in name else importlib.util.find_spec(name)  # which would import the parent
    except (ImportError, ValueError):
        spec = None
    file = Path(spec.origin) if spec and spec.origin and spec.has_location else None
    return file, [*map(Path, (spec and spec.submodule_search_locations) or ())]


@cache
def find_package(name: str) -> Package | None:
    """None for what can't be imported by name, such as a script, a task file or a notebook."""
    file, folders = (None, []) if name in ("", "__main__", "__mp_main__") else locate(name)
    return Package(name, folders) if folders else Package(name, [file]) if file else None


@dataclass(frozen=True)
class PackageSummary:
    """What stands for some packages in the identity of code that uses them.

    edits: a digest for each package that has any. They count as code.
    installed: the names of those whose versions count as toolchain.
    """

    edits: tuple[str, ...]
    installed: frozenset[str]


@cache
def summarise_packages(names: frozenset[str]) -> PackageSummary:
    """Of these packages, and of those that they import in turn which hold kernels or are a part of the same project.

    The nearest and smallest are read first. One that does not fit the budget is judged by its files' names and dates.
    """
    edits, installed, seen, bytes_left = [], set(), {*names, *GENERAL_PACKAGES, *_INSTALLERS}, _MOST_BYTES_READ
    waiting, of_the_project = set(names), set()
    while waiting:
        packages, waiting = [*filter(None, map(find_package, waiting))], set()
        for package in sorted(packages, key=lambda package: (package.python_bytes, package.name)):
            is_wanted = package.name in names or (package.name in of_the_project and not package.is_installed)
            is_read = package.name in names or not package.is_installed or package.python_bytes <= bytes_left
            if is_wanted or (package.has_kernels if is_read else package.may_have_kernels):
                if digest := package.edits if is_read else package.edits_by_date:
                    edits.append(f"{package.name} has the edits {digest}")
                if package.is_installed:
                    installed.add(package.name)
            bytes_left -= package.python_bytes if is_read else 0
            if is_read and (is_wanted or package.may_launch_kernels):
                waiting |= package.imports - seen
                seen |= package.imports
                if is_wanted and not package.is_installed:
                    of_the_project |= package.imports
    return PackageSummary(tuple(sorted(edits)), frozenset(installed))


def forget_packages() -> None:
    """Their files are read again at the next question."""
    for remembered in (_records_in, find_package, summarise_packages):
        remembered.cache_clear()
