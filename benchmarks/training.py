"""The Kinetics and ImageNet training pipelines, against torchcodec and torchvision in a DataLoader."""

import random
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import footage
import torch
from engine import links
from peers import SEEK_MODES, SIDE
from PIL import Image
from timing import header, race, row, verdict
from torchcodec.decoders import VideoDecoder
from torchvision.io import decode_image
from torchvision.transforms import v2

import mediakit as mk

CROP = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])
FRAMES, STRIDE = 16, 4


class Files(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, folder: str, read: Callable[[str], torch.Tensor]) -> None:
        self.paths, self.read = sorted(map(str, Path(folder).iterdir())), read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.read(self.paths[index])


def with_torchcodec(mode: str, path: str) -> torch.Tensor:
    decoder = VideoDecoder(path, seek_mode=mode, num_ffmpeg_threads=1)
    first = random.randrange(len(decoder) - (FRAMES - 1) * STRIDE)
    return CROP(decoder.get_frames_in_range(first, first + (FRAMES - 1) * STRIDE + 1, STRIDE).data)


PHOTO_PEERS = {
    "torchvision": lambda path: CROP(decode_image(path)),
    "Pillow": lambda path: v2.functional.pil_to_tensor(CROP(Image.open(path).convert("RGB"))),
}


def epoch(batches: Iterable[Any], count: int) -> None:
    assert sum(len(batch["key"] if isinstance(batch, dict) else batch) for batch in batches) == count


def _row(
    name: str, files: list[Path], count: int, size: int, peers: dict[str, Any], target: float, rounds: int
) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, window = links(files, count, Path(temporary, "files")), mk.clips.window(FRAMES, stride=STRIDE)
        ds = mk.from_folder(folder).map(mk.RandomResizedCrop(SIDE, flip_x=0.5), mk.Decode(clips=window))
        options: dict[str, Any] = {"batch_size": size, "shuffle": True, "num_workers": 2, "persistent_workers": True}
        loaders = {peer: torch.utils.data.DataLoader(Files(folder, read), **options) for peer, read in peers.items()}
        with mk.Loader(ds, batch_size=size, shuffle=True, workers=2) as ours:
            runners = {each: partial(epoch, loader, count) for each, loader in ({"ours": ours} | loaders).items()}
            mine, *others = (1000 * count / ms for ms in race(runners, max(rounds // 2, 1)).values())
    rates = ", ".join(f"{peer} {rate:.0f}" for peer, rate in zip(peers, others, strict=True))
    row(name, f"{mine:.0f}", rates, verdict(mine / max(others), target))


def training(rounds: int) -> None:
    header("pipeline", "mediakit, per s", "peers", "speed-up")
    codec = {mode: partial(with_torchcodec, mode) for mode in SEEK_MODES}
    for size, count in {"456x256": 160, "1280x720": 40}.items():
        files = [footage.video(source, size, 10) for source in footage.SOURCES]
        _row(f"Kinetics, {size}", files, count, 4, codec, 2, rounds)
    # An epoch is long enough for a busy worker to have loaded torch after the first.
    for (width, height), count in {(500, 375): 8000, (1600, 1200): 2000}.items():
        files = [footage.photo(width, height, tiled) for tiled in (False, True)]
        _row(f"ImageNet, {width}x{height}", files, count, 64, PHOTO_PEERS, 1.5, rounds)
