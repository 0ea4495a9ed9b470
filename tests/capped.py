"""Run a test's function in a process of its own, where a crash is seen and memory is limited."""

import subprocess
import sys
from pathlib import Path

CAP = 4 << 30
_PROGRAM = """
import os, resource, runpy, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each of its threads reserves address space
resource.setrlimit(resource.RLIMIT_AS, ({cap}, {cap}))
resource.setrlimit(resource.RLIMIT_CPU, ({seconds}, {seconds}))
runpy.run_path({path!r})[{name!r}](*sys.argv[1:])
"""


def run_capped(function, *arguments, seconds=60):
    """Gives what it printed. `seconds` are of CPU time, and only end a hang."""
    path, name = function.__code__.co_filename, function.__name__
    program = _PROGRAM.format(cap=CAP, seconds=seconds, path=path, name=name)
    command = [sys.executable, "-X", "faulthandler", "-c", program, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout[-500:]}\n{done.stderr[-4000:]}"
    return done.stdout
