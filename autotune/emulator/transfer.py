"""Between registers and rows of bytes, one row for each lane, as loads and stores of each width move them."""

import re

import numpy as np

from autotune.emulator.errors import Unsupported
from autotune.emulator.memory import Array
from autotune.emulator.wave import Wave

_NAMED_WIDTHS = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}


class Transfer:
    """width: as an instruction's name ends, such as `ubyte`, `dwordx4`, `short_d16_hi`, `b128` or `i8`."""

    def __init__(self, width: str) -> None:
        match = re.fullmatch(rf"(?:([us]?)({'|'.join(_NAMED_WIDTHS)})|([bui])(\d+))(_d16(_hi)?)?", width)
        if not match:
            raise Unsupported(f"the width {width}")
        self.size = _NAMED_WIDTHS[match[2]] if match[2] else int(match[4]) // 8
        is_signed = match[1] == "s" or match[3] == "i"
        self._element = np.dtype(f"{'i' if is_signed else 'u'}{min(self.size, 4)}")
        self._is_d16, self._shift = bool(match[5]), 16 if match[6] else 0

    def rows_from(self, wave: Wave, first: int) -> Array:
        dwords = wave.vgprs[first : first + max(1, self.size // 4)]
        return np.ascontiguousarray(dwords.T >> self._shift if self._shift else dwords.T).view(np.uint8)[:, : self.size]

    def rows_into(self, wave: Wave, first: int, rows: Array) -> None:
        dwords: Array = np.ascontiguousarray(rows).view(self._element).T.astype(np.uint32, copy=False)
        if self._is_d16:
            dwords = (dwords & 0xFFFF) << self._shift  # with ECC on, as it is on these GPUs, the other half is cleared
        wave.set_vector(slice(first, first + len(dwords)), dwords)
