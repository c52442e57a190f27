"""How lookups, imports and `exec` bear a large store, and a locked one.

python benchmarks/large_store.py [nearest] [import] [exec] [locked] [trials] [--against CHECKOUT] [--rows 50000]

With --against, another checkout's package does the same in the same run. Times are CPU times unless they say otherwise.
"""

import argparse
import itertools
import json
import os
import random
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.core.devices import CPU
from autotune.db import schema
from autotune.db.codec import to_row
from autotune.db.contents import insert_rows
from autotune.db.store import Store
from autotune.records import UNTIMED, Origin, RangeWinner, Series, Shape, Status, Trial, Winner
from autotune.serve.calls.evidence import CallEvidence
from autotune.serve.evidence import LaunchEvidence
from autotune.tasks.load import load_task
from autotune.tuning.jobs import make_job

HERE = Path(__file__).resolve().parents[1]
FEW, MANY = 1000, 20_000
LOOKUP = """
import sys, time, autotune
started = time.perf_counter()
assert autotune.get_best_config("mxfp4", sys.argv[2], device="cpu", db=sys.argv[1]).match == sys.argv[3]
print(time.perf_counter() - started)
"""
RUN = """
import os, sys, time, autotune, autotune.plan
class Stop(autotune.plan.Observer):
    def shape_started(self, *args):
        print(time.time() - float(sys.argv[2]), flush=True)
        os._exit(0)
autotune.tune("mxfp4", (7, 640, 1024), device="cpu", db=sys.argv[1], observer=Stop())
"""
NEAREST = """
import json, statistics, sys, time, autotune
times = []
for shape in json.loads(sys.argv[2]):
    started = time.process_time()
    assert autotune.get_best_config(sys.argv[3], shape, device="cpu", db=sys.argv[1]).match != "default"
    times.append(time.process_time() - started)
print(json.dumps([times[0], statistics.mean(times[1:])]))
"""
SOURCE = """
import sys
from autotune.core.devices import CPU
from autotune.tasks.load import load_task
from autotune.tuning.jobs import make_job
task = load_task(sys.argv[1])
print(make_job(task, task.shape((64, 64, 64)), CPU, [task.variant(sys.argv[2])], "cold").series[sys.argv[2]].source)
"""
TASK = """
from autotune import Space, Task, Variant
task = Task("mine", ("m", "n", "k"), lambda *_: (), lambda: 0, [Variant("v", lambda config: 0, Space({"B": [16, 32]}))])
"""
# It prints its time from the import of Triton on, and its memory.
PROGRAM = """
import json, os, sys, time, torch
started = time.process_time()
import triton, triton.language as tl
import library

@triton.jit
def plain(x, n, B: tl.constexpr):
    pass

@triton.autotune([triton.Config({"B": 16}), triton.Config({"B": 32})], ["n"], do_bench=lambda *_, **__: [1.0] * 3)
@triton.jit
def tuned(x, n, B: tl.constexpr):
    pass

x = torch.ones(8)
for n in range(1, 6):
    plain[(1,)](x, n, B=16)
    tuned[(1,)](x, n)
    library.call(torch.ones(n, 8))
    if "layers" in sys.argv:  # as the hook on vLLM's lookup does
        from autotune.libraries.runtimes import serving
        assert serving._winner("vllm_gemm", serving.Asked((128 * n, 128, 128, 128), 1))
resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
print(json.dumps([time.process_time() - started, resident / 1e6]), flush=True)
os._exit(0)
"""
LIBRARY = """
def lookup(m):
    return {"B": 16}

def call(x):
    return lookup(len(x))
"""


def run(checkout: Path, folder: Path, *args: object) -> subprocess.CompletedProcess[str]:
    settings = {"PYTHONPATH": str(checkout), "AUTOTUNE_SHIPPED": "", "TRITON_INTERPRET": "1", "PYTHONHASHSEED": "0"}
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result


def children_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def store_for(checkout: Path, path: Path, winners: Sequence[Winner]) -> Path:
    """In that checkout's format, with a trial for each winner."""
    newest = path.with_suffix(".new")
    for each in (path, newest):
        each.unlink(missing_ok=True)
    with Store(newest).writing() as writer:
        for table, kind in ((schema.winners, Winner), (schema.ranges, RangeWinner)):
            rows = [to_row(w, "series", "shipped") | to_row(w.series) for w in winners if type(w) is kind]
            insert_rows(writer.connection, table, rows)
        trials = [to_row(Trial(w.series.variant, w.config, Status.OK, 10.0)) | to_row(w.series) for w in winners]
        insert_rows(writer.connection, schema.trials, trials)
    run(checkout, path.parent, "-c", f"from autotune.db.store import Store; Store({str(path)!r}).create()")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("ATTACH ? AS newest", (str(newest),))
        for name in ("series", "trials", "winners", "ranges"):
            columns = ", ".join(column[1] for column in connection.execute(f"PRAGMA main.table_info({name})"))
            connection.execute(f"INSERT INTO main.{name} SELECT {columns} FROM newest.{name}")
    return path


