"""The peers at their best: one thread, and resizing inside the decoder."""

from collections.abc import Iterator
from pathlib import Path

import spdl.io
import torch
from spdl.pipeline import PipelineBuilder
from torchcodec.decoders import VideoDecoder
from torchcodec.transforms import Resize

SIDE = 224
SEEK_MODES = ("exact", "approximate")


def with_torchcodec(path: Path, indices: list[int], seek_mode: str, width: int = SIDE) -> torch.Tensor:
    decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1, transforms=[Resize((SIDE, width))])
    return decoder.get_frames_at(indices).data


def with_decord(path: Path, indices: list[int], width: int = SIDE) -> torch.Tensor:
    import decord  # after torchcodec, and never in a process that forks

    reader = decord.VideoReader(str(path), width=width, height=SIDE, num_threads=1)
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


class KeptTorchcodec(torch.utils.data.Dataset[torch.Tensor]):
    """Single frames, by the numbers of a file and a frame, from one open decoder for each file."""

    def __init__(self, paths: list[Path], seek_mode: str, side: int | None) -> None:
        resize = [Resize((side, side))] if side else None
        self.decoders = [
            VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1, transforms=resize) for path in paths
        ]

    def __getitem__(self, pick: tuple[int, int]) -> torch.Tensor:
        return self.decoders[pick[0]][pick[1]]


def with_spdl(path: Path) -> torch.Tensor:
    packets, config = spdl.io.demux_video(str(path)), spdl.io.decode_config(decoder_options={"threads": "1"})
    scale = spdl.io.get_video_filter_desc(scale_width=SIDE, scale_height=SIDE, scale_mode=None, scale_algo="bilinear")
    indices = torch.linspace(0, len(packets) - 1, 8).round().long().tolist()
    frames = spdl.io.sample_decode_video(packets, indices, decode_config=config, filter_desc=scale)
    return spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)


class SpdlBatches:
    """The same frames from an SPDL pipeline with two threads."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[torch.Tensor]:
        stages = PipelineBuilder().add_source(self.paths).pipe(with_spdl, concurrency=2).aggregate(4).pipe(torch.stack)
        with (pipeline := stages.add_sink(3).build(num_threads=2)).auto_stop():
            yield from pipeline


def psnr(a: torch.Tensor, b: torch.Tensor) -> float:
    return float(10 * torch.log10(255**2 / (a.float() - b.float()).square().mean()))
