"""A VAE with binary latents on scikit-learn's digits, trained by three estimators in turn.

Each image is one problem of a batch. The reward is the decoder's log-likelihood, so one
backward pass trains the encoder through the service's gradient and the decoder through the rows.
"""

import argparse
import math

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributions import Bernoulli

import gradmill.torch
from gradmill import Client

ESTIMATORS = ("reinforce", "disarm", "gumbel_softmax")
PIXELS, LATENTS, BATCH, SAMPLES = 64, 16, 64, 2


def digits() -> tuple[Tensor, Tensor]:
    """Black and white images of 8 x 8 pixels, for training and held out."""
    images = (torch.tensor(load_digits().data) >= 8).float()
    held_out = torch.arange(len(images)) % 6 == 0
    return images[~held_out], images[held_out]


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def log_probability(bits: Tensor, logits: Tensor) -> Tensor:
    return -nn.functional.binary_cross_entropy_with_logits(logits, bits, reduction="none").sum(-1)


def entropy(logits: Tensor) -> Tensor:
    each: Tensor = Bernoulli(logits=logits).entropy()
    return each.sum(-1)


class Vae(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = network(PIXELS, LATENTS), network(LATENTS, PIXELS)

    def elbo(self, client: Client, images: Tensor, estimator: str) -> Tensor:
        logits = self.encoder(images)
        fit = gradmill.torch.estimate(
            client,
            logits,
            lambda latents, problems: log_probability(images[problems], self.decoder(latents)),
            distribution="bernoulli",
            batched=True,
            differentiable=True,
            estimator=estimator,
            samples=SAMPLES,
            seed=int(torch.randint(2**53, ())),
            diagnostics="summary",
        )
        # The divergence from a uniform prior has a closed form, so autograd takes it exactly.
        return fit.value + entropy(logits) - LATENTS * math.log(2)


def train(client: Client, estimator: str, steps: int, seed: int) -> dict[int, float]:
    """The held-out ELBO along the way."""
    torch.manual_seed(seed)
    training, held_out = digits()
    model = Vae()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    curve = {}
    for step in range(steps + 1):
        if step % max(steps // 30, 1) == 0 or step == steps:
            # Every model is judged on plain binary draws, whatever it was trained on.
            with torch.no_grad():
                curve[step] = model.elbo(client, held_out, "rloo").mean().item()
        images = training[torch.randint(len(training), (BATCH,))]
        optimizer.zero_grad()
        (-model.elbo(client, images, estimator).mean()).backward()
        optimizer.step()
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="vae.png")
    arguments = parser.parse_args()
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    with Client() as client:
        for estimator in ESTIMATORS:
            curve = train(client, estimator, arguments.steps, arguments.seed)
            first, *later = curve.values()
            print(f"{estimator}: held-out ELBO from {first:.2f} to {later[-1]:.2f}")
            axes.plot(list(curve)[1:], later, label=estimator)
    axes.set_title(f"{LATENTS} binary latents, {SAMPLES} decoder evaluations for each image")
    axes.set(xlabel="training step", ylabel="held-out ELBO, nats (higher is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(arguments.plot, dpi=130)


if __name__ == "__main__":
    main()
