"""The space of a captured call. It comes from the names in the dict that its lookup returns. Standard library only."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from autotune.capture.space import OPTION_VALUES
from autotune.core.devices import Device
from autotune.launches.notes import AMD_OPTIONS
from autotune.records import Config, Shape
from autotune.spaces.launch import ceil_div, lanes, next_power_of_two
from autotune.spaces.space import Space, is_storable

Values = Mapping[str, Sequence[Any]]
_TILE = re.compile(r"block|tile|chunk|^b_?[a-z]$")
_COUNT_OF_TILES = re.compile(r"(^|_)(n|num)_?(of_)?(block|tile|chunk)s?($|_)")
_SPLITS = re.compile(r"split")
_SIZE_OF_A_SPLIT = re.compile(r"split.*(block|size)")
_GROUP = re.compile(r"group_?(size_)?m$|swizzle")
_LEAST_TILE, _USUAL_TILE = 16, 256
_MOST_SPLITS = 16
_LEAST_SPLIT = 128  # elements of K
_MOST_SUMS = 256  # that one thread holds; more spill, and take long to compile
_SHARED_BYTES = {"cuda": 227 << 10, "hip": 160 << 10}  # of the largest GPUs
_WAVES_WORTH_A_SPLIT = 2


def last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _sizes_in(key: Shape) -> dict[str, int]:
    """The M, N and K of a lookup's key, as far as it has them."""
    named = {name.lower().rstrip("_"): value for name, value in key.items()}
    return {dim: named[dim] for dim in "mnk" if type(named.get(dim)) is int and named[dim] > 0}


def _is_tile(word: str) -> bool:
    return bool(_TILE.search(word)) and not _COUNT_OF_TILES.search(word) and not _SPLITS.search(word)


def _by_name(word: str, own: Any, sizes: Mapping[str, int], device: Device) -> Sequence[Any]:
    """What a parameter of this name is usually given. Nothing for one that may have a meaning."""
    option = next((name for name in OPTION_VALUES[device.backend] if word.endswith(name) and name != "maxnreg"), None)
    if word.endswith("cache_modifier"):
        return [own if own == "" else None, ".cg"]
    if type(own) is not int or _SIZE_OF_A_SPLIT.search(word):
        return ()
    if option:
        return [each for each in OPTION_VALUES[device.backend][option] if each != 16 or option != "num_warps"]
    if _SPLITS.search(word) and own > 0:
        even = (n for n in range(3, _MOST_SPLITS) if "k" in sizes and sizes["k"] % (n * _LEAST_SPLIT) == 0)
        return [1, 2, 4, 8, _MOST_SPLITS, *even]
    if _GROUP.search(word):
        return [1, 4, 8]
    if _is_tile(word) and own > 0:
        low = max(1, own // 2) if own < _LEAST_TILE else max(_LEAST_TILE, own // 8)
        high = max(_USUAL_TILE, own * (1 if len(sizes) == 3 and word[-1] in "mn" else 4))
        scaled = (own * 2**power for power in range(-3, 9))
        return [int(each) for each in scaled if low <= each <= high and each == int(each)]
    return ()


def values_for(
    owns: Sequence[Config], in_files: Values, key: Shape, device: Device, given: Values
) -> dict[str, list[Any]]:
    """For each parameter that is tuned. owns: the library's configs at each size. given: by `--param`."""
    found = {}
    for name in dict.fromkeys(name for own in owns for name in own):
        word, seen = last_part(name).lower(), [own[name] for own in owns if name in own]
        usual = [value for own in dict.fromkeys(seen) for value in _by_name(word, own, _sizes_in(key), device)]
        filed = [
            each for each in in_files.get(last_part(name), ()) if is_storable(each) and type(each) is type(seen[0])
        ]
        values = list({repr(each): each for each in (*usual, *filed, *seen)}.values())
        is_foreign = word in AMD_OPTIONS and device.backend != "hip"
        # A split whose size is given too can't be changed alone.
        is_tied = _SPLITS.search(word) and any(_SIZE_OF_A_SPLIT.search(other.lower()) for other in owns[0])
        if named := given.get(name) or given.get(last_part(name)):
            found[name] = list(named)
        elif (usual or filed) and len(values) > 1 and not is_foreign and not is_tied:
            found[name] = sorted(values) if all(type(each) is int for each in values) else values
    return found


def space_at(own: Config, values: Values, given: Collection[str], key: Shape, form: Shape, device: Device) -> Space:
    """At one size. What is not tuned is held at the library's value there. given: the names in `--param`."""
    params = {name: values[name] for name in own if name in values}
    fixed = [name for name in params if name in given or last_part(name) in given]
    held = {name: partial(_held, value) for name, value in own.items() if name not in params}
    return Space(
        params,
        lambda config, shape: config == own or all(config[name] in params[name] for name in fixed),
        sensible=_Sense(own, [name for name in params if name not in fixed], key, form, device),
        default=dict(own),
        derived=held,
    )


def _held(value: Any, config: Config, shape: Shape) -> Any:
    return value


class _Sense:
    """Leaves out configs that can't win, or that don't fit: such kernels are the slowest to compile."""

    def __init__(self, own: Config, free: Sequence[str], key: Shape, form: Shape, device: Device) -> None:
        self._own, self._device, self._sizes = own, device, _sizes_in(key)
        words = {last_part(name).lower(): name for name in own if type(own[name]) is int and name == last_part(name)}
        self._tiles = {dim: name for word, name in words.items() for dim in "mnk" if _is_tile(word) and word[-1] == dim}
        self._limits = {
            name: max(_LEAST_TILE, next_power_of_two(self._sizes[dim]), own[name])
            for dim, name in self._tiles.items()
            if dim in self._sizes and name in free
        }
        self._splits = [name for word, name in words.items() if _SPLITS.search(word) and name in free]
        # Those of the first two tensors, which are the operands of a product. Bytes may hold two values each.
        dtypes = (re.match(r"(b?float|u?int)([0-9]+)\w*\.", str(value)) for value in form.values())
        self._bits = [4 if each[0] == "uint8." else int(each[2]) for each in dtypes if each][:2]
        self._is_product = (
            device.backend != "cpu" and len(self._tiles) == len(self._sizes) == 3 and len(self._bits) == 2
        )
        self._is_product &= self._fits(own) if self._is_product else False

    def _fits(self, config: Config) -> bool:
        m, n, k = (config[self._tiles[dim]] for dim in "mnk")
        staged = (m * self._bits[0] + n * self._bits[1]) * k // 8 * max(1, config.get("num_stages", 2) - 1)
        threads = config.get("num_warps", 4) * lanes(self._device)
        return m * n <= _MOST_SUMS * threads and staged <= _SHARED_BYTES[self._device.backend]

    def __call__(self, config: Config, shape: Shape) -> bool:
        if any(config[name] > limit for name, limit in self._limits.items()):
            return False
        if not self._is_product:
            return True
        tiles = ceil_div(self._sizes["m"], config[self._tiles["m"]]) * ceil_div(
            self._sizes["n"], config[self._tiles["n"]]
        )
        is_split = any(config[name] > 1 and config[name] != self._own[name] for name in self._splits)
        return self._fits(config) and not (is_split and tiles >= _WAVES_WORTH_A_SPLIT * self._device.cus)
