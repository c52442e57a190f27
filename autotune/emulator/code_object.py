"""A kernel in an AMDGPU ELF file: its instructions, its arguments, and the state that its waves start in."""

import io
import re
import struct
from functools import cached_property, lru_cache
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile

from autotune.emulator.instruction import Line
from autotune.emulator.llvm import disassemble

_LINE = re.compile(r"^\t(.*?) *// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)
# The user SGPRs that a descriptor can ask for, in the order of its bits, and the size of each.
_USER_SGPRS = {"scratch": 4, "dispatch": 2, "queue": 2, "kernarg": 2, "id": 2, "flat_scratch": 2, "scratch_size": 1}
_PRELOAD_PROLOGUE_BYTES = 256  # there for firmware that can't preload arguments; the hardware jumps over it


class CodeObject:
    """name: part of the kernel's name, where the file holds several."""

    def __init__(self, elf: bytes, name: str = "") -> None:
        self._elf = elf
        file: Any = ELFFile(io.BytesIO(elf))
        (note,) = file.get_section_by_name(".note").iter_notes()
        (metadata,) = [k for k in msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"] if name in k[".name"]]
        self.name: str = metadata[".name"]
        self.arguments: list[dict[str, Any]] = metadata.get(".args", [])

        (symbol,) = file.get_section_by_name(".dynsym").get_symbol_by_name(metadata[".symbol"])
        descriptor = next(file.address_offsets(symbol["st_value"]))
        self.lds_bytes, self.scratch_bytes, self.kernarg_bytes, entry = struct.unpack_from("<III4xq", elf, descriptor)
        self._rsrc2, self._properties, preload = struct.unpack_from("<IHH", elf, descriptor + 52)
        self._preloaded_words, self._first_preloaded = preload & 127, preload >> 7
        self.entry: int = symbol["st_value"] + entry + (_PRELOAD_PROLOGUE_BYTES if self._preloaded_words else 0)

    @cached_property
    def lines(self) -> dict[int, Line]:
        """By address. LLVM's disassembler is the decoder."""
        lines = {}
        for text, address, encoding in _LINE.findall(disassemble(self._elf)):
            words = tuple(int(word, 16) for word in encoding.split())
            lines[int(address, 16)] = Line(text, words, int(address, 16) + 4 * len(words))
        return lines

    def first_sgprs(self, kernarg: bytes, kernarg_address: int, workgroup: tuple[int, ...]) -> list[int]:
        words: list[int] = []
        for bit, (name, count) in enumerate(_USER_SGPRS.items()):
            if self._properties >> bit & 1:
                words += [kernarg_address & 0xFFFFFFFF, kernarg_address >> 32] if name == "kernarg" else [0] * count
        words += struct.unpack_from(f"<{self._preloaded_words}I", kernarg, 4 * self._first_preloaded)
        words += [0] * ((self._rsrc2 >> 1 & 31) - len(words))
        return words + [index for axis, index in enumerate(workgroup) if self._rsrc2 >> (7 + axis) & 1]

    def pack_arguments(self, values: list[bytes], grid: tuple[int, ...], threads: int) -> bytes:
        """The kernarg segment of a compiled kernel. Its metadata says where each value goes, and the hidden ones."""
        hidden = {f"hidden_block_count_{axis}": count for axis, count in zip("xyz", grid, strict=True)}
        hidden |= {"hidden_group_size_x": threads, "hidden_group_size_y": 1, "hidden_group_size_z": 1}
        kernarg, given = bytearray(self.kernarg_bytes), iter(values)
        for argument in self.arguments:
            kind, offset, size = (argument[key] for key in (".value_kind", ".offset", ".size"))
            value = hidden.get(kind, 0).to_bytes(size, "little") if kind.startswith("hidden") else next(given)
            if len(value) != size:
                raise ValueError(f"{self.name} takes {size} bytes at offset {offset}, not {len(value)}")
            kernarg[offset : offset + size] = value
        return bytes(kernarg)


load_code = lru_cache(maxsize=16)(CodeObject)  # disassembling takes longer than a small launch
