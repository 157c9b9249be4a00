"""Search for a prompt that makes flan-t5-small tell pleased customers from displeased ones.

A prompt is one choice for each of five slots, 2,160 in all. Its reward is the mean probability
that the model gives to the right answer. The sentences, and their labels, were written by a
language model for this example. Most avoid words of praise or blame, which makes the task hard.
"""

import argparse
from collections.abc import Sequence

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from gradmill import Client

MODEL = "google/flan-t5-small"
OPENINGS = ("", "Read this review. ", "You work in a shop. ", "Answer the question. ")
FRAMES = ("{}", "Review: {}", 'A customer wrote: "{}"', "Text: {}", '"{}"')
QUESTIONS = (
    "",
    "What is the sentiment?",
    "How was the product?",
    "How does the writer feel?",
    "Would they buy it again?",
    "Is the customer satisfied?",
)
ANSWERS = (
    ("negative", "positive"),
    ("no", "yes"),
    ("bad", "good"),
    ("angry", "happy"),
    ("terrible", "great"),
    ("1 star", "5 stars"),
)
ENDINGS = ("", " Answer:", " Options: {}, {}")
SLOTS = (OPENINGS, FRAMES, QUESTIONS, ANSWERS, ENDINGS)

PLEASED = (
    "I ordered a second one for my sister.",
    "Three winters later it still keeps me dry.",
    "The kids fight over who gets to use it.",
    "I have not touched my old kettle since.",
    "It paid for itself in a month.",
    "My back stopped hurting after a week.",
    "I expected junk at this price and was wrong.",
    "Not a scratch after two house moves.",
    "We scraped the pan to get the last bit.",
    "It was up and running in two minutes.",
    "I cannot think of anything to change.",
    "Guests keep asking where I bought it.",
    "I missed my stop because I kept reading.",
    "One charge lasted the whole trip.",
    "The stain was gone after one wash.",
    "The baby finally sleeps through the night.",
)
DISPLEASED = (
    "It went back in the post the next morning.",
    "The handle came off in my hand.",
    "It makes a lovely doorstop.",
    "I went back to my old kettle within days.",
    "I am still waiting for my refund.",
    "The photo must be of some other product.",
    "Great, if you enjoy cold coffee.",
    "It worked perfectly for almost an hour.",
    "Even the dog walked away from it.",
    "Four calls to support, and it still will not start.",
    "The box was the sturdiest part.",
    "My whole flat now smells of burnt plastic.",
    "I fell asleep twice in the first chapter.",
    "It needs charging before lunch.",
    "My white shirts came out pink.",
    "The zip lasted as far as the airport.",
)
LABELLED = [(text, 1) for text in PLEASED] + [(text, 0) for text in DISPLEASED]
SEARCHED, HELD_OUT = LABELLED[::2], LABELLED[1::2]


def prompt_of(row: Sequence[int], text: str) -> str:
    opening, frame, question, answers, ending = row
    words = f"{OPENINGS[opening]}{FRAMES[frame].format(text)} {QUESTIONS[question]}".strip()
    return words + ENDINGS[ending].format(*ANSWERS[answers])


class Judge:
    def __init__(self) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self._model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)

    @torch.inference_mode()
    def chances(self, row: Sequence[int], examples: list[tuple[str, int]]) -> torch.Tensor:
        """Of each example's right answer, between the first tokens of the two."""
        prompts = [prompt_of(row, text) for text, _ in examples]
        inputs = self._tokenizer(prompts, padding=True, return_tensors="pt")
        start = torch.full((len(prompts), 1), self._model.config.decoder_start_token_id)
        logits: torch.Tensor = self._model(**inputs, decoder_input_ids=start).logits[:, 0]
        tokens = [self._tokenizer(answer).input_ids[0] for answer in ANSWERS[row[3]]]
        return logits[:, tokens].softmax(1)[range(len(prompts)), [label for _, label in examples]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="review prompt")
    parser.add_argument("--evaluations", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    judge = Judge()
    with Client() as client:
        study = client.study(arguments.name, sizes=list(map(len, SLOTS)), deterministic=True)
        best = study.maximize(
            lambda row: judge.chances(row.tolist(), SEARCHED).mean(),
            arguments.evaluations,
            seed=arguments.seed,
        )
    for name, row in (("plain", [0, 0, 1, 0, 0]), ("best", best.sample)):
        searched, held_out = (judge.chances(row, part).mean() for part in (SEARCHED, HELD_OUT))
        print(f"{name}: {prompt_of(row, '...')} -> {' / '.join(ANSWERS[row[3]])}")
        print(f"  reward {searched:.3f}, and {held_out:.3f} on held-out sentences")


if __name__ == "__main__":
    main()
