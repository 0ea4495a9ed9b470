"""Checks of the C++ that need setup.py's flags for each instruction set.

python -m tools.native tidy       clang-tidy
python -m tools.native arm        the NEON kernels against the scalar ones, under qemu
python -m tools.native vnni       the AVX-VNNI kernels likewise, on a CPU that has AVX-512 VNNI instead
python -m tools.native memory     the Python tests of the extension, under ASan and UBSan
python -m tools.native threads    the native test, under TSan
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

from setup import AVX2, FLAGS, TARGETS, WITH_A_BASE, jobs, x86

COMPILER = os.environ.get("CXX", "g++")
COMMON = ["-std=c++17", "-Inative", *FLAGS.split(), "-Werror"]


def run_all(commands: Iterable[list[str]]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if any(list(pool.map(subprocess.call, commands))):
            sys.exit(1)


def tidy() -> None:
    includes = [f"-isystem{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]
    everything = jobs(platform.machine(), "bindings", "tests")
    # Each source once, for the fastest target that has it; and those that differ most, for all targets.
    checked = list({job.source: job for job in everything}.values())
    checked += [job for job in everything if job.source in WITH_A_BASE and job not in checked]
    program = str(Path(sys.executable).with_name("clang-tidy"))
    run_all([program, "--quiet", source, "--", *COMMON, *includes, *flags] for _, source, flags in checked)


def build_test(name: str, compiler: str, machine: str, options: list[str]) -> str:
    folder = Path("build", name)
    folder.mkdir(parents=True, exist_ok=True)
    objects, commands = [], []
    for target, source, flags in jobs(machine, "tests"):
        objects.append(str(folder / f"{target}-{'-'.join(Path(source).parts)}.o"))
        level = ["-O1"] if target == "portable" else []
        commands.append([compiler, *COMMON, *flags, *level, *options, "-c", source, "-o", objects[-1]])
    run_all(commands)
    run_all([[compiler, *options, "-pthread", *objects, "-o", str(folder / "targets")]])
    return str(folder / "targets")


def arm() -> None:
    run_all(
        [["qemu-aarch64", "-cpu", "max", build_test("arm", "aarch64-linux-gnu-g++", "aarch64", ["-static"])]]
    )


def vnni() -> None:
    """The two have the same instruction in different encodings."""
    twin = x86("avx_vnni", "avx2", 8, f"{AVX2} avx512vl avx512vnni", base="avx2")
    TARGETS["x86_64"] = [next(target for target in TARGETS["x86_64"] if target.name == twin.base), twin]
    run_all([[build_test("vnni", COMPILER, "x86_64", [])]])


def threads() -> None:
    program = build_test("threads", COMPILER, platform.machine(), ["-O1", "-g1", "-fsanitize=thread"])
    run_all(
        [["setarch", "--addr-no-randomize", program]]
    )  # it expects fewer random bits than new kernels use


def memory() -> None:
    """The package is copied, so that the ordinary extension stays where it is."""
    folder, checks = (
        Path("build", "memory").resolve(),
        "-fsanitize=address,undefined -fno-sanitize-recover=all",
    )
    build = [
        sys.executable,
        "setup.py",
        "--quiet",
        "build_ext",
        f"--build-temp={folder}/objects",
        f"--build-lib={folder}",
    ]
    subprocess.run(build, env=os.environ | {"SONNX_Q_CXXFLAGS": f"-O1 -g1 {checks}"}, check=True)
    for name in ("sonnx_q", "tests"):
        shutil.copytree(name, folder / name, ignore=shutil.ignore_patterns("*.so"), dirs_exist_ok=True)
    shutil.copy("pyproject.toml", folder)
    libraries = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python itself leaks, and some tests ask for more memory than there is.
    settings = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    tests = [
        "tests/runtime",
        "tests/formats",
        "tests/ops/test_kernels.py",
        "tests/test_pack.py",
        "tests/test_bindings.py",
    ]
    command = [sys.executable, "-m", "pytest", "--quiet", "--capture=sys", *tests]
    sys.exit(subprocess.call(command, cwd=folder, env=os.environ | settings))


if __name__ == "__main__":
    {"tidy": tidy, "arm": arm, "vnni": vnni, "memory": memory, "threads": threads}[sys.argv[1]]()
