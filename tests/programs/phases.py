"""Two phases on two real ranks, each of which loads just its own state."""

import json
from itertools import islice
from pathlib import Path

import torch.distributed as dist
from torch.multiprocessing import start_processes

import mediakit as mk


def train(rank):
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    ds = mk.from_items([{}] * 20)
    old = mk.Loader(mk.mix({"a": ds, "b": ds}, weights=[1, 1]), batch_size=3, shuffle=True, workers=0)
    batches = list(islice(old, 2))
    new = mk.Loader(mk.mix({"a": ds, "b": ds, "c": ds}), batch_size=4, shuffle=True, workers=0)
    new.load_state_dict(old.state_dict(), allow_changes=True)
    keys = [key for batch in [*batches, *new] for key in batch["key"]]
    samples = new.report(gather=True).sets.samples.to_dict()
    Path(f"rank{rank}.json").write_text(json.dumps({"keys": keys, "samples": samples}))
    dist.destroy_process_group()


start_processes(train, nprocs=2, start_method="fork")
