"""`autotune run -- PROGRAM` beside another checkout's: the whole command's time, its verdicts, and its kernels' time.

python benchmarks/against_program.py ../other "$PWD/benchmarks/attention_program.py" chunk_gla

The program must also take `record FILE` and `compare FILE`, as that one does. It needs a GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from against import OURS, run
from wall_time import empty_caches


def served(source: Path, program: Sequence[str], folder: str, *action: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "autotune", "exec", "--db", f"{folder}/db", "--", *program, *action]
    paths = os.pathsep.join(filter(None, [str(source.resolve()), os.environ.get("PYTHONPATH")]))
    output = subprocess.check_output(command, env=empty_caches(folder) | {"PYTHONPATH": paths}, cwd=folder)
    return json.loads(output.splitlines()[-1])


def summary(result: dict[str, Any]) -> str:
    kernels = result["kernels"]
    winners, wrong = sum(bool(each["winner"]) for each in kernels), sum(len(each["wrong"]) for each in kernels)
    return f"{result['seconds']:.1f} s, {winners} of {len(kernels)} keys have winners, {wrong} configs called wrong"


def main(other: Path, program: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as here, tempfile.TemporaryDirectory() as there:
        ours, theirs = (run(source, ["--", *program], folder) for source, folder in ((OURS, here), (other, there)))
        print(f"ours: {summary(ours)}\nthe other's: {summary(theirs)}\nratio {ours['seconds'] / theirs['seconds']:.3f}")
        served(other, program, there, "record", f"{there}/choices")
        report = served(OURS, program, here, "compare", f"{there}/choices")
    their_us, our_us = (sum(report["kernels_us"][side].values()) for side in ("triton", "ours"))
    print(f"kernels: {our_us:.0f} µs against {their_us:.0f} µs, ratio {our_us / their_us:.3f}")
    print(f"under exec: {report['benchmarks']} configs benchmarked; results off by at most {max(report['errors']):.2g}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [sys.executable, *sys.argv[2:]])
