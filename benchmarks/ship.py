"""The winners that ship with the package.

python benchmarks/ship.py                  # builds configs.sqlite from benchmarks/configs.jsonl
python benchmarks/ship.py results.sqlite   # first replaces that dump's measured winners with this store's
"""

import argparse
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from autotune.db.dump import dump_lines
from autotune.db.merge import merge_with
from autotune.db.store import Store
from autotune.formats.native import read_store_or_dump

DUMP = Path(__file__).with_name("configs.jsonl")
SHIPPED = Path(__file__).parents[1] / "configs.sqlite"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", type=Path)
    if source := parser.parse_args().store:
        contents = read_store_or_dump(DUMP)
        imported = [row for row in contents["winners"] if row["origin"] != "measured"]
        measured = [row for row in read_store_or_dump(source)["winners"] if row["origin"] == "measured"]
        DUMP.write_text("".join(dump_lines(contents | {"winners": [*imported, *measured]})))
    with tempfile.TemporaryDirectory(dir=SHIPPED.parent) as folder:
        built = Path(folder, SHIPPED.name)
        with Store(built).writing() as writer:
            rows = merge_with(writer, [read_store_or_dump(DUMP)])
        with closing(sqlite3.connect(built)) as connection:
            connection.execute("VACUUM")
        built.replace(SHIPPED)
    DUMP.write_text("".join(dump_lines(Store(SHIPPED).contents())))  # in the newest format
    print(f"Wrote {rows} winners to {SHIPPED.name}")


if __name__ == "__main__":
    main()
