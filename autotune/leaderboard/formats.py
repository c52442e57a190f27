"""Import and export of the leaderboard's files: a submission, and the result of submitting one. Neither is executed."""

import ast
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from autotune.core.devices import MI355X, device_in_name, resolve_device
from autotune.core.files import LimitError
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.format import Exporting, File, Format, ImportedRow, Importing, Storable
from autotune.formats.native import as_dict, read_literal, require_same_rows
from autotune.formats.own_files import sealed
from autotune.formats.winners import Winners, nothing_to_export, top_of
from autotune.leaderboard.boards import BOARDS, Board, board_of, header
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.request import Request, find_task, no_task_text
from autotune.leaderboard.result_import import read_result
from autotune.leaderboard.results import BoardResult, parse_result
from autotune.records import Candidate, Shape
from autotune.serve.catalogue import Catalogue
from autotune.tasks.entry import Entry, reached_definitions
from autotune.tasks.task import Task

_FOR_SUBMISSIONS = {Entry("mla_cpp", "prepare_cpp"): Entry("mla_cpp", "prepare_cpp_on_default_queue")}
_MOST_BYTES = 1_000_000

_DISPATCH = """
_launchers = {{}}  # one function for each shape; no output is ever kept


def _row_of_range(shape):
    for key, row in CONFIGS.items():
        parts = zip({dims}, shape, key)
        if "dim" in row and all(row["low"] <= n <= row["high"] if d == row["dim"] else n == k for d, n, k in parts):
            return row
    return FALLBACK


def custom_kernel(data):
    shape = ({shape})
    if shape not in _launchers:
        row = CONFIGS.get(shape) or _row_of_range(shape)
        _launchers[shape] = VARIANTS[row["variant"]](dict(zip({dims}, shape)), data[0].device, row["config"])
    launch = _launchers[shape]
    return launch(*data)
"""


def leaderboard_formats(request: Request, submitted: Path | None = None) -> tuple[Format, Format]:
    """The two formats. `submitted` is the file that results are for."""
    return (
        Format("result", "a leaderboard result with times", _is_result, partial(_read_result, request, submitted)),
        Format("submission", "a submission", _is_submission, partial(_read_submission, request), _write_submission),
    )


def _parsed_result(file: File) -> BoardResult:
    try:
        return parse_result(file.text, file.path)
    except LimitError:
        raise
    except ValueError as error:
        raise InputError(f"{file.path}: bad row: {error}") from error


def _is_result(file: File) -> bool:
    if file.looks_like_python and _parses(file):
        return False
    return bool(_parsed_result(file))


def _read_result(request: Request, submitted: Path | None, file: File, importing: Importing) -> Storable:
    if submitted is None:
        raise InputError(f"{file.path} is a leaderboard result; name the file that was submitted with --submission")
    return read_result(file.path, _parsed_result(file), submitted, request, importing)


def _parses(file: File) -> bool:
    try:
        file.document.parse()
    except InputError as error:
        if isinstance(error, LimitError) and file.looks_like_python:
            raise
        return False
    return True


def _is_submission(file: File) -> bool:
    if file.json is not None or file.path.suffix.lower() in (".json", ".csv"):
        return False
    return file.looks_like_python or (_parses(file) and bool(file.document.assignments))


def _read_submission(request: Request, file: File, importing: Importing) -> list[ImportedRow]:
    document = file.document
    importing.warnings.extend(document.warnings)
    if find_task(document, request) is None:
        importing.warnings.append(no_task_text(document))
        return []
    opened = open_submission(document, request, importing.db, execute=Execute.NEVER, every_table=True)
    submission, task = opened.submission, opened.submission.task
    importing.warnings.extend(submission.findings.warnings)
    if not submission.tables and "custom_kernel" in document.code:
        importing.warnings.append(
            f"{document.path} has no table that can be read without executing it. If its configs are in its code, "
            "`suggest` and `run --submission` find them."
        )
    gpu = header(document, "gpu")
    device = resolve_device(gpu) if gpu else device_in_name(document.path.name)
    device_key, rows = device.key if device else None, []
    for row in submission.rows:
        for shape in submission.shapes_served(row.table, row.key):
            own = submission.config_of(shape, row.table if row.key else None, row.config if row.key else {})
            variant, config = row.table.as_built_in(row.config, shape) or (opened.variant, own)
            if built_in := task.find_variant(variant):
                config = {name: config[name] for name in built_in.space_for(device or MI355X).params if name in config}
            served = not row.seed_only and (own == submission.current(shape, [row.table]) or not row.key)
            where = f"{row.table.name}[{row.key}]"
            rows.append(ImportedRow(task.name, shape, variant, config, device_key, served, where=where))
    return rows


