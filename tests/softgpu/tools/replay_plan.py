"""Turns a table of recorded dispatches into DIR/replay.plan and DIR/replay.hsaco, for hsa-replay.

usage: replay-plan CSV.gz DIR

The table has the columns mangled_name (with .kd), queue, start_ns, and those of NUMBERS.
"""

import csv
import gzip
import sys
from pathlib import Path

from code_object import build

NUMBERS = [f"{what}_{axis}" for what in ("grid", "workgroup") for axis in "xyz"] + [
    "lds",
    "scratch",
]


def main(table: str, directory: str, *compiler: str) -> None:
    with gzip.open(table, "rt") as lines:
        rows = sorted(csv.DictReader(lines), key=lambda row: int(row["start_ns"]))
    names = sorted({row["mangled_name"] for row in rows})
    queues = sorted({row["queue"] for row in rows})
    symbols = [name.removesuffix(".kd").encode() for name in names]
    build(symbols, Path(directory, "replay.hsaco"), list(compiler))
    with Path(directory, "replay.plan").open("w") as plan:
        for row in rows:
            place = queues.index(row["queue"]), names.index(row["mangled_name"])
            print(row["start_ns"], row["duration_ns"], *place, *map(row.get, NUMBERS), file=plan)


if __name__ == "__main__":
    main(*sys.argv[1:])
