"""Runs each trainer example of the docs as it is written, and notes the keys of the batches that it is given."""

import json
import os
import re
from pathlib import Path

import mediakit as mk
from mediakit.batching.device import Transfer

page = json.loads((Path(__file__).parents[2] / "nbs/guides/long_runs.ipynb").read_text())
text = "".join("".join(cell["source"]) for cell in page["cells"])
receive, seen = Transfer.receive, {}


def note(batch):
    values = batch["x"] if "x" in batch else batch["input_ids"][:, 0]
    seen[title].append([int(value) for value in values.flatten()])
    return batch


Transfer.receive = lambda self, sent: note(receive(self, sent))
for title, code in re.findall(r"### (.*?)\n.*?```python\n(.*?)```", text, re.DOTALL):
    seen[title] = []
    exec(code.replace("        pass\n", "        note(batch)\n"), names := {"note": note, "__name__": "example"})
    if "scheduler" in names:  # its cosine reaches 0 just as the second epoch ends
        assert names["scheduler"].scheduler.last_epoch == names["two_epochs"] == 16
    assert mk.Loader(mk.from_items([{}]))._setup.share.world_size == 2
Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
