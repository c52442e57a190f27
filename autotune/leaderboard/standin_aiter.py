"""aiter on a stand-in GPU. Its Triton code is real if it is at hand; whatever else a file calls is recorded."""

import csv
import json
import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from autotune.core.devices import Device
from autotune.kernels.aiter_standin import mount_aiter
from autotune.launches.standin.trace import TRACE, DeviceFunction, Unknown, as_launch, by_name
from autotune.records import Shape
from autotune.spaces.aiter_files import CONFIGS_FOLDER, FAMILIES, ConfigFamily
from autotune.spaces.launch import ceil_div

_RUNS_ANYWHERE = ("aiter.ops.triton", "aiter.utility", "aiter.ops.shuffle")
_ASM_GEMM = "A B A_scale B_scale out kernelName bias alpha beta bpreshuffle log2_k_split".split()  # noqa: SIM905
_DECODE = [*(f"argument {i + 1}" for i in range(8)), "page_size", "nhead_kv", "sm_scale", "logit_cap", "num_kv_splits"]
_PLAN = [*(f"argument {i + 1}" for i in range(12)), "page_size", "kv_granularity"]
_A4W4 = "aiter.ops.gemm_op_a4w4"
_WORK_LIST = 7  # of the planner's arguments, one that every decode is then given


class _Operators:
    """`torch.ops.aiter`, through which a file may call aiter's functions directly."""

    def __init__(self, registered: Any, function: Callable[[str], Any]) -> None:
        self._registered, self._function = registered, function

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(self._registered, name):
            return getattr(self._registered, name)
        operator = partial(self._function(name))
        vars(operator).update(default=operator)
        return operator


