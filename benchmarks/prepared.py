"""Prepared video and `tolerance=` against the peers on the original, and threads on one long video."""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from time import process_time

import footage
from peers import SEEK_MODES, SIDE, psnr, with_decord, with_torchcodec
from timing import as_ratio, header, race, row
from video import read

import mediakit as mk

EXACT, LOOSE = mk.clips.uniform(8), mk.clips.uniform(8, tolerance=0.35)


def _best_peer(path: Path, rounds: int) -> float:
    indices = EXACT(mk.Video(path).timeline).indices.tolist()
    peers = {mode: partial(with_torchcodec, path, indices, mode) for mode in SEEK_MODES}
    return min(race(peers | {"decord": partial(with_decord, path, indices)}, rounds, process_time).values())


def prepared(rounds: int) -> None:
    ratios = "against the peers on the original", "on the same file", "with tolerance, on the original"
    header("original", "ms", "with tolerance", *ratios, "dB", "dB at the stored size", "size", "pays after epochs")
    for source, size in product(footage.SOURCES, footage.SIZES):
        original = footage.video(source, size, 20)
        with tempfile.TemporaryDirectory() as folder:
            began, ds = process_time(), mk.from_items([{"key": "copy", "video": original}])
            report = mk.write_folder(ds, folder, video=mk.Encode(size=256), progress=False, workers=0)
            copy, spent = Path(folder, "copy.mp4"), 1000 * (process_time() - began)
            runners = {"exact": partial(read, copy, EXACT), "loose": partial(read, copy, LOOSE)}
            exact, loose = race(runners, 3 * rounds, process_time).values()
            before, same = _best_peer(original, rounds // 2), _best_peer(copy, 3 * rounds)
            (ours,) = race({"ours": partial(read, original, EXACT)}, 2, process_time).values()
            row(
                original.stem.replace("bigbuckbunny", "bunny"),
                f"{exact:.0f}",
                f"{loose:.0f}",
                as_ratio(before / exact),
                as_ratio(same / exact),
                as_ratio(before / loose),
                f"{psnr(read(original, EXACT), read(copy, EXACT)):.1f}",
                f"{report.prepared['psnr']:.1f}",
                f"{report.prepared['size_ratio']:.2f}",
                f"{(spent - ours) / (ours - exact):.0f}",  # less the writer's own trial read
            )


def threads(rounds: int) -> None:
    header("file", "frames", "one thread, ms", "two threads", "speed-up in wall time")
    for source in footage.SOURCES:
        video = mk.Video(path := footage.repeated(footage.video(source, "596x336", 20), 600))
        runners = {str(count): partial(video.read, mk.clips.uniform(32), size=SIDE, threads=count) for count in (1, 2)}
        one, two = race(runners, rounds).values()
        row(
            path.stem.replace("bigbuckbunny", "bunny"),
            "uniform(32)",
            f"{one:.0f}",
            f"{two:.0f}",
            as_ratio(one / two),
        )
