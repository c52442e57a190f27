"""When a task's file is executed."""

import sys
from pathlib import Path

import autotune
from autotune.tasks.load import load_task

TASK = """
from autotune import Space, Task, Variant
from block_size import BLOCK
with open("executed.txt", "a") as log:
    log.write("x")
task = Task("copy", ("n",), max, max, [Variant("plain", lambda x, config: x, Space({"BLOCK": [BLOCK]}))])
"""


def test_lookups_execute_a_file_once_until_it_is_edited_or_reloaded(monkeypatch):
    def ask(n, **options):
        block = autotune.get_best_config("task.py", (n,), **{"device": "cpu"} | options)["BLOCK"]
        return block, len(Path("executed.txt").read_text())

    def set_helper(block):
        helper = type(sys)("block_size")
        helper.BLOCK = block
        monkeypatch.setitem(sys.modules, "block_size", helper)

    set_helper(64)
    Path("task.py").write_text(TASK)
    assert {ask(1), ask(2), ask(2, device="h100"), ask(2, variant="plain", timing="cold")} == {(64, 1)}

    Path("task.py").write_text(TASK.replace("[BLOCK]", "[BLOCK * 2]"))
    assert ask(3) == ask(4) == (128, 2)

    set_helper(16)
    autotune.reload()
    assert ask(3) == ask(5) == (32, 3)

    set_helper(4)  # a run must see what its workers will
    assert load_task("task.py").variants[0].space.params == {"BLOCK": (8,)}
    assert ask(6) == (8, 4)
