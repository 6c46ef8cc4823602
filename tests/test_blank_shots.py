"""No shot begins with, ends with or consists of blank frames."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import reasons, run
from PIL import Image, ImageDraw, ImageOps

import mediakit as mk
from mediakit.stored.measures import asked
from mediakit.stored.measures.cuts import find_changes
from mediakit.testing.edited import _pan
from mediakit.testing.samples import write_video

measure = partial(mk.measure, measures="cuts", progress=False, workers=0)
FPS, SIZE = 25, (256, 144)
HILLS, DUNES = _pan("green hills", 2), _pan("yellow dunes", 2)
COLOURS = ["black", "white", "#d01020", "#0000ff", "grey"]


def plain(colour, count):
    return [Image.new("RGB", SIZE, colour)] * count


def fade(frames, colour, shares):
    return [Image.blend(plain(colour, 1)[0], frame, share) for frame, share in zip(frames, shares, strict=False)]


def film(tmp_path, frames):
    write_video(tmp_path / "film.mp4", frames, FPS)
    ds = mk.from_items([{"key": "v", "video": tmp_path / "film.mp4"}])
    return ds.join(measure(ds, None))


def spans(ds, **options):
    """In frames."""
    return [(round(s["span"].start * FPS), round(s["span"].end * FPS)) for s in ds.flat_map(mk.Shots(**options))]


@pytest.mark.parametrize(
    ("colour", "count"), [("black", 25), ("black", 60), *zip(COLOURS, [1, 5, 12, 40, 25], strict=True)]
)
def test_a_lead_in_a_pause_and_a_tail(tmp_path, colour, count):
    blank = plain(colour, count)
    ds = film(tmp_path, blank + HILLS + blank + DUNES + blank)
    assert spans(ds) == [(count, count + 50), (2 * count + 50, 2 * count + 100)]
    assert ds[0]["shots"] == 2 and ds[0]["cuts"][0] == pytest.approx(count / FPS)
    assert set(reasons(run(ds.flat_map(mk.Shots()))[1]).values()) == {"blank"}


@pytest.mark.parametrize("colour", COLOURS[:3])
@pytest.mark.parametrize("faintest", [0, 0.06])
def test_fades(tmp_path, colour, faintest):
    rising = np.linspace(faintest, 1, 13)[:-1]
    one, other = (
        fade(own, colour, rising) + own[12:38] + fade(own[38:], colour, rising[::-1]) for own in (HILLS, DUNES)
    )
    assert np.ravel(spans(film(tmp_path, one + other))) == pytest.approx([12, 38, 62, 88], abs=2)


def night():
    return [frame.point(lambda level: level // 14) for frame in HILLS]


def lamp():
    ImageDraw.Draw(frame := plain("black", 1)[0]).ellipse((60, 40, 63, 43), "#ffe0a0")
    return [frame] * 50


def slide(ground, ink):
    ImageDraw.Draw(frame := plain(ground, 1)[0]).text((100, 60), "Part 2", ink)
    return [frame] * 50


@pytest.mark.parametrize("frames", [night(), lamp(), slide("white", "black"), slide("black", "white")])
def test_a_night_scene_or_a_slide_is_not_blank(tmp_path, frames):
    assert spans(film(tmp_path, frames)) == [(0, 50)]
    assert spans(film(tmp_path, plain("black", 20) + frames)) == [(20, 70)]
    assert film(tmp_path, DUNES + frames + DUNES)[0]["blanks"] == []


def test_grain_and_bars_are_no_picture(tmp_path):
    rng = np.random.default_rng(0)
    grain = [Image.fromarray(rng.normal(16, 3, (*SIZE[::-1], 3)).astype(np.uint8)) for _ in range(20)]
    assert spans(film(tmp_path, grain + HILLS)) == [(20, 70)]
    assert spans(film(tmp_path, [ImageOps.expand(own, (0, 22)) for own in plain("white", 20) + HILLS])) == [(20, 70)]


def test_a_video_with_no_picture_has_no_shot(tmp_path):
    ds = film(tmp_path, plain("black", 30) + plain("#0000ff", 30))
    assert spans(ds) == [] and ds[0]["shots"] == 0 and ds[0]["blanks"] == [0, 2.4]


def test_a_flash_stays_inside_a_shot_and_begins_no_part(tmp_path):
    ds = film(tmp_path, HILLS[:25] + plain("white", 2) + HILLS[27:])
    assert spans(ds) == [(0, 50)] and spans(ds, max_seconds=1) == [(0, 25), (27, 50)]


def test_a_span_and_a_new_encoding_keep_their_blank_frames_out(tmp_path):
    ds = film(tmp_path, plain("black", 25) + HILLS + plain("black", 10) + DUNES)
    assert spans(ds.map(lambda sample: sample | {"span": mk.Span(0.4, 3.2)})) == [(25, 75)]
    mk.write_shards(ds, tmp_path / "shards", video=mk.Encode(size=72, fps=5), progress=False, workers=0)
    assert spans(mk.from_shards(tmp_path / "shards")) == [(25, 75), (85, 135)]


def test_blank_frames_across_the_blocks_of_a_long_video():
    frames = np.repeat(np.kron(np.random.default_rng(0).integers(0, 255, (1, 3, 9, 16)), np.ones((4, 4))), 1700, 0)
    frames[1490:1550] = 0
    found = find_changes(frames.astype(np.uint8), np.arange(1700) / FPS)
    assert np.flatnonzero(found.is_blank).tolist() == list(range(1490, 1550)) and found.cuts == [59.6, 62]


def test_cuts_of_an_earlier_release_are_refused_and_measured_again(tmp_path):
    earlier = Path(__file__).parent / "stored/measures_v1"
    assert not (earlier / "_parts" / asked.asked_for("cuts", None, None)[0][1].folder).exists()
    out, squares = shutil.copytree(earlier, tmp_path / "out"), mk.from_folder(earlier.parent / "squares")
    assert "blanks" not in squares.join(out)[0] and measure(squares, out).blanks.tolist() == [[]] * 5

    write_video(tmp_path / "film.mp4", plain("black", 25) + HILLS, FPS)
    ds = mk.from_items([{"key": "v", "video": tmp_path / "film.mp4"}])
    with pytest.raises(ValueError, match=r"run mk\.measure again"):
        spans(ds.join(measure(ds, out).drop(columns="blanks")))
    measure(ds, out)
    assert spans(ds.join(out)) == [(25, 75)]
    assert spans(ds.join(pd.DataFrame({"cuts": [[2.0]]}, ["v"]))) == [(0, 50), (50, 75)]  # a user's own
