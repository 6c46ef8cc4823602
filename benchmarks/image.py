"""JPEG to 224 pixels against Pillow and torchvision."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import footage
import numpy as np
import torch
from peers import SIDE, psnr
from PIL import Image
from timing import as_ratio, header, race, row
from torchvision.io import decode_image
from torchvision.transforms.v2.functional import resize

import mediakit as mk


def image(rounds: int) -> None:
    header("JPEG", "mediakit, ms", "Pillow", "torchvision", "against Pillow", "against torchvision", "dB")
    for (width, height), tiled in product(((500, 375), (1024, 768), (1024, 1024), (4000, 3000)), (False, True)):
        path = footage.photo(width, height, tiled)

        def pillow(path: Path = path) -> torch.Tensor:
            picture = Image.open(path).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
            return torch.from_numpy(np.array(picture)).permute(2, 0, 1)

        runners: dict[str, Callable[[], Any]] = {
            "mediakit": partial(mk.read_image, path, size=SIDE, fit="stretch"),
            "pillow": pillow,
            "torchvision": partial(lambda name: resize(decode_image(name), [SIDE, SIDE]), str(path)),
        }
        ours, *peers = race(runners, 10 * rounds).values()
        ratios = (as_ratio(peer / ours) for peer in peers)
        quality = psnr(runners["mediakit"](), pillow())
        name = f"{path.stem.removeprefix('photo_')}, {path.stat().st_size // 1000} kB"
        row(name, *(f"{ms:.1f}" for ms in (ours, *peers)), *ratios, f"{quality:.0f}")
