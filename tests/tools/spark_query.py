"""Runs each argument as SQL in Spark, and prints its last statement's rows as a line of JSON."""

import json
import sys

from pyspark.sql import SparkSession

spark = (
    SparkSession.builder.master("local[1]")
    .config("spark.driver.host", "127.0.0.1")
    .config("spark.driver.bindAddress", "127.0.0.1")
    .config("spark.ui.enabled", "false")
    .config("spark.sql.shuffle.partitions", "1")
    .getOrCreate()
)
for script in sys.argv[1:]:
    results = [spark.sql(statement) for statement in script.split(";") if statement.strip()]
    print(json.dumps(results[-1].collect()))
