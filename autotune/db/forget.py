"""Taking some results out of a store, in such a way that a merge puts them back."""

from collections.abc import Callable
from dataclasses import dataclass

from autotune.core.shapes import ShapeRange
from autotune.db.codec import Contents, Row, from_row, spelt_out
from autotune.db.contents import TABLES, delete_rows, numbered_rows
from autotune.db.for_serving import judged
from autotune.db.store import Writer
from autotune.db.tables import COLUMNS, SPELT_OUT
from autotune.records import Shape, Trial


@dataclass(frozen=True)
class Unwanted:
    """The results to forget. None matches anything."""

    task: str | None = None
    device: str | None = None
    variant: str | None = None
    shape: Shape | ShapeRange | None = None

    @property
    def columns(self) -> dict[str, str]:
        return {name: value for name, value in vars(self).items() if isinstance(value, str)}

    def includes(self, row: Row) -> bool:
        """An interval goes whole if it holds a shape that is to go."""
        if any(row.get(name) != value for name, value in self.columns.items()):
            return False
        if self.shape is None or "shape" not in row:
            return self.shape is None
        shape = Shape.from_key(row["shape"])
        span = ShapeRange(shape, row["dim"], row["low"]) if "dim" in row else None
        if isinstance(self.shape, ShapeRange):
            return span.overlaps(self.shape) if span else shape in self.shape
        return self.shape in span if span else shape == self.shape


def take_out(writer: Writer, unwanted: Unwanted, stays: Callable[[Trial], bool]) -> tuple[Contents, int]:
    """Returns the rows, and how many trials are left because `stays` is true of them.

    The other verdicts on such a trial's config are left too, since they may overrule it.
    """
    found: dict[str, list[tuple[int, Row]]] = {}
    for name, table in TABLES.items():
        narrowed = {column: value for column, value in unwanted.columns.items() if column in SPELT_OUT[name]}
        rows = numbered_rows(writer.connection, table, **narrowed)
        # A superseded winner would come back with the next merge of anything, once its rival had gone.
        found[name] = [(n, row) for n, row in rows if unwanted.includes(spelt_out(row))]
    staying = [row for _, row in found["trials"] if stays(from_row(Trial, row))]
    configs = set(map(judged, staying))
    found["trials"] = [(number, row) for number, row in found["trials"] if judged(row) not in configs]
    for name, numbered in found.items():
        delete_rows(writer.connection, TABLES[name], (number for number, _ in numbered))
    used = " UNION ".join(f"SELECT series_id FROM {name}" for name in TABLES if "series_id" in COLUMNS[name])
    writer.connection.exec_driver_sql(f"DELETE FROM series WHERE id NOT IN ({used})")
    return {name: [row for _, row in numbered] for name, numbered in found.items()}, len(staying)
