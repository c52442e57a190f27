"""A line of the disassembly, taken apart."""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

_TOKEN = re.compile(r"(?:[^\s,\[(]|\[.*?\]|\(.*?\))+")
_FLAG = re.compile(r"offen|idxen|lds|gds|sc[01]|nt|clamp|row_\w+")
_ENCODING = re.compile(r"_(e32|e64|sdwa|dpp)$")

T = TypeVar("T")


class Line(NamedTuple):
    text: str
    words: tuple[int, ...]
    next_address: int


class Instruction:
    """Whatever implements it takes the modifiers that it honours. One that is left over is an error."""

    def __init__(self, line: Line) -> None:
        self.words, self.next_address = line.words, line.next_address
        mnemonic, *tokens = _TOKEN.findall(line.text)
        self.name: str = _ENCODING.sub("", mnemonic)
        self.operands: list[str] = []
        self.modifiers: dict[str, Any] = {}
        for token in tokens:
            if match := re.fullmatch(r"([a-z_0-9]+):(.*)", token):
                is_numeric = match[2][0] in "[-0123456789"
                self.modifiers[match[1]] = ast.literal_eval(match[2]) if is_numeric else match[2]
            elif _FLAG.fullmatch(token):
                self.modifiers[token] = True
            else:
                self.operands.append(token)

    def take(self, modifier: str, default: Any = None) -> Any:
        return self.modifiers.pop(modifier, default)


def by_name(table: Mapping[str, T]) -> dict[str, T]:
    """A table whose keys list several instructions, with an entry for each."""
    return {name: value for names, value in table.items() for name in names.split()}


Function = Callable[..., Any]
