"""The commands that read the store: `best`, `show` and `report`."""

import contextlib
import functools
import math
import sys
import warnings
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autotune.cli import options
from autotune.core.devices import resolve_device
from autotune.db.location import shipped_path, store_path
from autotune.db.names import match_name, stored_key
from autotune.db.rows import read_task_names
from autotune.errors import InputError
from autotune.leaderboard.request import Request
from autotune.lookup import UnusableConfigWarning, get_best_config
from autotune.report.layout import console
from autotune.report.runs import best_data, print_best
from autotune.serve.catalogue import Catalogue
from autotune.tasks.load import find_task

if TYPE_CHECKING:
    from autotune.report.layout import TableView
    from autotune.report.store_view import StoreView

_TABLES = ("winners", "best", "ranges", "history", "means", "variants", "limits", "parameters", "failures", "trials")
_RATE = click.FloatRange(0, 1e9, min_open=True)


@click.command(epilog="Example: autotune best --task mxfp4 --shape 64,7168,2048")
@options.about_tables
@options.submission
@click.option("--shape", help="Such as 64,7168,2048, or a captured kernel's key as the run printed it.")
@options.variant
@options.device
@options.timing
@options.lossy
@click.option("--strict", is_flag=True, help="Fail unless the match is exact and known to be fresh.")
@options.db
@options.as_json
def best(request: Request, submission: Path | None, as_json: bool, **wanted: Any) -> None:
    """What get_best_config answers, and why.

    --task also takes a captured kernel or function, by the name that the run printed.
    """
    task: Any = (
        options.task_to_tune(request, submission, wanted["db"])[0] if submission else options.required_task(request)
    )
    if submission:
        wanted["variant"] = task.variants[0].name
    elif not find_task(task) and (name := match_name(task, read_task_names(store := store_path(wanted["db"])))):
        task, wanted["shape"] = name, stored_key(store, name, wanted["shape"], resolve_device(wanted["device"]).family)
    if wanted["shape"] is None:
        raise InputError(f"give --shape {','.join(Catalogue(task, wanted['device'], db=wanted['db']).dims)}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", category=UnusableConfigWarning)
        answer = get_best_config(task, **wanted)
    options.warn(answer.passed_over)
    if as_json:
        options.print_json(best_data(answer))
    else:
        print_best(console(), answer)


def _selecting(command: Any) -> Any:
    """Add the options that narrow `show` and `report`. The command gets them as a `StoreView` and the peak rates."""

    @click.option(
        "--task", help=f"Only this task: its name, {options.TASK_HELP}", shell_complete=options.complete_tasks
    )
    @click.option("--shape", help="Only this shape, or a captured kernel's key as the run printed it.")
    @options.variant
    @click.option("--device", help="Only this device.", shell_complete=options.complete_devices)
    @click.option("--timing", type=click.Choice(options.TIMINGS), help="Only this timing mode.")
    @click.option("--shipped", is_flag=True, help="The winners that come with autotune, in place of your store.")
    @click.option("--memory-tb-s", type=_RATE, help="The device's memory limit, in place of the published one.")
    @click.option("--tflops", type=_RATE, help="With --memory-tb-s: its compute limit.")
    @options.db
    @functools.wraps(command)
    def with_store(shipped: bool, memory_tb_s: float | None, tflops: float | None, db: Path | None, **rest: Any) -> Any:
        from autotune.db.store import Store
        from autotune.report.store_tables import PEAK_RATES, PeakRates
        from autotune.report.store_view import Selection, StoreView

        if shipped and (db or not shipped_path()):
            raise InputError("--shipped names a store too, so give it or --db" if db else "AUTOTUNE_SHIPPED is empty")
        if tflops and not memory_tb_s:
            raise InputError("--tflops needs --memory-tb-s")
        selection = Selection(**{field.name: rest.pop(field.name) for field in fields(Selection)})
        stored = StoreView(Store(shipped_path() if shipped else db), selection)
        limits = PEAK_RATES
        if memory_tb_s:
            rates = dict.fromkeys(("bf16", "fp8", "fp4"), tflops) if tflops else {}
            limits = {g.device: PeakRates(memory_tb_s, rates, "Given on the command line.") for g in stored.groups}
        return command(stored=stored, limits=limits, **rest)

    return with_store


