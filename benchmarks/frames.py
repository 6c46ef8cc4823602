"""Single frames at random from files stored as robot data sets are, against torchcodec with its decoders kept open."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from time import process_time

import footage
import numpy as np
import torch
from peers import SEEK_MODES, SIDE, KeptTorchcodec, psnr
from timing import header, race, row

import mediakit as mk

CODECS = {"H.264": "", "HEVC": "hevc", "AV1": "av1"}
LENGTHS = {"20 s": 20, "20 min": 1200}
PIECE_SECONDS, FPS, FILES, READS, BATCH = 4, 25, 3, 24, 12
Picks = list[tuple[int, int]]  # A file's number and a frame's, for each read


def joined(codec: str, seconds: int, folder: Path) -> list[Path]:
    """A few names for one 640x480 file with a keyframe every 2 frames, made of copies of a short piece."""
    # With open groups, which are the default of x265, the approximate mode gives other frames.
    piece = footage.video("bikes.mp4", "640x480", PIECE_SECONDS, "-g 2 -crf 30 -flags +cgop", codec)
    paths = [folder / f"{number}.mp4" for number in range(FILES)]
    copy = ["-stream_loop", str(seconds // PIECE_SECONDS - 1), "-i", str(piece), "-c", "copy", str(paths[0])]
    subprocess.run(["ffmpeg", "-v", "error", *copy], check=True)
    for path in paths[1:]:
        os.link(paths[0], path)
    return paths


def from_open_videos(videos: list[mk.Video], picks: Picks, size: int | None) -> list[torch.Tensor]:
    return [videos[file].read(frame, size=size, fit="stretch").frames[0] for file, frame in picks]


def from_decoders(peer: KeptTorchcodec, picks: Picks) -> list[torch.Tensor]:
    return [peer[pick] for pick in picks]


def our_loader(paths: list[Path], picks: Picks, size: int | None) -> Callable[[], list[torch.Tensor]]:
    items = [{"video": str(paths[file]), "span": mk.Span(frame / FPS, (frame + 1) / FPS)} for file, frame in picks]
    ds = mk.from_items(items).map(mk.Decode(clips=[0], size=size, fit="stretch"))
    loader = mk.Loader(ds, batch_size=BATCH, workers=0)
    return lambda: [clip[0] for batch in loader for clip in batch["video"]]


def their_loader(peer: KeptTorchcodec, picks: Picks) -> Callable[[], list[torch.Tensor]]:
    loader = torch.utils.data.DataLoader(peer, batch_size=BATCH, sampler=picks)
    return lambda: [frame for batch in loader for frame in batch]


def cells(runners: dict[str, Callable[[], list[torch.Tensor]]], rounds: int) -> list[str]:
    ours = runners["ours"]()
    for mode in SEEK_MODES:
        assert min(map(psnr, runners[mode](), ours)) > 30, f"torchcodec's {mode} mode gives other frames"
    ms = race(dict(runners), max(rounds // 2, 2), process_time)
    ratio = min(ms[mode] for mode in SEEK_MODES) / ms["ours"]
    return [*(f"{ms[name] / READS:.2f}" for name in ("ours", *SEEK_MODES)), f"{ratio:.2f}×"]


def file_rows(paths: list[Path], labels: tuple[str, str], rounds: int) -> None:
    videos, rng = [mk.Video(path) for path in paths], np.random.default_rng(0)
    picks = [(int(rng.integers(FILES)), int(rng.integers(len(videos[0])))) for _ in range(READS)]
    for size in (None, SIDE):
        peers = {mode: KeptTorchcodec(paths, mode, size) for mode in SEEK_MODES}
        alone = {mode: partial(from_decoders, peer, picks) for mode, peer in peers.items()}
        loaders = {mode: their_loader(peer, picks) for mode, peer in peers.items()}
        ways: dict[str, dict[str, Callable[[], list[torch.Tensor]]]] = {
            "open Video": {"ours": partial(from_open_videos, videos, picks, size), **alone},
            "loader": {"ours": our_loader(paths, picks, size), **loaders},
        }
        for way, runners in ways.items():
            row(*labels, size or "whole", way, *cells(runners, rounds))


def frames(rounds: int) -> None:
    peers = (f"torchcodec {mode}" for mode in SEEK_MODES)
    header("codec", "length", "size", "read by", "mediakit, ms a frame", *peers, "speed-up")
    for codec, length in product(CODECS, LENGTHS):
        with tempfile.TemporaryDirectory() as folder:
            file_rows(joined(CODECS[codec], LENGTHS[length], Path(folder)), (codec, length), rounds)
