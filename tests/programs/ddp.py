"""Trains a small DDP model on each kind of loader, under torchrun. Every bad file falls to rank 1."""

import json
import sys
import warnings
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from helpers import keys, movie, picture, write_tar

import mediakit as mk

warnings.filterwarnings("ignore", "skipped ")
dist.init_process_group("gloo")
rank, ranks, count = dist.get_rank(), dist.get_world_size(), 60
bad = [n for n in range(count) if n % ranks == 1 and n % 5 < 3]
images = [b"junk" if n in bad else picture(n, (16, 16 + 16 * (n % 7 < 2))) for n in range(count)]
photos = mk.from_items({"image": image} for image in images)
videos = mk.from_items({"video": b"junk" if n in bad else movie([n] * (1 + n % 4))} for n in range(count))
if rank == 0:
    write_tar(Path("one.tar"), {f"{n}.jpg": image for n, image in enumerate(images)})
dist.barrier()

small = mk.Decode(size=8, clips=slice(None))
cases = {
    "fixed": (photos.map(small), {"batch_size": 4, "workers": 1, "executor": "thread"}),
    "frames": (videos.map(small), {"batch_frames": 8, "workers": 1}),
    "buckets": (photos.map(mk.Bucket(resolution=32, multiple=16), mk.Decode()), {"batch_size": 4, "drop_last": True}),
    "one shard": (mk.from_shards("one.tar", stream=True).map(small), {"batch_size": 4, "shuffle": True}),
    "steps": (photos.map(small), {"batch_size": 4, "steps": 11, "shuffle": True}),
    "keep": (photos.map(small), {"batch_size": 4, "uneven": "keep"}),
}
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
optimizer, results = torch.optim.SGD(model.parameters(), 0.1), {}
for name, (ds, options) in cases.items():
    loader, batches = mk.Loader(ds, normalize="signed", **{"workers": 0} | options), []
    counted = loader.count() if name in ("buckets", "frames") else None
    for batch in loader:
        batches.append(batch)
        if name != "keep":
            optimizer.zero_grad()
            model(batch.get("image", batch.get("video")).mean((-1, -2))).square().mean().backward()
            optimizer.step()
    loader.close()
    assert counted in (None, len(batches)), (name, counted, len(batches))
    report = loader.report(gather=True)
    results[name] = {"keys": keys(batches), "steps": len(batches), "read": report.read, "delivered": report.delivered}
    results[name] |= {"failed": report.failures.key.tolist(), "left": report.left_overs.key.tolist()}

# Half an epoch, for another number of ranks to finish; and the rest of what such a run left.
options = {"batch_size": 2, "shuffle": True, "workers": 0}
loader = mk.Loader(photos, **options)
results["half"] = keys(batch for _, batch in zip(range(4), loader, strict=False))
results["states"] = loader.state_dict(gather=True)
if len(sys.argv) > 1:
    loader, states = mk.Loader(photos, uneven="keep", **options), json.loads(Path(sys.argv[1]).read_text())
    loader.load_state_dict(states, check_contents=False)  # which pictures are bad depends on the number of ranks
    results["rest"], results["whole"] = keys(loader), loader.report(gather=True).delivered

before = psutil.Process().num_fds(), psutil.Process().num_threads()
for _ in range(10):
    list(mk.Loader(photos.take(6), workers=0))
assert (psutil.Process().num_fds(), psutil.Process().num_threads()) <= before
results |= {"bad": bad, "weights": model.module.weight.tolist()}
Path(f"rank{rank}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
