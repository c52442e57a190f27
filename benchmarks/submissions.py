"""Put submissions through `suggest` with no option, and hold each new file against the old one.

python benchmarks/submissions.py FOLDER/*.py

The files are executed, on the stand-in GPU: read them first. A file passes if only literals and rows have changed, and
the launches differ for exactly the shapes that were said to change.
"""

import ast
import contextlib
import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from click.testing import CliRunner

from autotune.cli import main as autotune
from autotune.core.devices import MI355X
from autotune.formats.document import Document
from autotune.leaderboard.boards import board_shapes
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.request import Request
from autotune.leaderboard.submission import Submission
from autotune.leaderboard.watching import Watch


def skeleton(document: Document, tables: list[str]) -> str:
    """The code with no values in it, and no rows in these tables."""
    tree = document.parse()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            node.value = 0
        elif isinstance(node, ast.Assign | ast.AnnAssign) and re.split(r"[ :]", ast.unparse(node))[0] in tables:
            node.value = ast.Constant(0)
    return ast.dump(tree)


def forms_of(submission: Submission, said: str) -> set[str]:
    """Where the file keeps the parameters that `suggest` has listed."""
    forms = {"a dict by whole shapes"} if submission.tables else set()
    for literal in (each for label, each in submission.literals.items() if f" {label}=" in said):
        in_dict = isinstance(submission.document.assignments.get(literal.owner or ""), ast.Dict | ast.Call)
        forms.add("other dicts" if in_dict else "constants" if literal.owner else "literals in code")
    return forms


def verdict(path: Path, folder: Path) -> tuple[str, str]:
    db, written = folder / "store.sqlite", folder / "next.py"
    result = CliRunner().invoke(autotune, ["suggest", "--submission", str(path), "-o", str(written), "--db", str(db)])
    if result.exit_code:
        outcome = "nothing to tune" if "has nothing tuned" in result.output else "refused"
        return outcome, " ".join(result.output.split())[-400:] or repr(result.exception)
    submission = open_submission(Document.read(path), Request(), db, execute=Execute.NEVER).submission
    new = Document.read(written)
    tables = [table.name for table in submission.tables]
    shapes = board_shapes(submission.task)
    with contextlib.closing(Watch(submission, shapes, MI355X)) as watch:
        before, after = watch.as_written(submission.document), watch.as_written(new)
    stated = set(re.findall(r"^([0-9,]+) +(?!kept)\S", result.stdout, re.MULTILINE))
    differing = {str(shape) for shape in shapes if before[shape] != after[shape]}
    if skeleton(submission.document, tables) != skeleton(new, tables) or stated != differing:
        return "misread", f"said {sorted(stated)}, but {sorted(differing)} differ"
    compiled = len(re.findall(r"\bcompiles\b", result.stdout))
    forms = forms_of(submission, result.stderr)
    return "passed", f"{len(stated)} shapes change, {compiled} compiled; {', '.join(sorted(forms))}"


def main() -> None:
    os.environ["COLUMNS"] = "1000"
    outcomes = Counter[str]()
    for path in map(Path, sys.argv[1:]):
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            outcome, detail = verdict(path, Path(folder))
        outcomes[outcome] += 1
        print(f"{path.name}: {outcome} in {time.monotonic() - started:.0f} s: {detail}", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main()
