"""Put submissions through `suggest` with no option, and hold each new file against the old one.

python benchmarks/submissions.py FOLDER/*.py

The files are executed, on the stand-in GPU: read them first. A file passes if only literals and rows have changed, and
the launches differ for exactly the shapes that were said to change. Then one of the shapes that were called right
is run again, whole and on other inputs, and is compared with the task's reference.
"""

import ast
import contextlib
import os
import random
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
from autotune.leaderboard.additions import own_tree
from autotune.leaderboard.boards import board_shapes
from autotune.leaderboard.harness import scratch_for
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.request import Request
from autotune.leaderboard.submission import Submission
from autotune.leaderboard.watching import Watch
from autotune.workers.process import Crew, Worker, WorkerError
from autotune.workers.transport import pack

RIGHT = "gives your file's answer"
MOST_BYTES, SECONDS, SLACK = 400 << 20, 30, 0.1


def skeleton(document: Document, tables: list[str]) -> str:
    """The code with no values in it, and no rows in these tables."""
    tree = own_tree(document)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            node.value = 0
        elif isinstance(node, ast.Assign | ast.AnnAssign) and re.split(r"[ :]", ast.unparse(node))[0] in tables:
            node.value = ast.Constant(0)
    return ast.dump(tree)


def second_opinion(submission: Submission, new: Document, notes: dict[str, str]) -> str:
    """The file itself may be wrong, or may read a narrow format. So a candidate may be as far off as that is."""
    right = [submission.task.shape(shape) for shape, note in notes.items() if RIGHT in note]
    small = [shape for shape in right if submission.task.footprint(shape) < MOST_BYTES]
    if not small:
        return "no second opinion"
    shape = random.Random(0).choice(sorted(small, key=submission.task.footprint)[:3])
    arguments = pack(submission.task), MI355X, scratch_for(new)
    with (
        contextlib.closing(Crew(with_triton=True)) as crew,
        contextlib.closing(Worker(crew, "whole_answers:WholeAnswers", *arguments)) as worker,
    ):
        try:
            error = worker.call("error", new, shape, "emulator" in notes[str(shape)], SECONDS)
            own = worker.call("error", submission.document, shape, False, SECONDS) if error > SLACK else 0
        except WorkerError as failure:
            return f"no second opinion: {str(failure).splitlines()[0]}"
    return f"{'WRONG' if error > own + SLACK else 'confirmed'} at {shape}: off by {error:.3f}, the file by {own:.3f}"


def verdict(path: Path, folder: Path) -> tuple[str, str]:
    started = time.monotonic()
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
    notes = dict(re.findall(r"^([0-9,]+) +(?!kept)(\S.*)", result.stdout, re.MULTILINE))
    stated = set(notes)
    differing = {str(shape) for shape in shapes if before[shape] != after[shape]}
    if skeleton(submission.document, tables) != skeleton(new, tables) or stated != differing:
        return "misread", f"said {sorted(stated)}, but {sorted(differing)} differ"
    ran, wrong = sum(RIGHT in note for note in notes.values()), result.stdout.count("Passed over for")
    reasons = {note.partition("not run")[2].strip(": ")[:120] for note in notes.values() if RIGHT not in note}
    seconds = f"{time.monotonic() - started:.0f} s"
    detail = f"{ran} of {len(notes)} changed shapes run, {wrong} passed over, in {seconds}; {'; '.join(reasons)}"
    outcome = "all run" if ran == len(notes) else "partly run" if ran else "not run"
    return outcome, f"{detail}; {second_opinion(submission, new, notes)}"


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
