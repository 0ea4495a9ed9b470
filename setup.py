"""Builds the extension. Kernels are compiled once for each instruction set, and chosen at run time."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import Extension, setup


class Target(NamedTuple):
    name: str
    simd: str
    """Its header in native/simd."""
    lanes: int
    flags: str = ""
    runs: str = "true"
    """In C++, whether this CPU runs it."""
    base: str = ""
    """A target to which it adds only a dot product of bytes, and whose other kernels it shares."""


def x86(name: str, simd: str, lanes: int, features: str, base: str = "") -> Target:
    flags = " ".join(f"-m{feature}" for feature in ["f16c", *features.split()])  # F16C came before AVX2
    runs = " && ".join(
        "has_avx_vnni()" if feature == "avxvnni" else f'__builtin_cpu_supports("{feature}")'
        for feature in features.split()
    )
    return Target(name, simd, lanes, flags, runs, base)


AVX2 = "avx2 fma bmi2"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl"
SCALAR = Target("scalar", "scalar", 4)
# The one list of targets, from the plainest to the fastest.
TARGETS = {
    "x86_64": [
        x86("avx2", "avx2", 8, AVX2),
        x86("avx_vnni", "avx2", 8, f"{AVX2} avxvnni", base="avx2"),
        x86("avx512bw", "avx512", 16, AVX512),
        x86("avx512", "avx512", 16, f"{AVX512} avx512vnni", base="avx512bw"),
    ],
    "aarch64": [
        Target("neon", "neon", 4),
        Target("neon_dot", "neon", 4, "-march=armv8.2-a+dotprod", "has_dotprod()", base="neon"),
    ],
}
# Folders that are compiled once, and those that are compiled for each target.
PORTABLE = ("platform", "runtime", "gemm", "steps")
PER_TARGET = ("kernels", "gemm/microkernels")
WITH_A_BASE = [
    "native/kernels/table.cpp",
    *(f"native/gemm/microkernels/{name}.cpp" for name in ("u8s8", "depthwise_u8s8", "a8", "bf16")),
]
# Contraction is off so that a kernel rounds only where its source says so.
FLAGS = "-O3 -g0 -Wall -Wextra -ffp-contract=off -fno-math-errno -pthread"
NVCC_FLAGS = "-std=c++17 -O3 --fmad=false -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"
CUDA = "sonnx_q._cuda"


def files(pattern: str, *folders: str) -> list[str]:
    return sorted(str(path) for folder in folders for path in Path("native", folder).glob(pattern))


class Job(NamedTuple):
    target: str
    source: str
    flags: list[str]


def jobs(machine: str, *more_folders: str) -> list[Job]:
    """Portable objects come first, so that the linker keeps their copy of any shared inline function."""
    targets = [SCALAR, *TARGETS.get(machine.replace("arm64", "aarch64"), [])]
    listed = "-DSONNX_TARGETS=" + " ".join(f"TARGET({target.name}, {target.runs})" for target in targets)
    found = [Job("portable", source, [listed]) for source in files("*.cpp", *PORTABLE, *more_folders)]
    for name, simd, lanes, flags, _, base in targets:
        macros = [f"-DSONNX_TARGET={name}", f'-DSONNX_SIMD="simd/{simd}.hpp"', f"-DSONNX_LANES={lanes}"]
        macros += [f"-DSONNX_BASE={base}"] if base else []
        sources = WITH_A_BASE if base else files("*.cpp", *PER_TARGET)
        found += [Job(name, source, [*macros, *flags.split()]) for source in sources]
    return found


def is_stale(output: Path) -> bool:
    """By the list of sources and headers that the compiler left beside the object."""
    try:
        used = output.with_suffix(".d").read_text().replace("\\\n", " ").split()[1:]
        return output.stat().st_mtime < max(map(os.path.getmtime, [*used, "setup.py"]))
    except OSError:
        return True


class BuildEachTarget(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if ext.name == CUDA:
            self.build_with_nvcc(ext)
            return
        self.kernel_flags = self.branch_padding() if platform.machine() == "x86_64" else []
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(
                pool.map(lambda job: self.compile(ext, *job), jobs(platform.machine(), "bindings"))
            )
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=ext.extra_link_args, target_lang="c++"
        )

    def build_with_nvcc(self, ext: Extension) -> None:
        """By default, machine code for each generation that nvcc knows, and PTX for later ones."""
        arch = os.environ.get("SONNX_Q_CUDA_ARCH") or "all-major"
        nvcc, library = ["nvcc", f"-arch={arch}"], Path(self.get_ext_fullpath(ext.name))
        includes = [f"-I{folder}" for folder in (*ext.include_dirs, *self.include_dirs)]

        def compiled(source: str) -> str:
            output = Path(self.build_temp, "cuda", arch, Path(source).stem + ".o")
            output.parent.mkdir(parents=True, exist_ok=True)
            if self.force or is_stale(output):
                command = [*nvcc, *NVCC_FLAGS.split(), *includes, "-MMD", "-c", source, "-o", str(output)]
                subprocess.run(command, check=True)
            return str(output)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compiled, ext.sources))
        library.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*nvcc, "-shared", *objects, "-o", str(library)], check=True)

    def branch_padding(self) -> list[str]:
        """On Skylake, a loop whose branch happens to cross a multiple of 32 bytes is up to a fifth slower."""
        is_clang = b"clang" in subprocess.check_output([*self.compiler.compiler_so, "--version"])
        return [("" if is_clang else "-Wa,") + "-mbranches-within-32B-boundaries"]

    def compile(self, ext: Extension, target: str, source: str, flags: list[str]) -> str:
        folder = os.path.join(self.build_temp, target)
        [output] = self.compiler.object_filenames([source], output_dir=folder)
        arguments = [*ext.extra_compile_args, *flags, "-MMD"]
        arguments += [] if target == "portable" else self.kernel_flags
        record, command = (
            Path(output).with_suffix(".command"),
            shlex.join(self.compiler.compiler_so + arguments),
        )
        if self.force or is_stale(Path(output)) or not record.exists() or record.read_text() != command:
            self.compiler.compile([source], folder, include_dirs=ext.include_dirs, extra_postargs=arguments)
            record.write_text(command)
        return output


def cuda_extensions() -> list[Extension]:
    """The kernels of sonnx_q.pack for CUDA devices, if they are asked for."""
    wanted = os.environ.get("SONNX_Q_CUDA") or "0"
    if wanted not in ("0", "1"):
        sys.exit(f"SONNX_Q_CUDA is {wanted!r}; expected 0 or 1")
    if wanted == "0":
        return []
    if not shutil.which("nvcc"):
        sys.exit("SONNX_Q_CUDA=1 needs nvcc on the PATH; install the CUDA toolkit, or unset SONNX_Q_CUDA")
    return [Pybind11Extension(CUDA, files("*.cpp", "cuda") + files("*.cu", "cuda"), include_dirs=["native"])]


if __name__ == "__main__":
    flags = [*FLAGS.split(), *shlex.split(os.environ.get("SONNX_Q_CXXFLAGS", ""))]
    native = Pybind11Extension(
        "sonnx_q._native",
        files("*.cpp", *PORTABLE, "bindings", *PER_TARGET),
        depends=files("**/*.hpp", "."),
        include_dirs=["native"],
        extra_compile_args=flags,
        extra_link_args=flags,
        cxx_std=17,
    )
    setup(ext_modules=[native, *cuda_extensions()], cmdclass={"build_ext": BuildEachTarget})
