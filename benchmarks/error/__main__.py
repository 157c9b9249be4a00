"""Measure the parts that are asked for, store them, and report on all that are stored."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.error import accuracy, against_release, report, scale, training
from benchmarks.error.sizes import FULL, STANDARD, Size

PARTS: dict[str, Callable[[Size], report.Records]] = {
    "cells": accuracy.measure_cells,
    "noise": accuracy.measure_noise,
    "others": accuracy.measure_others,
    "additive": accuracy.measure_additive,
    "state": accuracy.measure_state,
    "training": training.measure,
    "scale": scale.measure,
    "release": lambda size: against_release.measure(),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.error", description=__doc__)
    usual = [name for name in PARTS if name != "release"]
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=usual, help="default: all but release"
    )
    parser.add_argument("--full", action="store_true", help="more instances, trials and budgets")
    parser.add_argument("--out", type=Path, default=Path("build/bench-error"))
    arguments = parser.parse_args()
    size, folder = (
        (FULL, arguments.out / "full") if arguments.full else (STANDARD, arguments.out / "standard")
    )
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name in arguments.parts:
        (folder / f"{name}.json").write_text(json.dumps(PARTS[name](size)))
    print(
        report.render({path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")})
    )


if __name__ == "__main__":
    main()
