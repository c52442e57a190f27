"""A row of formats 0001 to 0003, as format 0004 has it. Standard library only.

The migration applies this to a store that is about to be written. Readers apply it to each row of an older store or
dump, which they leave as it is.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from autotune.errors import Cause
from autotune.records import Shape, encode_config

FORMAT = "0004"
_OF_A_FILE = "submission:"  # the note of such a variant's winner began with its file
# What those formats said of a trial only in the first line of its error.
_CAUSES = {
    Cause.RETRIED: "^passed when it was tried again$",
    Cause.NO_MEMORY: "out of memory",
    Cause.PRUNED: "early_config_prune leaves this config out",
    Cause.NOT_CAPTURABLE: "be captured in a graph|stream ?(is )?captur|during .{0,11}capture|being captured",
}


def upgraded(table: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """`row` must spell its series out."""
    new = dict(row)
    if table in ("trials", "winners", "ranges") and row["origin"] == "measured" and not _is_of_another_kernel(row):
        new["migrated"] = True
    if table in ("trials", "finalists"):
        new["cause"] = _cause(row["error"].partition("\n")[0], row["timing"])
    if table == "winners" and row["origin"] == "measured" and row["variant"].startswith(_OF_A_FILE):
        new["variant_file"] = row["note"].partition("; timings were")[0]
    if table == "winners" and '"launched_with":[' in (row.get("ran") or ""):
        ran = json.loads(row["ran"])
        new["ran"] = encode_config(ran | {"launched_with": _launch_key(dict(ran["launched_with"]))})
    return new


def _is_of_another_kernel(row: Mapping[str, Any]) -> bool:
    """Formats 0001 and 0002 passed False and None on as words, which are true. Such results are known to be stale."""
    shape = Shape.from_key(row["shape"])
    is_captured = "dtypes" in shape
    return "/" not in row["source"] and not is_captured and any(v is False or v is None for v in shape.values())


def _cause(error: str, timing: str) -> str | None:
    found = (cause for cause, pattern in _CAUSES.items() if re.search(pattern, error, re.IGNORECASE))
    return next((cause.value for cause in found if cause != Cause.NOT_CAPTURABLE or timing == "graph"), None)


def _launch_key(pairs: Mapping[str, Any]) -> str:
    """Formats 0001 and 0002 listed each tensor's dtype, and gave None for an argument that was left at its default."""
    tensors: dict[str, list[str]] = {}
    for name, dtype in pairs.items():
        if name.endswith(".dtype"):
            tensors.setdefault(str(dtype).removeprefix("torch."), []).append(name.removesuffix(".dtype"))
    values = {
        name: repr(tuple(value)) if isinstance(value, list) else value
        for name, value in pairs.items()
        if value is not None and not name.endswith(".dtype") and f"{name}.dtype" not in pairs
    }
    dtypes = "+".join(".".join([*names, dtype]) for dtype, names in tensors.items())
    return Shape(values | {"dtypes": dtypes or "none"}).key
