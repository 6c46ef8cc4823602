"""Photos, videos and annotations that are drawn with no download and no FFmpeg."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import av
import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image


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


def coco_objects(rng: np.random.Generator, width: int, height: int) -> Iterator[dict[str, Any]]:
    """As in COCO: about 7 to a picture, mostly small, with polygons of about 24 points, a tenth in two parts."""
    for _ in range(rng.geometric(1 / 7.3)):
        radii = np.minimum(rng.lognormal(3.3, 1) * rng.uniform(0.7, 1.3, 2), (width / 2, height / 2))
        centre, parts = rng.uniform(radii, (width, height) - radii), []
        for _ in range(1 + (rng.random() < 0.1)):
            angles = np.linspace(0, 2 * np.pi, 4 + rng.geometric(1 / 20), endpoint=False)
            rays = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(0.8, 1, (len(angles), 1))
            parts.append((centre + radii * rays).round(2))
        low, high = np.concatenate(parts).min(0), np.concatenate(parts).max(0)
        box = np.append(low, high - low).round(2).tolist()
        about = {"area": round(box[2] * box[3] * 0.6, 4), "iscrowd": 0, "category_id": int(rng.integers(1, 81))}
        yield {"segmentation": [part.ravel().tolist() for part in parts], "bbox": box, **about}


def linked(originals: list[Path], folder: Path, count: int) -> list[Path]:
    """Many links to a few files, so that no reader gains by remembering one."""
    folder.mkdir(parents=True)
    links = [folder / f"{number}{originals[0].suffix}" for number in range(count)]
    for number, link in enumerate(links):
        link.symlink_to(originals[number % len(originals)])
    return links
