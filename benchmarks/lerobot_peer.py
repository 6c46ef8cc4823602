"""LeRobotDataset at its best, in LeRobot's own environment. For each line of `count root`, it loads so many samples."""

import sys
from functools import cache
from typing import Any

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms import v2


@cache
def loader(root: str, count: int) -> Any:
    crop = v2.Compose([v2.CenterCrop(480), v2.Resize(224)])
    ds = LeRobotDataset(
        "local/set",
        root=root,
        delta_timestamps={"action": [n / 30 for n in range(50)]},
        image_transforms=crop,
        video_backend="torchcodec",
        return_uint8=True,
    )
    return DataLoader(ds, 32, sampler=RandomSampler(ds, num_samples=count), num_workers=2, persistent_workers=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        count, root = line.rstrip("\n").split(" ", 1)
        print(sum(len(batch["action"]) for batch in loader(root, int(count))), flush=True)
