import argparse
from functools import partial
from pathlib import Path

import torch

from benchmarks.estimators import errors, learning, prices, timing


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimators")
    parser.add_argument(
        "--only", choices=("timing", "prices", "learning", "errors"), help="run one part"
    )
    parser.add_argument("--plot", type=Path, help="draw the errors into this image file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    parts = {
        "timing": timing.main,
        "prices": prices.main,
        "learning": learning.main,
        "errors": partial(errors.main, arguments.plot),
    }
    for name, part in parts.items():
        if arguments.only in (None, name):
            part()


if __name__ == "__main__":
    main()
