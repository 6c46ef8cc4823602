"""mediakit beside its peers, in one run: python benchmarks/run.py [PART ...]"""

import argparse
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import av
import footage
import numpy as np
import torch
from caching import cache, table
from labels import chat
from peers import SIDE, TorchcodecClips, with_decord, with_torchcodec
from PIL import Image
from shards import shards
from timing import header, race, row, verdict
from torchvision.io import decode_image
from torchvision.transforms.v2.functional import resize
from web import web

import mediakit as mk

SEEK_MODES = ("exact", "approximate")
SIZES = {"596x336": 96, "1280x720": 32}  # with the number of videos in an epoch of the loader


def psnr(a: torch.Tensor, b: torch.Tensor) -> float:
    return float(10 * torch.log10(255**2 / (a.float() - b.float()).square().mean()))


def read(path: Path, sampler: Any, draft: bool = False) -> torch.Tensor:
    return mk.Video(path).read(sampler, size=SIDE, fit="stretch", draft=draft).frames


def codec_alone(path: Path, indices: list[int]) -> Callable[[], None]:
    """libavcodec's share of a read: the needed packets, already in memory, with no scaling."""
    with av.open(str(path)) as file:
        packets = [packet for packet in file.demux(video=0) if packet.size]
        header = file.streams.video[0].codec_context.extradata
    by_time = sorted(range(len(packets)), key=lambda number: packets[number].pts)
    wanted, runs = {by_time[index] for index in indices}, {}
    for number in sorted(wanted):
        runs[max(key for key in range(number + 1) if packets[key].is_keyframe)] = number

    def decode() -> None:
        codec = av.CodecContext.create("h264", "r")
        codec.extradata, codec.thread_count = header, 1
        for first, last in runs.items():
            for number in range(first, last + 1):
                codec.skip_frame = "DEFAULT" if number in wanted else "NONREF"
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


def video_row(path: Path, name: str, sampler: Any, target: float | None, rounds: int, theirs: Any = None) -> None:
    timeline = mk.Video(path).timeline
    indices = (theirs or sampler)(timeline).indices.tolist()
    check_pixels(path, sampler(timeline).indices.tolist())
    runners = {"exact": partial(read, path, sampler), "draft": partial(read, path, sampler, True)}
    runners["decord"] = partial(with_decord, path, indices)
    runners |= {f"torchcodec {mode}": partial(with_torchcodec, path, indices, mode) for mode in SEEK_MODES}
    for peer in list(runners)[2:]:
        assert psnr(runners[peer](), read(path, indices)) > 25, f"{peer} is not doing the same job"
    ms = race(runners | {"codec": codec_alone(path, sampler(timeline).indices.tolist())}, rounds)
    best = min(ms[peer] for peer in list(runners)[2:])
    draft = verdict(best / ms["draft"], 1.8 if target == 1.5 else None)
    quality = psnr(read(path, sampler), read(path, sampler, True))
    times = (f"{ms[runner]:.0f}" for runner in runners if runner != "draft")
    row(
        path.stem,
        name,
        *times,
        verdict(best / ms["exact"], target),
        f"{best / ms['codec']:.2f}×",
        draft,
        f"{quality:.0f}",
    )


def video(rounds: int) -> None:
    peers = ("decord", *(f"torchcodec {mode}" for mode in SEEK_MODES))
    header("file", "frames", "mediakit, ms", *peers, "speed-up", "ceiling", "with draft", "draft dB")
    sparse = {"1 fps": mk.clips.at_fps(1), "uniform(8)": mk.clips.uniform(8)}
    for options, target in (("", 1.5), ("-bf 0", 1)):
        for path in (footage.video(source, size, 20, options) for source in footage.SOURCES for size in SIZES):
            for name, sampler in sparse.items():
                video_row(path, name, sampler, target, rounds)
    cheap, centres = mk.clips.segments(8, pick="cheap"), mk.clips.segments(8)
    for source in footage.SOURCES:
        for seconds, options in ((15, "-g 50"), (15, "-g 125"), (30, "-g 125"), (60, "-g 125")):
            video_row(footage.video(source, "596x336", seconds, options), "cheap", cheap, 4, rounds, centres)


def image(rounds: int) -> None:
    header("JPEG", "mediakit, ms", "Pillow", "torchvision", "against Pillow", "against torchvision", "dB")
    for (width, height), tiled in product(((1024, 768), (1024, 1024), (4000, 3000)), (False, True)):
        path, targets = footage.photo(width, height, tiled), (2.5, None) if width == 1024 else (None, 3)

        def pillow(path: Path = path) -> torch.Tensor:
            picture = Image.open(path).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
            return torch.from_numpy(np.array(picture)).permute(2, 0, 1)

        runners: dict[str, Callable[[], Any]] = {
            "mediakit": partial(mk.read_image, path, size=SIDE, fit="stretch"),
            "pillow": pillow,
            "torchvision": partial(lambda name: resize(decode_image(name), [SIDE, SIDE]), str(path)),
        }
        ours, *peers = race(runners, 10 * rounds).values()
        ratios = (verdict(peer / ours, target) for peer, target in zip(peers, targets, strict=True))
        quality = psnr(runners["mediakit"](), pillow())
        name = f"{path.stem.removeprefix('photo_')}, {path.stat().st_size // 1000} kB"
        row(name, *(f"{ms:.1f}" for ms in (ours, *peers)), *ratios, f"{quality:.0f}")


def loader(rounds: int) -> None:
    header("size", "workers", "mediakit, videos/s", *(f"torchcodec {mode}" for mode in SEEK_MODES), "speed-up")
    for size, count in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = footage.copies([footage.video(source, size, 20) for source in footage.SOURCES], count, Path(folder))
            ds = mk.from_folder(folder).map(mk.Decode(clips=mk.clips.uniform(8), size=SIDE, fit="stretch"))
            for warm in (True, False):
                ours = mk.Loader(ds, batch_size=4, workers=2)

                def epoch(batches: Iterable[Any], warm: bool = warm, count: int = count) -> None:
                    assert sum(len(b["video"] if isinstance(b, dict) else b) for b in batches) == count
                    if isinstance(batches, mk.Loader) and not warm:
                        batches.close()

                options: dict[str, Any] = {"batch_size": 4, "num_workers": 2, "persistent_workers": warm}
                theirs = [torch.utils.data.DataLoader(TorchcodecClips(paths, mode), **options) for mode in SEEK_MODES]
                ms = race({str(n): partial(epoch, each) for n, each in enumerate([ours, *theirs])}, rounds // 2)
                ours.close()
                mine, *others = (1000 * count / value for value in ms.values())
                rates = (f"{rate:.1f}" for rate in (mine, *others))
                row(size, "running" if warm else "started each epoch", *rates, verdict(mine / max(others), 1.5))


if __name__ == "__main__":
    # The first three fork, so they go before decord loads.
    parts = {"loader": loader, "shards": shards, "web": web, "video": video, "image": image, "chat": chat}
    parts |= {"cache": cache, "table": table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if set(arguments.parts) - set(parts) or arguments.rounds < 2:
        parser.error(f"the parts are {', '.join(parts)}, and --rounds is at least 2")
    torch.set_num_threads(1)
    print(
        ", ".join(
            f"{name} {version(name)}" for name in ("av", "decord", "torchcodec", "pillow", "torch", "transformers")
        )
    )
    for name, part in parts.items():
        if name in (arguments.parts or parts):
            part(arguments.rounds)
