"""The libraries that a variant depends on. Their versions, with those of torch and Triton, are its toolchain."""

import importlib
import importlib.util
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from autotune.core.devices import Device
from autotune.core.toolchain import (
    OF_TRITON,
    PACKAGE_FILES,
    base_versions,
    encode_toolchain,
    knobs,
    knobs_entry,
    package_folder,
)
from autotune.tasks.packages import Package, find_package

ToolchainOf = Callable[[tuple[str, ...]], str]  # one machine's toolchain, for a variant with these libraries

# Each is the `library` of the module of that name beside this one.
BUILT_IN_LIBRARIES = ("aiter",)


class Library:
    """A distribution that a variant names in `libraries`, known by its version. Built-in ones have subclasses."""

    launches_triton = False

    def __init__(self, name: str) -> None:
        self.name = name

    def versions(self) -> dict[str, str]:
        """Empty if it is not installed. Nothing heavy may be imported."""
        from importlib import metadata

        return next(({self.name: found.version} for found in metadata.distributions(name=self.name)), {})

    def folder(self) -> Path | None:
        return package_folder(self.name)

    def locate(self) -> None:
        """In a measuring worker, before the task is loaded: make `import` find the copy whose version is recorded."""

    def stand_in(self, device: Device) -> None:
        """In a compile worker, before the task is loaded: make it importable with no GPU."""

    def preload(self) -> None:
        """Import it, so that the seconds which that takes are not charged to a config."""
        if importlib.util.find_spec(self.name):
            importlib.import_module(self.name)


class UsedPackage(Library):
    """A package that a variant's code was seen to use, known by its files. Its name is like `vllm:files`."""

    def versions(self) -> dict[str, str]:
        name = self.name.removesuffix(PACKAGE_FILES)
        if name in BUILT_IN_LIBRARIES:  # its own version covers only the files that the built-in variants call
            folder = find_library(name).folder()
            return {self.name: Package(name, [folder]).python_digest} if folder else {}
        package = find_package(name)
        return {self.name: package.version} if package and package.is_installed else {}

    def preload(self) -> None:
        """The code may import it only on a path that it never takes."""


@cache
def find_library(name: str) -> Library:
    if name.endswith(PACKAGE_FILES):
        return UsedPackage(name)
    return importlib.import_module(f"autotune.tasks.{name}").library if name in BUILT_IN_LIBRARIES else Library(name)


@cache
def library_versions(name: str) -> dict[str, str]:
    return find_library(name).versions()


def versions(libraries: Iterable[str] = ()) -> dict[str, str]:
    theirs = {key: value for name in libraries for key, value in library_versions(name).items()}
    return base_versions() | knobs_entry(knobs()) | theirs


def toolchain_now(libraries: tuple[str, ...] = ()) -> str:
    """With the knobs of this moment, which a program may set for one launch."""
    return encode_toolchain(versions(libraries))


current_toolchain = cache(toolchain_now)


def compiler_toolchain(libraries: tuple[str, ...]) -> str:
    """All that a compile depends on, so that a screen made beside a CPU torch holds beside a ROCm one."""
    return encode_toolchain({name: v for name, v in versions(libraries).items() if name in (*OF_TRITON, *libraries)})
