"""COCO with masks against torchvision, and a large annotation file against pycocotools.

python benchmarks/detection.py runs both at a tiny size, to check that they work.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import footage
import numpy as np
import psutil
import torch
from drawn import coco_objects
from timing import as_ratio, header, race, row
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import mediakit as mk

SIZES = [(640, 480), (640, 427), (480, 640), (640, 426), (500, 375), (427, 640)]  # COCO's commonest, wide by high
BATCH = 8


def _write_set(folder: Path, count: int, pictures: int) -> Path:
    """`count` images, whose objects repeat after 1,000. Only the first `pictures` have files."""
    rng, sizes = np.random.default_rng(0), [SIZES[number % len(SIZES)] for number in range(count)]
    period = 167 * len(SIZES)
    texts = [[json.dumps(own)[:-1] for own in coco_objects(rng, *size)] for size in sizes[:period]]
    (folder / "train").mkdir()
    for number in range(pictures):
        (folder / f"train/{number}.jpg").symlink_to(footage.photo(*sizes[number], tiled=True).resolve())
    images = [{"id": n, "file_name": f"{n}.jpg", "width": w, "height": h} for n, (w, h) in enumerate(sizes)]
    head = {"images": images, "categories": [{"id": n, "name": f"class {n}"} for n in range(1, 81)]}
    pairs = [(image, text) for image in range(count) for text in texts[image % period]]
    with (file := folder / "instances_train.json").open("w") as out:
        out.write(json.dumps(head)[:-1] + ', "annotations": [')
        for number, place in enumerate(rng.permutation(len(pairs))):  # COCO's are in no order either
            image, text = pairs[place]
            out.write(f'{"," if number else ""}{text}, "image_id": {image}, "id": {number}}}')
        out.write("]}")
    return file


class _TensorCoco(CocoDetection):  # type: ignore[misc]
    """torchvision's own decoder, which is faster than Pillow in some pipelines."""

    def _load_image(self, id: int) -> torch.Tensor:
        return decode_image(os.path.join(self.root, self.coco.imgs[id]["file_name"]), ImageReadMode.RGB)


def _peer_batch(pairs: list[Any]) -> dict[str, Any]:
    images, targets = zip(*pairs, strict=True)
    return {"image": torch.stack(images), **{name: [own[name] for own in targets] for name in targets[0]}}


def _peer(kind: type, file: Path, steps: list[Any]) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        plain = kind(file.with_name("train"), file, transforms=v2.Compose(steps))
    ds = wrap_dataset_for_transforms_v2(plain, target_keys=("boxes", "labels", "masks"))
    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": _peer_batch}
    return torch.utils.data.DataLoader(ds, BATCH, shuffle=True, **options)


def _epoch(batches: Iterable[Any], count: int, side: int) -> None:
    for batch in batches:
        assert batch["image"].shape[1:] == (3, side, side)
        assert [own.shape for own in batch["masks"]] == [(len(own), side, side) for own in batch["boxes"]]
        count -= len(batch["image"])
    assert count == 0


def _training(count: int, rounds: int) -> None:
    header("COCO with masks, cropped to", "mediakit, per s", "torchvision with Pillow", "with its decoder", "speed-up")
    with tempfile.TemporaryDirectory() as folder:
        file = _write_set(Path(folder), count, count)
        for side in (320, 640):
            ds = mk.from_coco(file, masks=True).map(mk.RandomResizedCrop(side, flip_x=0.5), mk.Decode())
            steps = [v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), v2.ToImage()]
            peers = [_peer(kind, file, steps) for kind in (CocoDetection, _TensorCoco)]
            with mk.Loader(ds, batch_size=BATCH, shuffle=True, workers=2) as ours:
                runners = {str(n): partial(_epoch, each, count, side) for n, each in enumerate([ours, *peers])}
                mine, *others = (1000 * count / ms for ms in race(runners, max(rounds // 2, 1)).values())
            row(f"{side}x{side}", *(f"{rate:.0f}" for rate in (mine, *others)), as_ratio(mine / max(others)))


def _start(library: str, file: Path, count: int) -> None:
    """Prints the seconds to open `file`, and the megabytes of this process and of a worker that has read `count`."""
    opener = mk.from_coco
    began = perf_counter()
    if library == "mediakit":
        ds = opener(file, masks=True)
        seconds, loader = perf_counter() - began, mk.Loader(ds.take(count), batch_size=BATCH, collate=list, workers=1)
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            plain = CocoDetection(file.with_name("train"), file)
        seconds, first = perf_counter() - began, torch.utils.data.Subset(plain, range(count))
        loader = torch.utils.data.DataLoader(first, BATCH, num_workers=1, persistent_workers=True, collate_fn=len)
    for _ in loader:
        pass
    workers = psutil.Process().children(recursive=True)
    print(seconds, psutil.Process().memory_info().rss / 1e6, max(own.memory_info().rss for own in workers) / 1e6)


def _measured(library: str, file: Path, count: int) -> np.ndarray:
    command = [sys.executable, "-Wignore", __file__, library, str(file), str(count)]
    cache = {"XDG_CACHE_HOME": str(file.with_name("cache"))}
    return np.array(subprocess.check_output(command, env=os.environ | cache).split(), float)


def _opening(count: int, read: int) -> None:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        few, many = _write_set(Path(small), read, read), _write_set(Path(large), count, read)
        size = f"{many.stat().st_size / 1e6:.0f} MB of annotations"
        header(size, "s to open", "MB more than for a tiny file, in the main process", "in a worker")
        base = {library: _measured(library, few, read) for library in ("mediakit", "pycocotools")}
        for name in ("mediakit, first start", "mediakit, later start", "pycocotools"):
            figures = _measured(library := name.partition(",")[0], many, read)
            row(name, f"{figures[0]:.2f}", *(f"{more:.0f}" for more in (figures - base[library])[1:]))


def detection(rounds: int) -> None:
    _training(240, rounds)
    _opening(125_000, 64)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _start(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
    else:
        torch.set_num_threads(1)
        _training(16, 2)
        _opening(2000, 16)
