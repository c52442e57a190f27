"""What the path of one of aiter's JSON files says about it, and the paths that such a file may have."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.core.devices import MI355X
from autotune.libraries.aiter.checkout_source import folded
from autotune.spaces.aiter_files import FAMILIES, ConfigFamily

TRITON, GLUON = "triton", "gluon"
_ARCH = re.compile(r"gfx[0-9a-f]+", re.IGNORECASE)
_STEM = r"(?P<name>\w+(?:-\w+)*?)(?:-(?P<suffix>\w+=[\w=-]+))?"
_FILE_NAME = re.compile(rf"(?:(?P<arch>{_ARCH.pattern})-)?{_STEM}\.json", re.IGNORECASE | re.ASCII)
_GEMM_NAME = re.compile(r"(?:^|_)gemm_|^ff_")  # folded; for a file that has been copied out of its folder
_N_K = re.compile(r"(?:(.*)-)?N=([0-9]{1,18})-K=([0-9]{1,18})", re.IGNORECASE)


@dataclass(frozen=True)
class ConfigFile:
    """One JSON file, in whichever layout.

    arch: empty if its path does not say.
    suffix: such as `N=512-K=7168`; empty for a family's default file.
    backend: None for a lookup that takes whichever it finds.
    is_gemm: it is laid out for `get_gemm_config`. Any other file has rows that its op knows by name.
    """

    arch: str
    name: str
    suffix: str = ""
    backend: str | None = None
    is_gemm: bool = True

    @classmethod
    def at(cls, path: Path) -> "ConfigFile | None":
        """None unless it is named as aiter names them. A nested default file gets its folder's name."""
        if not (match := _FILE_NAME.fullmatch(path.name)):
            return None
        folders = [*(folder.name for folder in path.resolve().parents), "", "", ""][:4]
        arch, name, suffix = match["arch"] or "", match["name"], match["suffix"] or ""
        if name == "DEFAULT":
            name = folders[0]
        if not arch and _ARCH.fullmatch(folders[3]):
            arch, backend, is_gemm = folders[3], folders[2], folders[1] == "gemm"
        else:
            backend = GLUON if GLUON in (folders[0], folders[1] == "gemm" and folders[2]) else TRITON
            is_gemm = bool(_GEMM_NAME.search(folded(name))) or (bool(arch) and folders[0] == "gemm")
        return cls(arch.lower(), name, suffix, backend, is_gemm) if arch or is_gemm else None

    @property
    def stem(self) -> str:
        return "-".join(filter(None, [self.name, self.suffix]))

    @property
    def sizes(self) -> tuple[str, int | None, int | None]:
        """The part of the suffix that is not N and K, then those two."""
        match = _N_K.fullmatch(self.suffix)
        return (match[1] or "", int(match[2]), int(match[3])) if match else (self.suffix, None, None)

    @property
    def mxfp4_family(self) -> ConfigFamily | None:
        if self.arch not in ("", MI355X.arch) or self.backend not in (None, TRITON) or self.sizes[0]:
            return None
        return next((family for family in FAMILIES if folded(family.name) == folded(self.name)), None)

    def is_of_family(self, other: "ConfigFile") -> bool:
        return (self.arch, folded(self.name)) == (other.arch, folded(other.name))

    @property
    def default(self) -> "ConfigFile":
        return replace(self, suffix="")

    @property
    def fallbacks(self) -> list["ConfigFile"]:
        """This GEMM file, then those that serve its lookups while it is missing."""
        rest, n, k = self.sizes
        any_batch = [replace(self, suffix=f"N={n}-K={k}")] if n and rest.startswith("B=") else []
        return list(dict.fromkeys([self, *any_batch, self.default]))

    def nested(self, backend: str | None = None) -> Path:
        name = f"{self.stem}.json" if self.suffix else "DEFAULT.json"
        return Path(self.arch, backend or self.backend or TRITON, "gemm", folded(self.name), name)

    def flat(self, backend: str | None = None) -> Path:
        return Path("gemm", backend or "", f"{self.arch}-{self.stem}.json")

    @property
    def paths(self) -> list[Path]:
        """Where a GEMM file may lie below `configs`. aiter reads only the first folder with a default file."""
        if self.backend:
            return [self.nested(), self.flat(self.backend), self.flat()]
        return [self.nested(TRITON), self.nested(GLUON), self.flat()]

    @property
    def usual_paths(self) -> tuple[Path, Path]:
        """In the flat layout, and in the nested one."""
        return self.flat(None if self.backend == TRITON else self.backend), self.nested()
