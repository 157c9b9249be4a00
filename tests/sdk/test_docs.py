import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "trained"), [("sdk.md", ["encoder", "decoder"]), ("guide.md", ["layer"])]
)
def test_the_pages_python_runs_and_trains_its_networks(embedded, monkeypatch, page, trained):
    monkeypatch.setenv("GRADMILL_URL", embedded.url)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(block, names)
    assert all(names[network].weight.grad.any() for network in trained)
