"""Whether a config may win: it must give the majority's answer on every launch that was saved for its key."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from autotune.capture.compiles import EarlyCompiles
from autotune.capture.election import Election
from autotune.capture.folder import (
    DRAWS,
    CapturedKernel,
    Consensus,
    Dissent,
    Draw,
    LaunchCounts,
    LaunchFolder,
    NoMajority,
    NothingRuns,
    Unreplayable,
)
from autotune.capture.listed import ListSearch, area_of
from autotune.capture.space import plan_key
from autotune.errors import Cause
from autotune.records import Candidate, Config, Status, Trial, encode_config
from autotune.serve.evidence import LaunchEvidence, config_digest
from autotune.tasks.triton_kernel import VARIANT, tile_of

Trials = Mapping[Candidate, Trial]
_SAVED: Sequence[Draw | None] = (None,)
_FEWEST_AGREEING = 3
_LIKELY = 2  # configs that were the fastest in the vote
_PANEL_TILES = 3  # beside the finalist's own


class Witness(NamedTuple):
    """One saved launch, with the counts of the launches that were most like it."""

    folder: LaunchFolder
    captured: CapturedKernel
    counts: LaunchCounts


@dataclass
class _Hearing:
    """What the witnesses have said of one config."""

    failures: list[Trial] = field(default_factory=list)  # its own, and any other config's
    dull: dict[str, dict[str, bool]] = field(default_factory=dict)  # by sizes: the arguments that told nothing
    nothing_runs: NothingRuns | None = None


def has_majority(listed: Iterable[Candidate], trials: Trials) -> bool:
    """Whether more of a list's tiles have passed than were wrong. The vote may have been cut short."""
    judged = [
        trials[each] for each in listed if each in trials and trials[each].status in (Status.OK, Status.WRONG_RESULT)
    ]
    tiles = Counter(tile_of(trial.config) for trial in judged)
    return sum((1 if trial.status == Status.OK else -1) / tiles[tile_of(trial.config)] for trial in judged) > 1e-9


def _by_turns(configs: Sequence[Config]) -> list[Config]:
    """One of each tile, then another of each. A list's first few would share a tile, and so its faults."""
    return [each.config for each in ListSearch(configs).ranked] if configs else []


def _distinct(configs: Iterable[Config]) -> list[Config]:
    return list({encode_config(config): config for config in configs}.values())


def _doubts(configs: Iterable[Config], error: str, cause: Cause = Cause.DISPUTED) -> list[Trial]:
    return [Trial(VARIANT, config, Status.RUN_FAILED, error=error, cause=cause) for config in configs]


