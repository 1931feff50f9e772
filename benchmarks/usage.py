"""Runs a command on Linux, and prints its time and its peak memory as JSON: python benchmarks/usage.py COMMAND...

It is a small process of its own, because the peak that a parent gets for a child includes the parent's memory.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def usage_of(*command: Any, status: int = 0) -> dict[str, float]:
    """`status` is what the command must exit with."""
    run = subprocess.run([sys.executable, __file__, *map(str, command)], capture_output=True, text=True)
    assert run.returncode == status, run.stderr[-2000:]
    return json.loads(run.stdout)


def main() -> None:
    start = time.perf_counter()
    with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as child:
        child.stdout.read(1)
        ticks = Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        child.stdout.read()
        _, status, used = os.wait4(child.pid, 0)
    figures = {"seconds": time.perf_counter() - start, "cpu_seconds": used.ru_utime + used.ru_stime}
    figures["cpu_seconds_to_output"] = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    print(json.dumps(figures | {"gb": used.ru_maxrss * 1024 / 1e9}))
    sys.exit(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main()
