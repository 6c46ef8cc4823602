import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import barcodes, reason

import mediakit as mk
from mediakit import Timeline, clips

# Results of SmolVLM2's clip sampling (`spread`) and of ai-toolkit's frame counts (`snap`).
REFERENCE = json.loads(Path(__file__).with_name("reference_values.json").read_text())
NTSC = Fraction(30000, 1001)


@pytest.mark.parametrize("case", REFERENCE["spread"])
def test_spread_equals_smolvlm2(case):
    sampler = clips.spread(case["frames_per_clip"], case["fps"], case["max_clips"])
    chosen = sampler(Timeline.constant(case["num_frames"], case["video_fps"]), None)
    assert (chosen.indices.tolist(), chosen.frames_per_clip) == (case["indices"], case["frames_per_clip"])


@pytest.mark.parametrize("case", REFERENCE["snap"])
def test_on_grid_equals_ai_toolkit(case):
    timeline = Timeline.constant(case["num_frames"], case["video_fps"])
    chosen = clips.on_grid(case["fps"], case["multiple"], trim=case["trim"])(timeline, None)
    assert (len(chosen.indices), chosen.fps) == (case["count"], case["fps"])
    if case["trim"]:
        error = timeline.times[chosen.indices] - np.arange(case["count"]) / case["fps"]
        assert np.abs(error).max() <= 0.5 / case["video_fps"] + 1e-9 and not chosen.retimed
    else:
        assert chosen.indices[[0, -1]].tolist() == [0, case["num_frames"] - 1]
        assert chosen.retimed == ((case["count"] - 1) * case["video_fps"] != (case["num_frames"] - 1) * case["fps"])


@pytest.mark.parametrize("rate", [24, 25, NTSC, 60])
def test_on_grid_counts_match_exact_arithmetic(rate):
    for frames in range(1, 200):
        timeline = Timeline.constant(frames, rate)
        for fps, multiple, offset in ((24, 4, 1), (16, 17, 5), (25, 8, 0)):
            d, sampler = int(Fraction(frames) / rate * fps), clips.on_grid(fps, multiple, offset=offset)
            if d < (offset or multiple):
                assert reason(sampler, timeline) == "too_short"
            else:
                assert len(sampler(timeline).indices) == (d - offset) // multiple * multiple + offset


def test_spread_gives_one_clip_of_a_very_short_video():
    assert clips.spread(4, 1, 8)(Timeline.constant(2, 25)).indices.tolist() == [0, 0, 1, 1]
    assert clips.spread(4, 1, 8)(Timeline.constant(1, 25)).indices.tolist() == [0] * 4


def test_uniform_is_rounded_linspace_at_a_constant_rate():
    for frames in range(1, 80):
        for n in (2, 3, 8, 16):
            expected = [round(Fraction(k * (frames - 1), n - 1)) for k in range(n)]
            assert clips.uniform(n)(Timeline.constant(frames, NTSC)).indices.tolist() == expected


def test_at_fps_does_not_drift():
    timeline = Timeline.constant(215_784, NTSC)
    times = timeline.times[clips.at_fps(1)(timeline).indices]
    assert len(times) == 7200 and np.abs(times - np.arange(7200)).max() <= 0.5 / NTSC + 1e-9


def test_at_fps_under_and_over_the_cap():
    timeline = Timeline.constant(2500, 25)
    assert clips.at_fps(1, max_frames=500)(timeline).indices.tolist() == list(range(0, 2500, 25))
    thinned = clips.at_fps(1, max_frames=12)(timeline)
    assert (thinned.indices.tolist(), thinned.fps) == (list(range(0, 2500, 225)), pytest.approx(1 / 9))
    start = clips.at_fps(1, max_frames=3, keep="start")(timeline)
    assert (start.indices.tolist(), start.fps) == ([0, 25, 50], 1)


