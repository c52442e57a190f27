"""A function's calls that differ only in their batch, as a line of buckets: its sizes, their jobs, and its evidence."""

import itertools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from autotune.capture.calls.sizes import SizedCalls, first_question, gemm_size, guessed_templates
from autotune.capture.calls.space import space_at, values_for
from autotune.capture.compiles import EarlyCompiles
from autotune.capture.election import Election
from autotune.capture.folder import CapturedCall, CaptureFolder, Findings, LaunchCounts, Unreplayable, short_name
from autotune.capture.judge import Judge, Witness
from autotune.capture.task import task_of
from autotune.core.toolchain import encode_toolchain, with_knobs
from autotune.errors import Cause
from autotune.launches.kernel import LAUNCH_OPTIONS
from autotune.libraries.aiter.rows import GemmRow
from autotune.records import Candidate, Config, Shape, Status, Trial, Winner
from autotune.serve.calls.choice import CallDemand, FunctionResults
from autotune.serve.calls.evidence import CallEvidence
from autotune.serve.calls.form import SIZE, following, form_at, rules_in, skeleton_of, stored_shape, with_numbers
from autotune.serve.calls.lookups import VARIANT, flattened
from autotune.tuning.buckets import Bucket, BucketedLine, buckets_of
from autotune.tuning.jobs import Job, make_job
from autotune.tuning.running import Run

_LEAST_TILE = 16


@dataclass(frozen=True)
class CallTools:
    """What all the lines of a run share. background: one thread, since its work is done by one worker."""

    folder: CaptureFolder
    run: Run
    compiles: EarlyCompiles
    election: Election
    background: Executor


def _call_of(witness: Witness) -> CapturedCall:
    assert witness.captured.call
    return witness.captured.call


