"""A Triton launch as a demand for a config: what the stores offer it, and what its own list and pruner allow."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

from autotune.core.shapes import serving_distance
from autotune.launches import hook
from autotune.launches.launch import Launch
from autotune.records import Config, Shape, Status, Winner
from autotune.serve import memo
from autotune.serve.choice import Choice, Demand, Match, choose
from autotune.serve.evidence import LaunchEvidence, config_digest, sizes_digest
from autotune.serve.failures import Verdict
from autotune.serve.kernel_results import captured_results, is_of_other_code
from autotune.tasks.triton_kernel import VARIANT, encode, identify, stored_text, text_of, tile_of


class LaunchDemand(Demand):
    """For any kernel. It is offered what `autotune run -- COMMAND` has found, and then its own list.

    is_for_one_launch: the config will not be kept for the key, and so reach launches of other sizes.
    """

    reads_every_key = False  # without which it knows of no nearest winner, and of no failure elsewhere

    def __init__(self, launch: Launch, stores: Sequence[Path], is_for_one_launch: bool = False) -> None:
        self.launch, self.identity, self._is_for_one_launch = launch, identify(launch.launched), is_for_one_launch
        with memo.lock:
            self._captured = [captured_results(launch, store, self.reads_every_key) for store in stores]

    @cached_property
    def key(self) -> Shape:
        return self.identity.key(self.launch.args, self.launch.kwargs)

    def configs(self, *matches: Match) -> Iterator[Any]:
        return (choice.fitted for choice in choose(self, matches) if choice.fitted is not None)

    def offers(self, match: Match) -> Iterator[Choice]:
        if match == "default":
            return (Choice(match, VARIANT, config) for config in self.launch.allowed)
        pairs = ((each, winner) for winner in self.winners(match) for each in _configs_of(winner))
        return (Choice(match, VARIANT, config, winner) for config, winner in pairs)

    def winners(self, match: Match) -> list[Winner]:
        if match == "exact":
            return [winner for each in self._captured if each.winners for winner in each.winners.get(self.key.key, ())]
        stored = (winner for each in self._captured for found in each.winners.values() for winner in found)
        return nearest_first((serving_distance(self.key, w.series.shape), w) for w in stored if match == "nearest")

    def is_outdated(self, winner: Winner) -> bool:
        return is_of_other_code(winner, self.identity)

    @cached_property
    def allowed_texts(self) -> set[str]:
        return set(map(text_of, self.launch.allowed))

    def fit(self, offer: Choice) -> Any | None:
        """A `triton.Config`, unless the kernel's list or its pruner now leaves the winner out."""
        if not offer.winner:
            return offer.config
        listed, allowed = self.launch.triton.configs, self.launch.allowed
        config = self.identity.decode(offer.config, also=allowed)
        if config is None or text_of(config) in self.allowed_texts:
            return config
        is_cut_down = not {config_digest(encode(each)) for each in allowed} >= set(
            LaunchEvidence.of(offer.winner).listed
        )
        if is_cut_down or text_of(config) in map(text_of, listed):
            return None
        if tile_of(offer.config) in (tile_of(encode(each)) for each in allowed):
            return config
        may_go_beyond = self.may_change_tiles(offer.winner) and offer.match == "exact"
        is_kept = may_go_beyond and text_of(config) in map(text_of, self.launch.pruned([*listed, config]))
        return config if is_kept else None

    def may_change_tiles(self, winner: Winner) -> bool:
        """To those of a winner from beyond the list, for which nothing vouches but its checks at these very sizes."""
        is_checked = self._is_for_one_launch and sizes_digest(self.launch.arguments) in LaunchEvidence.of(winner).sizes
        return is_checked and hook.may_have_other_tiles(self.launch)

    def failures(self) -> Iterator[tuple[str, Verdict, bool]]:
        """Each failed config as text, and whether it failed with this launch's key."""
        for key, verdicts in (pair for each in self._captured for pair in each.failures.items()):
            yield from ((stored_text(verdict.trial.config), verdict, key == self.key.key) for verdict in verdicts)

    @cached_property
    def barred(self) -> dict[str, Verdict]:
        return {text: verdict for text, verdict, is_here in self.failures() if is_here}

    @cached_property
    def _wrong(self) -> set[str]:
        return {text for text, verdict, _ in self.failures() if verdict.trial.status == Status.WRONG_RESULT}

    def failure_here(self, offer: Choice, fitted: Any) -> Verdict | None:
        failure = self.barred.get(text_of(fitted))
        return None if failure and failure.trial.is_doubt and not offer.winner else failure

    def failure_where_it_won(self, winner: Winner) -> Verdict | None:
        failed = (verdict for each in self._captured for verdict in each.failures.get(winner.series.shape.key, ()))
        return next((each for each in failed if stored_text(each.trial.config) == stored_text(winner.config)), None)

    def was_wrong_elsewhere(self, fitted: Any) -> bool:
        return text_of(fitted) in self._wrong


def _configs_of(winner: Winner) -> list[Config]:
    return [winner.config, *filter(None, [LaunchEvidence.of(winner).best_listed])]


def nearest_first(distances: Iterator[tuple[float, Winner]]) -> list[Winner]:
    return [winner for distance, winner in sorted(distances, key=itemgetter(0)) if 0 < distance < math.inf]
