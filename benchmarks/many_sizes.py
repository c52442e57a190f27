"""Whether `autotune run --seconds S -- COMMAND` keeps to its budget where a kernel meets very many sizes.

python benchmarks/many_sizes.py --sizes 1100 --seconds 20

With no GPU, the kernel runs in Triton's interpreter. Every hundredth size is launched often, and so is heavy.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = """
import os, sys, time, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
import triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": block}) for block in (512, 1024, 2048)], key=["n"])
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

for n in range(2, 2 + int(sys.argv[1])):
    x = torch.randn(n, device=device)
    for _ in range(1 if n % 100 else 20):
        double[lambda config: (triton.cdiv(n, config["BLOCK"]),)](x, torch.empty_like(x), n)
open("ended", "w").write(str(time.time()))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", type=int, default=1100)
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(PROGRAM)
        run = [sys.executable, "-m", "autotune", "run", "--db", "store", "--json", "--seconds", str(options.seconds)]
        started = time.time()
        command = [*run, "--", sys.executable, "program.py", str(options.sizes)]
        kernels = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False).stdout)["kernels"]
        whole_s, program_s = time.time() - started, float(Path(folder, "ended").read_text()) - started
    allowed_s = max(options.seconds, program_s + options.seconds / 2)
    tuned = [each for each in kernels if each["winner"]]
    heavy = [each for each in tuned if each["launches"] > 1]
    print(f"The program took {program_s:.1f} s, and the command {whole_s:.1f} s of the {allowed_s:.1f} s that it may.")
    print(f"{len(tuned)} of {len(kernels)} keys have winners; {len(heavy)} of those are among the heavy.")


if __name__ == "__main__":
    main()
