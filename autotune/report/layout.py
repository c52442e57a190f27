"""Laying values out as tables, for the terminal, CSV, JSON and HTML. Users' text is never read as markup."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autotune.core.text import config_text, time_text
from autotune.records import Shape, Status

_FAILURES = [status for status in Status if status != Status.OK]
Row = Mapping[str, Any]

_MOST_FOLDED_ROWS = 300  # rich takes about a millisecond for each
_MOST_UNNAMED_DIMS = 6


def console(stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not screen.is_terminal:
        screen.width = 10_000  # a pipe gets one line for each row
    return screen


def table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        result.add_column(Text(header), overflow="fold")
    for row in rows:
        result.add_row(*(Text("" if cell is None else str(cell), no_wrap=False) for cell in row))
    return result


def gain_text(default_us: float | None, time_us: float | None) -> str:
    return f"{default_us / time_us:.2f}x" if default_us and time_us else "-"


def failures_text(counts: Mapping[Status, int]) -> str:
    return ", ".join(f"{counts[status]} {status}" for status in _FAILURES if counts.get(status))


def left_out_lines(left_out: Mapping[str, str]) -> list[str]:
    return [
        f"Unavailable: {', '.join(name for name, why in left_out.items() if why == reason)} ({reason})."
        for reason in dict.fromkeys(left_out.values())
    ]


@dataclass(frozen=True)
class Column:
    """One column of a `TableView`.

    name: its key in each row, and its heading in CSV.
    heading: its heading for people. With None, only CSV and JSON have the column.
    show: makes a cell's text from its row, where the plain value won't do.
    """

    name: str
    heading: str | None
    show: Callable[[Row], Any] | None = None
    is_number: bool = False

    def text(self, row: Row) -> str:
        value = self.show(row) if self.show else row[self.name]
        return "" if value is None else str(value)


TIME = Column("time_us", "time", lambda row: time_text(row["time_us"], row.get("spread_us")), is_number=True)


def plain(*names: str) -> list[Column]:
    return [Column(name, name) for name in names]


def hidden(*names: str) -> list[Column]:
    return [Column(name, None) for name in names]


def number(name: str, heading: str, form: str) -> Column:
    return Column(name, heading, lambda row: "-" if row[name] is None else form.format(row[name]), is_number=True)


def config_column(name: str = "config", heading: str = "config") -> Column:
    return Column(name, heading, lambda row: config_text(row[name] or {}))


@dataclass(frozen=True)
class TableView:
    """A table of plain values, with notes to print below it. The terminal, CSV, JSON and the HTML page all show it."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    notes: Sequence[str] = ()

    @property
    def shown(self) -> list[Column]:
        return [column for column in self.columns if column.heading is not None]

    def without(self, *names: str) -> "TableView":
        return replace(self, columns=[column for column in self.columns if column.name not in names])

    def brief(self) -> "TableView":
        """The table with long shapes, such as a captured kernel's, cut to the dims that vary. A note has the rest."""
        common: dict[str, list[str]] = {}
        for row in self.rows if any(column.name == "shape" for column in self.shown) else ():
            if len(row["shape"]) > _MOST_UNNAMED_DIMS:
                dims = _named_dims(row["shape"])
                common[row["task"]] = [dim for dim in common.get(row["task"], dims) if dim in dims]

        def varying(row: Row) -> Any:
            if row["task"] not in common:
                return row["shape"]
            return " ".join(dim for dim in _named_dims(row["shape"]) if dim not in common[row["task"]]) or "as below"

        columns = [replace(c, show=varying) if common and c.name == "shape" else c for c in self.columns]
        notes = [f"Every shape of {task} has {' '.join(dims)}" for task, dims in common.items() if dims]
        return replace(self, columns=columns, notes=[*notes, *self.notes])

    def as_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_csv_cell(column.name) for column in self.columns)
        writer.writerows([_csv_cell(row[column.name]) for column in self.columns] for row in self.rows)
        return text.getvalue()

    def print(self, screen: Console) -> None:
        shown = self.shown
        lines = [[str(column.heading) for column in shown], *([c.text(row) for c in shown] for row in self.rows)]
        if len(lines) <= _MOST_FOLDED_ROWS:
            screen.print(table(lines[0], lines[1:]))
        else:
            widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
            screen.file.writelines("   ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)
        for note in self.notes:
            screen.print(note)


def _named_dims(shape: Shape) -> list[str]:
    return [f"{dim}={value}" for dim, value in shape.items()]


def _csv_cell(value: Any) -> Any:
    if isinstance(value, Shape):
        text = str(value)
        return f"'{text}" if text.startswith(("@", "+")) else text
    if isinstance(value, Mapping):
        return json.dumps(value)
    # A spreadsheet would run text that starts like a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
