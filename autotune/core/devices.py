"""Devices, known by what their driver reports rather than by marketing name."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.core.toolchain import base_versions
from autotune.errors import InputError

_HIDING_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_CALLED = "gpu:"  # starts the key of a GPU of which only the name is known


@dataclass(frozen=True)
class Device:
    """A CPU or GPU, which is either present or only named. Results are stored under its `key`."""

    arch: str  # "cpu", "sm90", "gfx950"
    cus: int = 0
    name: str = ""
    index: int | None = None  # None for a GPU that is only named
    memory_bytes: int = 0
    serial: str = field(default="", compare=False)  # the same for one GPU, however the GPUs are numbered
    model: str = ""  # tells it from the other models of its family; empty for the family's first

    @property
    def family(self) -> str:
        """Models of one family run the same code at other speeds, so each may borrow the others' winners."""
        return self.arch if self.arch == "cpu" or self.arch.startswith(_CALLED) else f"{self.arch}-{self.cus}"

    @property
    def key(self) -> str:
        return f"{self.family}-{self.model}" if self.model else self.family

    @property
    def backend(self) -> str:
        return "cpu" if self.arch == "cpu" else "hip" if self.arch.startswith("gfx") else "cuda"

    @property
    def present(self) -> bool:
        return self.arch == "cpu" or self.index is not None

    @property
    def torch_name(self) -> str:
        return "cpu" if self.arch == "cpu" else f"cuda:{self.index}"

    def __str__(self) -> str:
        return f"{self.name} ({self.key})" if self.name else self.key


CPU = Device("cpu")
MI355X = Device("gfx950", 256, "MI355X")
_MI300X = Device("gfx942", 304, "MI300X")
_H100 = Device("sm90", 132, "H100")
_NAMED = {
    "cpu": CPU,
    "mi355x": MI355X,
    "mi350x": Device("gfx950", 256, "MI350X", model="mi350x"),
    "gfx950": MI355X,
    "mi300x": _MI300X,
    "mi325x": Device("gfx942", 304, "MI325X", model="mi325x"),
    "gfx942": _MI300X,
    "h100": _H100,
    "h200": Device("sm90", 132, "H200", model="h200"),
    "sm90": _H100,
}
# By family, each model's memory in GiB or, where that is equal, its peak clock in MHz.
_MEMORY_GIB = {_H100.family: {"": 80, "h200": 140}, _MI300X.family: {"": 192, "mi325x": 256}}
_CLOCK_MHZ = {MI355X.family: {"": 2400, "mi350x": 2200}}
# A partition has a half, a quarter or an eighth of its GPU's compute units.
_WHOLE_OF = {f"{gpu.arch}-{gpu.cus // parts}": gpu for gpu in (MI355X, _MI300X) for parts in (2, 4, 8)}
# What else the leaderboards call their GPUs.
_RUNNERS = {"mi300": "mi300x", "b200": "sm100-148", "b200_nebius": "sm100-148"}
_RUNNERS |= {"a100": "sm80-108", "l4": "sm89-58", "t4": "sm75-40"}
DEVICE_NAMES = tuple(_NAMED)


def named_device(name: str) -> Device | None:
    """The device for a name such as `mi355x` or a key such as `gfx950-128`; None for any other text."""
    name = _RUNNERS.get(name := name.strip().lower(), name)
    if name in _NAMED:
        return _NAMED[name]
    if match := re.fullmatch(r"(gfx[0-9a-f]+|sm[0-9]+)-([0-9]+)(?:-([a-z0-9]+))?", name):
        unknown = Device(match[1], int(match[2]), model=match[3] or "")
        return next((known for known in _NAMED.values() if known.key == name), unknown)
    return device_called(name.removeprefix(_CALLED)) if name.startswith(_CALLED) else None


def device_called(name: str) -> Device:
    """A GPU that only somebody's file names. Its key, such as `gpu:nvidia_l40s`, is that of no GPU that is present."""
    return Device(_CALLED + "_".join(re.findall(r"[a-z0-9]+", name.lower()) or ["unnamed"]))


def device_in_name(file_name: str) -> Device | None:
    words = re.findall(r"[a-z0-9]+", file_name.lower())
    return next((_NAMED[word] for word in words if word in _NAMED), None)


