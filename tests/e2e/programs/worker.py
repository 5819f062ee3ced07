"""An inference server's worker: it opens a GPU, and may set its title as vLLM's do.

It ignores the arguments that it does not know, and has the gates of the software GPU's workloads.
"""

import argparse
import ctypes
import json
import os
import sys

from setproctitle import setproctitle


def reach(stage: str) -> None:
    print(json.dumps({"ev": stage, "pid": os.getpid()}, separators=(",", ":")), flush=True)
    sys.stdin.readline()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--title", help="set before ROCm is loaded")
    parser.add_argument("--later-title", help="set once the first gate has opened")
    options, _ = parser.parse_known_args()
    if options.title:
        setproctitle(options.title)
    hip, stream = ctypes.CDLL("libamdhip64.so"), ctypes.c_void_p()
    if hip.hipStreamCreate(ctypes.byref(stream)):
        sys.exit("there is no GPU")
    reach("ready")
    if options.later_title:
        setproctitle(options.later_title)
    reach("done")


if __name__ == "__main__":
    main()
