"""Search for a prompt that makes flan-t5-small tell pleased customers from displeased ones.

A prompt is one choice for each of five slots, 2,160 in all. Its reward is the mean probability
that the model gives to the right answer. The sentences, and their labels, were written by a
language model for this example.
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
    "I liked it enough to order a second one.",
    "Three winters later it still keeps me warm.",
    "The kids have had hours of fun with it.",
    "Much quicker than my old kettle.",
    "Worth every penny.",
    "My back feels better after only a week.",
    "I expected junk at this price, but it is solid.",
    "Sturdy, and not a scratch after two moves.",
    "So tasty that we scraped the pan.",
    "It was easy to set up.",
    "I have no complaints at all.",
    "Guests keep admiring it.",
    "A gripping story, and I missed my stop.",
    "One charge comfortably lasted the whole trip.",
    "It worked on the first wash.",
    "The baby sleeps well at last.",
)
DISPLEASED = (
    "I sent it back the next morning.",
    "The handle broke off in my hand.",
    "Only useful as a doorstop.",
    "Much slower than my old kettle.",
    "I am still waiting for my refund.",
    "It looks nothing like the photo.",
    "The coffee comes out cold and weak.",
    "It stopped working after an hour.",
    "So bland that even the dog left it.",
    "Four calls to support, and it still will not start.",
    "Flimsier than the box that it came in.",
    "My whole flat now smells of burnt plastic.",
    "A dull story, and I fell asleep twice.",
    "The battery is dead before lunch.",
    "It ruined my white shirts.",
    "The zip split on the way to the airport.",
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