class CallLine(BucketedLine):
    """held: the parameters that change what the call returns. remark: why it is not tuned."""

    dim = SIZE

    def __init__(self, calls: SizedCalls, has_more_sizes: bool) -> None:
        """has_more_sizes: the program has made calls of other sizes within the same doublings."""
        super().__init__()
        self.template, self._witnesses, self._has_more_sizes = calls.template, dict(calls.by_size), has_more_sizes
        self.calls = {
            size: sum(each.counts.launches for each in saved) or 1 for size, saved in sorted(calls.by_size.items())
        }
        self.first = calls.by_size[min(self.calls)][0]
        self.captured = self.first.captured
        self.function, self.device = self.captured.kernel, self.captured.device
        self.held: list[str] = []
        self.values: dict[str, list[Any]] = {}
        self.remark = ""
        self._findings: dict[int, Findings] = {}
        self._judges: dict[int, Judge] = {}
        self._jobs: dict[int, Future[Job | None]] = {}

    @property
    def weight(self) -> int:
        saved = (each for size in self.calls for each in self._witnesses[size])
        return sum(each.counts.launches * each.captured.tensor_bytes for each in saved)

    def plan(self, tools: CallTools) -> None:
        """In the background thread: find its buckets and its space, and start on the sizes that are yet to be made."""
        self._tools = tools
        try:
            for size in self.calls:
                self._findings[size] = self._survey(size, "look", True, not self._findings)
            self._guess_the_batch()
            self._find_values()
        except Unreplayable as reason:
            self.remark = f"skipped: {reason}"
            return
        self.buckets = self._find_buckets()
        # Where the saved calls stand for many sizes, a bucket's largest stands for them best.
        tops = {bucket.high: bucket for bucket in self.buckets if self._has_more_sizes and bucket.calls}
        for size in tops.keys() - self.calls.keys():
            self._make(size)
        for size in (*self.calls, *tops.keys() - self.calls.keys()):
            self._jobs[size] = Future()
            self._jobs[size].set_result(job := self._job(size))
            if job and size in tops:
                tops[size].timed = size
        unseen = sorted({size for each in self.buckets for size in (each.timed, *each.checks)} - self._jobs.keys())
        for size in unseen:  # all are made first, so that their kernels compile side by side
            tools.background.submit(self._make, size)
        self._jobs |= {size: tools.background.submit(self._job, size) for size in unseen}

    def _survey(self, size: int, method: str, *args: Any) -> Any:
        return self._tools.election.survey(self._witnesses[size][0].folder, method, *args)

    def _own(self, size: int) -> Config:
        return self._witnesses[size][0].captured.listed[0]

    def _gemm_row(self, size: int) -> GemmRow | None:
        """If its buckets are that row's. A call may ask with another M than its batch."""
        row = next(iter(self._findings[size].rows), None)
        return row if isinstance(row, GemmRow) and gemm_size(self._witnesses[size][0]) == size else None

    def _guess_the_batch(self) -> None:
        """A row of aiter's serves a whole bucket, so one call must stand for the sizes beside it."""
        size, row = min(self.calls), self._gemm_row(min(self.calls))
        if row and not rules_in(self.template) and row.low != row.high:
            other = row.low if size != row.low else size + 1
            for template in guessed_templates(self.template, size):
                with suppress(Unreplayable):
                    if self._survey(size, "has_rows", template, size, other):
                        self.template = template
                        return

    def _find_values(self) -> None:
        size, given = min(self.calls), self._tools.folder.wanted.params
        own, key = self._own(size), first_question(self.first).key
        values = values_for(list(map(self._own, self.calls)), self._findings[size].values, key, self.device, given)
        start = {**own, **{name: listed[0] for name, listed in values.items() if len(listed) == 1 and name in own}}
        others = {name: [each for each in values[name] if each != start[name]] for name in values if name in own}
        effects: Mapping[str, str] = {}
        with suppress(Unreplayable):  # a config that returns another kind of thing is still refused
            effects = self._survey(size, "effects", start, {n: [*v[:1], *v[1:][-1:]] for n, v in others.items() if v})
        self.held = [name for name in values if effects.get(name) == "result"]
        # A lookup may return the configs of several kernels, of which this call launches one.
        parts = {name: name.rpartition(".")[0] for name in effects}
        used = {"", *(part for name, part in parts.items() if effects[name] != "nothing")}
        self.values = {
            name: each for name, each in values.items() if name not in self.held and parts.get(name, "") in used
        }
        if not self.values:
            raise Unreplayable(
                f"none of {', '.join(own)} is known as a tile, a split or an option; name one with --param"
            )

    def _find_buckets(self) -> list[Bucket]:
        sizes = list(self.calls)
        low, high, row = sizes[0], sizes[-1], self._gemm_row(sizes[0])
        if row:
            last = self._gemm_row(high)
            bounds, low, high = list(row.bounds), row.low, (last and last.high) or high
        else:
            bounds = [1 << power for power in range(high.bit_length())]
            bounds += [
                a
                for a, b in itertools.pairwise(sizes)
                if self._own(a) != self._own(b) and (a - 1).bit_length() == (b - 1).bit_length()
            ]
            if self._has_more_sizes and rules_in(self.template):
                low, high = (1 << (low - 1).bit_length() >> 1) + 1, 1 << (high - 1).bit_length()
        listed = (value for name, each in self.values.items() for value in each if name not in LAUNCH_OPTIONS)
        tiles = {str(value): value for value in listed if type(value) is int and value >= _LEAST_TILE}
        buckets = buckets_of(self.calls, bounds, low, high, tiles)
        for bucket in buckets:
            rows = self._findings[bucket.timed].rows if bucket.calls else ()
            bucket.shared = (replace(row, low=bucket.low, high=0),) if row else tuple(rows) or None
        return buckets

    def _make(self, size: int) -> None:
        """From the next larger call, since rows that are cut are still the program's own."""
        source = min((each for each in self.calls if each > size), default=max(self.calls))
        folder = self._tools.folder.launch_folder(self._witnesses[source][0].folder.name, size)
        with suppress(Unreplayable):
            if rules_in(self.template) and folder.claim():
                self._survey(source, "resize", self._tools.folder.path, folder.path, self.template, source, size)
            captured = folder.captured()
            if captured and folder.is_whole() and captured.key == form_at(self.template, size):
                self._witnesses[size] = [Witness(folder, captured, LaunchCounts())]
                self._findings[size] = self._survey(size, "look", False, False)
                self._tools.compiles.add(folder, captured, captured.listed)

    def _job(self, size: int) -> Job | None:
        if size not in self._findings:
            return None
        tools, shape, form = self._tools, stored_shape(self.template, size), self._witnesses[size][0].captured.key
        saved = self._witnesses[size] = [
            w._replace(captured=replace(w.captured, key=shape)) for w in self._witnesses[size]
        ]
        for witness in saved:
            witness.folder.describe(witness.captured)
        saved.sort(key=lambda witness: -witness.captured.launched_at)  # the first may be of a warm-up
        judge = self._judges[size] = Judge(saved, tools.election, tools.compiles)
        try:
            judge.find_reference({}, math.inf)
            if judge.dispute:
                raise Unreplayable(judge.dispute.replace("no majority: ", "with the library's own config, "))
        except Unreplayable as reason:
            self.errors += [str(reason)] * (size in self.calls)
            return None
        captured, environment, own = saved[0].captured, tools.run.devices.environment, self._own(size)
        given = tools.folder.wanted.params
        space = space_at(own, self.values, given, first_question(saved[0]).key, form, self.device)
        seeds = [dict(flattened(each)) for each in self._findings[size].seeds]
        task = task_of(saved[0].folder.path, space=space, seeds=lambda shape: seeds)
        versions = with_knobs(environment.versions, captured.knobs)
        toolchain = encode_toolchain(versions | dict(_call_of(saved[0]).libraries))
        job = make_job(task, shape, environment.device, task.variants, tools.run.settings.timing, lambda _: toolchain)
        return replace(job, label=Shape(function=short_name(self.function), m=size))

    def job_at(self, size: int) -> Job | None:
        return self._jobs[size].result()

    def will_try(self, size: int, candidates: Sequence[Candidate]) -> None:
        witness = self._witnesses[size][0]
        self._tools.compiles.add(witness.folder, witness.captured, [each.config for each in candidates])

    def objections(self, size: int, trial: Trial) -> Sequence[Trial]:
        judge = self._judges[size]
        failures, evidence = judge.vouch(trial.candidate, {trial.candidate: trial})
        own = [replace(each, variant=VARIANT) for each in failures if each.config == trial.config]
        why = judge.dispute or next((each.error for each in failures), "")
        return (
            ()
            if evidence
            else own or [Trial(VARIANT, trial.config, Status.RUN_FAILED, error=why, cause=Cause.DISPUTED)]
        )

    @cached_property
    def _stored(self) -> FunctionResults:
        assert self.captured.source
        return FunctionResults(self.function, self.captured.source, self.device, [self._tools.run.path])

    def earlier(self, bucket: Bucket) -> Sequence[Winner]:
        question, found = first_question(self.first), []
        for size in (bucket.timed, *bucket.calls):
            demand = CallDemand(self._stored, form_at(self.template, size), question)
            offers = (*demand.offers("exact"), *demand.offers("range"))
            found += [each.winner for each in offers if each.winner and not demand.is_outdated(each.winner)]
        return found

    def evidence(self, bucket: Bucket, cleared: Sequence[Candidate]) -> Config:
        saved = [(size, each) for size in bucket.usable for each in self._witnesses[size]]
        timed, rows = self._witnesses[bucket.timed][0], self._findings[bucket.timed].rows
        call, consensus = _call_of(timed), timed.folder.consensus()
        assert consensus
        held = [{n: v for n, v in each.captured.listed[0].items() if n not in self.values} for _, each in saved]
        may_be_exported = bucket.is_spanned if self._gemm_row(bucket.timed) else GemmRow not in map(type, rows)
        may_be_exported &= all(self._findings[size].rows == rows for size in bucket.usable)
        return CallEvidence(
            lookups=[question.lookup for question in call.questions],
            caches=call.caches,
            keys=[_key_templates(number, saved) for number in range(len(call.questions))],
            tuned=[name for name in self._own(bucket.timed) if name in self.values],
            held=list({repr(each): each for each in held}.values()),
            own=self._own(bucket.timed),
            may_run_twice=all(number in (*call.results, *consensus.unread) for number in consensus.tolerances),
            rows=list(map(asdict, rows)),
            cleared=[(each.config, bucket.ratios[each][bucket.timed]) for each in cleared if may_be_exported],
            code=call.code,
            file=timed.captured.file,
            definitions=timed.captured.definitions,
        ).as_stored()


def _key_templates(number: int, saved: Sequence[tuple[int, Witness]]) -> list[str]:
    """Of one lookup. Where its keys do not simply follow the size, only those that were checked are served."""
    keys = [(size, _call_of(each).questions[number].key) for size, each in saved]
    rules = following(keys) if len({skeleton_of(key) for _, key in keys}) == 1 else {}
    return sorted({with_numbers(key, rules).key for _, key in keys})
