"""Builds the extension. Kernels are compiled once for each instruction set, and chosen at run time."""

import os
import platform
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import Extension, setup

AVX2 = "-mavx2 -mfma -mf16c -mbmi2"
TARGETS = {
    "x86_64": {
        "avx2": f"-DSONNX_LANES=8 {AVX2}",
        "avx512": f"-DSONNX_LANES=16 {AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
    },
    "aarch64": {
        "neon": "-DSONNX_LANES=4 -DSONNX_NEON",
        "neon_dot": "-DSONNX_LANES=4 -DSONNX_NEON -march=armv8.2-a+dotprod",
    },
}
# Folders that are compiled once, and those that are compiled for each target.
PORTABLE = ("platform", "runtime", "gemm", "steps")
PER_TARGET = ("kernels", "gemm/microkernels")
# Contraction is off so that a kernel rounds only where its source says so.
FLAGS = "-O3 -g0 -Wall -Wextra -ffp-contract=off -fno-math-errno -pthread"


def files(pattern: str, *folders: str) -> list[str]:
    return sorted(str(path) for folder in folders for path in Path("native", folder).glob(pattern))


def targets(machine: str) -> dict[str, list[str]]:
    known = {"scalar": "-DSONNX_LANES=4"} | TARGETS.get(machine.replace("arm64", "aarch64"), {})
    return {name: [f"-DSONNX_TARGET={name}", *flags.split()] for name, flags in known.items()}


def is_stale(output: Path) -> bool:
    """By the list of sources and headers that the compiler left beside the object."""
    try:
        used = output.with_suffix(".d").read_text().replace("\\\n", " ").split()[1:]
        return output.stat().st_mtime < max(map(os.path.getmtime, used))
    except OSError:
        return True


class BuildEachTarget(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # Portable objects come first, so that the linker keeps their copy of any shared inline function.
        jobs: list[tuple[str, str, list[str]]]
        jobs = [("portable", source, []) for source in files("*.cpp", *PORTABLE, "bindings")]
        for name, flags in targets(platform.machine()).items():
            jobs += [(name, source, flags) for source in files("*.cpp", *PER_TARGET)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda job: self.compile(ext, *job), jobs))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=ext.extra_link_args, target_lang="c++"
        )

    def compile(self, ext: Extension, target: str, source: str, flags: list[str]) -> str:
        folder = os.path.join(self.build_temp, target)
        [output] = self.compiler.object_filenames([source], output_dir=folder)
        if self.force or is_stale(Path(output)):
            arguments = [*ext.extra_compile_args, *flags, "-MMD"]
            self.compiler.compile([source], folder, include_dirs=ext.include_dirs, extra_postargs=arguments)
        return output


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
    setup(ext_modules=[native], cmdclass={"build_ext": BuildEachTarget})
