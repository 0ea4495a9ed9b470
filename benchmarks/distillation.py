"""How much of what int4 costs all-MiniLM-L6-v2 does `sonnx-q finetune --teacher` win back?

python -m benchmarks.distillation [--steps N]

It trains on Python's language reference, and is judged on the text of this project's licence.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import sonnx_q
from benchmarks import workloads
from benchmarks.inference import print_row
from benchmarks.inputs import passages
from benchmarks.quality import data_for, first_outputs

BATCH, LENGTH = 2, 128
WAYS = {"Its own weights": "", "Adapters": "--rank 8", "Adapters, merged": "--rank 8 --merge"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    teacher, (_, unseen) = workloads.path_of("minilm_fp32"), data_for("minilm")
    wanted = first_outputs(teacher, unseen)

    def squared_error(path: Path) -> float:
        return float(np.square(first_outputs(path, unseen) - wanted).sum() / np.square(wanted).sum())

    with tempfile.TemporaryDirectory() as folder:
        small, tuned, data = (Path(folder, name) for name in ("int4.onnx", "tuned.onnx", "text.npz"))
        sonnx_q.save(sonnx_q.quantize(teacher, "int4"), small)
        ids = passages(workloads.MINILM, " ".join(topics.values()), 640, LENGTH)[:, 0]
        np.savez(data, allow_pickle=False, **workloads.encoder_feed(ids))
        before = squared_error(small)
        print_row(["Trained", "Relative squared error", "Won back", "MB"], True)
        print_row(["Nothing", f"{before:.4f}", "", f"{small.stat().st_size / 1e6:.1f}"])
        for name, flags in WAYS.items():
            command = f"finetune --batch-size {BATCH} --steps {steps} {flags}".split()
            files = [str(x) for x in (small, data, "--teacher", teacher, "-o", tuned)]
            subprocess.run([sys.executable, "-m", "sonnx_q", *command, *files], check=True, stdout=sys.stderr)
            after = squared_error(tuned)
            print_row(
                [name, f"{after:.4f}", f"{1 - after / before:.0%}", f"{tuned.stat().st_size / 1e6:.1f}"]
            )


if __name__ == "__main__":
    main()
