"""Runs each case with lanes under torchrun: a whole epoch, and the rest of the one that an earlier run began."""

import json
import sys
import warnings
from pathlib import Path

import torch.distributed as dist
from test_lanes import LANES, cases, rows

import mediakit as mk

warnings.filterwarnings("ignore", "skipped ")
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
earlier, results = json.loads(Path(sys.argv[2]).read_text()), {}
for name, (ds, options) in cases(Path(sys.argv[1])).items():
    loader = mk.Loader(ds, lanes=LANES, workers=1, executor="thread", **options)
    results[name] = result = {"batches": []}
    for batch in loader:
        result["batches"] += rows([batch])
        dist.barrier()  # as DDP would hang on
        if len(result["batches"]) * ranks == LANES:
            result["states"] = loader.state_dict(gather=True)
    report = loader.report(gather=True)
    result["counts"] = [report.delivered, report.pending, report.read - report.delivered > 0]
    loader.load_state_dict(earlier[name])
    result["rest"] = rows(loader)
    assert loader.report(gather=True).delivered == report.delivered, name
Path(f"rank{rank}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
