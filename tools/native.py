"""Checks of the C++ that need setup.py's flags for each instruction set.

python -m tools.native tidy    clang-tidy
python -m tools.native arm     the NEON kernels against the scalar ones, under qemu
"""

import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

from setup import FLAGS, files, targets

COMMON = ["-std=c++17", "-Inative", *FLAGS.split(), "-Werror"]


def run_all(commands: Iterable[list[str]]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if any(list(pool.map(subprocess.call, commands))):
            sys.exit(1)


def tidy() -> None:
    includes = [f"-isystem{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]
    jobs = [(source, includes) for source in files("*.cpp", "runtime", "steps", "bindings", "tests")]
    *plainer, best = targets(platform.machine()).values()
    jobs += [(source, best) for source in files("*.cpp", "kernels")]
    # Targets differ only in the vector layer, which this one source takes in.
    jobs += [("native/kernels/elementwise.cpp", flags) for flags in plainer]
    program = str(Path(sys.executable).with_name("clang-tidy"))
    run_all([program, "--quiet", source, "--", *COMMON, *flags] for source, flags in jobs)


def arm() -> None:
    folder, compiler = Path("build", "arm"), "aarch64-linux-gnu-g++"
    folder.mkdir(parents=True, exist_ok=True)
    jobs = [("portable", source, ["-O1"]) for source in files("*.cpp", "runtime", "steps", "tests")]
    for name, flags in targets("aarch64").items():
        jobs += [(name, source, flags) for source in files("*.cpp", "kernels")]
    objects = [str(folder / f"{name}-{'-'.join(Path(source).parts)}.o") for name, source, _ in jobs]
    pairs = zip(jobs, objects, strict=True)
    run_all([compiler, *COMMON, *flags, "-c", source, "-o", output] for (_, source, flags), output in pairs)
    run_all([[compiler, "-static", "-pthread", *objects, "-o", str(folder / "targets")]])
    run_all([["qemu-aarch64", "-cpu", "max", str(folder / "targets")]])


if __name__ == "__main__":
    {"tidy": tidy, "arm": arm}[sys.argv[1]]()
