"""Feeding a GPU, beside torch's DataLoader. It needs no download and no FFmpeg, and is sized for under ten minutes."""

import argparse
import random
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from itertools import repeat
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from drawn import linked, write_photo, write_video
from feeding import FRAMES, STRIDE, TINY, Pace, Scale, Step, classifier, pace
from gpu_workloads import workloads
from PIL import Image
from timing import as_ratio, header, row
from torchvision.transforms import v2

import mediakit as mk
from mediakit.core.ranks import spare_cores

PARTS = ("training", "workloads", "scaling")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def read_photo(path: str, crop: Any) -> torch.Tensor:
    return v2.functional.pil_to_tensor(crop(Image.open(path).convert("RGB")))


def read_clip(path: str, crop: Any) -> torch.Tensor:
    import decord  # never in a process that forks

    reader = decord.VideoReader(path, num_threads=1)
    first = random.randrange(len(reader) - (FRAMES - 1) * STRIDE)
    frames = reader.get_batch(range(first, first + FRAMES * STRIDE, STRIDE)).asnumpy()
    return crop(torch.from_numpy(frames).permute(0, 3, 1, 2))


class Files(torch.utils.data.Dataset[torch.Tensor]):
    """One set, as each loader reads it."""

    def __init__(self, name: str, originals: list[Path], folder: Path, scale: Scale) -> None:
        self.name, self.folder, self.scale, self.is_video = name, folder, scale, originals[0].suffix == ".mp4"
        self.peer, self.read = ("decord", read_clip) if self.is_video else ("Pillow", read_photo)
        self.crop = v2.Compose([v2.RandomResizedCrop(scale.side), v2.RandomHorizontalFlip()])
        self.paths = [str(path) for path in linked(originals, folder, scale.files)]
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


def both(files: Files, step: Step, workers: int, size: int, seconds: float) -> Iterator[Pace]:
    for loader in (files.ours, files.theirs):
        with closing(loader(workers, size)) as batches:
            measured = pace(batches, step, size, workers, files.scale.warm_up, seconds)
        yield measured


def scaling(files: Files, scale: Scale) -> None:
    header(files.name, "mediakit, per s", "against one worker", f"DataLoader with {files.peer}", "speed-up")
    size, alone = max((scale.clips if files.is_video else scale.photos) // 4, 1), None
    for workers in scale.workers:
        ours, theirs = both(files, lambda batch: batch.flatten()[-1].item(), workers, size, scale.seconds)
        alone = alone or ours.rate
        growth = as_ratio(ours.rate / alone)
        row(f"workers={workers}", f"{ours.rate:.0f}", growth, f"{theirs.rate:.0f}", f"{ours.rate / theirs.rate:.2f}×")


def training(photos: Files, clips: Files, prepared: Files, scale: Scale) -> None:
    workers = min(spare_cores(), max(scale.workers))
    columns = "with no loading, per s", "mediakit, per s", "waiting", "DataLoader, per s", "waiting"
    header(f"training, workers={workers}", *columns)
    for name, kind, shape, sets in [
        ("ViT-B", "vit", [scale.photos], [photos]),
        ("VideoMAE-B", "videomae", [scale.clips, FRAMES], [clips, prepared]),
    ]:
        step, pixels = classifier(kind, scale), torch.randn(*shape, 3, scale.side, scale.side, device=scale.device)
        # First, so that no loader fills its buffers while the model's kernels load.
        most = pace(repeat(pixels), step, shape[0], 1, scale.warm_up / 2, scale.seconds).rate
        for files in sets:
            ours, theirs = both(files, step, workers, shape[0], 2 * scale.seconds)
            figures = f"{ours.rate:.0f}", f"{ours.waiting:.1%}", f"{theirs.rate:.0f}", f"{theirs.waiting:.1%}"
            row(f"{'a tiny ' + kind if scale.tiny else name} on {files.name}", f"{most:.0f}", *figures)


def main(scale: Scale, root: Path, parts: list[str]) -> None:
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
    if "training" in parts:
        training(photos, clips, prepared, scale)
    if "workloads" in parts:
        workloads(photos.folder, prepared.folder, videos, root, scale)
    if "scaling" in parts:
        scaling(photos, scale)
        scaling(clips, scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try every step on the CPU, with tiny files and models")
    parser.add_argument("--only", choices=PARTS, action="append", help="one part; may be repeated")
    options, began = parser.parse_args(), perf_counter()
    if not options.tiny and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --tiny tries the benchmark without one")
    torch.set_num_threads(1)  # as torchrun does
    with tempfile.TemporaryDirectory() as folder:
        main(TINY if options.tiny else Scale(), Path(folder), options.only or list(PARTS))
    print(f"\nIt took {perf_counter() - began:.0f} s.")
