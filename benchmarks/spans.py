"""Many clips of one file, several views of one video, and a span of a long file."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import footage
import torch
from memory import peak_megabytes
from peers import SEEK_MODES, SIDE, psnr, with_decord, with_torchcodec
from timing import as_ratio, header, race, row

import mediakit as mk

Reader = Callable[..., torch.Tensor]
READERS: dict[str, Reader] = {"decord": with_decord}
READERS |= {f"torchcodec {mode}": partial(with_torchcodec, seek_mode=mode) for mode in SEEK_MODES}


def loaded(ds: mk.Dataset, field: str = "video") -> torch.Tensor:
    return torch.cat([batch[field] for batch in mk.Loader(ds, batch_size=8, workers=0)])


def compare(name: str, ds: mk.Dataset, peer: Callable[[Reader], torch.Tensor], rounds: int) -> None:
    runners = {"mediakit": partial(loaded, ds)} | {name: partial(peer, read) for name, read in READERS.items()}
    ours = loaded(ds)
    assert all(psnr(run().reshape(ours.shape), ours) > 30 for run in runners.values()), "the pixels differ"
    own, *theirs = race(runners, rounds // 2).values()
    row(name, *(f"{ms:.0f}" for ms in (own, *theirs)), as_ratio(min(theirs) / own))


def clips_row(path: Path, rounds: int) -> None:
    ds = mk.from_items([path]).flat_map(mk.Chunks(seconds=2, stride=1))
    ds = ds.map(mk.Decode(clips=mk.clips.uniform(8), size=SIDE, fit="stretch"))
    clips = [(round(s["video"].start * 25) + s["video"].indices).tolist() for s in ds]
    compare(f"{path.stem}, {len(clips)} clips", ds, lambda read: torch.stack([read(path, c) for c in clips]), rounds)


def views_rows(path: Path, rounds: int) -> None:
    decode = mk.Decode(clips=mk.clips.window(16, stride=4), size=SIDE, views=mk.Views(clips=5, crops=3))
    ds, video = mk.from_items([path]).map(decode), mk.Video(path)
    clips, width = loaded(ds, "frame_indices")[0, ::3].tolist(), round(SIDE * video.width / video.height)
    corners = 0, (width - SIDE) // 2, width - SIDE

    def each_view(read: Reader) -> torch.Tensor:
        return torch.stack([read(path, c, width=width)[..., x : x + SIDE] for c, x in product(clips, corners)])

    def one_read(read: Reader) -> torch.Tensor:
        wanted = sorted({index for clip in clips for index in clip})
        frames = read(path, wanted, width=width)
        whole = [frames[list(map(wanted.index, clip))] for clip in clips]
        return torch.stack([clip[..., x : x + SIDE] for clip, x in product(whole, corners)])

    compare(f"{path.stem}, 5×3 views, a reader for each", ds, each_view, rounds)
    compare(f"{path.stem}, 5×3 views, one reader", ds, one_read, rounds)


def long_file_row(short: Path, seconds: int, container: str, rounds: int) -> None:
    path, starts = footage.repeated(short, seconds, container), (2, seconds - 18)  # the same pictures
    code = "mk.Video({!r}, start={}, end={}).read(mk.clips.uniform(8), size=224)"

    def read(start: int) -> mk.Clip:
        return mk.Video(path, start=start, end=start + 2).read(mk.clips.uniform(8), size=SIDE)

    times = race({str(start): partial(read, start) for start in starts}, rounds).values()
    peak = peak_megabytes(f"for _ in range(20): {code.format(str(path), starts[1], starts[1] + 2)}")
    row(f"{seconds // 60} min, {container}", *(f"{ms:.0f}" for ms in times), peak)


def spans(rounds: int) -> None:
    header("job", "mediakit, ms", *READERS, "speed-up")
    for source in footage.SOURCES:
        clips_row(footage.video(source, "596x336", 20), rounds)
    for source in footage.SOURCES:
        views_rows(footage.video(source, "596x336", 10), rounds)
    header("2 s of a file of", "at its start, ms", "at its end", "peak MB")
    for container, seconds in product(("mp4", "mkv"), (60, 3600)):
        long_file_row(footage.video("bigbuckbunny.mp4", "596x336", 20), seconds, container, rounds)
