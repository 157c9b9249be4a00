"""Measure the parts that are asked for, store them, and report on all that are stored."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.error import accuracy, plots, report, rivals, training
from benchmarks.error.sizes import FULL, QUICK

PARTS = {
    "rivals": rivals.measure,
    "cells": accuracy.measure_cells,
    "noise": accuracy.measure_noise,
    "others": accuracy.measure_others,
    "additive": accuracy.measure_additive,
    "time": accuracy.measure_time,
    "training": training.measure,
    "control": training.measure_control,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.error", description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--quick", action="store_true", help="too few trials to quote")
    parser.add_argument("--out", type=Path, default=Path("build/bench-error"))
    arguments = parser.parse_args()
    size, folder = (QUICK, arguments.out / "quick") if arguments.quick else (FULL, arguments.out)
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name in arguments.parts:
        (folder / f"{name}.json").write_text(json.dumps(PARTS[name](size)))
    stored = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    print(report.render(stored))
    if "training" in stored:
        plots.draw_training(stored["training"], folder / "auto-training.png")


if __name__ == "__main__":
    main()
