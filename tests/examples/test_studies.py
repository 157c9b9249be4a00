"""The examples that search with a study. `check_prompts.py` has the one that needs a model."""

import re

from tests.examples.running import run


def test_feature_selection_finds_a_smaller_set_with_a_higher_reward(embedded, python):
    output = python(embedded, "features.py", "--evaluations", 80)
    (_, whole), (pixels, chosen) = re.findall(r"(\d+) pixels: reward (\S+),", output)
    assert int(pixels) < 32
    assert float(chosen) > float(whole) + 0.12


def test_node_tunes_the_warehouse_and_a_second_run_goes_on(embedded):
    for evaluations in (8, 30):
        output = run(embedded, "node", "warehouse.mjs", "--evaluations", evaluations)
    study = embedded.http.get("/v1/studies/warehouse").json()
    assert (study["evaluations"], study["pending"]) == (30, 0)
    assert f"30 simulations, of which {study['failed']} crashed" in output
    assert f"profit a day: {study['best']['reward']:.1f}" in output
