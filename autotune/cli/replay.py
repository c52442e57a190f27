"""`record`, which measures a whole space, and `replay`, which judges the search on such recordings."""

import statistics
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from autotune.cli import options
from autotune.errors import InputError
from autotune.formats.own_files import require_replaceable, write_output
from autotune.records import TIMINGS
from autotune.report.layout import console, table
from autotune.report.runs import ProgressBar
from autotune.tasks.load import load_task
from autotune.tune import tune
from autotune.tuning.jobs import SAMPLERS

_COUNT = click.IntRange(1)
_TRIALS = 100


@click.command(epilog="Example: autotune record --task mla --shape 32,8192 --variant triton_bf16")
@options.task
@click.option("--shape", required=True, help="Such as 32,8192.")
@options.variants
@click.option("-o", "--output", type=options.PATH, help="A .csv or .csv.gz file.  [default: TASK-SHAPE.csv.gz]")
@options.force
@click.option("--timing", type=click.Choice(TIMINGS), default="cold", show_default=True)
@options.real_device
@options.timeout
@options.lossy
@options.db
def record(task: str, shape: str, output: Path | None, force: bool, variants: list[str], **settings: Any) -> None:
    """Measure every config of a space, for `replay`. Repeating a command resumes it."""
    from autotune.tuning.replay import recorded_bytes

    loaded = load_task(task)
    parsed = loaded.shape(shape)
    output = output or Path(f"{loaded.name}-{'x'.join(map(str, parsed.values()))}.csv.gz")
    if not output.parent.is_dir():
        raise InputError(f"can't write {output}: its folder does not exist")
    if not force:
        require_replaceable(output)
    with closing(ProgressBar(device_was_chosen=settings["device"] is not None)) as bar:
        run = tune(loaded, parsed, variant=variants, sampler="grid", trials=sys.maxsize, observer=bar, **settings)
    write_output(output, recorded_bytes(run.shapes[0].trials, compress=output.suffix == ".gz"), force)
    click.echo(f"Wrote {len(run.shapes[0].trials)} configs to {output}")
    sys.exit(0 if run.succeeded else 1)


@click.command(epilog="Example: autotune replay mla-32x8192.csv.gz --until-stop --in-flight 15")
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@click.option("--trials", type=_COUNT, help=f"Distinct configs for each file and seed.  [default: {_TRIALS}]")
@click.option("--until-stop", is_flag=True, help="Let each search stop by itself, as a run on a GPU does.")
@click.option("--seeds", type=_COUNT, default=20, show_default=True, help="How many searches to run on each file.")
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, show_default=True, help="The first seed.")
@click.option("--sampler", type=click.Choice(SAMPLERS), default="default", show_default=True)
@click.option("--in-flight", type=_COUNT, default=1, show_default=True, help="Configs that compile at once.")
@click.option("--warm", is_flag=True, help="Let each search know the other files of its task, whole.")
@click.option("--in-turn", is_flag=True, help="Search the files as one run: each knows what the earlier ones tried.")
@options.as_json
def replay(
    files: list[Path], trials: int | None, until_stop: bool, seeds: int, seed: int, as_json: bool, **settings: Any
) -> None:
    """Judge the search on recorded spaces. The best that it finds is compared with the optimum."""
    from autotune.tuning import replay as replaying

    if until_stop and trials:
        raise InputError("give --trials or --until-stop, not both")
    if settings["warm"] and settings["in_turn"]:
        raise InputError("give --warm or --in-turn, not both")
    rules = replaying.Rules(None if until_stop else trials or _TRIALS, **settings)
    results = replaying.replay([replaying.read_recorded(path) for path in files], rules, range(seed, seed + seeds))
    if as_json:
        options.print_json([vars(result) for result in results])
        return
    header = ("file", "trials", "best found / optimum", "worst seed", "simulated s", "ms a config")
    rows = [
        [r.file, r.trials, _ratio(r.ratio), _ratio(r.worst_ratio), f"{r.simulated_s:.1f}", f"{r.propose_ms:.1f}"]
        for r in results
    ]
    console().print(table(header, rows))
    ratios = [ratio for result in results for ratio in result.ratios]
    found = [ratio for ratio in ratios if ratio]
    click.echo(f"geometric mean: {_ratio(statistics.geometric_mean(found) if found == ratios else None)}")
    click.echo(f"more than 3% off: {sum(not ratio or ratio > 1.03 for ratio in ratios)} of {len(ratios)} searches")
    click.echo(f"simulated time: {sum(result.simulated_s for result in results):.1f} s for one search of each file")


def _ratio(value: float | None) -> str:
    return "nothing valid found" if value is None else f"{value:.4f}"
