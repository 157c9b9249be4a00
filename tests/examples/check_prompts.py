"""The prompt search, which downloads a model. `make prompts` runs this; `make test` does not."""

import re


def test_a_searched_prompt_beats_the_plain_one(embedded, python):
    print(output := python(embedded, "prompts.py"))
    plain, best = map(float, re.findall(r"reward (\S+),", output))
    assert best > plain
