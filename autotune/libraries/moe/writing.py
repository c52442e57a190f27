"""Winners as MoE config files. Both runtimes give a batch the row whose key is nearest, the first of two."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.core.toolchain import base_versions
from autotune.errors import InputError
from autotune.formats.format import Exporting, require_read_back
from autotune.formats.json_edit import NO_FILE, JsonFile
from autotune.formats.winners import Line, is_imported, lines_of, nothing_to_export, wrong_sizes
from autotune.libraries.moe.names import TILES, Layer, dims_by_part, gpu_names
from autotune.libraries.moe.reading import in_space, rows_in
from autotune.records import Config
from autotune.serve.catalogue import BestConfig, Catalogue

# A row is passed to the kernel as keywords, so any other name would fail the launch.
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
_NAMES = (*TILES, "GROUP_SIZE_M", *_LAUNCH_OPTIONS, "USE_TMA")
_VERSION_FOLDER = re.compile(r"triton_[0-9_]+")


def moe_files(exporting: Exporting) -> dict[Path, str]:
    if exporting.output is None:
        raise InputError("MoE files go into a folder: give -o FOLDER")
    catalogue = _of_moe_variants(exporting)
    winners = {place: best for place, best in exporting.winners(catalogue).items() if best.keys() >= set(TILES)}
    if not winners:
        raise nothing_to_export(catalogue, f"winner with the parameters {', '.join(TILES)}")
    known = exporting.dims_of(catalogue.dims)
    added = {dim: value for dim, value in exporting.dims.items() if dim.lower() not in map(str.lower, known)}
    by_layer: dict[Layer, list[Line]] = {}
    nameless = []
    for line in lines_of(winners, dims_by_part(catalogue.dims)["tokens"], exporting.warnings):
        try:
            by_layer.setdefault(Layer.of(line.at(1) | added), []).append(line)
        except InputError as error:
            nameless.append(error)
    if nameless and not by_layer:
        raise nameless[0]
    exporting.warnings.extend(f"Some shapes are left out: {error}." for error in nameless)
    files: dict[Path, str] = {}
    for layer, lines in by_layer.items():
        for path in _paths(exporting.output, exporting.layout, layer, catalogue):
            base = JsonFile.read(path) if path.exists() else NO_FILE
            if (text := _text(path, base, _only_line(path, lines), catalogue, exporting.warnings)) != base.text:
                files[path] = text
    return files


def _of_moe_variants(exporting: Exporting) -> Catalogue:
    everything = exporting.catalogue()
    if everything.task is None:
        return exporting.own_or_shipped()
    spaces = {variant.name: variant.space_for(everything.device) for variant in everything.task.variants}
    return exporting.own_or_shipped(only=[name for name, space in spaces.items() if TILES[0] in space.params])


def _only_line(path: Path, lines: list[Line]) -> Line:
    """A name does not say every dim, so shapes that differ in another would share the file."""
    first, *others = [line for line in lines if not line.is_all_imported] or lines
    if others:
        dim = next(dim for dim, value in first.at(1).items() if repr(value) != repr(others[0].at(1)[dim]))
        values = " or ".join(dict.fromkeys(f"--dim {dim}={line.at(1)[dim]}" for line in (first, *others)))
        raise InputError(f"shapes that differ in {dim} would share {path.name}; choose with {values}")
    return first


def _paths(folder: Path, layout: str | None, layer: Layer, catalogue: Catalogue) -> Iterator[Path]:
    """vLLM's layout is flat and SGLang's nested. A folder that holds only one of them stays so."""
    is_version_folder = bool(_VERSION_FOLDER.fullmatch(folder.resolve().name))
    flat = not is_version_folder and any(folder.glob("E=*.json"))
    nested = is_version_folder or any(folder.glob("configs/triton_*"))
    if layout or not (flat or nested):
        flat, nested = layout != "nested", layout != "flat"
    if flat:
        yield from (folder / layer.file_name(gpu, False) for gpu in gpu_names(catalogue.device, False))
    if nested:  # SGLang falls back on the other versions' folders, so a guess does no harm
        version = "_".join(re.findall(r"[0-9]+", base_versions().get("triton", "0.0.0"))[:3])
        inner = folder if is_version_folder else folder / "configs" / f"triton_{version}"
        yield from (inner / layer.file_name(gpu, True) for gpu in gpu_names(catalogue.device, True))


def _keys(line: Line, present: Mapping[int, Any]) -> dict[int, BestConfig]:
    """Both ends of a range are keys, and so are the sizes beside a tuned one, so that the nearest key is right."""
    beside = [tokens + step for tokens in line.tuned for step in (-1, 1)]
    keys = dict(line.imported)
    for low, high, best in line.ranges:
        keys |= {tokens: best for tokens in (low, high, *beside, *present, *line.imported) if low <= tokens <= high}
    return keys | line.tuned


def _text(path: Path, base: JsonFile, line: Line, catalogue: Catalogue, warnings: list[str]) -> str:
    present = rows_in(path, base.rows)
    rows: dict[int, Config] = dict(present)
    for tokens, best in _keys(line, present).items():
        old = present.get(tokens)
        # An import may have dropped or filled in parameters, which is no reason to change its row.
        if not (old and is_imported(best) and all(old.get(name, value) == value for name, value in best.items())):
            rows[tokens] = best
    _steer_round_failures(rows, line, catalogue, warnings)
    changes = {str(m): _row(row, catalogue, warnings) for m, row in rows.items() if row is not present.get(m)}
    text = base.with_rows(changes, lambda key: int(key) if key.isdecimal() else -1)
    require_read_back(JsonFile.of(text, "the export").rows, base.rows | changes)
    return text


def _row(config: Config, catalogue: Catalogue, warnings: list[str]) -> dict[str, Any]:
    variant = isinstance(config, BestConfig) and catalogue.task and catalogue.task.find_variant(config.variant)
    derived = variant.space_for(catalogue.device).derived if variant else ()
    if dropped := [name for name in config if name not in (*_NAMES, *derived)]:
        warnings.append(f"Can't express {', '.join(dropped)}: the runtimes' kernels have no such parameter.")
    given = {"GROUP_SIZE_M": 1, **config}  # their kernels need it, and 1 is the order of a kernel that has none
    return {name: given[name] for name in _NAMES if given.get(name) is not None}


def _steer_round_failures(rows: dict[int, Config], line: Line, catalogue: Catalogue, warnings: list[str]) -> None:
    """A size whose nearest row is known to be wrong there gets a row of its own."""
    variants = {best.variant for best in _keys(line, {}).values()}
    everywhere = line.every_size
    suspects = {s[everywhere.dim] for name in variants for s in catalogue.failures.everywhere(name) if s in everywhere}

    def is_wrong(row: Config, tokens: int) -> bool:
        for name in [row.variant] if isinstance(row, BestConfig) else variants:
            variant = catalogue.task and catalogue.task.find_variant(name)
            config = in_space(row, variant.space_for(catalogue.device), line.at(tokens)) if variant else row
            if config and wrong_sizes(catalogue, name, config, line.between(tokens, tokens)):
                return True
        return False

    def by_nearness(tokens: int) -> list[Config]:
        return [rows[key] for key in sorted(rows, key=lambda key: (abs(key - tokens), key))]

    while wrong := next((tokens for tokens in sorted(suspects) if is_wrong(by_nearness(tokens)[0], tokens)), None):
        sound = next((row for row in by_nearness(wrong) if not is_wrong(row, wrong)), None)
        rows[wrong] = sound or catalogue.best(line.at(wrong))
        suspects.remove(wrong)
        warnings.append(f"The nearest row's config failed at {line.at(wrong)}, which gets an untuned one. Tune it.")