def test_windows_reach_every_start_and_keep_their_rate():
    timeline, rng = Timeline.constant(30, 25), np.random.default_rng(0)
    plain = {tuple(clips.window(28)(timeline, rng).indices) for _ in range(100)}
    assert plain == {tuple(range(start, start + 28)) for start in range(3)}
    windows = [clips.window(17, fps=16)(timeline, rng) for _ in range(100)]
    assert {chosen.indices[0] for chosen in windows} == set(range(5))
    for chosen in windows:
        times = timeline.times[chosen.indices]
        assert np.abs(times - times[0] - np.arange(17) / 16).max() <= 0.02 + 1e-9
        assert (chosen.fps, chosen.retimed) == (16, False)


def test_a_window_of_a_short_video():
    timeline = Timeline.constant(25, 25)
    assert not clips.window(16, fps=16, short="error")(timeline).retimed
    assert reason(clips.window(17, fps=16, short="error"), timeline) == "too_short"
    chosen = clips.window(49, fps=16)(timeline)
    assert (chosen.indices[::2].tolist(), chosen.fps, chosen.retimed) == (list(range(25)), 16, True)


def test_variable_rate_follows_time_not_index(files):
    video = mk.Video(files / "vfr.mp4")  # frames 0-40 at 50 fps, then 10 fps
    assert barcodes(video.read(clips.at_fps(1)).frames) == [0, 42, 52, 62]
    assert barcodes(video.read(clips.uniform(4)).frames) == [0, 45, 58, 71]
    with pytest.raises(mk.MediaError, match=r"vfr\.mp4"):
        video.read(clips.window(100, short="error"))


def test_cheap_frames_report_their_true_time(files):
    clip = mk.Video(files / "h264_bframes.mp4").read(clips.segments(4, pick="cheap"))
    assert barcodes(clip.frames) == clip.indices.tolist() == [0, 24, 48, 54]
    np.testing.assert_allclose(clip.times, [0, 0.96, 1.92, 2.16])


@pytest.mark.parametrize("seed", range(100))
def test_properties_on_any_timeline(seed):
    rng = np.random.default_rng(seed)
    count, n, fps = int(rng.choice([1, 2, 7, 300])), int(rng.integers(1, 20)), rng.uniform(0.2, 60)
    gaps = rng.choice([0, 0.01, 0.04, 0.04, 3], count - 1)
    times = np.concatenate([[0], gaps.cumsum()])
    timeline = Timeline(times, keyframes=rng.integers(count, size=5), duration=times[-1] + 0.04)
    parts = [clips.segments(n, pick=pick) for pick in ("center", "random", "cheap")]
    exact = [clips.uniform(n), clips.window(n), clips.window(n, fps=fps), *parts]
    for sampler in [
        *exact,
        clips.at_fps(fps, max_frames=n),
        clips.spread(n, fps, 3),
        clips.on_grid(fps, 4, trim=False),
    ]:
        chosen = sampler(timeline, np.random.default_rng(seed))
        assert chosen.indices[0] >= 0 and chosen.indices[-1] < count and (np.diff(chosen.indices) >= 0).all()
        assert np.array_equal(chosen.indices, sampler(timeline, np.random.default_rng(seed)).indices)
        assert 0 < chosen.fps < np.inf
        assert sampler not in exact or len(chosen.indices) == n
    part_of = np.floor((times + 1e-7) / timeline.duration * n)
    cost = [i - max(k for k in timeline.keyframes if k <= i) for i in range(count)]
    for sampler in parts:
        for part, index in enumerate(sampler(timeline, rng).indices):
            if len(members := np.flatnonzero(part_of == part)):
                assert index in members
                assert sampler.pick != "cheap" or cost[index] == min(cost[i] for i in members)


@pytest.mark.parametrize(
    "make",
    [
        lambda: clips.uniform(0),
        lambda: clips.at_fps(-1),
        lambda: clips.at_fps(1, max_frames=0),
        lambda: clips.window(4, short="pad"),
        lambda: clips.segments(4, pick="centre"),
        lambda: clips.spread(1.5, 1, 1),
        lambda: clips.on_grid(16, 17, offset=5, max_frames=4),
        lambda: Timeline([0, 2, 1]),
        lambda: Timeline.constant(0, 25),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(ValueError, match="must"):
        make()
