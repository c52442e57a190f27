"""A Triton launch as a demand for a config: what the stores offer it, and what its own list and pruner allow."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

from autotune.core.shapes import serving_distance
from autotune.errors import StoreLockedError
from autotune.launches import hook
from autotune.launches.launch import Launch
from autotune.records import Config, Series, Shape, Status, Trial, Winner
from autotune.serve import memo
from autotune.serve.choice import Choice, Demand, Match, choose, is_bracketed, why_refused
from autotune.serve.evidence import LaunchEvidence, config_digest, for_any, sizes_digest
from autotune.serve.failures import Verdict
from autotune.serve.kernel_results import captured_results, is_of_other_code, stored_seeds, why_no_winner
from autotune.serve.log import note_served
from autotune.serve.reading import read_each
from autotune.serve.winners import history_of
from autotune.tasks.triton_kernel import VARIANT, encode, identify, stored_text, text_of, tile_of


class LaunchDemand(Demand):
    """For any kernel. It is offered what `autotune run -- COMMAND` has found, and then its own list.

    is_for_one_launch: the config will not be kept for the key, and so reach launches of other sizes.
    reads_every_key: without which it knows of no nearest winner, and of no failure elsewhere.
    """

    def __init__(
        self, launch: Launch, stores: Sequence[Path], is_for_one_launch: bool = False, reads_every_key: bool = False
    ) -> None:
        self.launch, self.identity, self.stores = launch, identify(launch.launched), stores
        self.key, self._is_for_one_launch = self.identity.key(launch.args, launch.kwargs), is_for_one_launch
        with memo.lock:
            self.seeds = stored_seeds(launch, stores)
            self.stored_key = for_any(self.key, self.seeds)
            only = None if reads_every_key or self.seeds else self.stored_key
            self._captured = [captured_results(launch, store, only) for store in stores]

    def configs(self, *matches: Match) -> Iterator[Any]:
        return (choice.fitted for choice in choose(self, matches) if choice.fitted is not None)

    def offers(self, match: Match) -> Iterator[Choice]:
        if match == "default":
            return (Choice(match, VARIANT, config) for config in self.launch.allowed)
        pairs = ((each, winner) for winner in self.winners(match) for each in _configs_of(winner))
        return (Choice(match, VARIANT, config, winner) for config, winner in pairs)

    def winners(self, match: Match) -> list[Winner]:
        if match == "exact":
            return [winner for each in self._captured for winner in each.winners.get(self.stored_key.key, ())]
        stored = (winner for each in self._captured for found in each.winners.values() for winner in found)
        distances = ((serving_distance(self.stored_key, winner.series.shape), winner) for winner in stored)
        return nearest_first(distances) if match == "nearest" else []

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
        evidence = LaunchEvidence.of(winner)
        is_checked = self._is_for_one_launch and sizes_digest(self.launch.arguments, evidence.seeds) in evidence.sizes
        return is_checked and hook.may_have_other_tiles(self.launch)

    @property
    def has_pruner(self) -> bool:
        return bool(self.launch.launched.early_config_prune)

    def is_vouched_for(self, offer: Choice, fitted: Any) -> bool:
        assert offer.winner
        if self.has_pruner or text_of(fitted) == text_of(self.launch.allowed[0]):
            return True
        # A launch that got no winner may have been unable to tell configs apart.
        passed = (series.shape for series, _ in self.passes_of(offer.winner))
        won = [key for key in passed if any(key.key in each.winners for each in self._captured)]
        return is_bracketed(self.stored_key, encode(fitted), won)

    def passes_of(self, winner: Winner, derived: Collection[str] = ()) -> list[tuple[Series, Trial]]:
        family = self.launch.device.family
        try:
            return read_each(self.stores, lambda store: history_of(winner, store, family, derived).passes)
        except StoreLockedError:
            return []

    def why_missed(self) -> str:
        """Where no winner for its key is launched."""
        for choice in choose(self, ["exact", "range"]):
            if choice.fitted is not None:
                return "its winner does not compile, or does not fit this GPU"
            return why_refused(choice, "its winner is not among the configs that this launch allows")
        return why_no_winner(self.launch, self.stores)

    def failures(self) -> Iterator[tuple[str, Verdict, bool]]:
        """Each failed config as text, and whether it failed with this launch's key."""
        for key, verdicts in (pair for each in self._captured for pair in each.failures.items()):
            is_here = (for_any(Shape.from_key(key), self.seeds).key if self.seeds else key) == self.stored_key.key
            yield from ((stored_text(verdict.trial.config), verdict, is_here) for verdict in verdicts)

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


def note_launch(launch: Launch, key: Shape | None, config: Config | None, why: str) -> None:
    """key: as it is stored, where that is known."""
    identity = identify(launch.launched)
    options = [*["--widen"] * launch.triton.is_plain, "--kernel", identity.family]
    note_served(
        "kernel", identity.name, key or identity.key(launch.args, launch.kwargs), launch.device, config, why, options
    )


def _configs_of(winner: Winner) -> list[Config]:
    return [winner.config, *filter(None, [LaunchEvidence.of(winner).best_listed])]


def nearest_first(distances: Iterator[tuple[float, Winner]]) -> list[Winner]:
    return [winner for distance, winner in sorted(distances, key=itemgetter(0)) if 0 < distance < math.inf]
