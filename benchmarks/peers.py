"""The peers at their best: one thread, and resizing inside the decoder."""

from pathlib import Path

import torch
from torchcodec.decoders import VideoDecoder
from torchcodec.transforms import Resize

SIDE = 224


def with_torchcodec(path: Path, indices: list[int], seek_mode: str) -> torch.Tensor:
    decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1, transforms=[Resize((SIDE, SIDE))])
    return decoder.get_frames_at(indices).data


def with_decord(path: Path, indices: list[int]) -> torch.Tensor:
    import decord  # after torchcodec, and never in a process that forks

    reader = decord.VideoReader(str(path), width=SIDE, height=SIDE, num_threads=1)
    return torch.from_numpy(reader.get_batch(indices).asnumpy()).permute(0, 3, 1, 2)


class TorchcodecClips(torch.utils.data.Dataset[torch.Tensor]):
    """Eight evenly spaced frames of each file, as people write it for a DataLoader."""

    def __init__(self, paths: list[Path], seek_mode: str) -> None:
        self.paths, self.seek_mode = paths, seek_mode

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        resize = [Resize((SIDE, SIDE))]
        decoder = VideoDecoder(self.paths[index], seek_mode=self.seek_mode, num_ffmpeg_threads=1, transforms=resize)
        return decoder.get_frames_at(torch.linspace(0, len(decoder) - 1, 8).round().long().tolist()).data
