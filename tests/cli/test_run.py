import asyncio
import csv
import json

import numpy as np

from gradmill_protocol.runs import Filing
from gradmill_protocol.work.estimates import RunUse
from gradmill_queue import QueueSettings, open_queue
from gradmill_service.access import owner_of_key
from tests.cli.running import message_of


def test_list_show_and_export(gradmill, embedded, client, name, tmp_path):
    fields = {"terms": 2, "samples": 4, "run": name}
    replies = [client.estimate(np.zeros((2, 3)), lambda rows: rows, **fields) for _ in range(3)]
    listed = gradmill("run", url=embedded.url).stdout.splitlines()[1].split()
    assert (listed[:3], listed[-1]) == (["starting", "3", "12"], name)
    assert json.loads(gradmill("run", "--json").stdout)[0]["name"] == name
    assert replies[-1].run.advice in gradmill("run", name).stdout
    assert json.loads(gradmill("run", name, "--json").stdout)["steps"] == 3
    rows = list(csv.DictReader(gradmill("run", name, "--export", "-").stdout.splitlines()))
    assert [float(row["term_1"]) for row in rows] == [each.expected_terms[1] for each in replies]
    assert [row["kl"] for row in rows] == [""] * 3
    gradmill("run", name, "--export", file := tmp_path / "steps.json")
    assert [step["step"] for step in json.loads(file.read_text())["steps"]] == [1, 2, 3]
    assert "no run named" in message_of(gradmill("run", "none such"))
    assert "NAME" in message_of(gradmill("run", "--export", "-"))


def test_a_run_is_handed_over_with_its_older_steps_and_its_state(gradmill, tmp_path):
    async def file():
        async with open_queue(QueueSettings(data_dir=tmp_path)) as queue:
            await queue.runs.join(owner := owner_of_key("old"), use := RunUse("a"), "", shared=True)
            for step in range(100):
                await queue.runs.file(owner, use, Filing(str(step), 1.7e9, {}), "lessons")

    async def read():
        async with open_queue(QueueSettings(data_dir=tmp_path)) as queue:
            found = await queue.runs.open(owner := owner_of_key("new"), "a")
            return found.state, len(found.run.recent), len(await queue.runs.steps(owner, "a"))

    asyncio.run(file())
    done = gradmill("study", "--hand-over", old_api_key="old", api_key="new", data_dir=tmp_path)
    assert done.stdout == "Handed over 1 of 1 runs.\n"
    assert asyncio.run(read()) == (b"lessons", 20, 100)
