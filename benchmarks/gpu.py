"""Feeding a GPU, beside torch's DataLoader. It needs no download and no FFmpeg, and takes about seven minutes."""

import argparse
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count, product, repeat
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import av
import numpy as np
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from timing import as_ratio, header, row
from torchvision.transforms import v2

import mediakit as mk
from mediakit.core.ranks import spare_cores

FRAMES, STRIDE = 16, 4
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Scale:
    """Each measurement has a fixed length in seconds, so the run's length does not depend on the machine's speed."""

    device: str = "cuda"
    workers: tuple[int, ...] = (1, 2, 4, 8, 16)
    warm_up: float = 4
    seconds: float = 5  # And twice that for training
    side: int = 224
    photos: int = 256  # In a batch for training
    clips: int = 32
    video: tuple[int, int, int] = (596, 336, 250)  # Width, height and frames
    files: int = 20_000
    tiny: bool = False


TINY = Scale("cpu", (1, 2), 0.2, 0.3, side=32, photos=8, clips=2, video=(96, 64, 70), files=50, tiny=True)


def scenery(width: int, height: int, zoom: float) -> Image.Image:
    """Matplotlib's sample photograph, tiled."""
    with get_sample_data("grace_hopper.jpg") as file:
        tile = Image.open(file).convert("RGB")
    tile, canvas = tile.resize((round(tile.width * zoom), round(tile.height * zoom))), Image.new("RGB", (width, height))
    for corner in product(range(0, width, tile.width), range(0, height, tile.height)):
        canvas.paste(tile, corner)
    return canvas


def write_photo(path: Path, zoom: float) -> Path:
    scenery(500, 375, zoom).save(path, quality=90)
    return path


def write_video(path: Path, zoom: float, width: int, height: int, frames: int) -> Path:
    """A camera that pans and zooms while something turns in front of it, with grain, at x264's defaults."""
    back, front = scenery(3 * width, 2 * height, zoom), scenery(height // 2, height // 2, zoom / 2).convert("RGBA")
    rng = np.random.default_rng(0)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 25, width=width, height=height)
        for time in np.linspace(0, 1, frames):
            left, top, wider = time * width, time * height / 3, 1 + time / 2
            box = left, top, left + wider * width, top + wider * height
            picture, turned = back.resize((width, height), box=box), front.rotate(360 * time)
            picture.paste(turned, (round((1 - time) * width / 2), height // 4), turned)
            grainy = np.asarray(picture) + rng.integers(-4, 5, (height, width, 1), np.int16)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(grainy.clip(0, 255).astype(np.uint8))))
        file.mux(stream.encode())
    return path


def read_photo(path: str, crop: Any) -> torch.Tensor:
    return v2.functional.pil_to_tensor(crop(Image.open(path).convert("RGB")))


def read_clip(path: str, crop: Any) -> torch.Tensor:
    import decord  # never in a process that forks

    reader = decord.VideoReader(path, num_threads=1)
    first = random.randrange(len(reader) - (FRAMES - 1) * STRIDE)
    frames = reader.get_batch(range(first, first + FRAMES * STRIDE, STRIDE)).asnumpy()
    return crop(torch.from_numpy(frames).permute(0, 3, 1, 2))


class Files(torch.utils.data.Dataset[torch.Tensor]):
    """Many links to a few files, so that no reader gains by remembering one."""

    def __init__(self, name: str, originals: list[Path], folder: Path, scale: Scale) -> None:
        self.name, self.folder, self.scale, self.is_video = name, folder, scale, originals[0].suffix == ".mp4"
        self.peer, self.read = ("decord", read_clip) if self.is_video else ("Pillow", read_photo)
        self.crop = v2.Compose([v2.RandomResizedCrop(scale.side), v2.RandomHorizontalFlip()])
        self.paths = [str(folder / f"{number}{originals[0].suffix}") for number in range(scale.files)]
        folder.mkdir()
        for number, path in enumerate(self.paths):
            os.symlink(originals[number % len(originals)], path)
        print(f"{name}: {sum(path.stat().st_size for path in originals) / len(originals) / 1000:.0f} kB a file")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.read(self.paths[index], self.crop)

    def ours(self, workers: int, size: int) -> Iterator[torch.Tensor]:
        steps = (
            mk.RandomResizedCrop(self.scale.side, flip_x=0.5),
            mk.Decode(clips=mk.clips.window(FRAMES, stride=STRIDE)),
        )
        options = {"device": self.scale.device, "normalize": (MEAN, STD), "on_error": "raise", "steps": 10**9}
        ds = mk.from_folder(self.folder).map(*steps)
        with mk.Loader(ds, batch_size=size, shuffle=True, workers=workers, **options) as loader:
            for batch in loader:
                yield batch["video" if self.is_video else "image"]

    def theirs(self, workers: int, size: int) -> Iterator[torch.Tensor]:
        """At its best: bytes cross from pinned memory, and are normalised on the device."""
        device, order = self.scale.device, torch.utils.data.RandomSampler(self, True, 10**9)
        mean, std = 255 * torch.tensor([MEAN, STD], device=device)[..., None, None]
        for batch in torch.utils.data.DataLoader(
            self, size, sampler=order, num_workers=workers, pin_memory=device == "cuda"
        ):
            yield (batch.to(device, non_blocking=True) - mean).div_(std)


