"""The versions that a measurement depends on, read from disk so that nothing heavy is imported."""

import base64
import hashlib
import importlib.util
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

RELEASE = "_release"  # ends the key of a library's second version, which matters to timing but not to compiling
PACKAGE_FILES = ":files"  # ends the key of a package that a variant's code was seen to use
_RUNTIMES = ("torch", "cuda", "hip")
EDITS = "triton_edits"  # there only if the files of Triton are not those of its wheel
KNOBS = "triton_knobs"  # there only if some are set
OF_TRITON = ("triton", EDITS, KNOBS)
# The variables behind `triton.knobs` that change the compiled code.
_KNOBS = (
    *("TRITON_HIP_USE_", "AMDGCN_USE_", "AMDGCN_SCALARIZE_", "AMDGCN_ANALYZE_", "DISABLE_MMA_", "DISABLE_LLVM_OPT"),
    *("DISABLE_PTXAS_OPT", "PTXAS_OPTIONS", "TRITON_PTXAS_", "TRITON_F32_DEFAULT", "TRITON_DEFAULT_FP_FUSION"),
    *("TRITON_FORCE_DISABLE_FP_FUSION", "TRITON_DEBUG", "TRITON_OVERRIDE_ARCH", "TRITON_KERNEL_OVERRIDE"),
    *("TRITON_ENABLE_ASAN", "TRITON_SWAP_MIR", "TRITON_INSTRUMENTATION_MODE", "LLVM_PASS_PLUGIN_PATH"),
    *("TRITON_PLUGIN_PATHS", "TRITON_LIBDEVICE_PATH", "ALLOW_LHS_TMEM_LAYOUT_CONVERSION"),
)
_BASE = (*_RUNTIMES, *OF_TRITON)
_SOURCES = (".py", ".c", ".cc", ".cpp")
_BINARIES = (".so", ".bc")  # known by their size, since the compiler alone has hundreds of megabytes
_UNUSED_FOLDERS = ("__pycache__", "include", "profiler", "tools", "cupti", "instrumentation", "plugins")


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.submodule_search_locations[0]) if spec and spec.submodule_search_locations else None


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:10]


def _torch_versions() -> dict[str, str]:
    folder = package_folder("torch")
    text = (folder / "version.py").read_text() if folder else ""
    found = dict(re.findall(r"^(__version__|cuda|hip)\b[^=\n]*= *['\"](.+)['\"]", text, re.MULTILINE))
    return {"torch" if name == "__version__" else name: version for name, version in found.items()}


def _triton_build() -> dict[str, str]:
    folder = package_folder("triton")
    if folder is None:
        return {}
    version = re.search(r"__version__ = ['\"](.+)['\"]", (folder / "__init__.py").read_text())
    # The wheel's RECORD tells builds of one version apart, without hashing the compiler itself.
    files = sorted(
        line
        for record in folder.parent.glob("*triton*.dist-info/RECORD")
        for line in record.read_bytes().splitlines()
        if line.startswith(b"triton/") and b"sha256=" in line
    )
    # A build from source has no such list.
    files = files or [str((path.stat().st_size, path.stat().st_mtime)).encode() for path in folder.glob("_C/*.so")]
    build = {"triton": f"{version[1] if version else 'unknown'}+{short_hash(b''.join(files))}"}
    # In a checkout, the backends lie outside the package.
    edits = edits_in(folder, files, sorted(folder.parent.parent.glob("third_party/*/backend")))
    return build | ({EDITS: short_hash(edits)} if edits else {})


@cache
def base_versions() -> dict[str, str]:
    """Those that every measurement depends on."""
    return _torch_versions() | _triton_build()


def knobs() -> dict[str, str]:
    """The settings of Triton's compiler that are in force. Setting a knob from Python sets its variable too."""
    return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(_KNOBS) and os.environ[name]}


def knobs_entry(settings: Mapping[str, str]) -> dict[str, str]:
    """As a part of a toolchain."""
    return {KNOBS: " ".join(f"{name}={value}" for name, value in settings.items())} if settings else {}


def with_knobs(versions: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    """With these in place of its own."""
    return {name: value for name, value in versions.items() if name != KNOBS} | knobs_entry(settings)


def encode_toolchain(versions: Mapping[str, str]) -> str:
    return json.dumps(versions, sort_keys=True)


@cache
def libraries_in(toolchain: str) -> tuple[str, ...]:
    """The libraries whose versions a stored toolchain holds."""
    return tuple(name for name in json.loads(toolchain) if name not in _BASE and not name.endswith(RELEASE))


@cache
def toolchain_changed(stored: str, current: str, uses_triton: bool = True) -> bool | None:
    """None where this machine's torch is for another kind of GPU, and so says nothing of the machine measured.

    A package that the stored toolchain does not list among those that the code uses is not compared.
    """
    then, now = json.loads(stored), json.loads(current)
    if any(runtime in then and runtime not in now for runtime in _RUNTIMES):
        return None
    names = [*then, *(name for name in now if not name.endswith(PACKAGE_FILES))]
    return any(then.get(name) != now.get(name) for name in names if uses_triton or name not in OF_TRITON)


def edits_in(folder: Path, listed: Sequence[bytes], more_folders: Sequence[Path] = ()) -> bytes:
    """Empty for an untouched install. `listed` has the lines of the wheel's RECORD; a source build has none."""
    rows = [line.decode(errors="replace").rsplit(",", 2) for line in listed if line.count(b",") >= 2]
    recorded = {(name, mark) for name, digest, size in rows for mark in (digest, size)}
    found = [mark for top in (folder, *more_folders) for mark in _marks(top) if mark not in recorded]
    return repr(sorted(found)).encode() if found else b""


def _marks(top: Path) -> Iterator[tuple[str, str]]:
    """Each file's name, with its hash or size, as a RECORD spells them."""
    for parent, folders, names in os.walk(top, followlinks=True):
        folders[:] = [name for name in folders if name not in _UNUSED_FOLDERS]
        prefix = top.name + parent.removeprefix(str(top))
        for name in names:
            if name.endswith(_SOURCES + _BINARIES) and os.path.isfile(path := os.path.join(parent, name)):
                is_source = name.endswith(_SOURCES)
                yield (
                    f"{prefix}/{name}",
                    record_hash(Path(path).read_bytes()) if is_source else str(os.path.getsize(path)),
                )


def record_hash(contents: bytes) -> str:
    """A file's hash, as a wheel's RECORD spells it."""
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(contents).digest()).decode().rstrip("=")
