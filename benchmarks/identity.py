"""How long a task's identity takes: the code, check and values of every variant, and their toolchains.

python benchmarks/identity.py TASK

TASK is a task file or a built-in task. Loading it, with all that it imports, is not counted.
"""

import sys
import time

from autotune.tasks.library import current_toolchain
from autotune.tasks.load import load_task
from autotune.tasks.source import source_of


def main(name: str) -> None:
    task = load_task(name)
    wall, cpu = time.perf_counter(), time.process_time()
    found = [(each, source_of(task, each), current_toolchain(each.all_libraries)) for each in task.variants]
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    for variant, source, toolchain in found:
        print(variant.name, source, *["summarised"] * variant.fingerprint.is_summarised, toolchain)
    print(f"{task.name}: {wall:.2f} s, of which {cpu:.2f} s on the CPU")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