class Pace(NamedTuple):
    rate: float  # Samples a second
    waiting: float  # The share of the time that passed inside `next`


def pace(batches: Iterator[Any], step: Callable[[Any], object], workers: int, warm_up: float, seconds: float) -> Pace:
    """`step` must wait for the device. A DataLoader's workers deliver together, so only whole turns are counted."""

    def run(seconds: float) -> Pace:
        began, samples, waited = perf_counter(), 0, 0.0
        for number in count(1):
            asked = perf_counter()
            batch = next(batches)
            waited, samples = waited + perf_counter() - asked, samples + len(batch)
            step(batch)
            if number % workers == 0 and (spent := perf_counter() - began) >= seconds:
                return Pace(samples / spent, waited / spent)

    step(next(batches))  # the workers start
    run(warm_up)
    return run(seconds)


def both(files: Files, step: Callable[[Any], object], workers: int, size: int, seconds: float) -> Iterator[Pace]:
    for loader in (files.ours, files.theirs):
        with closing(loader(workers, size)) as batches:
            measured = pace(batches, step, workers, files.scale.warm_up, seconds)
        yield measured


def scaling(files: Files, scale: Scale) -> None:
    header(files.name, "mediakit, per s", "against one worker", f"DataLoader with {files.peer}", "speed-up")
    size, alone = max((scale.clips if files.is_video else scale.photos) // 4, 1), None
    for workers in scale.workers:
        ours, theirs = both(files, lambda batch: batch.flatten()[-1].item(), workers, size, scale.seconds)
        alone = alone or ours.rate
        growth = as_ratio(ours.rate / alone)
        row(f"workers={workers}", f"{ours.rate:.0f}", growth, f"{theirs.rate:.0f}", f"{ours.rate / theirs.rate:.2f}×")


def trainer(kind: str, scale: Scale) -> Callable[[torch.Tensor], float]:
    """A step of AdamW in bfloat16. Both configs are of the base size by default."""
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, image_size=scale.side, **small if scale.tiny else {})
    config.num_labels = 1000 if kind == "vit" else 400
    name = "ViTForImageClassification" if kind == "vit" else "VideoMAEForVideoClassification"
    model = getattr(transformers, name)(config).to(scale.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(pixels: torch.Tensor) -> float:
        labels = torch.randint(config.num_labels, (len(pixels),), device=scale.device)
        with torch.autocast(scale.device, torch.bfloat16):
            loss = model(pixel_values=pixels, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def training(photos: Files, clips: Files, prepared: Files, scale: Scale) -> None:
    workers = min(spare_cores(), max(scale.workers))
    columns = "with no loading, per s", "mediakit, per s", "waiting", "DataLoader, per s", "waiting"
    header(f"training, workers={workers}", *columns)
    for name, kind, shape, sets in [
        ("ViT-B", "vit", [scale.photos], [photos]),
        ("VideoMAE-B", "videomae", [scale.clips, FRAMES], [clips, prepared]),
    ]:
        step, pixels = trainer(kind, scale), torch.randn(*shape, 3, scale.side, scale.side, device=scale.device)
        # First, so that no loader fills its buffers while the model's kernels load.
        most = pace(repeat(pixels), step, 1, scale.warm_up / 2, scale.seconds).rate
        for files in sets:
            ours, theirs = both(files, step, workers, shape[0], 2 * scale.seconds)
            figures = f"{ours.rate:.0f}", f"{ours.waiting:.1%}", f"{theirs.rate:.0f}", f"{theirs.waiting:.1%}"
            row(f"{'a tiny ' + kind if scale.tiny else name} on {files.name}", f"{most:.0f}", *figures)


def main(scale: Scale, root: Path) -> None:
    card = torch.cuda.get_device_name() if scale.device == "cuda" else "No GPU: a trial whose figures mean nothing"
    versions = (f"{name} {version(name)}" for name in ("av", "decord", "pillow", "torch", "transformers"))
    print(f"{card}; {spare_cores()} cores; {', '.join(versions)}")
    (originals := root / "originals").mkdir()
    videos = [write_video(originals / f"{n}.mp4", zoom, *scale.video) for n, zoom in enumerate((0.6, 1))]
    encode = mk.Encode(size=scale.side * 8 // 7)
    mk.write_folder(mk.from_folder(originals), root / "copies", video=encode, progress=False, workers=0)
    stills = [write_photo(root / f"{n}.jpg", zoom) for n, zoom in enumerate((0.3, 0.5, 0.75, 1))]
    photos = Files("500×375 photos", stills, root / "photos", scale)
    clips = Files("{}×{} clips".format(*scale.video), videos, root / "clips", scale)
    prepared = Files("prepared clips", sorted(root.glob("copies/*.mp4")), root / "prepared", scale)
    training(photos, clips, prepared, scale)
    scaling(photos, scale)
    scaling(clips, scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try every step on the CPU, with tiny files and models")
    is_trial, began = parser.parse_args().tiny, perf_counter()
    if not is_trial and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --tiny tries the benchmark without one")
    torch.set_num_threads(1)  # as torchrun does
    with tempfile.TemporaryDirectory() as folder:
        main(TINY if is_trial else Scale(), Path(folder))
    print(f"\nIt took {perf_counter() - began:.0f} s.")
