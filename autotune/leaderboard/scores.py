"""Uses results that have only a geometric mean: to choose the next file, and the best configs that are known."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache

from autotune.leaderboard.evidence import Evidence, TimedConfig, cells_of
from autotune.leaderboard.file_results import RANKED
from autotune.leaderboard.submission import Submission
from autotune.records import Candidate, Config, Origin, Shape
from autotune.search.sums import NOISE, Choice, LogTime, SumModel
from autotune.spaces.space import Space
from autotune.tuning.warm_start import adapt

_SURE = 1.5  # standard deviations, by which a gain must stand out
_MOST_OF_A_KIND = 60  # the fastest configs of a shape that are modelled
_SWEEPS = 2  # over the shapes, each of which may change one value in each


class Scores:
    """All that is known of the times of the board's timed shapes, as one model.

    searched: the parameters that a config may come to have, besides those that one has had.
    known: the files that have a score or a time for each shape, and may be submitted again.
    """

    def __init__(self, submission: Submission, evidence: Evidence, searched: Iterable[str] = ()) -> None:
        self._submission, self._evidence, shapes = submission, evidence, submission.timed_shapes
        self.own = {shape: submission.current(shape) for shape in shapes}
        files = [(file, {shape: file.configs[shape] for shape in shapes}) for file in evidence.files]
        results = [LogTime(RANKED, choice, math.log(file.geomean_us)) for file, choice in files if file.geomean_us]
        for shape in shapes:
            for kind, times in evidence.times(shape).items():
                for each in sorted(times, key=lambda each: each.time_us)[:_MOST_OF_A_KIND]:
                    results.append(LogTime(kind, {shape: each.config}, math.log(each.time_us), max(NOISE, each.noise)))
        self._results = results
        self._scored = [choice for file, choice in files if file.geomean_us or (file.has_rows and not file.failure)]
        self.known = [choice for choice in self._scored if self._is_sound(choice)]
        configs = (
            config for choice in (self.own, *(r.choice for r in results), *self.known) for config in choice.values()
        )
        self.model = SumModel(shapes, results, self._common_names({*searched, *(key for c in configs for key in c)}))
        self.best = self.model.best_of(self.known or [self.own])

    def _is_sound(self, choice: Choice) -> bool:
        evidence = self._evidence
        return not evidence.crashes.bars(choice) and not any(c in evidence.failures(s) for s, c in choice.items())

    def _common_names(self, keys: Iterable[str]) -> dict[str, str]:
        """Literals that are one parameter of different shapes teach each other."""
        submission = self._submission
        return {key: submission.display_name(key) if key in submission.literals else f".{key}" for key in sorted(keys)}

    def configs_at(self, shape: Shape) -> list[Config]:
        """Those that some result tells of."""
        found = (Candidate("", result.choice[shape]) for result in self._results if shape in result.choice)
        return [each.config for each in dict.fromkeys(found)]

    def ratios(self, shape: Shape, base: Config, configs: Sequence[Config], caution: float = 0) -> list[float]:
        """The time expected of each config, over that of `base`."""
        mean, doubt = self.model.against({shape: base}, [{shape: config} for config in configs])
        return [math.exp(each) for each in mean + caution * doubt]

    def is_wanted(self, choice: Choice) -> bool:
        return choice != self.own and choice not in self._scored and self._is_sound(choice)

    @property
    def is_own_known(self) -> bool:
        return all(config in self.configs_at(shape) for shape, config in self.own.items())

    def gain(self, choice: Choice) -> tuple[float, bool]:
        """The share of the file's score that a choice is expected to save, and whether that is more than noise."""
        mean, doubt = self.model.against(self.own, [choice])
        return 1 - math.exp(mean[0]), bool(mean[0] + _SURE * doubt[0] < 0)

    def options(self) -> dict[Shape, list[TimedConfig]]:
        """For an export, which starts from the best file and takes a config of another only where it surely gains."""
        is_own_best = self.is_own_known and not self._evidence.crashes.own_failure and not self.gain(self.best)[1]
        start, options = self.own if is_own_best and self._is_sound(self.own) else self.best, {}
        for shape, base in start.items():
            configs = [base, *(c for c in self.configs_at(shape) if c != base and self._evidence.may_export(shape, c))]
            ratios = self.ratios(shape, base, configs, _SURE)
            options[shape] = [TimedConfig(c, r, Origin.LEADERBOARD, r) for c, r in zip(configs, ratios, strict=True)]
        return options


class ScorePlanner:
    """Changes the best file in the ways that the next score will tell most about. Shapes that are `settled` stay."""

    def __init__(
        self, submission: Submission, scores: Scores, spaces: Mapping[Shape, Space], seeds: Mapping[Shape, list[Config]]
    ) -> None:
        self._submission, self._scores, self._spaces = submission, scores, spaces
        self._jumps = {shape: [*seeds[shape], *scores.configs_at(shape)] for shape in spaces}
        self._near: Callable[[Shape, Candidate], list[Config]] = cache(self._find_near)
        cells = {shape: cells_of(submission, shape) for shape in scores.own}
        self._sharers = {s: [other for other in cells if other != s and cells[other] & cells[s]] for s in spaces}
        self.settled: list[Shape] = []

    def plan(self, rng: random.Random) -> Choice:
        choice: Choice = self._scores.own
        for shape in self._spaces:
            choice = self.with_config(choice, shape, self._scores.best[shape])
        for _ in range(_SWEEPS):
            for shape in rng.sample(list(self._spaces), len(self._spaces)):
                choice = next(self.moves(choice, shape), choice)
        return choice

    def moves(self, choice: Choice, shape: Shape) -> Iterator[Choice]:
        """The untried files that differ from `choice` by at most one step of a shape, the most telling first."""
        configs = [choice[shape], *self._near(shape, Candidate("", choice[shape])), *self._jumps[shape]]
        options = [self.with_config(choice, shape, config) for config in configs]
        for option in self._scores.model.by_promise(self._scores.best, options):
            changed = [other for other in option if option[other] != choice[other]]
            is_legal = all(self._spaces.get(s, self._spaces[shape]).fit(option[s], s) == option[s] for s in changed)
            if is_legal and not any(other in self.settled for other in changed) and self._scores.is_wanted(option):
                yield option

    def with_config(self, choice: Choice, shape: Shape, config: Config) -> Choice:
        edits = self._submission.edits(config, shape) if self._sharers[shape] else {}
        shared = {other: self._submission.config_after(edits, other, choice[other]) for other in self._sharers[shape]}
        return {**choice, shape: config, **{other: new for other, new in shared.items() if new != choice[other]}}

    def _find_near(self, shape: Shape, centre: Candidate) -> list[Config]:
        space, config = self._spaces[shape], centre.config
        steps = ({**config, key: v} for key, values in space.params.items() for v in values if v != config.get(key))
        near = {space.identity(c, shape): c for step in steps if (c := adapt(space, step, shape)) is not None}
        near.pop(space.identity(config, shape), None)
        return list(near.values())