def layouts(count: int, task_file: Path) -> Iterator[tuple[str, list[Winner]]]:
    task, rng = load_task("mxfp4"), random.Random(0)
    job = make_job(task, task.shape((64, 1024, 1024)), CPU, [task.variant("torch_blocked")], "cold")
    measured, config = job.series["torch_blocked"], job.defaults[0].config
    imported = replace(measured, origin=Origin.IMPORTED, timing=UNTIMED, toolchain="")

    def winners(sizes: Iterable[tuple[int, ...]], series: Series = measured) -> list[Winner]:
        return [
            Winner(replace(series, shape=task.shape(size)), config, 10.0) for size in itertools.islice(sizes, count)
        ]

    many_m = winners(itertools.product(range(2, 10**5, 2), (1024, 4096), (512, 2048)))
    wide = [(m, n, k) for n in range(64, 64_000, 64) for k in range(512, 26_000, 512) for m in (16, 256)]
    drawn = {(rng.randint(1, 8192), 64 * rng.randint(1, 256), 64 * rng.randint(1, 256)) for _ in range(2 * count)}
    yield "many m", many_m
    yield "many n, k", winners(wide)
    yield "random", winners(drawn)
    yield "imported", winners(wide, imported)
    yield "ranges", [RangeWinner(w.series, config, 10.0, dim="m", low=w.series.shape["m"] - 1) for w in many_m]
    own = load_task(task_file)
    series = make_job(own, own.shape((1, 1, 1)), CPU, own.variants, "cold").series["v"]
    yield "no rule", [Winner(replace(series, shape=w.series.shape), {"B": 32}, 10.0) for w in many_m]  # passes vouch


def nearest(checkouts: Sequence[Path], folder: Path) -> None:
    rng = random.Random(1)
    anywhere = [(2 * rng.randint(0, 5000) + 1, 64 * rng.randint(1, 256), 64 * rng.randint(1, 256)) for _ in range(101)]
    in_ranges = [(m, 1024, 512) for m in rng.sample(range(3, 490, 2), 101)]
    (task_file := folder / "mine.py").write_text(TASK)
    for (name, few), (_, many) in zip(layouts(FEW, task_file), layouts(MANY, task_file), strict=True):
        task = task_file if name == "no rule" else "mxfp4"
        for checkout in checkouts:
            asked = json.dumps(
                (in_ranges if name in ("ranges", "no rule") else anywhere)[: None if checkout == HERE else 11]
            )
            source = run(checkout, folder, "-c", SOURCE, task, few[0].series.variant).stdout.strip()
            fresh = ([replace(w, series=replace(w.series, source=source)) for w in each] for each in (few, many))
            stores = [store_for(checkout, folder / f"{len(each)}.sqlite", each) for each in fresh]
            times = [json.loads(run(checkout, folder, "-c", NEAREST, store, asked, task).stdout) for store in stores]
            for which, few_s, many_s in zip(("first", "later"), *times, strict=True):
                among = f"{few_s * 1e3:6.1f} ms among {FEW:,}, {many_s * 1e3:6.1f} among {MANY:,}"
                print(f"{checkout.name:12}{name:12}{which} lookup {among}  {many_s / few_s:5.2f}x", flush=True)


