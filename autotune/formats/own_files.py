"""Which files a command may replace unasked: those that autotune wrote, and that nobody has edited since."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.core.files import MOST_BYTES, is_database, parse_json, write_atomically
from autotune.core.user_state import FactsAbout
from autotune.errors import InputError

_SEAL = "# autotune replaces this file only while it has the digest "
_DICT_ROW = re.compile(r"^    (\(.*?\)): (\{'variant': .*\}),  # (.*)\n", re.MULTILINE)
_DICT_FRAME = re.compile(r"\{  # autotune: \{.*\}\n\}\n")
_TRITON_ROW = re.compile(r"^#   (.*?): ((.*))\n", re.MULTILINE)
_TRITON = re.compile(r"(?:# \S.* on (?:cpu|(?:sm|gfx)\S+)\n(?:(?:#   .*\n)+triton\.Config\(.*\),\n)+\n?)+")
_JSON_KEYS = {"task", "device", "winners", "ranges"}
# Nobody edits these, and they may be of any size, so their start is enough.
_DUMP_OR_REPORT = re.compile(r'\{"autotune_dump": "\d+"\}\n|\s*<!doctype html>.*<title>autotune report: ', re.I | re.S)


def sealed(text: str) -> str:
    """Python with a last line by which any machine can tell that it is unedited."""
    return f"{text}{_SEAL}{hashlib.sha256(text.encode()).hexdigest()[:16]}\n"


def require_replaceable(path: Path, new: str | None = None) -> None:
    """`new` is the text that would replace it, if that is known yet."""
    if not path.is_file() or is_database(path):  # `write_atomically` refuses a database, even when forced
        return
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; --force replaces it") from error
    old, written = data.decode(errors="replace").replace("\r\n", "\n"), FactsAbout(path)
    if not old or new in (old, sealed(old)) or _DUMP_OR_REPORT.match(old[:4096]):
        return
    if not (data in written or old == sealed(old.rpartition(_SEAL)[0]) or (not written and _is_plain_export(old))):
        why = "has been edited since autotune wrote it" if written or _SEAL in old else "is not known to be autotune's"
        raise InputError(f"{path} {why}, and is left as it is. Name another file, or give --force to replace it")
    if new and _trades_tuned_rows_for_shipped(_rows(old), _rows(new)):
        raise InputError(
            f"{path} holds configs that this store lacks, and shipped ones would replace them. "
            "Check --db, name another file, or give --force"
        )


def write_output(path: Path, content: str | bytes, force: bool) -> None:
    if not force:
        require_replaceable(path, content if isinstance(content, str) else None)
    write_atomically(path, content)
    if path.is_file():
        FactsAbout(path).add((content.encode() if isinstance(content, str) else content)[:MOST_BYTES])


def _json_rows(text: str) -> list[dict[str, Any]]:
    """Empty unless it is laid out as an export is. A file written by hand for `import` has no labels."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        data = parse_json(text, "an export")
        rows = [*data["winners"], *data.get("ranges", ())]
        if data.keys() <= _JSON_KEYS and text == json.dumps(data, indent=2) + "\n":
            return rows if all(row.keys() >= {"shape", "config", "spread_us", "origin"} for row in rows) else []
    return []


def _is_plain_export(text: str) -> bool:
    """A dict, JSON or Triton export with nothing added, as in a copy or a fresh checkout."""
    return bool(_DICT_FRAME.fullmatch(_DICT_ROW.sub("", text)) or _TRITON.fullmatch(text) or _json_rows(text))


def _rows(text: str) -> dict[str, tuple[object, bool]]:
    """By shape, what an export holds, and whether that is a shipped config."""
    lines = [*_DICT_ROW.findall(text), *_TRITON_ROW.findall(text)]
    rows: dict[str, tuple[object, bool]] = {shape: (row, "shipped" in labels) for shape, row, labels in lines}
    return rows | {str(row["shape"]): (row["config"], bool(row.get("shipped"))) for row in _json_rows(text)}


def _trades_tuned_rows_for_shipped(old: dict[str, tuple[object, bool]], new: dict[str, tuple[object, bool]]) -> bool:
    tuned = {shape: row for shape, (row, is_shipped) in old.items() if not is_shipped}
    is_lost = (shape not in new or (new[shape][1] and new[shape][0] != row) for shape, row in tuned.items())
    return any(is_shipped for _, is_shipped in new.values()) and any(is_lost)
