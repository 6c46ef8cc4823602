"""The loader, the shard writer and `mediakit prepare` on a local Ray cluster."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pandas as pd
import psutil
import pytest
import ray
from helpers import comparable, keys, picture, reasons, saved

import mediakit as mk
from mediakit.testing.samples import sample_folder
from mediakit.testing.server import serve

warnings.filterwarnings("ignore", "skipped ")
here, scratch = Path.cwd(), tempfile.TemporaryDirectory()  # a short path, for Ray's sockets
cluster = ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, _temp_dir=scratch.name)


def same_batches():
    ds = mk.from_folder(sample_folder() / "videos").map(mk.Decode(clips=mk.clips.window(4, fps=3), size=32))
    options = {"batch_frames": 12, "shuffle": True}
    local = mk.Loader(ds, workers=0, **options)
    with mk.Loader(ds, executor="ray", **options) as loader:
        assert [comparable(loader) for _ in range(2)] == [comparable(local) for _ in range(2)]
        next(iter(loader))
        local.load_state_dict(state := saved(loader))
        loader.load_state_dict(state)
        assert comparable(loader) == comparable(local)


def beside_a_trainer():
    trainer = ray.remote(num_cpus=1)(type("Trainer", (), {"ready": lambda self: True})).remote()
    ray.get(trainer.ready.remote())
    while ray.available_resources().get("CPU") != 1:  # Ray's count follows a moment later
        time.sleep(0.05)
    ds = mk.from_items([{}] * 200).map(lambda sample: {"process": os.getpid()})
    with mk.Loader(ds, batch_size=4, executor="ray") as loader:
        assert len({int(process) for batch in loader for process in batch["process"]}) == 1
    ray.kill(trainer)


def children():
    ds = mk.from_items([{}] * 3).flat_map(lambda sample, rng: ({"draw": rng.random()} for _ in range(300)))
    with mk.Loader(ds, batch_size=64, executor="ray") as loader:
        batches = list(loader)
        assert comparable(batches) == comparable(mk.Loader(ds, batch_size=64, workers=0))
        assert comparable([loader.replay(batches[4].ticket)]) == comparable(batches[4:5])
    mk.write_shards(ds, here / "children", max_count=200, executor="ray", progress=False)
    assert pd.read_parquet(here / "children/manifest.parquet")["key"].tolist() == keys(batches)
    mk.write_shards(ds.exclude(["0", "1@7"]), here / "children", max_count=200, executor="ray", update=True)
    stored = sorted(sample["json"]["key"] for sample in mk.from_shards(here / "children"))
    assert stored == sorted(key for key in keys(batches) if key[0] != "0" and key != "1@7")


def crashes_and_hangs():
    def fragile(sample):
        {"20": lambda: ctypes.string_at(0), "30": lambda: time.sleep(600)}.get(sample["key"], dict)()
        return sample

    for broken, timeout, reason in (("20", None, "crashed"), ("30", 1, "timeout")):
        ds = mk.from_items([{}] * 40).exclude({"20", "30"} - {broken}).map(fragile)
        with mk.Loader(ds, batch_size=7, executor="ray", workers=1, timeout=timeout) as loader:
            assert keys(loader) == [str(n) for n in range(40) if n not in (20, 30)]
        assert reasons(loader.report()) == {broken: reason}


def written(folder):
    captions = [int(sample["caption"]) for sample in mk.from_shards(folder)]
    assert len(pd.read_parquet(folder / "manifest.parquet")) == len(captions)
    assert not (folder / ".mediakit/parts").exists()
    return captions


def writing():
    driver = os.getpid()

    def make(sample):
        n, task = int(sample["key"]), psutil.Process().parent()
        assert driver not in (os.getpid(), task.pid)
        if n == 13 and not (here / "killed").exists():
            (here / "killed").touch()
            os.kill(task.pid, signal.SIGKILL)
            time.sleep(60)
        if n == 25 and not (here / "mended").exists():
            raise KeyError("a bug")
        return {"image": b"junk" if n == 4 else picture(n), "caption": str(n)}

    ds, options = mk.from_items([{}] * 30).map(make), {"max_count": 10, "max_bytes": 20480, "progress": False}
    with pytest.raises(KeyError, match="a bug"):
        mk.write_shards(ds, here / "out", executor="ray", **options)
    (here / "mended").touch()
    report = mk.write_shards(ds, here / "out", executor="ray", **options)
    assert written(here / "out") == [n for n in range(30) if n != 4] and reasons(report) == {"4": "not_media"}
    assert (here / "killed").exists() and max(path.stat().st_size for path in here.glob("out/*.tar")) <= 20480
    with pytest.raises(ValueError, match="executor was 'ray'"):
        mk.write_shards(ds, here / "out", **options)

    stream = mk.from_shards(sorted(here.glob("out/*.tar"))[:2], stream=True)
    mk.write_shards(stream, here / "copy", executor="ray", progress=False)
    assert written(here / "copy") == [int(sample["caption"]) for sample in stream]


def preparing():
    with serve(sample_folder()) as server:
        names = ["images/red_circle.jpg"] * 7 + ["gone.jpg"]
        Path("links.csv").write_text("url,caption\n" + "".join(f"{server.url}/{x},{n}\n" for n, x in enumerate(names)))
        arguments = f"prepare links.csv web --allow-private --max-count 4 --ray {cluster.address_info['address']}"
        subprocess.run([Path(sys.executable).with_name("mediakit"), *arguments.split()], check=True)
        assert sorted(written(here / "web")) == list(range(7)) and len(server.requests) == 8


def measuring():
    ds = mk.from_items({"image": picture(51 * n, format="PNG")} for n in range(6))
    measures = ["brightness", {"process": lambda sample: os.getpid()}]
    facts = mk.measure(ds, here / "facts", measures=measures, executor="ray", progress=False)
    assert facts["brightness"].tolist() == pytest.approx([n / 5 for n in range(6)])
    assert os.getpid() not in set(facts["process"])
    assert mk.measure(ds, here / "facts", measures=measures, workers=0, progress=False).equals(facts)


try:
    for part in (same_batches, beside_a_trainer, children, crashes_and_hangs, writing, preparing, measuring):
        part()
        print(part.__name__, "passed", flush=True)
finally:
    ray.shutdown()
