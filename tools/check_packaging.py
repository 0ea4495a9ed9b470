"""Install the sdist, its wheel and the git repository, each into a clean environment, and use them.

usage: python -m tools.check_packaging

The wheel is built and run with the lowest declared version of each dependency, the others with the newest.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

JOB = Path(__file__).with_name("installed_job.py").resolve()


def run(*command: str | Path, cwd: Path, flags: str = "") -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["SONNX_Q_CXXFLAGS"] = f"{variables.get('SONNX_Q_CXXFLAGS', '')} {flags}"
    if subprocess.call(command, cwd=cwd, env=variables):
        sys.exit(f"failed: {' '.join(map(str, command))}")


def environment(folder: Path, *packages: str | Path, flags: str = "") -> Path:
    """The Python of a new environment that holds `packages`."""
    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", *packages, cwd=folder, flags=flags)
    return python


def lowest(declared: list[str]) -> list[str]:
    if unbounded := [line for line in declared if ">=" not in line]:
        sys.exit(f"pyproject.toml gives no lowest version of {', '.join(unbounded)}")
    return [line.replace(">=", "==") for line in declared]


def snapshot(folder: Path) -> Path:
    """A repository of the tracked files as they are now, so that no build product can hide a missing file."""
    for name in subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0"):
        if os.path.isfile(name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(name, folder / name)
    author = ["-c", "user.name=check", "-c", "user.email=check@example.invalid"]
    for arguments in (
        ["init", "--quiet"],
        ["add", "--all"],
        [*author, "commit", "--quiet", "-m", "Snapshot"],
    ):
        run("git", *arguments, cwd=folder)
    return folder


def check(folder: Path, *packages: str | Path, flags: str = "") -> None:
    print(f"== {folder.name}", flush=True)
    run(environment(folder, *packages, flags=flags), "-I", JOB, cwd=folder)


def main() -> None:
    settings = tomllib.loads(Path("pyproject.toml").read_text())
    oldest = lowest(settings["project"]["dependencies"])
    oldest_tools = lowest(settings["build-system"]["requires"])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        source, dist = snapshot(scratch / "source"), scratch / "dist"
        builder = environment(scratch / "builder", "build", *oldest_tools)
        run(builder, "-m", "build", "--quiet", "--no-isolation", "--outdir", dist, source, cwd=scratch)
        [sdist], [wheel] = dist.glob("*.tar.gz"), dist.glob("*.whl")  # `build` makes the wheel from the sdist
        check(scratch / "wheel", wheel, *oldest)
        # The wheel has shown the optimized build to work, so these two may compile quickly.
        check(scratch / "sdist", sdist, flags="-O1")
        check(scratch / "git", f"git+{source.as_uri()}", flags="-O1")


if __name__ == "__main__":
    main()
