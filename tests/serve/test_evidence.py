"""A winner is served only for the code that passed, and lent only where something vouches for it."""

import json
import re
import shlex
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from format_cases import put_failure
from support import cli, cli_json, put_winner, refused, run, write_task

import autotune
from autotune import Space, Task, Variant, get_best_config
from autotune.db.rows import read_every_winner
from autotune.db.store import Store
from autotune.records import Origin
from autotune.tasks.definitions import definitions_of
from autotune.tasks.load import load_task
from autotune.tasks.source import defined_in

pytestmark = pytest.mark.filterwarnings("ignore::autotune.errors.UnusableConfigWarning")


def toy(run=lambda x, config: x, values=(1, 64), tolerance=None, **rules):
    variants = [Variant("v", run, Space({"B": values}, **rules))]
    return Task("toy", ("m", "n"), print, print, variants, tolerance=tolerance)


def match(task, shape):
    return get_best_config(task, shape, device="h100").match


def restore(change):
    with Store().writing() as writer:
        for winner in read_every_winner(Store().path):
            writer.put_winner(change(winner))
    autotune.reload()


@pytest.mark.parametrize(
    ("passed", "is_lent"),
    [
        ([(101, 8), (301, 8)], True),
        ([(101, 7), (301, 9)], True),
        ([(101, 8)], False),
        ([(101, 8), (151, 8)], False),
        ([(128, 8), (512, 8)], False),
        ([(101, 8), (512, 8)], False),
        ([(101, 7), (301, 7)], False),
        ([(101, 7), (301, 8)], False),
    ],
)
def test_with_no_rule_it_takes_awkward_sizes_on_both_sides(passed, is_lent):
    for shape in passed:
        put_winner(toy(), shape, "v", B=64)
    assert match(toy(), (200, 8)) == ("nearest" if is_lent else "default")


def test_passes_of_other_code_or_of_another_config_vouch_for_nothing():
    task = toy(values=(1, 64, 640))
    put_winner(task, (101, 8), "v", B=64)
    put_winner(task, (301, 8), "v", B=640)
    put_winner(toy(lambda x, config: x + 0), (303, 8), "v", B=64)
    assert match(task, (200, 8)) == "default"


def test_a_rule_vouches_until_the_config_proves_wrong_where_it_is_legal():
    task = toy(legal=lambda config, shape: True)
    config = put_winner(task, (128, 8), "v", B=64)
    assert match(task, (200, 8)) == "nearest"
    put_failure(task, (77, 8), "v", config)
    assert (match(task, (200, 8)), match(task, (128, 8))) == ("default", "exact")


def test_what_needs_no_evidence():
    put_winner("mla", (4, 1024), "torch_bmm", batch_chunk=1)
    assert match("mla", (5, 1000)) == "nearest"
    put_winner(toy(), (128, 8), "v", B=64)
    restore(lambda winner: replace(winner, series=replace(winner.series, origin=Origin.IMPORTED)))
    assert match(toy(), (200, 8)) == match(toy(lambda x, config: x + 0), (200, 8)) == "nearest"


@pytest.mark.parametrize(
    ("edit", "is_served"),
    [
        ({"run": lambda x, config: x + 0}, False),
        ({"tolerance": 0}, False),
        ({"derived": {"D": lambda config, shape: 2}}, False),
        ({"values": (1, 32)}, False),
        ({"values": (1, 32, 64)}, True),
    ],
    ids=["code", "check", "derived", "dropped value", "added value"],
)
def test_which_edits_end_a_winner(edit, is_served):
    put_winner(toy(), (128, 8), "v", B=64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        matches = [match(toy(**edit), (m, 8)) for m in (128, 129)]
    assert matches == ["exact" if is_served else "default", "default"]
    assert ["autotune recheck" in str(each.message) for each in caught] == [True] * (not is_served)


def test_another_toolchain_keeps_its_winner_with_one_warning():
    put_winner("mla", (4, 1024), "triton_bf16")
    with Store().writing() as writer:
        (winner,) = read_every_winner(Store().path)
        writer.withdraw_winner(winner.series, winner.config)
        toolchain = json.dumps(json.loads(winner.series.toolchain) | {"triton_knobs": "DISABLE_LLVM_OPT=1"})
        writer.put_winner(replace(winner, series=replace(winner.series, toolchain=toolchain)))
    with pytest.warns(UserWarning, match="still used.*`autotune recheck --task mla`") as caught:
        assert ([match("mla", (batch, 1024)) for batch in (4, 5)], len(caught)) == (["exact", "nearest"], 1)


def test_by_name_an_edit_is_told_from_the_files_text():
    file = Path(write_task("return x * FACTOR"))
    file.write_text(file.read_text() + "FACTOR = 2\n")
    put_winner(task := load_task(file), 600, "only", device="cpu", ms=1)
    restore(lambda w: replace(w, defined_in=defined_in(task), evidence=definitions_of(task, task.variants[0])))
    export = ["export", "--task", "toy", "--device", "cpu", "--format", "json"]
    file.write_text(file.read_text().replace("[9, 6, 1]", "[9, 1, 0]") + "open('executed', 'w')  # a comment\n")
    assert json.loads(cli(*export).stdout)["winners"][0]["config"] == {"ms": 1}
    file.write_text(file.read_text().replace("FACTOR = 2", "FACTOR = 3"))
    command = f"autotune recheck --task {file.resolve()} --device cpu"
    assert command in refused(*export)
    assert command in cli_json("show")[0]["unusable"]
    assert not Path("executed").exists()


@pytest.mark.slow
def test_the_command_in_the_warning_brings_the_winner_back():
    run(write_task(space='{"ms": [9, 0]}'))
    best = ["best", "--task", write_task("return x + x", '{"ms": [9, 0]}'), "--shape", 600, "--device", "cpu"]
    assert cli_json(*best)["match"] == "default"
    (command,) = re.findall("`autotune (.*)`", cli(*best).stderr)
    cli(*shlex.split(command))
    assert (cli_json(*best)["config"], cli(*best).stderr) == ({"ms": 0}, "")
