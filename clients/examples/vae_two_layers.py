"""The VAE of vae.py with a second layer of latents that depends on the first.

The variables of one request are independent, so dependent layers take one call each, nested:
every row of the first layer is a problem of the second, whose `value` is that row's reward.
"""

import argparse
import math
import time

import torch
from torch import Tensor, nn
from vae import BATCH, LATENTS, PIXELS, digits, entropy, log_probability, network

import gradmill.torch
from gradmill import Client
from gradmill.fields import RewardFunction

TOP_LATENTS = 20


def expectation(
    client: Client, logits: Tensor, reward: RewardFunction, run: str | None = None
) -> Tensor:
    # The first layer's reward is itself an estimate, so it must not be called `deterministic`.
    return gradmill.torch.estimate(
        client,
        logits,
        reward,
        distribution="bernoulli",
        batched=True,
        estimator="disarm",
        samples=2,
        diagnostics="summary",
        run=run,
    ).value


class TwoLayerVae(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = network(PIXELS, LATENTS), network(LATENTS, PIXELS)
        self.up, self.down = nn.Linear(LATENTS, TOP_LATENTS), nn.Linear(TOP_LATENTS, LATENTS)

    def elbo(self, client: Client, images: Tensor, run: str | None = None) -> Tensor:
        def reward(first: Tensor, problems: Tensor) -> Tensor:
            top_logits = self.up(first)
            prior = expectation(
                client, top_logits, lambda top, rows: log_probability(first[rows], self.down(top))
            )
            fit = log_probability(images[problems], self.decoder(first))
            return fit + prior + entropy(top_logits) - TOP_LATENTS * math.log(2)

        logits = self.encoder(images)
        # Only the outer call joins the run, since its reward holds the inner one's.
        return expectation(client, logits, reward, run) + entropy(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    training, held_out = digits()
    model = TwoLayerVae()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    run = f"two-layer VAE, {time.ctime()}"
    with Client() as client:
        first = model.elbo(client, held_out).mean().item()
        for _ in range(arguments.steps):
            images = training[torch.randint(len(training), (BATCH,))]
            optimizer.zero_grad()
            (-model.elbo(client, images, run).mean()).backward()
            optimizer.step()
        last = model.elbo(client, held_out).mean().item()
    print(f"two layers: held-out ELBO from {first:.2f} to {last:.2f}")


if __name__ == "__main__":
    main()