def _share(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        percent = float(text.strip().removesuffix("%"))
        if 0 <= percent < math.inf and ("%" in text or not 0 < percent < 1):  # 0.05 might mean 5%
            return percent / 100
    raise InputError(f"--fail-over takes a percentage, such as 5%, not {text!r}")


@click.command(epilog="Examples: autotune show --table limits; autotune show --against old.sqlite --fail-over 5%")
@_selecting
@click.option("--table", "name", type=click.Choice(_TABLES), help="Which table of the report.  [default: winners]")
@click.option("--trials", "every_trial", is_flag=True, help="The same as --table trials.")
@click.option("--against", type=options.PATH, help="Compare each shape's winner with that in this other store.")
@click.option("--toolchains", is_flag=True, help="Compare each shape under its last two toolchains.")
@click.option(
    "--fail-over",
    metavar="PERCENT",
    callback=_share,
    help="In a comparison, exit with 1 if a winner is slower by more than this, such as 5%, and more than the noise.",
)
@click.option("--log", type=options.PATH, help="In place of the store: sum up this log of exec, misses first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the table as CSV.")
@options.as_json
def show(
    stored: "StoreView", limits: Any, name: str | None, every_trial: bool, against: Path | None, toolchains: bool,
    fail_over: float | None, log: Path | None, as_csv: bool, as_json: bool,
) -> None:  # fmt: skip
    """Print what is in the store. By default each variant's winner, the best of a shape first."""
    from autotune.report import compare, store_tables

    if log:
        return _show_log(log, as_json)
    if sum(map(bool, (name, every_trial, against, toolchains))) > 1 or (as_csv and as_json):
        raise InputError("give only one of --table, --trials, --against and --toolchains, and one of --csv and --json")
    if fail_over is not None and not (against or toolchains):
        raise InputError("--fail-over needs something to compare with: give --against or --toolchains")
    name = "trials" if every_trial else "comparison" if against or toolchains else name or "winners"
    if against:
        view = compare.between_stores(stored.in_store(against), stored)
    elif toolchains:
        view = compare.between_toolchains(stored)
    elif name == "limits":
        view = store_tables.limits(stored, stored.groups, limits)
    else:
        view = store_tables.TABLES[name](stored, stored.groups)
    if as_json:
        options.print_json([*view.rows, *(store_tables.ranges(stored).rows if name == "winners" else ())])
    elif as_csv:
        click.echo(view.as_csv(), nl=False)
    else:
        _print(stored, name, view)
    if fail_over is not None:
        slower = compare.slowdowns(view, fail_over)
        options.warn([] if any(row["gain"] for row in view.rows) else ["No shape has a time on both sides."])
        click.echo("".join(f"{line}\n" for line in slower), err=True, nl=False)
        sys.exit(1 if slower else 0)


def _show_log(log: Path, as_json: bool) -> None:
    from autotune.report.served import LogSummary
    from autotune.serve.log import read_log

    if others := [each.opts[0] for each in options.given_options() if each.name not in ("log", "as_json", "db")]:
        raise InputError(f"{others[0]} does not go with --log")
    summary = LogSummary(log, read_log(log, options.warn))
    if as_json:
        options.print_json(summary.data())
    else:
        summary.print(console())


def _print(stored: "StoreView", name: str, view: "TableView") -> None:
    from autotune.report.store_tables import file_scores, ranges

    more = {"Ranges": ranges, "Leaderboard results for whole files": file_scores} if name == "winners" else {}
    if view.rows:
        view.brief().print(console())
    elif not (more and stored.ranges):
        click.echo("\n".join([_why_empty(stored, name), *(view.notes if name == "limits" else ())]))
    for title, make in more.items():
        if (table := make(stored)).rows:
            click.echo(f"\n{title}")
            table.print(console())


def _why_empty(stored: "StoreView", name: str) -> str:
    if name != "winners":
        return f"{stored.store.path} has nothing for the table of {name}."
    tried = sum(sum(by_status.values()) for series, by_status in stored.counts.items() if stored.matches(series))
    hint = f"--trials lists its {tried} trial(s)" if tried else "--shipped lists those that come with autotune"
    return f"{stored.store.path} has no such winner; {hint}."


@click.command(epilog="Example: autotune report -o report.html")
@_selecting
@click.option("-o", "--output", type=options.PATH, default="report.html", show_default=True, help="Where to write.")
@options.force
def report(stored: "StoreView", limits: Any, output: Path, force: bool) -> None:
    """Write one HTML page, which works offline. It has winners, limits, how the searches went, and what failed."""
    from autotune.report.page import render

    if not (stored.winners or stored.ranges or stored.failures()):
        options.warn([_why_empty(stored, "winners")])
    options.deliver(render(stored, limits), output, force)