class Judge:
    """For one kernel and key. `witnesses` starts with the one that is timed.

    dispute: why no config can win, once that is known.
    """

    def __init__(self, witnesses: list[Witness], election: Election, compiles: EarlyCompiles) -> None:
        self._witnesses, self._election, self._compiles = witnesses, election, compiles
        self._passed: dict[Candidate, _Hearing] = {}
        self.dispute = ""

    @property
    def _timed(self) -> CapturedKernel:
        return self._witnesses[0].captured

    def find_reference(self, trials: Trials, hurry_at: float) -> list[Trial]:
        """Settle the consensus of the heaviest witness that can have one, and put that first. Else Unreplayable.

        With a `dispute`, there is none, and the verdicts that end any earlier winner are returned.
        """
        reasons = []
        for witness in list(self._witnesses):
            try:
                consensus = witness.folder.consensus() or self._vote(witness, trials, hurry_at)
            except Unreplayable as reason:
                reasons.append(reason)
                continue
            except NoMajority as reason:
                return self._disputed(str(reason), trials)
            witness.folder.settle(consensus)
            self._witnesses.sort(key=lambda each: each is not witness)
            standing = self._standing(trials)
            for finalist in consensus.fastest_first[:_LIKELY]:  # other sizes may make other kernels
                self._start_panels(self._witnesses[1:], finalist, standing)
            return []
        raise reasons[0]

    def _vote(self, witness: Witness, trials: Trials, hurry_at: float) -> Consensus:
        """The whole list votes only where its opening, with the config that the program ran, is not of one mind."""
        search, given = ListSearch(witness.captured.listed), witness.folder.config()
        if len(search.opening) < len(search.ranked):
            with suppress(Unreplayable, NoMajority):
                opening = [each.config for each in search.ranked if each in search.opening or each.config == given]
                consensus = self._vote_among(witness, opening, trials, hurry_at)
                if not consensus.dissent and len(consensus.agreeing) >= _FEWEST_AGREEING:
                    return consensus
        return self._vote_among(witness, [each.config for each in search.ranked], trials, hurry_at)

    def _vote_among(self, witness: Witness, voters: Sequence[Config], trials: Trials, hurry_at: float) -> Consensus:
        configs, failed = self._compiled(witness, voters)
        if not configs:
            raise Unreplayable(f"none of its configs compiles: {failed[-1].error.splitlines()[0]}")
        own = configs[0] if witness.captured.call else None  # a winner must repeat itself if that does
        with self._election.sitting():
            consensus = self._election.hold(witness.folder, configs, (*_SAVED, *DRAWS), own, hurry_at)
        self._require_no_suspect(consensus, trials)
        return consensus

    def _compiled(self, witness: Witness, configs: Sequence[Config]) -> tuple[list[Config], list[Dissent]]:
        """Those that the witness can be replayed with, and those that don't compile for it."""
        planned = self._planned(witness, configs)
        compiled = [future.result() for future in self._compiles.add(witness.folder, witness.captured, planned)]
        failed = [
            Dissent(each.candidate.config, each.error, True, each.status, each.cause)
            for each in compiled
            if each.status and each.status != Status.OK
        ]
        return [config for config in planned if config not in [each.config for each in failed]], failed

    def _require_no_suspect(self, consensus: Consensus, trials: Trials) -> None:
        """A majority under which the program has failed outvotes nobody, unless it failed under the others too."""
        suspects = [trial.config for trial in trials.values() if trial.cause == Cause.SUSPECT]
        unsure = [each.config for each in consensus.dissent if not each.is_sure and each.config in self._timed.listed]
        if any(config in suspects for config in consensus.agreeing) and any(
            config not in suspects for config in unsure
        ):
            raise NoMajority("no majority: its configs disagree, and the program has failed with most of them")

    def _disputed(self, why: str, trials: Trials) -> list[Trial]:
        self.dispute = why
        return _doubts((trial.config for trial in trials.values() if trial.status == Status.OK), why)

    def vouch(self, candidate: Candidate, trials: Trials, has_won: bool = False) -> tuple[list[Trial], Config | None]:
        """The configs that have now failed, and the candidate's evidence if it is not among them.

        has_won: in an earlier run. A machine on which nothing runs must not cost it that, so NothingRuns is raised.
        """
        is_widened = self._is_widened(candidate.config)
        listed = [trial for trial in trials.values() if trial.time_us and trial.config in self._timed.listed]
        best = min(listed, key=lambda trial: trial.time_us or 0).candidate if is_widened and listed else None
        try:
            for each in filter(None, (candidate, best)):
                if each not in self._passed:
                    hearing = self._hear(each.config, trials)
                    if has_won and hearing.nothing_runs and not hearing.dull:
                        raise hearing.nothing_runs
                    if failures := hearing.failures or self._unproven(each.config, hearing, trials):
                        return failures, None
                    self._passed[each] = hearing
        except NoMajority as reason:
            return self._disputed(str(reason), trials), None
        lists = [set(map(config_digest, witness.captured.listed)) for witness in self._witnesses]
        evidence = LaunchEvidence(
            listed=sorted(set.intersection(*lists)),
            sizes=sorted(sizes for sizes, dull in self._passed[candidate].dull.items() if is_widened and not dull),
            best_listed=best.config if best else None,
            by_launch=is_widened or self._timed.hides_dtypes,
            timed_bytes=self._timed.tensor_bytes,
            seeds=self._timed.seeds,
            file=self._timed.file,
            definitions=self._timed.definitions,
        )
        return [], evidence.as_stored()

    def _is_widened(self, config: Config) -> bool:
        return tile_of(config) not in map(tile_of, self._timed.listed)

    def _unproven(self, config: Config, hearing: _Hearing, trials: Trials) -> list[Trial]:
        """Passing on inputs that can't tell shows nothing."""
        found = list(hearing.dull.values())
        if not found:
            raise NoMajority("no saved launch can tell a wrong config from a right one")
        constant = (name for name, is_float in found[0].items() if is_float and all(name in each for each in found))
        if name := next(constant, None):
            raise NoMajority(f"{name} was constant in every launch, and other values give no finite result")
        if self._is_widened(config) and (dull := hearing.dull.get(self._timed.sizes, {"an input": False})):
            widened = (each.config for each in trials.values() if each.time_us and self._is_widened(each.config))
            return _doubts(
                widened, f"its tiles can't be checked: {next(iter(dull))} is constant, in order or not compared"
            )
        return []

    def _hear(self, finalist: Config, trials: Trials) -> _Hearing:
        """Beside a few other tiles. Only if they disagree do all the configs that are still standing have a say."""
        hearing, standing = _Hearing(), self._standing(trials)
        for witness, panel in self._start_panels(self._witnesses, finalist, standing):
            panel, failed = self._compiled(witness, panel)
            if failures := [each for each in failed if each.config == finalist]:
                return _Hearing(self._as_trials(failures, witness, None))
            for verdict in self._verdicts(witness, finalist, panel, standing, hearing) if finalist in panel else ():
                self._require_no_suspect(verdict, trials)
                if against := [d for d in verdict.dissent if d.status == Status.WRONG_RESULT or d.config == finalist]:
                    return _Hearing(self._as_trials(against, witness, verdict.draw))
                dull = {**verdict.dull, **dict.fromkeys(verdict.scratch.values(), False)}
                before = hearing.dull.get(witness.captured.sizes, dull)
                hearing.dull[witness.captured.sizes] = {name: each for name, each in dull.items() if name in before}
        return hearing

    def _verdicts(
        self, witness: Witness, finalist: Config, panel: Sequence[Config], standing: Sequence[Config], hearing: _Hearing
    ) -> list[Consensus]:
        """On fresh inputs and on the saved ones. A vote and the finalist's trials may have seen to the latter."""
        found, held = [], witness.folder.consensus()
        is_known = held and not held.dissent and finalist in (*held.agreeing, *(() if held.scratch else standing))
        with self._election.sitting():
            for draws in (DRAWS, _SAVED):
                try:
                    found.append(self._verdict(witness, draws, finalist, panel, standing))
                except Unreplayable as reason:
                    hearing.nothing_runs = reason if isinstance(reason, NothingRuns) else hearing.nothing_runs
                if found and is_known:
                    break
        return found

    def _start_panels(
        self, witnesses: Sequence[Witness], finalist: Config, standing: Sequence[Config]
    ) -> list[tuple[Witness, list[Config]]]:
        """Each witness with its panel. All start to compile at once."""
        panels = [(witness, self._panel(witness, finalist, standing)) for witness in witnesses]
        for witness, panel in panels:
            self._compiles.add(witness.folder, witness.captured, self._planned(witness, panel))
        return panels

    def _verdict(
        self, witness: Witness, draws: Sequence[Draw | None], finalist: Config, panel: Sequence[Config],
        standing: Sequence[Config],
    ) -> Consensus:  # fmt: skip
        with suppress(NoMajority):
            verdict = self._election.hold(witness.folder, panel, draws, finalist)
            if not any(each.status == Status.WRONG_RESULT for each in verdict.dissent):
                return verdict
        everyone, _ = self._compiled(witness, _distinct([*standing, finalist]))
        return self._election.hold(witness.folder, everyone, draws, finalist)

    def _standing(self, trials: Trials) -> list[Config]:
        """The listed configs that have not failed, and then the others that have passed."""
        failed = [trial.config for trial in trials.values() if trial.status != Status.OK and not trial.is_doubt]
        listed = _distinct(config for witness in self._witnesses for config in witness.captured.listed)
        passed = [trial.config for trial in trials.values() if trial.status == Status.OK]
        return _distinct([*_by_turns([config for config in listed if config not in failed]), *passed])

    @staticmethod
    def _planned(witness: Witness, configs: Sequence[Config]) -> list[Config]:
        captured = witness.captured
        return [each for each in configs if captured.call or plan_key(each, captured.free_options) in captured.plans]

    @staticmethod
    def _panel(witness: Witness, finalist: Config, standing: Collection[Config]) -> list[Config]:
        """The smallest tile drops no tail, and the largest may hold a whole row. The program's own is compiled."""
        listed = [config for config in standing if config in witness.captured.listed]
        programs = witness.folder.config()
        given = [config for config in listed if config == programs]
        ends = [extreme([*given, *listed], key=area_of) for extreme in (min, max) if listed]
        by_tile: dict[str, Config] = {}
        for config in (*given, *ends, *listed):
            if config != finalist:
                by_tile.setdefault(tile_of(config), config)
        return [*list(by_tile.values())[:_PANEL_TILES], finalist]

    def _as_trials(self, dissent: Iterable[Dissent], witness: Witness, draw: Draw | None) -> list[Trial]:
        where = [
            *(["in another launch with the same key"] if witness is not self._witnesses[0] else []),
            *(["on inputs drawn afresh"] if draw else []),
        ]
        return [Trial(VARIANT, d.config, d.status, error=", ".join([*where, d.error]), cause=d.cause) for d in dissent]

    def blame(self, trials: Trials) -> tuple[list[Trial], float]:
        """After the program has failed: new verdicts, and when a config that may have caused it was first launched."""
        given, standing = self._witnesses[0].folder.config(), self._standing({})
        known = trials.get(Candidate(VARIANT, given or {}))
        if given is None or len(self._timed.listed) < 2 or (known and known.cause == Cause.SUSPECT):
            return [], math.inf  # it had no choice, or it fails whichever it is given
        standing = _distinct([*standing, given])
        in_order = sorted(self._witnesses, key=lambda witness: witness.captured.launched_at)
        with self._election.sitting():
            for witness, draws in product(in_order, (_SAVED, DRAWS)):
                at = witness.captured.launched_at
                try:
                    verdict = self._election.hold(witness.folder, self._compiled(witness, standing)[0], draws, given)
                except Unreplayable:
                    continue
                except NoMajority as reason:
                    alike = [config for config in standing if tile_of(config) == tile_of(given)]
                    return self._suspected(str(reason), alike if alike != standing else [given], trials), at
                if given in (each.config for each in verdict.dissent):
                    return self._as_trials(verdict.dissent, witness, verdict.draw), at
                if outvoted := [each.config for each in verdict.dissent if not each.is_sure]:
                    why = "no majority: its configs disagree, and the program failed with one that is in the majority"
                    barred = [config for config in outvoted if Candidate(VARIANT, config) in trials]
                    return [*self._suspected(why, verdict.agreeing, trials), *_doubts(barred, why)], at
        return [], math.inf

    def _suspected(self, why: str, suspects: Sequence[Config], trials: Trials) -> list[Trial]:
        return [*self._disputed(why, trials), *_doubts(suspects, why, Cause.SUSPECT)]
