"""Run the example in each public docstring. Some change the whole process, so they get one of their own.

usage: python -m tests.docs.examples
"""

import doctest
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.docs.pages import blocks_of, write_language_model
from tools.public_names import entries


def examples():
    """Each once, under the first of its names."""
    found = {}
    for entry in entries():
        found.setdefault(entry.sections.get("Example"), entry.path)
    return {path: text for text, path in found.items() if text}


def run(examples, scratch):
    names, files = (compile(code, "reference/index.md", "exec") for code in blocks_of("reference/index.md"))
    write_language_model(scratch / "start/lm")
    with chdir(scratch / "start"):
        exec(names, scope := {})
        exec(files, scope)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for path, text in examples.items():
        with chdir(shutil.copytree(scratch / "start", scratch / path)):
            exec(names, scope := {})
            runner.run(doctest.DocTestParser().get_doctest(text, scope, path, None, None))
    return runner.summarize()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        failed, attempted = run(examples(), Path(scratch))
    print(f"{attempted - failed} of {attempted} statements passed")
    sys.exit(bool(failed))
