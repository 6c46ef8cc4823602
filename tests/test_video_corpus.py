"""Each file shows what it was built to show."""

import marks
import numpy as np
import pytest
from helpers import barcodes, hwc, reason

import mediakit as mk


def test_count_times_and_size(video_case):
    path, facts = video_case
    video = mk.Video(path)
    assert (len(video), video.width, video.height) == (facts["frames"], facts["width"], facts["height"])
    np.testing.assert_allclose(video.times, facts["times"], atol=0.001)
    assert video.times[-1] < video.duration <= video.times[-1] + 0.121
    if np.allclose(facts["times"], np.arange(len(video)) / 25):
        assert (video.fps, video.duration) == pytest.approx((25, len(video) / 25))


def test_every_frame_alone(video_case):
    path, facts = video_case
    video = mk.Video(path)
    whole = video.read(slice(None)).frames
    assert barcodes(whole) == facts["barcodes"]
    for index in range(len(video)):
        assert video.read([index]).frames[0].equal(whole[index]), index


@pytest.mark.parametrize(
    "options", [{}, {"size": (120, 100), "fit": "stretch"}, {"size": 100, "fit": "longer", "draft": True}]
)
def test_any_order_upright_and_in_colour(video_case, options):
    path, facts = video_case
    indices = np.random.default_rng(0).integers(facts["frames"], size=9).repeat(2)[1:]
    clip = mk.Video(path.read_bytes()).read(indices, **options)
    assert barcodes(clip.frames) == [facts["barcodes"][i] for i in indices]
    assert clip.indices.tolist() == indices.tolist()
    np.testing.assert_allclose(clip.times, np.array(facts["times"])[indices], atol=0.001)
    for frame in hwc(clip.frames):
        assert marks.orientation(frame) == "upright"
        assert marks.colour_error(frame) <= 6


@pytest.mark.parametrize(
    "name, expected",
    [("empty.mp4", "empty"), ("html.mp4", "not_media"), ("no_moov.mp4", "truncated"), ("gone.mp4", "not_found")]
    + [(name, "no_video") for name in ("cover_art.mp3", "aac.m4a", "voice.opus", "unsigned_8bit.wav")],
)
def test_unreadable_files_say_why_and_where(files, name, expected):
    with pytest.raises(mk.MediaError, match=name) as caught:
        mk.Video(files / name)
    assert caught.value.reason == expected


def test_animated_webp(files):
    video = mk.Video(files / "animated.webp")
    assert barcodes(video.read([11, 0, 5, 5]).frames) == [11, 0, 5, 5]
    np.testing.assert_allclose(video.times, np.arange(12) / 25)


def test_decord_is_right_or_refuses(video_case):
    pytest.importorskip("decord")
    path, facts = video_case
    if reason(mk.Video, path, backend="decord") == "unsupported":
        return
    video = mk.Video(path, backend="decord")
    for indices in np.array_split(np.random.default_rng(0).permutation(len(video)), min(len(video), 12)):
        for options in ({}, {"size": (120, 100), "fit": "stretch"}):
            frames = video.read(indices, **options).frames
            assert barcodes(frames) == [facts["barcodes"][i] for i in indices]
            assert marks.orientation(hwc(frames[0])) == "upright"
            assert marks.colour_error(hwc(frames[0])) <= 6


@pytest.mark.parametrize(
    "name",
    [
        "h264_bpyramid.mp4",
        "h264_fragmented.mp4",
        "h264.mkv",
        "h264.flv",
        "vp9.webm",
        "prores.mov",
        "mjpeg.avi",
        "latin1_title.avi",
        "vfr.mp4",
        "rotate_90.mp4",
        "bt709_full.mp4",
    ],
)
def test_decord_gives_its_own_pixels_for_the_documented_kinds(files, name):
    decord = pytest.importorskip("decord")
    expected = decord.VideoReader(str(files / name), width=64, height=48, num_threads=1).get_batch([50, 3]).asnumpy()
    with decord.bridge.use_torch():
        clip = mk.Video(files / name, backend="decord").read([50, 3], size=(48, 64), fit="stretch")
    assert np.array_equal(hwc(clip.frames), expected)
