"""Print what pyproject.toml asks for: the dependencies and those of one extra, or of the `build`.

This lets make install an extra without compiling the extension again.
"""

import sys
import tomllib
from pathlib import Path


def requirements(extra: str) -> list[str]:
    settings = tomllib.loads(Path("pyproject.toml").read_text())
    project = settings["project"]
    if extra == "build":
        return project["dependencies"] + settings["build-system"]["requires"]
    own, found = project["name"] + "[", []
    for line in project["optional-dependencies"][extra]:
        nested = line.removeprefix(own).rstrip("]").split(",") if line.startswith(own) else []
        found += [x for name in nested for x in requirements(name)] or [line]
    return project["dependencies"] + found


if __name__ == "__main__":
    print("\n".join(dict.fromkeys(requirements(sys.argv[1]))))
