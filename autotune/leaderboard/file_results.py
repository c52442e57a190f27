"""What a leaderboard said of a submitted file as a whole, and how that is kept in the store."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.records import Config, FileScore, Shape, config_from_json

# The kinds of the leaderboard's times, most telling first. A series has its kind as its toolchain.
RANKED, BENCHMARK, UNLABELLED = KINDS = ("ranked", "benchmark", "")


@dataclass(frozen=True)
class FileResult:
    """One run of a file, which passed unless it has a `failure`.

    source: the identity of its code, as in a series.
    configs: the file's, for each of the board's shapes.
    only_tests: the run ended with the tests, and so never came to the timed shapes.
    at: the shape at which it died, where that is known.
    has_rows: it gave single shapes their times, or said which of them failed. Those are stored as trials.
    """

    source: str = ""
    configs: Mapping[Shape, Config] = field(default_factory=dict)
    geomean_us: float | None = None
    failure: str = ""
    only_tests: bool = False
    at: Shape | None = None
    has_rows: bool = False
    tables: str = ""  # the file's tuned values, for the user to tell it by

    def as_score(self, task: str, device: str, file_name: str) -> FileScore:
        configs = {shape.key: config for shape, config in self.configs.items()}
        text = json.dumps(vars(self) | {"configs": configs, "at": self.at and self.at.key})
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return FileScore(task, device, digest, file_name, text, self.geomean_us or 0.0)

    @classmethod
    def of(cls, score: FileScore) -> "FileResult":
        try:
            kept = json.loads(score.tables)
            configs = {Shape.from_key(key): config_from_json(config) for key, config in kept["configs"].items()}
            return cls(**kept | {"configs": configs, "at": kept["at"] and Shape.from_key(kept["at"])})
        except (ValueError, KeyError, TypeError, AttributeError):  # before format 0004, only the tables were kept
            return cls(geomean_us=score.geomean_us, tables=score.tables)
