"""Loads a directory of Kineto traces in Holistic Trace Analysis.

The last line printed is JSON: for each rank, its number, its kernels, those of them that are tied
to a launch, and its compute and non-compute time in microseconds.
"""

import json
import sys

from hta.trace_analysis import TraceAnalysis


def main() -> None:
    analysis = TraceAnalysis(trace_dir=sys.argv[1])
    kernel = analysis.t.symbol_table.get_sym_id_map()["kernel"]
    rows = []
    for _, row in analysis.get_temporal_breakdown(visualize=False).iterrows():
        events = analysis.t.get_trace(row["rank"])
        kernels = events[events["cat"] == kernel]
        launched = (kernels["index_correlation"] > 0).sum()
        times = [row["compute_time(us)"], row["non_compute_time(us)"]]
        rows.append([int(n) for n in [row["rank"], len(kernels), launched, *times]])
    print(json.dumps(sorted(rows)))


if __name__ == "__main__":
    main()