def device_from_properties(properties: Any, index: int, rocm: bool) -> Device:
    """Read torch's device properties. ROCm appends features to the architecture: `gfx950:sramecc+:xnack-`."""
    arch = properties.gcnArchName.partition(":")[0] if rocm else f"sm{properties.major}{properties.minor}"
    # Partitions of one GPU share its address, and some drivers give every GPU the same UUID.
    serial = "-".join(str(getattr(properties, name, "")) for name in ("uuid", "pci_domain_id", "pci_bus_id"))
    device = Device(arch, properties.multi_processor_count, properties.name, index, properties.total_memory, serial)
    return replace(device, model=_model(device, getattr(properties, "clock_rate", 0) / 1000))


def _model(device: Device, clock_mhz: float) -> str:
    whole = _WHOLE_OF.get(device.family, device)
    match = re.search(r"mi ?([0-9]{3})([a-z]?)", device.name.lower())
    named = match and f"mi{match[1]}{match[2] or 'x'}"  # drivers also call an MI350X "MI350 OAM"
    if named and whole is not device:  # a partition's memory depends on how that is divided too
        return "" if named == whole.name.lower() else named
    if (sizes := _MEMORY_GIB.get(whole.family)) and (gib := device.memory_bytes / 2**30) >= 1:
        # The driver keeps a few percent. An unlisted model, such as the H100 NVL, is named by its memory.
        in_all = gib * whole.cus / device.cus
        return next((model for model, size in sizes.items() if abs(in_all / size - 1) < 0.08), f"{round(gib)}gib")
    clocks = _CLOCK_MHZ.get(whole.family, {})
    if clocks and clock_mhz:
        return min(clocks, key=lambda model: abs(clocks[model] - clock_mhz))
    return named if named and named in clocks else ""  # an older torch reports no clock


def local_gpus() -> list[Device]:
    """The GPUs that torch sees, numbered after CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES is applied."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    rocm = torch.version.hip is not None
    return [device_from_properties(torch.cuda.get_device_properties(index), index, rocm) for index in range(count)]


def resolve_device(given: Any) -> Device:
    """A device from a name, `cuda:N`, a torch device, or None for torch's current one."""
    if isinstance(given, Device):
        return given
    text = "" if given is None else str(given).strip().lower()
    if device := named_device(text):
        return device
    match = re.fullmatch(r"(?:cuda(?::([0-9]+))?)?", text)
    if not match:
        raise InputError(f"unknown device {given!r}: use cpu, cuda:N, or one of {', '.join(list(_NAMED)[1:])}")
    gpus = local_gpus()
    if not gpus:
        if text:
            raise InputError(
                f"device {text} is not there: {why_gpu_is_unseen() or 'torch sees no GPU'}. Use the device cpu"
            )
        return CPU
    import torch

    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= len(gpus):
        raise InputError(f"device {text} is not there: torch sees {len(gpus)} GPU(s), numbered from cuda:0")
    return gpus[index]


def runnable_device(given: Any) -> str | None:
    """The device's name for the measuring worker, which alone may look at the GPU."""
    name = None if given is None else str(given).strip().lower()
    if name and name != "cpu" and named_device(name):
        raise InputError(f"device {given} is not there to run on: it only names a kind of GPU. Use cpu or cuda:N")
    return name


def runnable_devices(given: Any) -> list[str | None]:
    return [runnable_device(each) for each in (given or [None] if isinstance(given, list | tuple) else [given])]


def first_device(given: Any) -> Device:
    """Of those that `--device` names."""
    return resolve_device(None if (name := runnable_devices(given)[0]) == "all" else name)


def why_gpu_is_unseen(devices: Path = Path("/dev")) -> str | None:
    """To be asked when torch sees no GPU. None on a machine with no sign of an AMD one."""
    driver = devices / "kfd"
    if not driver.exists():
        return None
    return f"this machine has AMD's GPU driver ({driver}), but torch sees no GPU: {_cause(driver, devices / 'dri')}"


def _cause(driver: Path, render_folder: Path) -> str:
    versions = base_versions()
    if "hip" not in versions:
        return f"torch {versions.get('torch')} is not a ROCm build. Install one; pip may have replaced it"
    render_nodes = list(render_folder.glob("renderD*"))
    if not render_nodes:
        return f"{render_folder} has no render node. A container needs --device {render_folder} as well"
    for name, nodes in ((driver, [driver]), (render_folder / "renderD*", render_nodes)):
        if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
            return f"this user may not open {name}. Join the group that owns it, usually render or video"
    if hiding := [f"{name}={os.environ[name]!r}" for name in _HIDING_VARIABLES if name in os.environ]:
        return f"{' and '.join(hiding)} may hide it"
    return f"its ROCm {versions['hip']} may not suit the driver or the GPU. See what rocminfo says"
