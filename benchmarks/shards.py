"""vlm_shards against webdataset in a DataLoader, and its memory as the data grows."""

import io
import json
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import av
import footage
import numpy as np
import torch
import webdataset
from memory import peak_megabytes
from PIL import Image
from timing import as_ratio, header, race, row
from torchvision.io import decode_jpeg
from torchvision.transforms.v2.functional import resize

import mediakit as mk

SIDE, SECONDS, BATCH = 224, 20, 8
MEAN, STD = (255 * torch.tensor(part).view(3, 1, 1) for part in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
TOKENS = {"token_ids": list(range(64)), "loss_mask": [0] * 32 + [1] * 32}


def members(source: str, frames: tuple[int, int] | None) -> dict[str, bytes]:
    path = footage.video(source, "596x336", SECONDS)
    if frames is None:
        return {"mp4": path.read_bytes()}
    found = {}
    with av.open(str(path)) as file:
        for number, frame in enumerate(file.decode(video=0)):
            if number % 25 == 0:
                frame.to_image().resize(frames).save(jpeg := io.BytesIO(), "JPEG", quality=90)
                found[f"{number // 25:03}.jpg"] = jpeg.getvalue()
    return found


def write(folder: Path, frames: tuple[int, int] | None, count: int) -> list[str]:
    """Two shards, so that webdataset has one for each worker."""
    media, paths = [members(source, frames) for source in footage.SOURCES], [f"{folder}/{n}.tar" for n in (0, 1)]
    for path in paths:
        with webdataset.TarWriter(path) as writer:
            for number in range(count // 2):
                writer.write({"__key__": f"{number:06}", "json": TOKENS, **media[number % 2]})
    return paths


def normalized(video: torch.Tensor) -> torch.Tensor:
    return video if video.is_floating_point() else (video - MEAN).div_(STD)


def their_sample(sample: dict[str, Any], way: str, early: bool) -> dict[str, torch.Tensor]:
    jpegs = [data for name, data in sorted(sample.items()) if name.endswith("jpg")]
    if way == "decord":
        import decord  # in the workers only: a fork must not inherit it

        reader = decord.VideoReader(io.BytesIO(sample["mp4"]), width=SIDE, height=SIDE, num_threads=1)
        wanted = np.arange(0, len(reader), reader.get_avg_fps()).round().astype(int)
        video = torch.from_numpy(reader.get_batch(wanted).asnumpy()).permute(0, 3, 1, 2)
    elif way == "Pillow":
        frames = [Image.open(io.BytesIO(data)).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for data in jpegs]
        video = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    else:
        decoded = decode_jpeg([torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in jpegs])
        video = torch.stack([resize(frame, [SIDE, SIDE]) for frame in decoded])
    ids, mask = (torch.tensor(row) for row in json.loads(sample["json"]).values())
    tokens = {"input_ids": ids, "loss_mask": mask, "labels": ids.where(mask == 1, -100)}
    return tokens | {"video": normalized(video.contiguous()) if early else video.contiguous()}


def epoch(batches: Iterable[Any], count: int) -> None:
    shapes = [normalized(batch["video"]).shape for batch in batches]
    assert shapes == [(BATCH, SECONDS, 3, SIDE, SIDE)] * (count // BATCH)


def shards(rounds: int) -> None:
    header("shards", "mediakit, samples/s", "peer", "normalising in its workers", "in the caller", "speed-up")
    cases = {
        "MP4, 596×336": (None, 32, ["decord"]),
        "JPEG frames, 596×336": ((596, 336), 256, ["Pillow", "torchvision"]),
        "JPEG frames, 224×224": ((SIDE, SIDE), 384, ["Pillow", "torchvision"]),
    }
    for name, (frames, count, ways) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = write(Path(folder), frames, count)
            ours = mk.recipes.vlm_shards(paths, fit="stretch", batch_frames=BATCH * SECONDS, workers=2)
            loaders: dict[str, Any] = {"mediakit": ours}
            for way, early in ((way, early) for way in ways for early in (True, False)):
                ds = webdataset.WebDataset(paths, shardshuffle=False).map(partial(their_sample, way=way, early=early))
                loaders[f"{way} {early}"] = torch.utils.data.DataLoader(
                    ds, BATCH, num_workers=2, persistent_workers=True
                )
            ms = race({key: partial(epoch, loader, count) for key, loader in loaders.items()}, rounds // 2)
            ours.close()
            rates = {key: 1000 * count / value for key, value in ms.items()}
            for way in ways:
                theirs = [rates[f"{way} {early}"] for early in (True, False)]
                ratio = as_ratio(rates["mediakit"] / max(theirs))
                row(name, f"{rates['mediakit']:.1f}", way, *(f"{rate:.1f}" for rate in theirs), ratio)

    header("JPEG-frame shards", "1,200 samples, MB", "6,000 samples, MB")
    peaks: dict[bool, list[str]] = {False: [], True: []}
    for count in (1200, 6000):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), (SIDE, SIDE), count)
            for stream, found in peaks.items():
                source = f"mk.from_shards({folder!r}, stream={stream}, index_folder={folder!r})"
                found.append(
                    peak_megabytes(f"for batch in mk.recipes.vlm_shards({source}, max_frames=2, workers=2): pass")
                )
    for stream, found in peaks.items():
        row("streamed" if stream else "indexed", *found)
