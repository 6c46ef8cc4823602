"""More files of the corpus's kinds: rarer containers, and traits in combination."""

from fractions import Fraction
from pathlib import Path

import numpy as np
from make_corpus import (
    FPS,
    FRAMES,
    GOP,
    HEIGHT,
    HEVC,
    VP9,
    WIDTH,
    Corpus,
    cards,
    encode,
    ffmpeg,
    h264,
    timeline,
    with_matrix,
)
from PIL import Image

MPEG4 = f"-c:v mpeg4 -q:v 2 -g {GOP} -sc_threshold 1000000000"
MPEG2 = f"-c:v mpeg2video -q:v 2 -bf 2 -g {GOP} -sc_threshold 1000000000"
OPEN_GOP = h264("bframes=3:b-pyramid=normal:open-gop=1")


def write_containers(c: Corpus) -> None:
    for name, trait, codec in (
        ("raw.h264", "no container and no timestamps", h264()),
        ("raw.hevc", "no container, open GOP", HEVC),
        ("open_gop.avi", "an open GOP with false timestamps", OPEN_GOP),
        ("open_gop.ts", "an open GOP with no index", OPEN_GOP),
        ("open_gop.mkv", "an open GOP in Matroska", OPEN_GOP),
        ("open_gop.flv", "an open GOP in FLV", OPEN_GOP),
        ("no_bframes.avi", "H.264 in AVI, in order", h264("bframes=0")),
        ("hevc.ts", "HEVC with no index", HEVC),
        # Older x265 takes this option as a switch, and newer as a count, so one of the two has layers.
        ("hevc_layers_1.mp4", "HEVC with temporal layers", HEVC + ":temporal-layers=1:bframes=4"),
        ("hevc_layers_2.mp4", "HEVC with temporal layers", HEVC + ":temporal-layers=2:bframes=4"),
        ("hevc_radl.mkv", "frames shown before their keyframe", HEVC + f":min-keyint={GOP}:open-gop=0:radl=2"),
        ("camcorder.m2ts", "192-byte cells", h264()),
        ("mpeg2.mpg", "a program stream, where most packets have no timestamp", MPEG2),
        ("mpeg2.ts", "MPEG-2, open GOP", MPEG2),
        ("mpeg2.mxf", "MXF", MPEG2),
        ("mpeg4.mp4", "MPEG-4 B-frames with true timestamps", MPEG4 + " -bf 2"),
        ("theora.ogv", "Theora", f"-c:v libtheora -q:v 9 -g {GOP}"),
        ("sorenson.flv", "Sorenson H.263", f"-c:v flv -q:v 2 -g {GOP}"),
        ("uncompressed.y4m", "no codec", ""),
        ("intra_refresh.mp4", "keyframes that are not whole pictures", h264("bframes=0:intra-refresh=1")),
        ("interlaced.ts", "interlaced H.264", h264("tff=1")),
        ("negative_offsets.mp4", "display offsets below zero", h264() + " -movflags negative_cts_offsets"),
        ("no_edit_list.mp4", "the first frame is not at zero", h264() + " -use_editlist 0"),
        ("clock_wraps.ts", "the 33-bit clock overflows", h264() + " -output_ts_offset 95441"),
    ):
        encode(c.video(name, trait), codec)
    for name, pix_fmt, codec in (
        ("h264_444.mp4", "yuv444p", h264()),
        ("h264_10bit.mkv", "yuv422p10le", h264()),
        ("png.mov", "rgb24", "-c:v png"),
        ("ffv1.mkv", "yuv420p", f"-c:v ffv1 -g {GOP}"),
    ):
        encode(c.video(name, f"stored as {pix_fmt}"), codec, pix_fmt=pix_fmt)
    for name, codec in (("vp8_altref.webm", "libvpx"), ("vp9_altref.webm", "libvpx-vp9")):
        path = c.video(name, "pictures that are decoded but never shown")
        options = f"-c:v {codec} -crf 8 -b:v 1M -auto-alt-ref 1 -lag-in-frames 16 -passlogfile"
        for number in (1, 2):
            ffmpeg("-i", c.root / "uncompressed.y4m", options, c.root / "pass", f"-pass {number}", path)


