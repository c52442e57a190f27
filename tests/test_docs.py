import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import FORMATS, ROOT, cli, parse, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    (page.name, code) for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.slow
@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page for page, _ in EXAMPLES])
def test_python_examples_run(page, code, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    Path("example.py").write_text(f"{code}\nprint('finished')\n")
    assert python("example.py").endswith("finished\n")


def shell_lines(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    lines = (re.match(r"(?:scripts/)?autotune (.*)", line) for block in blocks for line in block.splitlines())
    return [shlex.split(line[1], comments=True) for line in lines if line]


@pytest.mark.parametrize("page", [page for page in PAGES if shell_lines(page)], ids=lambda page: page.name)
def test_commands_parse(page):
    for words in shell_lines(page):
        parse(words)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "docs/own-kernel.md", "docs/report.md", "docs/store.md"])
def test_commands_that_need_no_gpu_run(name, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    Path("examples").symlink_to(ROOT / "examples")
    for theirs in ("night.sqlite", "last-week.sqlite", "main.sqlite"):
        shutil.copy(FORMATS / "0001.sqlite", theirs)
    shutil.copy(FORMATS / "0002.jsonl", "team.jsonl")
    cli("db", "merge", "night.sqlite")
    commands = [[verb, *["--trials", "2"] * (verb == "run"), *rest] for verb, *rest in shell_lines(ROOT / name)]
    outputs = [python("-m", "autotune", *words) if "--" in words else cli(*words).output for words in commands]
    assert outputs and all(outputs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