def _write_submission(exporting: Exporting) -> str:
    catalogue = exporting.catalogue()  # it must serve every shape, so shipped winners fill in for those not tuned
    if not (winners := exporting.winners(catalogue)):
        raise nothing_to_export(catalogue)
    text, notes = _standalone_file(catalogue, winners)
    exporting.warnings.extend(notes)
    return sealed(text)


def _fallbacks(catalogue: Catalogue, task: Task, board: Board, winners: Winners) -> Iterator[Candidate]:
    """Winners from the middle size up; then the defaults of their variants, and of the others."""
    shapes = list(winners)
    shapes = shapes[len(shapes) // 2 :] + shapes[: len(shapes) // 2]
    yield from (Candidate(winners[shape].variant, dict(winners[shape])) for shape in shapes)
    others = [v for v in task.variants if not v.lossy and not v.why_unavailable(catalogue.device)]
    for variant in [*(task.variant(best.variant) for best in winners.values()), *others]:
        for shape in (top_of(shapes[0]), task.shape(board.awkward_shapes[0])):
            if config := variant.space_for(catalogue.device).default_config(shape):
                yield Candidate(variant.name, config)


def _serves(catalogue: Catalogue, task: Task, candidate: Candidate, probes: Sequence[Shape]) -> bool:
    """A fallback is legal at every probe, and not known to be wrong anywhere."""
    space = task.variant(candidate.variant).space_for(catalogue.device)
    fitted = {
        shape: space.fit(candidate.config, shape)
        for shape in (*probes, *catalogue.failures.everywhere(candidate.variant))
    }
    return all(fitted[shape] for shape in probes) and not any(
        config and catalogue.failures.why(candidate.variant, config, shape, space=space)
        for shape, config in fitted.items()
    )


def _standalone_file(catalogue: Catalogue, winners: Winners) -> tuple[str, list[str]]:
    """The winners as one submission, with the source of their kernels and nothing else of ours; and any warnings."""
    task, device = catalogue.task, catalogue.device
    board = board_of(catalogue.name)
    if (
        task is None
        or board is None
        or board.problem
        or not all(task.find_variant(b.variant) for b in winners.values())
    ):
        tasks = " and ".join(known.task for known in BOARDS)
        raise InputError(f"only the built-in variants of {tasks} can be exported as a submission; use --into")
    probes = [task.shape(shape) for shapes in [board.awkward_shapes, *task.shape_sets.values()] for shape in shapes]
    fallback = next(
        (c for c in _fallbacks(catalogue, task, board, winners) if _serves(catalogue, task, c, probes)), None
    )
    if fallback is None:
        raise InputError("no config is left to fall back on: each is illegal, or has failed, at some shape")
    entries, binders = [], []
    for variant in map(task.variant, sorted({fallback.variant, *(best.variant for best in winners.values())})):
        entry = variant.prepare or variant.run
        if not isinstance(entry, Entry):
            raise InputError(f"variant {variant.name} is not built in, so its source can't be exported")
        entries.append(entry := _FOR_SUBMISSIONS.get(entry, entry))
        binder = (
            entry.name
            if variant.prepare
            else f"lambda shape, device, config: functools.partial({entry.name}, config=config)"
        )
        binders.append(f"    {variant.name!r}: {binder},")

    definitions = reached_definitions(*entries)
    imports = {d.text for d in definitions if isinstance(d.node, ast.Import | ast.ImportFrom)}
    sections = [
        f'{board.header}"""Written by autotune, from its configs for {device.key}."""',
        "\n".join(sorted(imports | {"import functools"})),
        *(definition.text for definition in definitions if definition.text not in imports),
        f"CONFIGS = {as_dict(catalogue, winners)}"
        f"FALLBACK = {dict(variant=fallback.variant, config=fallback.config)!r}\n"  # noqa: C408
        + "\n".join(["VARIANTS = {", *binders, "}"])
        + _DISPATCH.format(shape=board.shape_code, dims=tuple(task.dims)),
    ]
    text = "\n\n\n".join(sections)

    require_same_rows(read_literal(Document(Path("the export"), text)), winners)
    if "stream" in text.lower() or len(text.encode()) > _MOST_BYTES:
        raise InputError("the leaderboard would refuse this export for its size or for a banned word")
    notes = []
    if device.family != resolve_device(board.gpu).family:
        notes.append(f"These configs are for {device}, not for the leaderboard's {board.gpu}, where they may not run.")
    return text, notes
