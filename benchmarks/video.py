"""Sparse reads of one video against decord and torchcodec, and against libavcodec alone."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from time import process_time
from typing import Any

import av
import footage
import numpy as np
import torch
from footage import SIZES
from peers import SEEK_MODES, SIDE, psnr, with_decord, with_torchcodec
from timing import header, race, row

import mediakit as mk


def read(path: Path, sampler: Any, draft: bool = False) -> torch.Tensor:
    return mk.Video(path).read(sampler, size=SIDE, fit="stretch", draft=draft).frames


def codec_alone(path: Path, indices: list[int]) -> Callable[[], None]:
    """libavcodec's share of a read: the needed packets, already in memory, with no scaling."""
    with av.open(str(path)) as file:
        packets = [packet for packet in file.demux(video=0) if packet.size]
        name, header = file.streams.video[0].codec_context.name, file.streams.video[0].codec_context.extradata
    keyframes = [number for number, packet in enumerate(packets) if packet.is_keyframe]
    by_time = sorted(range(len(packets)), key=lambda number: packets[number].pts)
    wanted, runs = {by_time[index] for index in indices}, {}
    for number in sorted(wanted):
        # In an open GOP, a frame that is shown before its keyframe needs the group before.
        runs[max(key for key in keyframes if key <= number and packets[key].pts <= packets[number].pts)] = number

    def decode() -> None:
        codec = av.CodecContext.create(name, "r")
        codec.extradata, codec.thread_count = header, 1
        for first, last in runs.items():
            for number in range(first, last + 1):
                codec.skip_frame = "DEFAULT" if number in wanted or name not in ("h264", "hevc") else "NONREF"
                codec.decode(packets[number])
            codec.decode(None)
            codec.flush_buffers()

    return decode


def check_pixels(path: Path, indices: list[int]) -> None:
    """The frames that are timed must equal those of a plain decode that skips nothing."""
    with av.open(str(path)) as file:
        frames = enumerate(file.decode(video=0))
        plain = [f.reformat(SIDE, SIDE, "gbrp", threads=1).to_ndarray() for n, f in frames if n in indices]
    assert np.array_equal(read(path, indices).permute(0, 2, 3, 1), plain), f"{path.name}: the pixels differ"


def gives_the_frames(peer: Callable[[], torch.Tensor], expected: torch.Tensor) -> bool:
    try:
        return min(map(psnr, peer(), expected)) > 25
    except Exception:  # each peer has errors of its own
        return False


def video_row(path: Path, name: str, sampler: Any, rounds: int, theirs: Any = None) -> None:
    timeline = mk.Video(path).timeline
    own, indices = (each(timeline).indices.tolist() for each in (sampler, theirs or sampler))
    check_pixels(path, own)
    peers = {"decord": partial(with_decord, path, indices)}
    peers |= {mode: partial(with_torchcodec, path, indices, mode) for mode in SEEK_MODES}
    expected = read(path, indices)
    able = {peer: run for peer, run in peers.items() if gives_the_frames(run, expected)}
    runners = {"ours": partial(read, path, sampler), "draft": partial(read, path, sampler, True), **able}
    ms = race(runners | {"floor": codec_alone(path, own)}, rounds, process_time)
    best, over = min(ms[peer] for peer in able), ms["ours"] / ms["floor"]
    row(
        path.stem.replace("bigbuckbunny", "bunny"),
        name,
        *(f"{ms[runner]:.0f}" if runner in ms else "wrong or fails" for runner in ("ours", *peers)),
        f"{best / ms['ours']:.2f}×",
        f"{best / ms['draft']:.2f}×",
        f"{psnr(read(path, own), read(path, own, True)):.0f}",
        f"{over:.2f}",
    )


def table_head() -> None:
    peers = ("decord", *(f"torchcodec {mode}" for mode in SEEK_MODES))
    header("file", "frames", "mediakit, ms", *peers, "speed-up", "with draft", "draft dB", "over the floor")


SPARSE = {"1 fps": mk.clips.at_fps(1), "uniform(8)": mk.clips.uniform(8)}


def video(rounds: int) -> None:
    table_head()
    for source, size, name in product(footage.SOURCES, SIZES, SPARSE):
        video_row(footage.video(source, size, 20), name, SPARSE[name], rounds)
    table_head()
    for source, name in product(footage.SOURCES, SPARSE):
        video_row(footage.video(source, "596x336", 20, "-bf 0"), name, SPARSE[name], rounds)
    table_head()
    cheap, centres = mk.clips.segments(8, pick="cheap"), mk.clips.segments(8)
    for source, (seconds, gap) in product(footage.SOURCES, ((15, 50), (15, 125), (30, 125), (60, 125))):
        video_row(footage.video(source, "596x336", seconds, f"-g {gap}"), "cheap", cheap, rounds, centres)


def codecs(rounds: int) -> None:
    table_head()
    for source in footage.SOURCES:
        files = [footage.video(source, "1920x1080", 20), footage.repeated(footage.video(source, "596x336", 20), 600)]
        files.append(footage.newer_av1(source))
        for path in (*files, *(footage.video(source, "596x336", 20, codec=codec) for codec in ("hevc", "vp9", "av1"))):
            video_row(path, "uniform(8)", SPARSE["uniform(8)"], rounds)


def layouts(rounds: int) -> None:
    table_head()
    for source, (gap, codec) in product(footage.SOURCES, ((2, ""), (1, ""), (2, "hevc"), (2, "av1"))):
        path = footage.video(source, "596x336", 20, f"-g {gap}", codec)
        video_row(path, "uniform(8)", SPARSE["uniform(8)"], 2 * rounds)