class StandInAiter:
    """The finder and loader of aiter's modules, for the rest of this process."""

    def __init__(self, folder: Path, device: Device) -> None:
        self._folder, self._device = folder, device
        self._is_at_hand = (folder / "__init__.py").exists()
        self._text = cache(lambda *patterns: "".join(p.read_text() for each in patterns for p in folder.glob(each)))
        self._known: dict[str, Any] = {
            "AITER_TRITON_CONFIGS_PATH": str(folder / CONFIGS_FOLDER),
            "AITER_ROOT_DIR": str(folder.parent),
            "get_arch": lambda: device.arch,
            "get_gfx": lambda: device.arch,
            "get_cu_num": lambda: device.cus,
            "torch_compile_guard": lambda *args, **kwargs: lambda function: function,
            "serialize_dict": partial(json.dumps, default=lambda unknown: None),
            "deserialize_str": json.loads,
            "get_splitk": lambda k, block_k, splits: (ceil_div(2 * k, splits * block_k) * block_k, block_k, splits),
            "dynamic_mxfp4_quant": _quantise,
            "get_triton_quant": _quantiser,
            "get_hip_quant": _quantiser,
            "get_torch_quant": _quantiser,
            "e8m0_shuffle": _shuffle_scales,
            "gemm_a4w4": self._gemm_by_table,
            "get_GEMM_config": self._table_lookup(),
            "gemm_a4w4_asm": DeviceFunction("gemm_a4w4_asm", _ASM_GEMM),
            "get_mla_metadata_info_v1": _plan_sizes,
            "get_mla_metadata_v1": _plan,
            "mla_decode_fwd": _decode,
        }
        self._known |= {f"per_1x32_f4_quant{end}": _quantise_to_fp4 for end in ("", "_triton", "_hip")}
        for family in FAMILIES:
            self._known |= dict.fromkeys([family.function, f"{family.function}_"], partial(self._gemm_by_json, family))

        for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
            del sys.modules[name]
        (folder / CONFIGS_FOLDER / "gemm").mkdir(parents=True, exist_ok=True)
        mount_aiter(folder, device.arch, device.cus)
        for name in ("aiter", "aiter.jit.core", "aiter.jit.utils.chip_info"):
            self.exec_module(sys.modules[name])
        vars(sys.modules["aiter.utility.dtypes"]).update(u32=torch.uint32, i16=torch.int16)
        vars(torch.ops)["aiter"] = _Operators(torch.ops.aiter, self._function)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("aiter."):
            return None
        if self._is_at_hand and (name.startswith(_RUNS_ANYWHERE) or not self._file_of(name).exists()):
            return None
        spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        spec.submodule_search_locations = [str(self._folder.joinpath(*name.split(".")[1:]))]
        return spec

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__file__=str(self._file_of(module.__name__)))
        vars(module).update(__getattr__=partial(self._member, module.__name__))
        if module.__name__ in ("aiter", _A4W4):  # as a member, its table is dropped before each load of a file
            vars(module).update(get_GEMM_config=self._known["get_GEMM_config"])

    def _file_of(self, module: str) -> Path:
        path = self._folder.joinpath(*module.split(".")[1:])
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def _member(self, module: str, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "dtypes":
            return sys.modules["aiter.utility.dtypes"]
        if self._is_at_hand:
            if self._file_of(f"{module}.{name}").exists():
                return __import__(f"{module}.{name}", fromlist=["_"])
            # A file may try for a function that only another aiter has, and fall back.
            own = str(self._file_of(module).relative_to(self._folder))
            if name not in self._text(own, *["ops/*.py"] * (module == "aiter")):
                raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return partial(self._config_for, module) if name == "_get_config" else self._function(name)

    def _config_for(self, module: str, M: int, N: int, K: int, shuffle: bool = False) -> tuple[Any, bool]:
        function = module.rpartition(".")[2] + "_preshuffle" * shuffle
        families = (family for family in FAMILIES if family.function == function)
        found = (family.look_up(self._folder / CONFIGS_FOLDER, Shape(m=M, n=N, k=2 * K)) for family in families)
        return next(found, None) or Unknown(), False

    def _function(self, name: str) -> Any:
        return self._known.get(name) or DeviceFunction(name, member=self._function)

    def _gemm_by_json(self, family: ConfigFamily, x: Any, w: Any, *args: Any, **kwargs: Any) -> Unknown:
        """A Triton GEMM of an aiter that is not at hand. With no config, it reads those that the file has written."""
        config = kwargs.pop("config", None) or next((each for each in args if isinstance(each, dict)), None)
        if config is None and isinstance(x, torch.Tensor) and isinstance(w, torch.Tensor):
            n = w.shape[0] * (16 if "preshuffle" in family.function else 1)
            shape = Shape(m=x.shape[0], n=n, k=2 * w.numel() // n)
            config = family.look_up(self._folder / CONFIGS_FOLDER, shape)
        config = json.loads(config) if isinstance(config, str) else config
        return DeviceFunction(family.function)(x, w, *args, **kwargs, config=config)

    def _table_lookup(self) -> Any:
        """`get_GEMM_config`, which keeps the rows of aiter's CSV files in its `gemm_dict`, where a file may add more.

        Only a row for exactly this shape is looked for, since that is what a file writes.
        """

        @lru_cache(maxsize=1024)
        def look_up(M: int, N: int, K: int) -> Any:
            if "gemm_dict" not in vars(look_up):
                default = str(self._folder / "configs/a4w4_blockscale_tuned_gemm.csv")
                paths = map(Path, os.environ.get("AITER_CONFIG_GEMM_A4W4", default).split(os.pathsep))
                tables = [_csv_rows(path.read_text()) for path in paths if path.exists()]
                vars(look_up)["gemm_dict"] = {key: dict(row) for rows in tables[::-1] for key, row in rows.items()}
            return vars(look_up)["gemm_dict"].get((self._device.cus, M, N, K))

        return look_up

    def _gemm_by_table(self, A: Any, B: Any, *args: Any, **kwargs: Any) -> Unknown:
        look_up = vars(sys.modules.get(_A4W4, sys.modules["aiter"]))["get_GEMM_config"]  # a file may replace it
        sizes = (A.shape[0], B.shape[0], A.shape[-1] * 2)
        row = look_up(*sizes) if all(type(size) is int for size in sizes) else None
        chosen = {"kernelName": row["kernelName"], "log2_k_split": row.get("splitK")} if row else {}
        return DeviceFunction("gemm_a4w4")(A, B, *args, **kwargs, **chosen)


@lru_cache(maxsize=8)
def _csv_rows(text: str) -> dict[tuple[Any, ...], dict[str, Any]]:
    """By count of CUs and shape. The first row for a key wins."""
    rows = [
        {name: int(value) if str(value).isdecimal() else value for name, value in row.items()}
        for row in csv.DictReader(text.splitlines())
    ]
    return {tuple(row.get(name) for name in ("cu_num", "M", "N", "K")): row for row in reversed(rows)}


def _bytes(*size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="meta")


def _quantise(x: Any, scaling_mode: str = "even", shuffle: bool = False) -> Any:
    result = DeviceFunction("dynamic_mxfp4_quant")(x)
    if not isinstance(x, torch.Tensor):
        return result
    scales = _bytes(x.shape[:-1].numel(), ceil_div(x.shape[-1], 32))
    return _bytes(*x.shape[:-1], x.shape[-1] // 2), _shuffle_scales(scales) if shuffle else scales


def _quantise_to_fp4(x: Any, scale: Any = None, quant_dtype: Any = None, shuffle: bool = False, **more: Any) -> Any:
    packed, scales = _quantise(x, shuffle=shuffle)
    return packed.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)


def _quantiser(kind: Any) -> Any:
    return _quantise_to_fp4 if getattr(kind, "__name__", "") == "per_1x32" else DeviceFunction("quant")


def _shuffle_scales(scales: Any) -> Any:
    if not isinstance(scales, torch.Tensor):
        return Unknown()
    return _bytes(ceil_div(scales.shape[0], 256) * 256, ceil_div(scales.shape[1], 8) * 8)


def _plan_sizes(batch_size: int, *args: Any, num_kv_splits: int = 32, **kwargs: Any) -> list[tuple[Any, torch.dtype]]:
    parts = batch_size * num_kv_splits
    return [(size, torch.int32) for size in (2, batch_size + 1, (parts, 8), batch_size + 1, (batch_size, 2), parts)]


def _plan(*args: Any, **kwargs: Any) -> None:
    """A file plans once and keeps the plan, so the planner's arguments count for each launch that is given it."""
    work = args[_WORK_LIST] if len(args) > _WORK_LIST else kwargs["work_info_set"]
    TRACE.plans[TRACE.number(work)] = as_launch("get_mla_metadata_v1", by_name(_PLAN, args, kwargs))


def _decode(*args: Any, **kwargs: Any) -> Unknown:
    if kwargs.get("work_meta_data") is not None:
        kwargs.pop("num_kv_splits", None)  # the plan has decided that
    decode: Callable[..., Unknown] = DeviceFunction("mla_decode_fwd", _DECODE)
    return decode(*args, **kwargs)
