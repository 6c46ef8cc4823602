"""Run by torchrun: each rank writes what it gets of datasets that give the ranks unequal shares."""

import json
from itertools import islice
from pathlib import Path

import torch.distributed as dist
from helpers import keys
from test_fair_draws import uneven

import mediakit as mk

dist.init_process_group("gloo")
found = {}
for name, (ds, options, _) in uneven().items():
    loaders = {"lanes": mk.Loader(ds, lanes=6, workers=0, **options), "plain": mk.Loader(ds, workers=0, **options)}
    found[name] = {which: [batch["key"] for batch in loader] for which, loader in loaders.items()}
ds, options, _ = uneven()["one long film"]
loader = mk.Loader(ds, workers=0, **options)
found["first"], found["states"] = keys(islice(loader, 10)), loader.state_dict(gather=True)
stream = mk.from_items({"n": n} for n in range(40)).repeat().take(40).filter(lambda s: s["n"] % 2 or s["n"] < 8)
try:
    list(mk.Loader(stream, workers=0))
except mk.MediaError as error:
    found["stream"] = str(error)
Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
