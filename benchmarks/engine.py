"""What the engine itself costs: scaling, overhead, start-up and memory."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import footage
import numpy as np
import psutil
import torch
from memory import peak_megabytes
from timing import header, race, row
from torchvision.transforms import v2

import mediakit as mk

DECODE = mk.Decode(clips=mk.clips.uniform(8), size=224)


def links(files: list[Path], count: int, folder: Path) -> str:
    folder.mkdir()
    for number in range(count):
        os.symlink(file := files[number % len(files)].resolve(), folder / f"{number}{file.suffix}")
    return str(folder)


def drain(batches: Any) -> None:
    for _ in batches:
        pass


def scaling(folders: dict[str, str], rounds: int) -> None:
    header("samples", "1 worker, per s", "2 workers", "speed-up", "caller's CPU, ms each", "workers that it could feed")
    for name, folder in folders.items():
        ds = mk.from_folder(folder).map(DECODE)
        with mk.Loader(ds, batch_size=8, workers=1) as one, mk.Loader(ds, batch_size=8, workers=2) as two:
            ms = race({"1": partial(drain, one), "2": partial(drain, two)}, rounds // 2)
            began = time.process_time()
            drain(two)
            own, work = time.process_time() - began, two.report().timings["Decode"]
        rates = (f"{1000 * len(ds) / value:,.1f}" for value in ms.values())
        row(name, *rates, f"{ms['1'] / ms['2']:.2f}×", f"{1000 * own / len(ds):.2f}", f"{work / own:,.0f}")


def overhead(rounds: int) -> None:
    header("samples of one number, 64 a batch", "mediakit, µs each", "torch's DataLoader")
    items = [{"key": str(n), "n": n} for n in range(30_000)]
    for workers in (0, 2):
        theirs = torch.utils.data.DataLoader(items, 64, num_workers=workers, persistent_workers=workers > 0)  # type: ignore[arg-type]
        with mk.Loader(mk.from_items(items).map(dict.copy), batch_size=64, workers=workers) as ours:
            ms = race({"ours": partial(drain, ours), "theirs": partial(drain, theirs)}, rounds // 2)
        row(f"{workers} workers", *(f"{1000 * value / len(items):.0f}" for value in ms.values()))


def main_process(folder: str, rounds: int) -> None:
    header("photos, two workers", "CPU of the main process, ms a photo")
    ds = mk.from_folder(folder).map(DECODE)
    for size in (8, 64, 256):
        with mk.Loader(ds, batch_size=size, shuffle=True, workers=2) as loader:
            ms = race({"epoch": partial(drain, loader)}, rounds // 2, time.process_time)
        row(f"{size} a batch", f"{ms['epoch'] / len(ds):.3f}")


class MappedFrames(mk.Step):
    """Gives each sample a picture that is a view of a memory map."""

    global_rng = False

    def __init__(self, path: str, side: int, channels_last: bool) -> None:
        shape = (side, side, 3) if channels_last else (3, side, side)
        frames = np.asarray(np.memmap(path, np.uint8, "c", shape=(1024, *shape)))
        self._frames = frames.transpose(0, 3, 1, 2) if channels_last else frames

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        return {"image": torch.from_numpy(self._frames[sample["n"] % 1024]), "label": sample["n"] % 10}


def mapped_frames(path: str, rounds: int) -> None:
    np.random.default_rng(0).integers(256, size=(1024, 256, 256, 3), dtype=np.uint8).tofile(path)
    numbers = mk.from_items({"n": n} for n in range(4096))
    vary = mk.Augment([v2.RandomCrop(224), v2.RandomHorizontalFlip()])
    sets = {
        "channels first": numbers.map(MappedFrames(path, 224, False)),
        "channels last": numbers.map(MappedFrames(path, 224, True)),
        "cropped from 256 and flipped": numbers.take(1024).map(MappedFrames(path, 256, False), vary),
    }
    header("224×224 frames from a memory map, 64 a batch, no workers", "frames a CPU second")
    for name, ds in sets.items():
        loader = mk.Loader(ds, batch_size=64, shuffle=True, workers=0)
        ms = race({"epoch": partial(drain, loader)}, rounds // 2, time.process_time)
        row(name, f"{1000 * len(ds) / ms['epoch']:,.0f}")


def start_up(folders: dict[str, str], table: str, rounds: int) -> None:
    def first_batch(folder: str) -> None:
        with mk.Loader(mk.from_folder(folder).map(DECODE), batch_size=8, workers=2) as loader:
            next(iter(loader))

    def python(code: str) -> None:
        subprocess.run([sys.executable, "-c", code], check=True)

    runners = {"`import mediakit`, with Python's own start": partial(python, "import mediakit")}
    runners["`mk.Loader` imported, and so torch"] = partial(python, "from mediakit import Loader")
    runners |= {f"first batch of 8 {name}, two new workers": partial(first_batch, f) for name, f in folders.items()}
    runners["`mk.explore` of a CSV file of 100,000 photos, opening included"] = lambda: mk.explore(
        mk.from_table(table).map(DECODE)
    )
    header("start-up", "seconds")
    for name, ms in race(runners, rounds // 2).items():  # type: ignore[arg-type]
        row(name, f"{ms / 1000:.2f}")


def small_workers(folder: str, table: str) -> None:
    header("one worker, photos", "MB after 300", "photos/s without torch", "with it")
    for name, ds in {"a folder": mk.from_folder(folder), "a table": mk.from_table(table)}.items():
        sizes, rates = [], []
        for timeout in (300, 30):  # a worker with a short time-out loads torch as it starts
            others = set(psutil.Process().children())
            with mk.Loader(ds.take(300).map(DECODE), batch_size=8, workers=1, timeout=timeout) as loader:
                drain(loader)
                sizes += [worker.memory_info().rss / 1e6 for worker in set(psutil.Process().children()) - others]
                rates.append(300_000 / race({"epoch": partial(drain, loader)}, 1)["epoch"])
        row(name, f"{sizes[0]:.0f}, or {sizes[1]:.0f} with torch", *(f"{rate:.0f}" for rate in rates))


def growth(few: str, many: str) -> None:
    header("memory, caller and two workers", "MB")
    code = "for batch in mk.Loader(mk.from_folder({!r}).map(mk.Decode(size=224)), batch_size=8, workers=2): pass"
    for folder in (few, many):
        row(f"peak, {len(os.listdir(folder)):,} photos", peak_megabytes(code.format(folder)))
    with mk.Loader(mk.from_folder(few).take(400).map(DECODE), batch_size=8, shuffle=True, workers=2) as loader:
        sizes = []
        for _ in range(20):
            drain(loader)
            sizes.append(sum(p.memory_full_info().uss for p in [psutil.Process(), *psutil.Process().children()]))
    row("change from epoch 2 to epoch 20", f"{(sizes[-1] - sizes[1]) / 1e6:+.0f}")


def writing(folder: str, rounds: int) -> None:
    def write(**options: Any) -> None:
        with tempfile.TemporaryDirectory() as out:
            mk.write_shards(mk.from_folder(folder), out, workers=1, progress=False, **options)

    frames = partial(write, frames=mk.clips.at_fps(1), size=224)
    header("`write_shards`, one worker", "20 s videos at 336p, per s", "core-hours for ten million")
    for name, ms in race({"original bytes": write, "JPEG frames at 1 fps": frames}, rounds // 2).items():
        row(name, f"{(rate := 1000 * len(os.listdir(folder)) / ms):.1f}", f"{1e7 / rate / 3600:,.0f}")


def engine(rounds: int) -> None:
    videos, photo = (
        [footage.video(source, "596x336", 20) for source in footage.SOURCES],
        footage.photo(1024, 768, False),
    )
    with tempfile.TemporaryDirectory() as root:
        folders = {
            "videos": links(videos, 32, Path(root, "videos")),
            "photos": links([photo], 1200, Path(root, "photos")),
        }
        Path(root, "a.jpg").write_bytes(photo.read_bytes())
        Path(table := f"{root}/a.csv").write_text("url,caption\n" + "a.jpg,a motorcycle\n" * 100_000)
        scaling(folders, rounds)
        overhead(rounds)
        main_process(folders["photos"], rounds)
        mapped_frames(f"{root}/frames", rounds)
        start_up(folders, table, rounds)
        small_workers(folders["photos"], table)
        growth(folders["photos"], links([photo], 12_000, Path(root, "many")))
        writing(folders["videos"], rounds)
