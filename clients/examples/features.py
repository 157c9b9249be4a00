"""Choose which pixels a nearest-neighbour classifier of digits should look at.

Each of the 64 pixels is a bit. The reward is the accuracy on validation images, less a price for
each pixel. Stop it with Ctrl-C, and run it again with the same name to go on.
"""

import argparse

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from gradmill import Client

IMAGES, LABELS = load_digits(return_X_y=True)
TRAINING, VALIDATION, TEST = np.split(np.random.default_rng(0).permutation(len(IMAGES)), [300, 900])
PRICE = 0.005


def accuracy(gates: NDArray[np.integer], images: NDArray[np.integer]) -> float:
    chosen = IMAGES * gates
    model = KNeighborsClassifier(1).fit(chosen[TRAINING], LABELS[TRAINING])
    return float(model.score(chosen[images], LABELS[images]))


def reward(gates: NDArray[np.integer]) -> float:
    return accuracy(gates, VALIDATION) - PRICE * int(gates.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="digit pixels")
    parser.add_argument("--evaluations", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with Client() as client:
        study = client.study(arguments.name, sizes=[2] * 64, deterministic=True)
        best = study.maximize(reward, arguments.evaluations, seed=arguments.seed)
    gates = np.array(best.sample)
    for line in gates.reshape(8, 8):
        print(*(".#"[gate] for gate in line))
    # The search has seen the validation images, so only the others give a fair figure.
    for kept in (np.ones(64, int), gates):
        print(f"{kept.sum()} pixels: reward {reward(kept):.3f},", end=" ")
        print(f"accuracy on unseen images {accuracy(kept, TEST):.3f}")


if __name__ == "__main__":
    main()
