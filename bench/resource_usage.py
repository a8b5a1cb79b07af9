"""Run a command, and record its exit code, wall time and peak memory: resource_usage.py OUT.json COMMAND ...

A child process inherits its parent's peak resident set size, so this wrapper imports only the standard library.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    start_time = time.perf_counter()
    exit_code = subprocess.call(sys.argv[2:])
    seconds = time.perf_counter() - start_time
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * bytes_per_unit / 1e9
    usage = {"exit_code": exit_code, "process_seconds": seconds, "peak_gigabytes": peak_gigabytes}
    Path(sys.argv[1]).write_text(json.dumps(usage))
