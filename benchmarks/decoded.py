"""Training from a cache of decoded samples, against decoding in each epoch with torchvision and torchcodec."""

import itertools
import os
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import footage
import psutil
import torch
from engine import links
from peers import SIDE
from timing import header, race, row
from training import CROP as THEIR_CROP
from training import FRAMES, PHOTO_PEERS, STRIDE, VIDEO_PEERS, epoch, peer_loader, with_litdata

import mediakit as mk

CROP = mk.RandomResizedCrop(SIDE, flip_x=0.5)


def _distinct(sample: dict[str, Any]) -> dict[str, Any]:
    """The files are links to a few, whose equal pixels a cache would store only once."""
    pixels = sample["video"].frames if "video" in sample else sample["image"]
    name = sample["key"].encode()
    pixels.view(-1)[: len(name)] = torch.tensor(list(name), dtype=torch.uint8)
    return sample


def _row(name: str, files: list[Path], count: int, size: int, peers: dict[str, Any], rounds: int) -> None:
    with tempfile.TemporaryDirectory(dir=footage.DATA) as temporary:
        folder = links(files, count, Path(temporary, "files"))
        decode = mk.Decode(clips=slice(None, None, STRIDE), size=256, fit="shorter")
        kept = mk.cache(mk.from_folder(folder).map(decode, _distinct), Path(temporary, "cache"), progress=False)
        ds = kept.map(mk.Decode(clips=mk.clips.window(FRAMES)), CROP) if "video" in kept[0] else kept.map(CROP)
        ratios, theirs = [], [make(folder) for make in peers.values()]
        for workers, clock in ((0, process_time), (2, perf_counter)):
            loaders = [peer_loader(peer, size, workers) for peer in theirs]
            with mk.Loader(ds, batch_size=size, shuffle=True, workers=workers) as ours:
                runners = {str(n): partial(epoch, loader, count) for n, loader in enumerate([ours, *loaders])}
                mine, *others = race(runners, max(rounds // 2, 1), clock).values()
            ratios.append(f"{min(others) / mine:.1f}× ({1000 * count / mine:,.0f} a second)")
    row(name, *ratios)


def _rate(kept: mk.Dataset, workers: int, batches: int) -> float:
    with mk.Loader(kept, batch_size=64, shuffle=True, seed=workers, workers=workers) as loader:
        next(going := iter(loader))
        began, count = perf_counter(), sum(len(batch["key"]) for batch in itertools.islice(going, batches))
        return count / (perf_counter() - began)


def _frame(sample: dict[str, Any]) -> dict[str, Any]:
    return _distinct(sample | {"image": torch.ones(3, 256, 341, dtype=torch.uint8)})


def decoded(rounds: int) -> None:
    header("kept at 256, then cropped", "one process, CPU time", "two workers, wall time")
    photos = [footage.photo(500, 375, tiled) for tiled in (False, True)]
    _row("ImageNet, 500x375", photos, 2000, 64, {"torchvision": PHOTO_PEERS["torchvision"]}, rounds)
    raw = partial(with_litdata, stored=lambda path: mk.read_image(path, size=256, fit="shorter"), read=THEIR_CROP)
    _row("the same, against the same pixels in litdata", photos, 2000, 64, {"litdata": raw}, rounds)
    videos = [footage.video(source, "456x256", 10) for source in footage.SOURCES]
    _row("Kinetics, 456x256", videos, 64, 4, VIDEO_PEERS, rounds)

    with tempfile.TemporaryDirectory(dir=footage.DATA) as temporary:
        ds = mk.from_folder(links(photos, 4000, Path(temporary, "files"))).map(mk.Decode(size=SIDE), _distinct)
        kept = mk.cache(ds, Path(temporary, "cache"), progress=False)
        header("kept at 224x224, with no steps", "frames a second")
        row("workers=0", f"{max(_rate(kept, 0, 60) for _ in range(rounds)):,.0f}")


def beyond_memory(rounds: int) -> None:
    """It writes a fifth more than the machine has memory."""
    count = int(1.2 * psutil.virtual_memory().total / (3 * 256 * 341))
    with tempfile.TemporaryDirectory(dir=footage.DATA) as temporary:
        began = perf_counter()
        kept = mk.cache(mk.from_items([{}] * count).map(_frame), temporary, workers=0, progress=False)
        filled = perf_counter() - began
        header(f"{count:,} photos kept at 256x341", "photos a second")
        row("filling, with nothing to decode", f"{count / filled:,.0f}")
        for workers in (0, 2):
            for path in Path(temporary).rglob("*.raw"):  # as in a set that is many times larger still
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            row(f"from the disk, cropped, workers={workers}", f"{_rate(kept.map(CROP), workers, 150):,.0f}")
