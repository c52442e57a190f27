"""Changing some members of a JSON object, and no other byte of its file."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.core.files import parse_json_object, read_text

_SPACE = re.compile(r"[ \t\r\n]*")
_COLON = re.compile(r"[ \t\r\n]*:[ \t\r\n]*")
_INDENT = re.compile(r"(\r\n|\r|\n)([ \t]*)")


@dataclass(frozen=True)
class _Member:
    """The text of one key and its value, between two commas."""

    key: str
    before: str
    name: str  # the key as it is written, and the colon
    value: str
    after: str = ""

    @property
    def text(self) -> str:
        return self.before + self.name + self.value + self.after


@dataclass(frozen=True)
class JsonFile:
    """A JSON file that holds one object, as its exact text and as its parsed members, which are called rows."""

    text: str
    rows: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "JsonFile":
        return cls.of(read_text(path, "utf-8"), path)

    @classmethod
    def of(cls, text: str, path: object) -> "JsonFile":
        bare = text.removeprefix("\ufeff")
        rows = parse_json_object(bare, path, "is there but is not JSON", "is there but holds no configs")
        return cls(text, rows)

    def with_rows(self, rows: Mapping[str, Any], order: Callable[[str], Any]) -> str:
        """The text with these rows set, in the style of those that it has. `order` says where a new key goes."""
        if not self.rows:
            return json.dumps({key: rows[key] for key in sorted(rows, key=order)}, indent=4) + "\n"
        return _with_members(self.text, rows, order)

    def with_only(self, rows: Mapping[str, Any]) -> str:
        """The text with these rows in this order and no others, in the style of those that it has."""
        place = {key: number for number, key in enumerate(rows)}
        text = self.with_rows(rows, lambda key: place.get(key, -1))
        start, end = text.index("{") + 1, len(text[: text.rindex("}")].rstrip())
        members = {member.key: member for member in _members(text, start)}
        return text[:start] + ",".join(members[key].text for key in rows) + text[end:]


NO_FILE = JsonFile("", {})


def _with_members(text: str, rows: Mapping[str, Any], order: Callable[[str], Any]) -> str:
    """`text` holds one non-empty object."""
    start = text.index("{") + 1
    members = list(_members(text, start))
    end = len(text[: text.rindex("}")].rstrip())
    model = next((member for member in members if member.value.startswith("{")), members[-1])
    present = {member.key for member in members}
    new = sorted((key for key in rows if key not in present), key=order)[::-1]

    def added(key: str) -> _Member:
        return _Member(key, model.before, f"{json.dumps(key)}: ", _like(model, rows[key]))

    edited = []
    for member in members:
        while new and order(new[-1]) < order(member.key):
            edited.append(added(new.pop()))
        edited.append(replace(member, value=_changed(member, rows[member.key])) if member.key in rows else member)
    edited += map(added, reversed(new))
    return text[:start] + ",".join(member.text for member in edited) + text[end:]


def _changed(member: _Member, value: Any) -> str:
    """The text of a member's new value. An object that loses no key is edited in turn, and new keys go last."""
    known = json.loads(member.value)
    if known == value:
        return member.value
    if known and isinstance(known, dict) and isinstance(value, Mapping) and known.keys() <= value.keys():
        return _with_members(member.value, value, lambda key: 0)
    return _like(member, value)


def _members(text: str, position: int) -> Iterator[_Member]:
    """The members of a valid, non-empty JSON object whose body starts at `position`. The last has no `after`."""
    decode = json.JSONDecoder().raw_decode

    def skip(pattern: re.Pattern[str], start: int) -> int:
        return match.end() if (match := pattern.match(text, start)) else start

    while True:
        key_start = skip(_SPACE, position)
        key, key_end = decode(text, key_start)
        value_start = skip(_COLON, key_end)
        _, value_end = decode(text, value_start)
        end = skip(_SPACE, value_end)
        member = _Member(key, text[position:key_start], text[key_start:value_start], text[value_start:value_end])
        if text[end] == "}":
            yield member
            return
        yield replace(member, after=text[value_end:end])
        position = end + 1


def _like(model: _Member, row: Any) -> str:
    """A row as JSON text, with the order of names, the line ends and the indents of an existing member."""
    if not isinstance(row, Mapping):
        return json.dumps(row)
    known = json.loads(model.value)
    ordered = {name: row[name] for name in (*(known if isinstance(known, dict) else ()), *row) if name in row}
    indents = _INDENT.findall(model.value)
    if not indents:
        return json.dumps(ordered)
    (line_end, inner), (_, outer) = indents[0], indents[-1]
    lines = f",{line_end}".join(f"{inner}{json.dumps(name)}: {json.dumps(value)}" for name, value in ordered.items())
    return f"{{{line_end}{lines}{line_end}{outer}}}"
