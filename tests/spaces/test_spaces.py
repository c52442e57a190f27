import ast

import pytest
from support import shared

from autotune import InputError, Space
from autotune.core.devices import MI355X, named_device
from autotune.records import Shape
from autotune.tasks import mla, mxfp4

N = Shape(n=96)


def test_derived_conditional_and_sensible_rules():
    space = Space(
        {"B": [32, 48, 64, 96], "group": [1, 4]},
        legal=lambda config, shape: config["steps"] * config["B"] == shape["n"],
        sensible=lambda config, shape: config["B"] != 32,
        derived={"steps": lambda config, shape: shape["n"] // config["B"]},
        when={"group": lambda config, shape: config["B"] < shape["n"]},
    )
    assert [tuple(config.values()) for config in space.configs(N)] == [(48, 1, 2), (48, 4, 2), (96, 1, 1)]
    assert space.fit({"B": 32, "group": 4, "steps": 3}, Shape(n=64)) == {"B": 32, "group": 4, "steps": 2}
    assert space.fit({"B": 32}, N) is None
    assert space.fit({"B": 32, "group": 1, "gone": 1}, N) is None


def test_an_illegal_default_gives_way_to_a_legal_config():
    space = Space({"B": [64, 48]}, lambda config, shape: shape["n"] % config["B"] == 0, default={"B": 64})
    assert space.default_config(N) == {"B": 48}
    assert space.default_config(Shape(n=7)) is None


@pytest.mark.parametrize("values", [[], "abc", 4, [object()], [float("nan")]])
def test_values_that_cannot_be_stored_are_refused(values):
    with pytest.raises(InputError, match="parameter 'B'"):
        Space({"B": values})


@pytest.mark.parametrize("variant", [*mxfp4.task.variants, *mla.task.variants], ids=lambda variant: variant.name)
def test_amd_options_are_only_offered_on_amd(variant):
    amd_only = {"waves_per_eu", "matrix_instr_nonkdim"}
    if variant.name.startswith("triton"):
        assert amd_only <= variant.space_for(MI355X).params.keys()
        assert not amd_only & variant.space_for(named_device("h100")).params.keys()
    else:
        assert variant.name.startswith("aiter") or not amd_only & variant.space_for(MI355X).params.keys()


def test_the_spaces_hold_the_configs_of_submission_719665():
    tree = ast.parse(shared("submissions/719665-mxfp4-triton.txt").read_text().partition("\n")[2])
    named = {node.targets[0].id: node.value for node in tree.body if isinstance(node, ast.Assign)}
    forms = {
        "_FUSED_CFGS": ("triton_fused", "BLOCK_M BLOCK_N KSPLIT _ num_warps num_stages _"),
        "_LEAN_CFGS": ("triton_prequant", "BLOCK_M BLOCK_N _ GROUP_SIZE_M num_warps num_stages _"),
        "_PERSISTENT_CFGS": ("triton_persistent", "BLOCK_M BLOCK_N _ num_warps num_stages"),
    }
    fixed = {"BLOCK_K": 512, "waves_per_eu": 2, "matrix_instr_nonkdim": 0, "LOAD_CACHE": ".cg", "STORE_CACHE": ".wt"}
    checked = 0
    for table, (variant, fields) in forms.items():
        space = mxfp4.task.variant(variant).space_for(MI355X)
        for key, row in ast.literal_eval(named[table]).items():
            shape = mxfp4.task.shape(key)
            config = space.default_config(shape) | fixed | dict(zip(fields.split(), row, strict=True))
            del config["_"]
            assert all(value in space.params[name] for name, value in config.items())
            assert space.canonical(config, shape)
            checked += 1
    assert checked == 10
