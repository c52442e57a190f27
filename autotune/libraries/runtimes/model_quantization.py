"""How each module of a checkpoint is quantised, from its `quantization_config`."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from autotune.errors import InputError
from autotune.libraries.runtimes.model_config import ModelFields


class WeightFormat(NamedTuple):
    """dtype: one of `MOE_DTYPES`, empty if not quantised, or else the name of a format with no Triton lookup."""

    dtype: str = ""
    block_n: int = 0
    block_k: int = 0
    per_channel: bool = False


Matcher = Callable[[str], bool]
Rules = list[tuple[Matcher, WeightFormat]]
PLAIN = WeightFormat()
_BY_CHANNEL = {
    "fbgemm_fp8": "fp8_w8a8",
    "w8a8_fp8": "fp8_w8a8",
    "w8a8_int8": "int8_w8a8",
    "experts_int8": "int8_w8a16",
}


class Quantization:
    """A checkpoint's `method`, and rules of which the first that matches a module gives its format."""

    def __init__(self, fields: ModelFields) -> None:
        if "quantization" in fields:  # as ModelOpt's own file has it
            fields = fields.section("quantization")
        self.method = ""
        self._rules: Rules = []
        if fields.values:
            self.method = fields.text("quant_method", "modelopt" if "quant_algo" in fields else None).lower()
            self._rules = _READERS.get(self.method, _by_method)(fields, self.method)

    def format_of(self, names: Sequence[str]) -> WeightFormat:
        """The format of the one module that goes by all these names."""
        return next((found for matches, found in self._rules if any(map(matches, names))), PLAIN)


def _all(name: str) -> bool:
    return True


def _paths(entries: Sequence[str]) -> Matcher:
    """Matches a module if an entry is some of its name's parts in a row: `mlp.gate` is not `mlp.gate_proj`."""
    known = {entry.strip(".") for entry in entries}  # there may be one for every expert

    def matches(name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[start:end]) in known for end in range(len(parts) + 1) for start in range(end))

    return matches


def _patterns(fields: ModelFields, entries: Sequence[str]) -> Matcher:
    """Matches whole names, wildcards, and regular expressions after `re:`."""
    try:
        expressions = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{fields.path}: {fields.within[:-1]} has a bad regular expression: {error}") from error
    exact, wild = set(entries), [entry for entry in entries if "*" in entry]
    return lambda name: (
        name in exact or any(one.match(name) for one in expressions) or any(fnmatchcase(name, one) for one in wild)
    )


def _block(fields: ModelFields, name: str) -> tuple[int, int]:
    sizes = fields.listed(name, int)
    if len(sizes) != 2 or min(sizes) < 1:
        raise fields.wrong(name, "two sizes, such as [128, 128]")
    return sizes[0], sizes[1]


def _integers(bits: int, group: int) -> WeightFormat:
    if bits not in (4, 8):
        return WeightFormat(f"{bits}-bit integers")
    return WeightFormat(f"int{bits}_w{bits}a16", 0, group) if group > 0 else WeightFormat(f"int{bits} without groups")


def _by_method(fields: ModelFields, method: str) -> Rules:
    if method in ("fp8", "blockwise_int8"):
        block = _block(fields, "weight_block_size") if "weight_block_size" in fields else (0, 0)
        found = WeightFormat("fp8_w8a8" if method == "fp8" else "int8_w8a8", *block)
    elif method in _BY_CHANNEL:
        found = WeightFormat(_BY_CHANNEL[method], per_channel=True)
    else:
        found = WeightFormat(method.upper())
    ignored = fields.listed("ignored_layers", str) or fields.listed("modules_to_not_convert", str)
    rules = [(_paths(ignored), PLAIN), (_all, found)]
    if fields.text(fields.first("store_dtype", "expert_dtype", "routed_experts_quant_method"), "").endswith("fp4"):
        rules.insert(1, (_paths(["experts"]), WeightFormat("MXFP4")))
    return rules


