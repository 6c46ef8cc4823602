"""How the GPU benchmarks train a model, and time its wait for data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple

import torch
import transformers

FRAMES, STRIDE = 16, 4
Step = Callable[[Any], object]  # Takes a batch


@dataclass(frozen=True)
class Scale:
    """Each measurement has a fixed length in seconds, so the run's length does not depend on the machine's speed."""

    device: str = "cuda"
    workers: tuple[int, ...] = (1, 2, 4, 8, 16)
    warm_up: float = 3
    seconds: float = 4  # And twice that for training
    side: int = 224
    photos: int = 256  # In a batch for training
    clips: int = 32
    video: tuple[int, int, int] = (596, 336, 250)  # Width, height and frames
    files: int = 20_000
    tiny: bool = False


TINY = Scale("cpu", (1, 2), 0.2, 0.3, side=32, photos=8, clips=2, video=(96, 64, 70), files=50, tiny=True)


class Pace(NamedTuple):
    rate: float  # Samples a second
    waiting: float  # The share of the time that passed inside `next`


def pace(batches: Iterator[Any], step: Step, size: int, workers: int, warm_up: float, seconds: float) -> Pace:
    """`step` must wait for the device. A DataLoader's workers deliver together, so only whole turns are counted."""

    def run(seconds: float) -> Pace:
        began, waited = perf_counter(), 0.0
        for number in count(1):
            asked = perf_counter()
            batch = next(batches)
            waited += perf_counter() - asked
            step(batch)
            if number % workers == 0 and (spent := perf_counter() - began) >= seconds:
                return Pace(number * size / spent, waited / spent)

    step(next(batches))  # the workers start
    run(warm_up)
    return run(seconds)


def trainer(model: torch.nn.Module, loss_of: Callable[[Any], torch.Tensor], scale: Scale) -> Step:
    """A step of AdamW, in bfloat16 on a GPU."""
    optimizer = torch.optim.AdamW(model.to(scale.device).train().parameters(), 1e-5, fused=True)

    def step(batch: Any) -> float:
        with torch.autocast(scale.device, torch.bfloat16, enabled=scale.device == "cuda"):
            loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def classifier(kind: str, scale: Scale) -> Step:
    """Trains ViT or VideoMAE on a tensor of pixels. Both configs are of the base size by default."""
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, image_size=scale.side, **small if scale.tiny else {})
    config.num_labels = 1000 if kind == "vit" else 400
    name = "ViTForImageClassification" if kind == "vit" else "VideoMAEForVideoClassification"
    model = getattr(transformers, name)(config)

    def loss_of(pixels: torch.Tensor) -> Any:
        labels = torch.randint(config.num_labels, (len(pixels),), device=scale.device)
        return model(pixel_values=pixels, labels=labels).loss

    return trainer(model, loss_of, scale)
