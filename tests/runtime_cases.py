"""Stand-ins for the packages of vLLM and SGLang that hold only config files, and layers to write into them."""

import json
from pathlib import Path

from format_cases import save

from autotune.core.devices import resolve_device
from autotune.libraries.runtimes import file_places
from autotune.libraries.runtimes.folder_edit import FolderEdit
from autotune.libraries.runtimes.layer_files import put_layers
from autotune.libraries.runtimes.layers import Layer
from autotune.records import Shape

_USUAL = {
    "moe": {"e": 8, "n": 512, "k": 1024, "topk": 2, "dtype": "bf16", "block_n": 0, "block_k": 0},
    "gemm": {"n": 512, "k": 1024, "block_n": 128, "block_k": 128},
    "ssm": {"nheads": 24, "headdim": 64, "dstate": 128, "ngroups": 1, "cache_dtype": "bfloat16"},
}
_USUAL["moe"] |= {"per_channel_quant": False, "ep": 1}
BLOCK_FP8 = {"dtype": "fp8_w8a8", "block_n": 128, "block_k": 128}


def layer_of(task, **dims):
    return Layer.of(task, Shape(_USUAL[task.partition("_")[2]] | dims))


def use_packages(monkeypatch, packages):
    monkeypatch.setattr(file_places, "package_folder", packages.get)
    for variable in file_places.VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)


def install(monkeypatch, files):
    """`files` has, by runtime and kind, the rows of each shipped file. They are put in `site`."""
    for (runtime, kind), named in files.items():
        for name, rows in named.items():
            save(Path("site", runtime, file_places.SHIPPED[runtime, kind], name), json.dumps(rows))
    use_packages(monkeypatch, {runtime: Path("site", runtime).absolute() for runtime, _ in files})


def rows_of(path):
    return {int(key): row for key, row in json.loads(Path(path).read_text()).items() if key != "triton_version"}


def served(rows, size):
    return rows[min(rows, key=lambda key: abs(key - size))]


def write_layers(layers, folder="out", device="h100"):
    """Returns the files that changed."""
    edit = FolderEdit(Path(folder), [])
    put_layers(edit, layers, resolve_device(device))
    return [save(path, text) for path, text in edit.texts().items()]