def _awq_or_gptq(fields: ModelFields, method: str) -> Rules:
    bits = fields.number(fields.first("bits", "w_bit"))
    group = fields.number(fields.first("group_size", "q_group_size"), least=-1)
    found = WeightFormat("GPTQ with desc_act") if fields.flag("desc_act", False) else _integers(bits, group)
    ignored = fields.listed("modules_to_not_convert", str)
    excluded = [f"re:{pattern[2:]}" for pattern in fields.section("dynamic").values if pattern.startswith("-:")]
    return [
        # Only experts matter here, and the runtimes look for an entry in the name that they all share.
        (lambda name: name.endswith(".experts") and any(entry in name for entry in ignored), PLAIN),
        (_patterns(fields, excluded), PLAIN),
        (_all, found),
    ]


def _compressed_tensors(fields: ModelFields, method: str) -> Rules:
    named: Rules = []
    general: Rules = []
    groups = fields.section("config_groups")
    for group in map(groups.section, groups.values):
        targets, found = group.listed("targets", str), _compressed_format(group)
        named.append((_patterns(fields, targets), found))
        if "Linear" in targets:
            general.append((_all, found))
        elif {"FusedMoE", "RoutedExperts"} & set(targets):
            general.insert(0, (_paths(["experts"]), found))
    return [(_patterns(fields, fields.listed("ignore", str)), PLAIN), *named, *general]


def _compressed_format(group: ModelFields) -> WeightFormat:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.values:
        return PLAIN
    bits, is_float, strategy = weights.number("num_bits"), weights.text("type") == "float", weights.text("strategy")
    size = weights.number("group_size", 0, least=-1)
    if is_float and size > 0:
        return WeightFormat(f"{'NV' if size == 16 else 'MX'}FP{bits}")
    if not is_float and not inputs.values:
        is_reordered = weights.values.get("actorder") in ("group", "dynamic", True)
        return WeightFormat("groups in activation order") if is_reordered else _integers(bits, size)
    if (bits, input_bits := inputs.number("num_bits", 16)) != (8, 8):
        return WeightFormat(f"W{bits}A{input_bits}")
    block = _block(weights, "block_structure") if strategy == "block" else (0, 0)
    return WeightFormat("fp8_w8a8" if is_float else "int8_w8a8", *block, strategy == "channel")


def _modelopt(fields: ModelFields, method: str) -> Rules:
    algorithm = fields.text("quant_algo", "").upper()
    ignored = fields.listed(fields.first("ignore", "exclude_modules"), str)
    by_algorithm: dict[str, list[str]] = {}
    layers = fields.section("quantized_layers")
    for name in layers.values:
        by_algorithm.setdefault(layers.section(name).text("quant_algo").upper(), []).append(name)
    chosen = [(_paths(names), one) for one, names in by_algorithm.items()] or [(_all, algorithm)]
    return [
        (_patterns(fields, ignored), PLAIN),
        (_paths(ignored), PLAIN),
        *((matches, WeightFormat("fp8_w8a8" if one == "FP8" else one)) for matches, one in chosen),
    ]


def _quark(fields: ModelFields, method: str) -> Rules:
    layers = fields.section("layer_quant_config")
    return [
        (_patterns(fields, fields.listed("exclude", str)), PLAIN),
        *((_patterns(fields, [name]), _quark_format(layers.section(name))) for name in layers.values),
        (_all, _quark_format(fields.section("global_quant_config"))),
    ]


def _quark_format(scheme: ModelFields) -> WeightFormat:
    if isinstance(scheme.values.get("weight"), list):
        return WeightFormat("Quark's two-stage format")
    weight = scheme.section("weight")
    dtype, strategy = weight.text("dtype", ""), weight.text("qscheme", "")
    if dtype not in ("fp8_e4m3", "int8") or strategy == "per_group" or "input_tensors" not in scheme:
        return WeightFormat(dtype and f"Quark's {dtype}")
    block = _block(weight, "block_size") if strategy == "per_block" else (0, 0)
    return WeightFormat("int8_w8a8" if dtype == "int8" else "fp8_w8a8", *block, strategy == "per_channel")


_READERS = {
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin"), _awq_or_gptq),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), _compressed_tensors),
    **dict.fromkeys(("modelopt", "modelopt_fp8", "modelopt_fp4"), _modelopt),
    "quark": _quark,
}
