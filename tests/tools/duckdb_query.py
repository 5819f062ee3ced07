"""Runs each argument as SQL in DuckDB, and prints its rows as a line of JSON."""

import json
import sys

import duckdb

for query in sys.argv[1:]:
    print(json.dumps(duckdb.execute(query).fetchall()))
