"""Storing many imported configs at once. A runtime ships tens of thousands, too many for a few statements each."""

from collections.abc import Sequence
from functools import cached_property

from sqlalchemy import func, insert, select

from autotune.db import schema
from autotune.db.rows import to_row
from autotune.db.store import Writer
from autotune.records import Origin, Series, Status, Trial, Winner


class FirstImports:
    """Adds configs at places that have never had an import, where there is nothing to compare them with."""

    def __init__(self, writer: Writer) -> None:
        self._execute = writer.connection.execute

    @cached_property
    def _places(self) -> set[tuple[str, ...]]:
        tables = (schema.series.c, schema.winners.c)
        queries = (select(c.task, c.shape, c.device, c.variant).where(c.origin == Origin.IMPORTED) for c in tables)
        return {tuple(row) for query in queries for row in self._execute(query)}

    @cached_property
    def _trial_counts(self) -> dict[str, int]:
        series = schema.series.c
        query = select(series.source, func.count()).join(schema.trials).where(series.origin == Origin.IMPORTED)
        return dict(self._execute(query.group_by(series.source)).all())

    def trials_from(self, source: str) -> int:
        """How many configs of a file the store had when this was first asked."""
        return self._trial_counts.get(source, 0)

    def claim(self, every: Sequence[Series]) -> bool:
        """Whether all these are at new places, and no two at the same. From now on the places are not new."""
        known = len(self._places)
        self._places.update((each.task, each.shape.key, each.device, each.variant) for each in every)
        return len(self._places) == known + len(every)

    def add(self, winners: Sequence[Winner]) -> None:
        """Each with its series and its trial."""
        first = (self._execute(select(func.max(schema.series.c.id))).scalar() or 0) + 1
        series = [to_row(winner.series) for winner in winners]
        trials = (to_row(Trial(winner.series.variant, winner.config, Status.OK), "variant") for winner in winners)
        self._execute(insert(schema.series), [row | {"id": number} for number, row in enumerate(series, first)])
        self._execute(insert(schema.trials), [row | {"series_id": number} for number, row in enumerate(trials, first)])
        rows = [to_row(winner, "series", "shipped") | row for winner, row in zip(winners, series, strict=True)]
        self._execute(insert(schema.winners), rows)
