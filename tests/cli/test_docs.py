"""The comparison on the command's page prints what the page shows."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/cli.md").read_text()
FIGURE = re.compile(r"(?<= )(?:0|\d\.\d\de[-+]\d+)(?= )")


def test_the_table_is_what_the_command_prints(gradmill, saved, embedded, monkeypatch):
    request, command, shown = re.search(
        r"```json\n(.*?)```\n```console\n\$ gradmill (.*?)\n(.*?)```", PAGE, re.DOTALL
    ).groups()
    monkeypatch.chdir(saved(request.encode(), "bits.json").parent)
    done = gradmill(*command.split(), url=embedded.url)
    assert done.returncode == 0, done.stderr
    (words, figures), (shown_words, shown_figures) = parse(done.stdout), parse(shown)
    assert words == shown_words
    # An exact estimator's error is rounding, which differs between machines.
    assert figures == pytest.approx(shown_figures, rel=0.01, abs=1e-12)


def parse(output):
    """The words, and apart from them the errors. The column of seconds is left out."""
    output = re.sub(r"\d\.\d{4}$", "", output, flags=re.MULTILINE)
    return FIGURE.sub("", output).split(), [float(figure) for figure in FIGURE.findall(output)]
