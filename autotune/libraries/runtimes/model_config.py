"""The fields of a model's config.json, each checked as it is read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.core.files import parse_json_object, read_text
from autotune.errors import InputError


@dataclass(frozen=True)
class ModelFields:
    """A JSON object of `path`. `within` names it in errors, such as `text_config.`. A null counts as absent."""

    values: Mapping[str, Any]
    path: Path
    within: str = ""

    @classmethod
    def read(cls, path: Path) -> "ModelFields":
        no_object = "is not a model's config: it holds no JSON object"
        values = parse_json_object(read_text(path), path, "is not valid JSON", no_object)
        return cls(values, path)

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ModelFields":
        return replace(self, values={**defaults, **self.values})

    def first(self, *names: str) -> str:
        """The name that this file uses for a field that has several."""
        return next((name for name in names if name in self), names[0])

    def wrong(self, name: str, wanted: str) -> InputError:
        if name not in self:
            return InputError(f"{self.path} has no {self.within}{name}, which must be {wanted}")
        return InputError(f"{self.path}: {self.within}{name} must be {wanted}, not {json.dumps(self.values[name]):.60}")

    def _get(self, name: str, kind: type, wanted: str, default: object) -> Any:
        value = _whole(self.values[name]) if name in self else default
        if type(value) is not kind:
            raise self.wrong(name, wanted)
        return value

    def number(self, name: str, default: int | None = None, least: int = 1, most: int = 2**31) -> int:
        """An absent field gives `default`, which may be out of bounds to say so."""
        wanted = f"a whole number from {least} to {most:,}"
        value: int = self._get(name, int, wanted, default)
        if name in self and not least <= value <= most:
            raise self.wrong(name, wanted)
        return value

    def count(self, name: str) -> int:
        """A number for which null means 0. It may not be left out, since transformers then has a default of its own."""
        return self.number(name, 0 if name in self.values else None, least=0)

    def text(self, name: str, default: str | None = None) -> str:
        return str(self._get(name, str, "text", default))

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._get(name, bool, "true or false", default))

    def section(self, name: str) -> "ModelFields":
        return ModelFields(self._get(name, dict, "an object", {}), self.path, f"{self.within}{name}.")

    def listed(self, name: str, kind: type) -> list[Any]:
        wanted = "a list of names" if kind is str else "a list of whole numbers"
        items = [_whole(item) for item in self._get(name, list, wanted, [])]
        if any(type(item) is not kind for item in items):
            raise self.wrong(name, wanted)
        return items


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