def imports(checkouts: Sequence[Path], folder: Path, rows: int, most_steps: int | None) -> None:
    sizes = list(
        itertools.islice(itertools.product(range(1024, 10**6, 256), range(512, 5633, 512), range(1, 101)), rows)
    )
    for name, tile in (("a.csv", "32x128"), ("b.csv", "64x128")):
        kernel = f"_ZN5aiter41f4gemm_bf16_per1x32Fp4_BpreShuffle_{tile}E"
        lines = (f"256,{m},{n},{k},21,0,5,{kernel},1,2,0\n" for n, k, m in sizes)
        (folder / name).write_text("cu_num,M,N,K,kernelId,splitK,us,kernelName,tflops,bw,errRatio\n" + "".join(lines))
    listed = [{"shape": {"m": m, "n": n, "k": k}, "variant": "v", "config": {"B": m}} for n, k, m in sizes]
    (folder / "a.json").write_text(json.dumps({"task": "mine", "device": "h100", "winners": listed}))
    spans = [each | {"dim": "m", "low": 1, "high": each["shape"]["m"]} for each in listed]
    (folder / "b.json").write_text(json.dumps({"task": "mine", "device": "h100", "winners": [], "ranges": spans}))
    (folder / "vllm").mkdir()
    tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "num_warps": 4}
    for number in range(1, 1 + rows // 20):
        file = folder / f"vllm/E=8,N={64 * number},device_name=NVIDIA_H100_80GB_HBM3.json"
        file.write_text(json.dumps(dict.fromkeys(range(1, 21), tiles)))
    steps = {
        "a CSV": "import a.csv --db a",
        "the same again": "import a.csv --db a",
        "dump": "db dump -o a.jsonl --db a",
        "merge a store": "db merge a --db b",
        "merge a dump": "db merge a.jsonl --db c",
        "other configs over it": "import b.csv --db a",
        "merge those over it": "db merge a --db b",
        "JSON": "import a.json --db d",
        "JSON of ranges": "import b.json --db e",
        "vLLM's files": "import vllm --db f",
    }
    for checkout in checkouts:
        for store in [*"abcdef", "a.jsonl"]:
            (folder / store).unlink(missing_ok=True)
        for name, command in list(steps.items())[:most_steps]:
            started_s, longest_s, store = children_s(), 0.0, folder / command.split()[-1]
            with ThreadPoolExecutor(1) as pool:
                running = pool.submit(run, checkout, folder, "-m", "autotune", *command.split())
                while not running.done():
                    time.sleep(0.05)
                    longest_s = max(longest_s, reader_wait_s(store))
            running.result()
            waited = f"a reader waited {longest_s:.1f} s"
            print(f"{checkout.name:12}{rows:,} rows, {name:24}{children_s() - started_s:6.1f} s; {waited}", flush=True)


def reader_wait_s(store: Path) -> float:
    asked = time.monotonic()
    if store.exists():
        with closing(sqlite3.connect(store, timeout=600)) as connection:
            connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
    return time.monotonic() - asked


def programs_winners(count: int) -> Iterator[tuple[str, list[Winner]]]:
    """They are of other code than the program's, so it reads and judges them, and then runs its own configs."""
    evidence = LaunchEvidence(["0" * 12] * 8, file="program.py", definitions={"kernel": "0" * 12}).as_stored()

    def winner(task: str, dims: dict[str, Any], variant: str = "triton", evidence: Any = evidence) -> Winner:
        series = Series(task, Shape(dims), "cpu", "cold", variant, source="0" * 16)
        return Winner(series, {"B": 32, "num_warps": 4, "as_is": False}, 10.0, evidence=evidence)

    sizes, dtypes = range(1, count + 1), {"dtypes": "x.float32"}
    call = CallEvidence(["library:lookup"], keys=[["m_=int.M"]], tuned=["B"], held=[{}], own={"B": 16}).as_stored()
    layer, blocks = {"own": [(1, {"B": 16})], "is_last": False}, {"k": 128, "block_n": 128, "block_k": 128}
    yield "autotuned", [winner("program.tuned", {"n": n} | dtypes) for n in sizes]
    yield "plain", [winner("program.plain#jit", {"n": n, "B": 16} | dtypes) for n in sizes]
    yield "calls", [winner("library:call", {"m": m, "x": "float32.Mx8"}, "call", call) for m in sizes]
    of_layers = ({"m": 1 + n % 20, "n": 128 * (1 + n // 20)} | blocks for n in range(max(count, 100)))
    yield "layers", [winner("vllm_gemm", dims, evidence=layer) for dims in of_layers]
    yield "others", [winner(f"other.kernel{n % 200}", {"n": n} | dtypes) for n in sizes]


def under_exec(checkout: Path, folder: Path, store: Path, *args: str) -> subprocess.CompletedProcess[str]:
    (folder / "program.py").write_text(PROGRAM)
    (folder / "library.py").write_text(LIBRARY)
    return run(checkout, folder, "-m", "autotune", "exec", "--db", store, "--", sys.executable, "program.py", *args)


def served(checkouts: Sequence[Path], folder: Path) -> None:
    for (name, few), (_, many) in zip(programs_winners(5), programs_winners(MANY), strict=True):
        for checkout in checkouts:
            if name in ("calls", "layers") and not (checkout / "autotune/libraries/runtimes/serving.py").exists():
                continue
            stores = [store_for(checkout, folder / f"{len(each)}.sqlite", each) for each in (few, many)]
            rounds = [
                [json.loads(under_exec(checkout, folder, each, name).stdout) for each in stores] for _ in range(3)
            ]
            (few_s, few_mb), (many_s, many_mb) = (
                map(min, zip(*each, strict=True)) for each in zip(*rounds, strict=True)
            )
            more = f"{(many_s - few_s) * 1e3:6.0f} ms and {many_mb - few_mb:5.1f} MB more"
            print(f"{checkout.name:12}exec, {name:10}{more} with {MANY:,} winners than with a few", flush=True)


def locked(checkouts: Sequence[Path], folder: Path) -> None:
    for checkout in checkouts:
        store, times = store_for(checkout, folder / "held.sqlite", next(programs_winners(5))[1]), []
        with closing(sqlite3.connect(store, isolation_level=None)) as holder:
            for begin in ("BEGIN", "BEGIN EXCLUSIVE"):
                holder.execute(begin)
                started = time.monotonic()
                warnings = under_exec(checkout, folder, store).stderr.count("locked")
                times.append(time.monotonic() - started)
                holder.execute("ROLLBACK")
        print(f"{checkout.name:12}exec, locked: {times[1] - times[0]:.1f} s more of wall time, {warnings} warning(s)")


def build(path: Path) -> None:
    """All of one task and one device, which is the worst case."""
    task = load_task("mxfp4")
    variant = task.variant("torch_blocked")
    configs = list(itertools.islice(variant.space_for(CPU).configs(task.shape((256, 4096, 8192))), 100))
    with Store(path).writing() as writer:
        for number, size in enumerate(itertools.product(range(1, 101), range(64, 704, 64), range(1024, 11264, 1024))):
            job = make_job(task, task.shape(size), CPU, [variant], "cold")
            series = job.series[variant.name]
            writer.put_winner(Winner(series, job.defaults[0].config, 10.0, 0.1, 10.0, 12.0))
            for i, config in enumerate(configs[: 1 if number else None]):
                writer.put_trial(series, Trial(variant.name, config, Status.OK, 10.0 + i, (10.123,) * 11))
    with closing(sqlite3.connect(path)) as connection, connection:
        columns = ", ".join(name for _, name, *_ in connection.execute("PRAGMA table_info(trials)").fetchall()[1:])
        connection.execute(
            f"INSERT OR IGNORE INTO trials SELECT id, {columns} FROM series CROSS JOIN trials WHERE series_id = 1"
        )
        counts = (connection.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in ("trials", "winners"))
        print("{:,} trials, {:,} winners".format(*counts))


def reported_s(code: str, *args: object) -> float:
    return float(subprocess.check_output([sys.executable, "-c", code, *map(str, args)]))


def show_s(db: Path) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "autotune", "show", "--db", db], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def trials(folder: Path) -> None:
    """A million trials and 10,000 winners: the wall time of the first lookup, `show`, and the start of a run."""
    large, empty = folder / "large", folder / "empty"
    build(large)
    Store(empty).create()
    steps: dict[str, Callable[[], float]] = {
        "first lookup, exact": partial(reported_s, LOOKUP, large, "7,640,1024", "exact"),
        "first lookup, nearest": partial(reported_s, LOOKUP, large, "700,640,1024", "nearest"),
        "show": partial(show_s, large),
        "show, empty store": partial(show_s, empty),
        "start of a run": lambda: reported_s(RUN, large, time.time()),
        "start of a run, empty store": lambda: reported_s(RUN, empty, time.time()),
        "import torch": lambda: reported_s(
            "import sys, time, torch; print(time.time() - float(sys.argv[1]))", time.time()
        ),
    }
    for name, step in steps.items():
        print(f"{name:30}{statistics.median(step() for _ in range(5)) * 1e3:8.0f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--against", type=Path, action="append", default=[], metavar="CHECKOUT")
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--steps", type=int, help="of the import's, only the first few")
    given = parser.parse_args()
    checkouts = [HERE, *(each.resolve() for each in given.against)]
    parts: dict[str, Callable[[Path], None]] = {
        "nearest": partial(nearest, checkouts),
        "import": partial(imports, checkouts, rows=given.rows, most_steps=given.steps),
        "exec": partial(served, checkouts),
        "locked": partial(locked, checkouts),
        "trials": trials,
    }
    if unknown := set(given.parts) - parts.keys():
        parser.error(f"unknown part {min(unknown)}: use {', '.join(parts)}")
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
