"""A span gives the frames and the sound of its own stretch of a file, to every step."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import barcodes, dropped, levels, movie, picture, reason, reasons, run, write_files
from make_corpus import cards, ffmpeg
from numbered import CONTAINERS, FPS, RATE, numbered, seconds_heard, sound
from PIL import Image

import mediakit as mk
from mediakit.testing.server import serve

ALL = slice(None)
containers = pytest.mark.parametrize(("suffix", "options"), CONTAINERS)


def part(start, end, video=None, **fields):
    return mk.from_items([{"video": video or numbered(), "span": mk.Span(start, end), **fields}])


def test_spans_of_every_file_in_the_corpus(video_case):
    path, facts = video_case
    times, rng = np.array(facts["times"]), np.random.default_rng(0)
    pairs = [sorted(rng.choice(len(times), 2, replace=False)) for _ in range(4 if len(times) > 1 else 0)]
    for first, stop in [*pairs, (len(times) - 1, None), (len(times) // 3, None)]:
        for early in (0, 0.004):  # on a frame's own time, and between two frames
            start, end = max(times[first] - early, 0), None if stop is None else times[stop] - early
            video = mk.Video(path, start=start, end=end)
            clip = video.read(ALL)
            assert barcodes(clip.frames) == facts["barcodes"][first:stop], (start, end)
            assert clip.indices.tolist() == list(range(len(video)))
            np.testing.assert_allclose(clip.times, times[first:stop] - times[first], atol=0.0015)
            assert clip.start == video.start == pytest.approx(times[first], abs=0.001)


@containers
def test_a_span_has_the_same_pixels_as_the_whole_file(suffix, options):
    path = numbered(suffix, options=options)
    whole, rng = mk.Video(path).read(ALL).frames, np.random.default_rng(1)
    for first in rng.integers(240, size=12):
        video = pickle.loads(pickle.dumps(mk.Video(path, start=first / FPS, end=(first + 10) / FPS)))
        assert (video.duration, video.fps) == pytest.approx((0.4, FPS), abs=0.002)
        assert video.read([9, 0, 4]).frames.equal(whole[first + np.array([9, 0, 4])])


@pytest.mark.parametrize(
    "sampler",
    [
        mk.clips.uniform(5),
        mk.clips.at_fps(3),
        mk.clips.window(8, stride=3),
        mk.clips.window(8, fps=10, position="center"),
        mk.clips.segments(4, pick="random"),
        mk.clips.spread(2, 2, 8),
        mk.clips.on_grid(8, 4),
        mk.clips.at_times([1.5, 0]),
    ],
    ids=repr,
)
def test_a_sampler_takes_of_a_span_what_it_takes_of_a_file_cut_to_it(sampler):
    cut, span = mk.Video(numbered(frames=50)).read(sampler, rng=3), mk.Video(numbered(), start=4, end=6)
    clip = span.read(sampler, rng=3)
    assert barcodes(clip.frames) == (cut.indices + 100).tolist()
    np.testing.assert_allclose([*clip.times, clip.duration], [*cut.times, 2], atol=1e-6)


def test_decord_reads_spans():
    pytest.importorskip("decord")
    assert barcodes(mk.Video(numbered(), start=4, end=6, backend="decord").read([0, -1]).frames) == [100, 149]


def test_a_span_within_a_held_frame_shows_that_frame():
    video = mk.Video(movie([10, 20, 30], fps=1), start=1.25, end=1.75)
    assert (levels(video.read(ALL).frames), video.start, video.duration) == ([20], 1.25, 0.5)


@containers
def test_an_end_just_past_the_files_is_cut_to_fit_and_other_bad_spans_are_reported(suffix, options):
    spans = [(9, 11), (9, 11.2), (3, 3), (5, 4), (10, 10.5), (60, 70), (-1, 2), (float("nan"), 2)]
    ds = mk.from_items({"video": numbered(suffix, options=options), "span": mk.Span(*span)} for span in spans)
    (sample,), report = run(ds.map(mk.Decode(clips=ALL)))
    assert barcodes(sample["video"].frames) == list(range(225, 250)) and sample["video"].duration == pytest.approx(1)
    assert reasons(report) == dict.fromkeys("1234567", "bad_span")


def test_what_is_no_span():
    with pytest.raises(TypeError, match="number of seconds"):
        mk.Span("0:10", 20)
    sample = mk.Decode(clips=[0, -1])({"video": numbered(), "span": (2, 4)})
    assert (barcodes(sample["video"].frames), sample["span"]) == ([0, 249], (2, 4))
    assert reason(mk.Decode(), {"image": picture(0), "span": mk.Span(1, 2)}) == "bad_span"


def test_a_span_of_a_video_that_is_cut_already_counts_from_its_start():
    ds = part(1, 2, mk.Video(numbered(), start=4, end=8)).map(mk.Quality(min_side=8), mk.Decode(clips=[0, -1]))
    for options in ({}, {"batch_frames": 8}):
        ((sample,), _) = run(ds, **options)
        assert (barcodes(sample["video"].frames), sample["video"].start) == ([125, 149], 5)


@containers
def test_over_http_only_the_spans_packets_are_read(suffix, options, tmp_path):
    noisy = (
        f"-f lavfi -i testsrc2=s=160x96:d=4,noise=alls=60:allf=t -g 25 -b:v 6M -f {suffix.replace('mkv', 'matroska')}"
    )
    ffmpeg(noisy, "-c:v libvpx -cpu-used 16" if suffix == "webm" else "-preset ultrafast", short := tmp_path / "short")
    ffmpeg("-stream_loop 19 -i", short, f"-c copy {options}", path := tmp_path / f"long.{suffix}")
    with serve(tmp_path) as server:
        clip = mk.Video(f"{server.url}/{path.name}", start=70, end=71).read([0, -1])
    assert clip.frames.equal(mk.Video(path).read([1750, 1774]).frames)
    assert server.sent < path.stat().st_size / 5


def test_quality_judges_the_span():
    frames = [np.zeros((96, 160, 3), np.uint8)] * 10 + list(cards(range(10)))
    ds = mk.from_items({"video": frames, "fps": 5, "span": mk.Span(start, start + 2)} for start in (0, 2))
    assert reasons(run(ds.map(mk.Quality(min_side=8)))[1]) == {"0": "blank"}


def test_buckets_count_the_spans_frames():
    ds = mk.from_items({"video": numbered(), "span": mk.Span(n, n + 1 + n % 2)} for n in range(4))
    ds = ds.map(mk.Bucket(resolution=124, multiple=32), mk.Decode(clips=mk.clips.at_fps(5)))
    batches = {tuple(batch["key"]): batch for batch in mk.Loader(ds, batch_size=2, workers=0)}
    assert {keys: batch["video"].shape[1] for keys, batch in batches.items()} == {("0", "2"): 5, ("1", "3"): 10}
    assert barcodes(batches["1", "3"]["video"][:, 1]) == [30, 80]


def test_companions_are_cut_with_their_video(tmp_path):
    write_files(tmp_path, {"videos/a.mp4": numbered().read_bytes(), "controls/a.mp4": numbered("mkv").read_bytes()})
    ds = mk.from_folder(tmp_path / "videos").map(lambda sample: sample | {"span": mk.Span(4, 6)})
    sample = ds.map(mk.Companions("control", tmp_path / "controls"), mk.Decode(clips=[0, 10, -1]))[0]
    assert barcodes(sample["video"].frames) == barcodes(sample["control"]) == [100, 110, 149]


@containers
def test_a_clips_sound_is_that_of_its_span(suffix, options):
    decode = mk.Decode(clips=mk.clips.at_fps(5), audio=True, sample_rate=RATE, channels=1)
    audio = part(4, 6, numbered(suffix, options=options)).map(decode)[0]["audio"]
    assert seconds_heard(audio.samples, RATE) == [4, 4, 5, 5] and audio.samples.shape == (1, 2 * RATE)


@pytest.mark.parametrize(("span", "real"), [(None, 10), (mk.Span(2, 5), 3)])
def test_sound_past_the_end_is_silent_and_masked(span, real):
    ds = mk.from_items([{"video": numbered("mov"), "span": span}])
    (batch,) = mk.Loader(ds.map(mk.Decode(clips=mk.clips.uniform(4), audio=True, sample_rate=RATE)), workers=0)
    mask = batch["audio_mask"][0]
    assert mask[: real * RATE].all() and not mask[real * RATE :].any()
    assert not batch["audio"][0][:, ~mask].any()


def test_a_sound_file_is_cut_too():
    decode = mk.Decode(clips=mk.clips.at_fps(5), audio=True)
    alone = mk.from_items({"audio": sound(), "span": mk.Span(*span)} for span in [(3, 5), (9, 10.5), (9, 12), (11, 12)])
    samples, report = run(alone.map(mk.Decode()))
    assert [seconds_heard(s["audio"].samples, 44100, 1) for s in samples] == [[3, 4], [9]]
    assert reasons(report) == {"2": "bad_span", "3": "bad_span"}
    assert seconds_heard(part(3, 5, movie([0] * 50, 5), audio=sound()).map(decode)[0]["audio"].samples, 44100, 1) == [
        3,
        4,
    ]


def test_a_looped_clip_has_looped_sound():
    sample = part(3, 5).map(mk.Decode(clips=mk.clips.window(25, fps=5, short="loop"), audio=True))[0]
    assert barcodes(sample["video"].frames) == [75 + 5 * n % 50 for n in range(25)]
    assert seconds_heard(sample["audio"].samples, 44100, 1) == [3, 4, 3, 4, 3]


def test_windows_and_times():
    video = mk.Video(numbered())
    assert barcodes(video.read(mk.clips.window(4, stride=3, position="center")).frames) == [120, 123, 126, 129]
    assert barcodes(video.read(mk.clips.window(4, stride=83)).frames) == [0, 83, 166, 249]
    assert barcodes(video.read(mk.clips.window(4, stride=100, short="loop")).frames) == [0, 100, 200, 50]
    assert barcodes(video.read(mk.clips.at_times([9, 0.13, 9])).frames) == [225, 3, 225]
    assert reason(video.read, mk.clips.at_times([11])) == "too_short"
    near = video.read(mk.clips.at_times([2.2], tolerance=0.3))
    assert (barcodes(near.frames), near.times.tolist()) == ([50], [2])


def frames_as(form, folder):
    pixels = cards(range(10))
    if form == "paths":
        for number, frame in enumerate(pixels):
            Image.fromarray(frame).save(folder / f"{9 - number}.png")  # the list's order counts, not the names'
        return [str(folder / f"{9 - number}.png") for number in range(10)]
    tensor = torch.from_numpy(pixels).movedim(-1, 1)
    forms = {"array": pixels, "arrays": list(pixels), "tensor": tensor, "tensors": list(tensor)}
    return forms.get(form, list(map(Image.fromarray, pixels)))


@pytest.mark.parametrize("form", ["array", "arrays", "tensor", "tensors", "pillow", "paths"])
def test_a_video_of_frames(form, tmp_path):
    frames = frames_as(form, tmp_path)
    assert barcodes(mk.Video(frames, fps=5, start=1).read(ALL).frames) == [5, 6, 7, 8, 9]
    ds = mk.from_items([{"video": frames, "fps": 5, "span": mk.Span(0.4, 1.6)}])
    ds = ds.map(mk.Quality(min_side=8), mk.Decode(clips=mk.clips.at_fps(2.5), size=(48, 80)))
    (batch,) = mk.Loader(ds, workers=int(form == "array"))
    assert barcodes(batch["video"][0]) == [2, 4, 6] and batch["times"][0].tolist() == pytest.approx([0, 0.4, 0.8])


def test_frames_that_cannot_be_a_video():
    with pytest.raises(TypeError, match="uint8"):
        mk.Video(np.zeros((2, 8, 8, 3)))
    with pytest.raises(TypeError, match=r"\[T,H,W,3\]"):
        mk.Video(np.zeros((8, 8, 3), np.uint8))
    assert reason(mk.Video, []) == "empty"


def chat(folder, parts, **fields):
    shutil.copy(numbered(), folder / "a.mp4")
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "Cards."}]
    (folder / "chats.jsonl").write_text(json.dumps({"messages": messages, **fields}))
    return mk.from_chats(folder / "chats.jsonl")


def ends(ds):
    clips = ds.map(mk.Decode(clips=[0, -1]))[0]["video"]
    return [barcodes(clip.frames) for clip in (clips if isinstance(clips, list) else [clips])]


def test_a_chat_names_a_span_in_a_part_or_in_the_record(tmp_path):
    video = {"type": "video", "video": "a.mp4"}
    assert ends(chat(tmp_path, [video | {"video_start": 2, "video_end": "0:04"}])) == [[50, 99]]
    assert ends(chat(tmp_path, "<video>What?", video="a.mp4", video_start=8)) == [[200, 249]]
    assert ends(chat(tmp_path, [video | {"video_end": 1}, video, video | {"video_start": 9}])) == [
        [0, 24],
        [0, 249],
        [225, 249],
    ]
    both = chat(tmp_path, "<video><video>", videos=["a.mp4"] * 2, video_start=[1, 2], video_end=[2, 3])
    assert ends(both) == [[25, 49], [50, 74]]
    assert dropped(chat(tmp_path, [video | {"video_start": "soon"}])) == {"chats.jsonl:1": "bad_span"}


def test_a_chats_video_may_be_a_list_of_frames(tmp_path):
    names = [path.rpartition("/")[2] for path in frames_as("paths", tmp_path)]
    assert ends(chat(tmp_path, "<video>What?", videos=[names])) == [[0, 9]]
    assert ends(chat(tmp_path, [{"type": "video", "video": names, "fps": 5, "video_start": 1}])) == [[5, 9]]


def test_a_chats_timestamps_count_from_the_span(tmp_path):
    import chat_models

    from mediakit.testing.models import tiny_smolvlm

    processor = tiny_smolvlm(chat_models.smolvlm())[1]
    steps = mk.Decode(clips=mk.clips.at_fps(1)), mk.Chat(processor)
    span = chat(tmp_path, [{"type": "video", "video": "a.mp4", "video_start": 6, "video_end": 8}]).map(*steps)[0]
    shutil.copy(numbered(frames=50), tmp_path / "cut.mp4")
    cut = chat(tmp_path, [{"type": "video", "video": "cut.mp4"}]).map(*steps)[0]
    assert span["input_ids"].tolist() == cut["input_ids"].tolist()
