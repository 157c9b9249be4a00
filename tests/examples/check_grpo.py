"""`make grpo`. It downloads a language model and trains it, so `make test` leaves it out."""

import re


def test_grpo_teaches_a_language_model(embedded, python):
    output = python(embedded, "grpo.py")
    print(output)
    rewards = [float(mean) for mean in re.findall(r"reward (\S+),", output)]
    assert rewards[-1] > rewards[0] + 0.5
