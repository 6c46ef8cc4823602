"""Tone-mapped reads beside the same reads by the last commit that did not convert colours, which git provides.

python benchmarks/colour.py runs it alone.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from time import process_time
from typing import Any

import footage
from timing import header, race, row

import mediakit as mk

BEFORE = "d140add"
CURVES = {"HLG": "arib-std-b67", "PQ": "smpte2084"}


@contextmanager
def earlier() -> Iterator[Any]:
    """Its `Video`, from a package of another name, so that the two take turns in one process."""
    with tempfile.TemporaryDirectory() as root:
        git = ["git", "archive", "--prefix=mediakit_before/", f"{BEFORE}:mediakit"]
        archive = subprocess.run(git, cwd=Path(__file__).resolve().parents[1], capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", root], input=archive.stdout, check=True)
        sys.path.append(root)
        try:
            yield import_module("mediakit_before.decode.video").Video
        finally:
            sys.path.remove(root)


def phone_video(curve: str | None) -> Path:
    """As a phone records: 1080p HEVC at 8 Mbit/s, with a keyframe each second. With no curve it is ordinary 8-bit."""
    path = footage.DATA / f"phone_{curve or 'ordinary'}.mp4"
    if not path.exists():
        source, draft = footage.original("bigbuckbunny.mp4"), path.with_suffix(".part")
        picture = "scale=1920:1080"
        if curve:
            picture += f",zscale=tin=bt709:pin=bt709:min=bt709:t={curve}:p=bt2020:m=bt2020nc:npl=300,format=yuv420p10le"
            picture += f" -color_trc {curve} -color_primaries bt2020 -colorspace bt2020nc"
        options = f"-t 4 -an -vf {picture} -c:v libx265 -preset veryfast -b:v 8M -x265-params log-level=error:keyint=25"
        subprocess.run(["ffmpeg", "-v", "error", "-y", "-i", source, *options.split(), "-f", "mp4", draft], check=True)
        draft.rename(path)
    return path


def colour(rounds: int) -> None:
    spread, window = range(6, 100, 12), range(16)
    reads = {
        "8 spread frames at 224": (spread, 224),
        "16 frames in a row at 224": (window, 224),
        "16 frames in a row at 480": (window, 480),
        "8 spread frames at 1080p": (spread, None),
        "16 frames in a row at 1080p": (window, None),
    }
    header("file", "read", "CPU ms now", f"at {BEFORE}", "ratio")
    with earlier() as before:
        for name, curve in (CURVES | {"8-bit": None}).items():
            path = phone_video(curve)
            for title, (frames, size) in reads.items():
                runners = {
                    label: lambda kind=kind, path=path, frames=frames, size=size: kind(path).read(frames, size=size)
                    for label, kind in {"now": mk.Video, "before": before}.items()
                }
                now, then = race(runners, rounds // 2, process_time).values()
                row(name, title, f"{now:.0f}", f"{then:.0f}", f"{now / then:.2f}×")


if __name__ == "__main__":
    colour(7)