def write_clocks(c: Corpus, scratch: Path) -> None:
    halves = [scratch / "a.ts", scratch / "b.ts"]
    for path, numbers in zip(halves, np.array_split(np.arange(FRAMES), 2), strict=True):
        encode(path, h264(), cards(numbers))
    c.video("joined.ts", "two recordings, each with its own clock").write_bytes(b"".join(map(Path.read_bytes, halves)))

    encode(plain := scratch / "plain.mp4", h264())
    for name in ("false_times.mp4", "false_times.mkv"):
        ffmpeg("-i", c.root / "open_gop.avi", "-c copy -bsf:v setts=pts=DTS", c.video(name, "remuxed from AVI"))
    whole = plain.read_bytes()
    c.video("all_flagged_key.mp4", "no table of keyframes").write_bytes(whole.replace(b"stss", b"free"))
    at = whole.rindex(b"elst") + 12
    edit = (1200).to_bytes(4) + (int.from_bytes(whole[at + 4 : at + 8]) + 30 * 512).to_bytes(4)
    path = c.video("edit_both_ends.mp4", "an edit list hides a whole GOP, and the end", **timeline(range(30, 60)))
    path.write_bytes(whole[:at] + edit + whole[at + 8 :])

    # The B-frames after the new first keyframe lean on a picture that is gone.
    for name, codec in (
        ("cut_open_gop.ts", OPEN_GOP),
        ("cut_open_gop.mkv", HEVC),
        ("cut_open_gop.avi", MPEG4 + " -bf 2"),
    ):
        encode(source := scratch / name, codec)
        path = c.video(name, "begins at the keyframe of an open GOP", **timeline(range(GOP, FRAMES)))
        ffmpeg("-i", source, "-c copy -bsf:v noise=drop=lt(n\\,5)", scratch / f"dropped_{name}")
        renumber = "-bsf:v setts=pts=N:dts=N" if path.suffix == ".avi" else ""
        ffmpeg("-v fatal -i", scratch / f"dropped_{name}", "-c copy", renumber, path)

    kept = [n for n in range(FRAMES) if not 30 <= n < 40]
    path = c.video("dropped_frames.avi", "empty chunks hold a frame", **timeline(kept, [n / FPS for n in kept]))
    encode(path, MPEG4, filters="select='not(between(n,30,39))'")
    rate = Fraction(24000, 1001)
    times = [float(n / rate) for n in range(FRAMES)]
    encode(c.video("film.mkv", "23.976 fps on a millisecond clock", **timeline(times=times)), h264(), fps=rate)
    encode(c.video("raw_film.h264", "the rate is in the stream alone", **timeline(times=times)), h264(), fps=rate)


def write_two_tracks(c: Corpus, scratch: Path) -> None:
    encode(small := scratch / "small.mp4", h264(), cards(range(100, 110), 80, 48))
    path = c.video("two_tracks.mkv", "a small preview track comes first")
    ffmpeg("-i", small, "-i", c.root / "mpeg4.mp4", "-map 0 -map 1 -c copy -disposition:v default", path)


def write_pictures(c: Corpus) -> None:
    upright = cards()
    for name, matrix, stored in (
        ("mirrored.mp4", (-1, 0, 0, 1), upright[:, :, ::-1]),
        ("upside_down.mp4", (1, 0, 0, -1), upright[:, ::-1]),
        ("transposed.mp4", (0, 1, 1, 0), upright.swapaxes(1, 2)),
        ("transverse.mp4", (0, -1, -1, 0), upright.swapaxes(1, 2)[:, ::-1, ::-1]),
    ):
        encode(path := c.video(name, "a display matrix that mirrors"), h264(), stored)
        path.write_bytes(with_matrix(path.read_bytes(), *matrix))
    path = c.video("rotated_anamorphic.mp4", "wide pixels, then a turn")
    encode(path, h264(), np.rot90(cards(height=72), axes=(1, 2)), filters="setsar=4/3")
    path.write_bytes(with_matrix(path.read_bytes(), 0, 1, -1, 0))
    encode(
        c.video("narrow_pixels.webm", "the container alone gives the shape"),
        VP9,
        cards(width=200),
        filters="setsar=4/5",
    )
    encode(c.video("anamorphic.ts", "the stream alone gives the shape"), h264(), cards(width=120), filters="setsar=4/3")

    first, *rest = map(Image.fromarray, upright)
    delays = [30, 70] * (FRAMES // 2)
    facts = timeline(times=[sum(delays[:n]) / 1000 for n in range(FRAMES)])
    first.save(
        c.video("uneven.webp", "WebP with uneven delays", **facts), append_images=rest, duration=delays, lossless=True
    )
    poster = Image.new("RGB", (WIDTH, HEIGHT))
    path = c.video("poster.png", "APNG whose still picture is no frame", **facts)
    poster.save(path, append_images=[first, *rest], duration=delays, default_image=True)
    path = c.video("no_delay.gif", "delays of 0 play at 10 fps", **timeline(times=[n / 10 for n in range(FRAMES)]))
    first.save(path, append_images=rest, duration=0)


def make_more(root: Path) -> dict:
    """Write the files under `root`, and return what they must show."""
    corpus, scratch = Corpus(root), root / "scratch"
    scratch.mkdir(parents=True)
    write_containers(corpus)
    write_clocks(corpus, scratch)
    write_two_tracks(corpus, scratch)
    write_pictures(corpus)
    return corpus.expected
