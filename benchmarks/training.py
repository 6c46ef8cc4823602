"""The Kinetics and ImageNet training pipelines, against torchcodec, torchvision, datasets and litdata."""

import random
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import footage
import litdata
import torch
from engine import links
from peers import SEEK_MODES, SIDE
from PIL import Image
from timing import as_ratio, header, race, row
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


def _cropped_rows(rows: dict[str, list[bytes]]) -> dict[str, list[torch.Tensor]]:
    return {"image": list(map(from_jpeg, rows["image"]))}


def from_jpeg(data: bytes) -> torch.Tensor:
    return CROP(decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8)))


def with_datasets(folder: str) -> Any:
    """The JPEGs in a memory-mapped Arrow file. torchvision decodes them faster than the library's own feature."""
    datasets.disable_progress_bars()
    rows = {"image": [path.read_bytes() for path in sorted(Path(folder).iterdir())]}
    datasets.Dataset.from_dict(rows).save_to_disk(f"{folder}.arrow")
    return datasets.load_from_disk(f"{folder}.arrow").with_transform(_cropped_rows)


def with_litdata(folder: str, stored: Callable[[Path], Any] = Path.read_bytes, read: Any = from_jpeg) -> Any:
    chunks = litdata.streaming.Cache(f"{folder}.litdata", chunk_bytes="64MB")
    for number, path in enumerate(sorted(Path(folder).iterdir())):
        chunks[number] = stored(path)
    chunks.done()
    chunks.merge()
    return litdata.StreamingDataset(f"{folder}.litdata", shuffle=True, transform=read)


def peer_loader(ds: Any, batch_size: int, workers: int) -> Iterable[Any]:
    options: dict[str, Any] = {"batch_size": batch_size, "num_workers": workers}
    if isinstance(ds, litdata.StreamingDataset):
        return litdata.StreamingDataLoader(ds, **options)
    return torch.utils.data.DataLoader(ds, shuffle=True, persistent_workers=bool(workers), **options)


def with_torchcodec(mode: str, path: str) -> torch.Tensor:
    decoder = VideoDecoder(path, seek_mode=mode, num_ffmpeg_threads=1)
    first = random.randrange(len(decoder) - (FRAMES - 1) * STRIDE)
    return CROP(decoder.get_frames_in_range(first, first + (FRAMES - 1) * STRIDE + 1, STRIDE).data)


VIDEO_PEERS = {mode: partial(Files, read=partial(with_torchcodec, mode)) for mode in SEEK_MODES}
PHOTO_PEERS = {
    "torchvision": partial(Files, read=lambda path: CROP(decode_image(path))),
    "Pillow": partial(Files, read=lambda path: v2.functional.pil_to_tensor(CROP(Image.open(path).convert("RGB")))),
    "datasets": with_datasets,
    "litdata": with_litdata,
}


def epoch(batches: Iterable[Any], count: int) -> None:
    assert sum(len(next(iter(batch.values())) if isinstance(batch, dict) else batch) for batch in batches) == count


def _row(name: str, files: list[Path], count: int, size: int, peers: dict[str, Any], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, window = links(files, count, Path(temporary, "files")), mk.clips.window(FRAMES, stride=STRIDE)
        ds = mk.from_folder(folder).map(mk.RandomResizedCrop(SIDE, flip_x=0.5), mk.Decode(clips=window))
        loaders = {peer: peer_loader(make(folder), size, 2) for peer, make in peers.items()}
        with mk.Loader(ds, batch_size=size, shuffle=True, workers=2) as ours:
            runners = {each: partial(epoch, loader, count) for each, loader in ({"ours": ours} | loaders).items()}
            mine, *others = (1000 * count / ms for ms in race(runners, max(rounds // 2, 1)).values())
    rates = ", ".join(f"{peer} {rate:.0f}" for peer, rate in zip(peers, others, strict=True))
    row(name, f"{mine:.0f}", rates, as_ratio(mine / max(others)))


def training(rounds: int) -> None:
    header("pipeline", "mediakit, per s", "peers", "speed-up")
    for size, count in {"456x256": 96, "1280x720": 24}.items():
        files = [footage.video(source, size, 10) for source in footage.SOURCES]
        _row(f"Kinetics, {size}", files, count, 4, VIDEO_PEERS, rounds)
    # An epoch is long enough for a busy worker to have loaded torch after the first.
    for (width, height), count in {(500, 375): 6400, (1600, 1200): 640}.items():
        files = [footage.photo(width, height, tiled) for tiled in (False, True)]
        _row(f"ImageNet, {width}x{height}", files, count, 64, PHOTO_PEERS, rounds)
