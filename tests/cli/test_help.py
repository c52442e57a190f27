"""The command line's help, and its completion in a shell."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, parse

from autotune.cli import main

COMMANDS = dict(main.commands)
COMMANDS |= {f"db {name}": command for name, command in main.commands["db"].commands.items()}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_that_parses(name):
    assert "Example" in cli(*name.split(), "--help").stdout
    for example in COMMANDS[name].epilog.partition(": ")[2].split("; "):
        assert example.startswith(f"autotune {name}")
        parse(shlex.split(example)[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rec", "recheck record"),
        ("db m", "merge"),
        ("run --sam", "--sampler"),
        ("run --task m", "mxfp4 mla"),
        ("run --task mla --variant torch", "torch_bmm torch_sdpa"),
        ("run --task mla --shapes l", "leaderboard leaderboard-tests"),
        ("best --device mi35", "mi355x mi350x"),
    ],
)
def test_completion_in_bash(line, expected):
    Path("autotune").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m autotune\n')
    Path("autotune").chmod(0o755)
    script = f"""
    PATH=$PWD:$PATH
    compopt() {{ :; }}
    eval "$(_AUTOTUNE_COMPLETE=bash_source autotune)"
    COMP_WORDS=(autotune {line}); COMP_CWORD={len(line.split())}
    _autotune_completion autotune; echo "${{COMPREPLY[*]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == expected
