"""Checks of the C++ that need setup.py's flags for each instruction set.

python -m tools.native tidy       clang-tidy
python -m tools.native arm        the NEON kernels against the scalar ones, under qemu
python -m tools.native vnni       the AVX-VNNI kernels likewise, on a CPU that has AVX-512 VNNI instead
python -m tools.native apple      a cross-compilation for Apple silicon, by Clang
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

from setup import AVX2, FLAGS, TARGETS, WITH_A_BASE, Job, jobs, x86

COMPILER = os.environ.get("CXX", "g++")
COMMON = ["-std=c++17", "-Inative", *FLAGS.split(), "-Werror"]
PYTHON = [f"-isystem{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]


def run_all(commands: Iterable[list[str]]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if any(list(pool.map(subprocess.call, commands))):
            sys.exit(1)


def tidy() -> None:
    everything = jobs(platform.machine(), "bindings", "tests")
    # Each source once, for the fastest target that has it; and those that differ most, for all targets.
    checked = list({job.source: job for job in everything}.values())
    checked += [job for job in everything if job.source in WITH_A_BASE and job not in checked]
    program = str(Path(sys.executable).with_name("clang-tidy"))
    run_all([program, "--quiet", source, "--", *COMMON, *PYTHON, *flags] for _, source, flags in checked)


def object_of(folder: Path, job: Job) -> str:
    return str(folder / f"{job.target}-{'-'.join(Path(job.source).parts)}.o")


def build_test(name: str, compiler: str, machine: str, options: list[str]) -> str:
    folder = Path("build", name)
    folder.mkdir(parents=True, exist_ok=True)
    objects, commands = [], []
    for job in jobs(machine, "tests"):
        objects.append(object_of(folder, job))
        level = ["-O1"] if job.target == "portable" else []
        commands.append(
            [compiler, *COMMON, *job.flags, *level, *options, "-c", job.source, "-o", objects[-1]]
        )
    run_all(commands)
    run_all([[compiler, *options, "-pthread", *objects, "-o", str(folder / "targets")]])
    return str(folder / "targets")


def arm() -> None:
    run_all(
        [["qemu-aarch64", "-cpu", "max", build_test("arm", "aarch64-linux-gnu-g++", "aarch64", ["-static"])]]
    )


def apple() -> None:
    """Nothing can run the result here. The bindings are only compiled, against this Python's headers."""
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos", *COMMON, *PYTHON, "-O0"]
    folder = Path("build", "apple")
    folder.mkdir(parents=True, exist_ok=True)
    listed = {object_of(folder, job): job for job in jobs("arm64", "bindings", "tests")}
    for output, job in listed.items():  # Zig reads -march as a CPU's name, and all of Apple's have dotprod
        listed[output] = job._replace(flags=[flag for flag in job.flags if not flag.startswith("-march")])
    run_all([*zig, *job.flags, "-c", job.source, "-o", output] for output, job in listed.items())
    linked = [output for output, job in listed.items() if "bindings" not in job.source]
    run_all([[*zig, "-w", *linked, "-o", str(folder / "targets")]])
    if b"hw.optional.arm.FEAT_DotProd" not in (folder / "targets").read_bytes():
        sys.exit("the program does not ask macOS for the dot product")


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
    {check.__name__: check for check in (tidy, arm, apple, vnni, memory, threads)}[sys.argv[1]]()
