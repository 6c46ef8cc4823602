"""Buckets with lengths, sizes and batch sizes of their own, and the length of an epoch of them."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import barcodes, keys, levels, movie, picture, reasons, run, saved, write_files
from numbered import numbered

import mediakit as mk

SMALL = {"resolution": 32, "multiple": 16}
POOL = {"latents": mk.Encoder(lambda: lambda batch: batch["pixels"].mean((-1, -2)), version=1)}


def counting(frames, fps=16):
    """Frame n has the level 2n."""
    return movie(range(0, 2 * frames, 2), fps)


def shown(sample):
    """Where in the file each frame is, by its time."""
    return (sample["video"].times + sample["video"].start).tolist()


def test_81_frames_fit_in_121_at_24_fps():
    ds = mk.from_items([{"video": numbered(frames=121, fps=24)}])
    clip = ds.map(mk.Bucket(sizes=[(96, 160)], frames=[33, 81], fps=16), mk.Decode())[0]["video"]
    assert barcodes(clip.frames) == [3 * n // 2 for n in range(81)] and clip.fps == 16
    assert len(ds.map(mk.Decode(clips=mk.clips.on_grid(16, 4), size=8))[0]["video"]) == 77


def test_the_longest_length_that_fits_and_a_reason_for_none():
    items = [{"key": n, "video": counting(n)} for n in (3, 5, 8, 9, 30)] + [{"key": "still", "image": picture(50)}]
    ds = mk.from_items(items).map(mk.Bucket(**SMALL, frames=[1, 5, 9], fps=16), mk.Decode())
    with pytest.warns(UserWarning, match="too short for every length.*'3: it gives 3 frames"):
        samples, report = run(ds)
    assert {s["key"]: len(s["video"]) for s in samples} == {"5": 5, "8": 5, "9": 9, "30": 9, "still": 1}
    assert all("image" not in s for s in samples) and (reasons(report), report.filtered) == ({"3": "too_short"}, 1)
    assert "3 frames at 16 fps" in report.failures.message[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [  # the diagrams in musubi-tuner's manual, of a video of 40 frames
        ({"extract": "head", "frames": [1, 13, 25, 41]}, {1: [0], 13: [0], 25: [0]}),
        ({"extract": "chunk", "frames": [13, 25]}, {13: [0, 13, 26], 25: [0]}),
        ({"extract": "slide", "frames": [1, 13, 25], "stride": 10}, {1: [0, 10, 20, 30], 13: [0, 10, 20], 25: [0, 10]}),
        (
            {"extract": "uniform", "frames": [1, 13, 25], "count": 4},
            {1: [0, 13, 26, 39], 13: [0, 9, 18, 27], 25: [0, 5, 10, 15]},
        ),
        ({"extract": "uniform", "frames": [39], "count": 4}, {39: [0, 1]}),
    ],
)
@pytest.mark.parametrize(("frames", "fps", "every"), [(40, None, 1), (40, 25, 1), (79, 12.5, 2)])
def test_extraction(options, expected, frames, fps, every):
    ds = mk.from_items([{"video": numbered(frames=frames)}])
    samples, _ = run(ds.map(mk.Bucket(sizes=[(96, 160)], fps=fps, **options), mk.Decode()))
    clips = [[every * n for n in range(first, first + length)] for length in expected for first in expected[length]]
    assert sorted(barcodes(s["video"].frames) for s in samples) == sorted(clips)


@pytest.mark.parametrize("seed", range(8))
def test_chunks_are_in_real_time_at_any_rate_and_inside_a_span(seed):
    rng = np.random.default_rng(seed)
    own, fps, length = int(rng.choice([15, 24, 30, 50])), float(rng.choice([8, 12.5, 16])), int(rng.integers(2, 9))
    start = int(rng.integers(10)) / own
    ds = mk.from_items([{"video": counting(60, own), "span": mk.Span(start)}])
    samples = list(ds.flat_map(mk.Bucket(**SMALL, frames=length, fps=fps, extract="chunk")).map(mk.Decode()))
    assert len(samples) == int(np.ceil((60 / own - start) * fps - 1e-6)) // length
    for number, sample in enumerate(samples):
        wanted = start + (number * length + np.arange(length)) / fps
        assert np.abs(shown(sample) - wanted).max() <= 1 / own + 1e-6
        assert (
            np.abs(sample["video"].frames.float().mean((1, 2, 3)).numpy() - 2 * own * np.array(shown(sample))).max() < 3
        )


def test_a_control_follows_each_chunk_and_an_image_shares_a_batch_with_a_first_frame(tmp_path):
    video, still = movie(range(0, 100, 10), 10), picture(200, (32, 32))
    write_files(
        tmp_path,
        {f"{folder}/{name}": data for folder in "ab" for name, data in {"v.mp4": video, "i.jpg": still}.items()},
    )
    bucket = mk.Bucket(**SMALL, frames=[1, 5], extract="slide", stride=5)
    ds = mk.from_folder(tmp_path / "a").map(bucket, mk.Companions("control", tmp_path / "b"), mk.Decode())
    single, five = sorted(mk.Loader(ds, batch_size=4, workers=0), key=lambda batch: batch["video"].shape[1])
    assert single["control"].shape == (3, 1, 3, 32, 32) and levels(single["control"]) == [200, 0, 50]
    assert [levels(row) for row in five["control"]] == [[0, 10, 20, 30, 40], [50, 60, 70, 80, 90]]


@pytest.mark.parametrize(
    ("size", "expected"), [((20, 50), (16, 32)), ((50, 20), (48, 16)), ((30, 33), (32, 32)), ((9, 9), (16, 16))]
)
def test_the_size_nearest_in_shape_and_then_in_area(size, expected):
    bucket = mk.Bucket(sizes=[(16, 32), (48, 16), (16, 16), (32, 32)])
    assert mk.from_items([{"image": picture(9, size)}]).map(bucket, mk.Decode())[0]["image"].shape[1:] == expected


def test_sizes_with_their_own_lengths():
    bucket = mk.Bucket(sizes=[(1, 32, 32), (5, 16, 16), (9, 16, 16), (5, 16, 32)])
    items = [
        {"image": picture(9)},
        {"video": counting(7)},
        {"video": counting(20)},
        {"video": movie([0] * 20, 16, (16, 32))},
    ]
    shapes = [tuple(s["video"].frames.shape) for s in mk.from_items(items).map(bucket, mk.Decode())]
    assert shapes == [(1, 3, 32, 32), (5, 3, 16, 16), (9, 3, 16, 16), (5, 3, 16, 32)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": []}, "each of frames"),
        ({"frames": [0]}, "each of frames"),
        ({"frames": [2.5]}, "each of frames"),
        ({"fps": 16}, "need the lengths"),
        ({"frames": 5, "extract": "all"}, "extract must be"),
        ({"frames": 5, "stride": 2}, "goes with extract='slide'"),
        ({"sizes": [512, 768]}, "a list of"),
        ({"sizes": [(16, 16)], "resolution": 256}, "takes no resolution"),
        ({"sizes": [(16, 20)], "multiple": 16}, "no multiple"),
        ({"sizes": [(5, 16, 16)], "frames": 5}, "own lengths"),
        ({"frames": [5], "batch_size": {9: 2}}, "no bucket"),
        ({"sizes": [(16, 32)], "batch_size": {(32, 16): 2}}, "no bucket"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        mk.Bucket(**options)


@pytest.mark.parametrize("workers", [0, 1])
def test_decode_does_not_choose_frames_a_second_time(workers):
    ds = mk.from_items([{"video": counting(9)}]).map(mk.Bucket(**SMALL, frames=5))
    assert len(run(ds.map(mk.Decode()), workers=workers)[0][0]["video"]) == 5
    with pytest.raises(ValueError, match="Bucket has chosen the frames"):
        ds.map(mk.Decode(clips=mk.clips.uniform(8)))[0]


@pytest.mark.parametrize(
    ("steps", "warns"),
    [
        ([mk.Decode(clips=mk.clips.window(33, fps=16))], True),
        ([mk.Decode(clips=mk.clips.uniform(33))], True),
        ([mk.Bucket(**SMALL, frames=5, fps=32), mk.Decode()], True),
        ([mk.Decode(clips=mk.clips.window(33, short="loop"))], False),
        ([mk.Decode(clips=[0, 0, 0, 1])], False),
        ([mk.Decode(clips=mk.clips.uniform(3))], False),
    ],
)
def test_repeated_frames_are_named_once(steps, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, report = run(mk.from_items({"key": name, "video": counting(3)} for name in "ab").map(*steps))
    assert [str(w.message) for w in caught] == list(report.notices)
    assert ["repeated" in text and text.endswith("'a'") for text in report.notices] == [True] * warns


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Eleven images of two shapes; seven videos of 5 frames and three of 9; one that is too short, and a bad file."""
    files = {f"i{n}.jpg": picture(n, (32, 32) if n % 3 else (16, 64)) for n in range(11)} | {"bad.jpg": b"junk"}
    files |= {f"v{n}.mp4": counting(count) for n, count in enumerate([6] * 7 + [10] * 3 + [2])}
    return write_files(tmp_path_factory.mktemp("mixed"), files)


def bucketed(ds, **options):
    return ds.map(mk.Bucket(**SMALL, frames=[5, 9], fps=16, **options), mk.Decode())


@pytest.mark.filterwarnings("ignore:skipped ", "ignore:.*samples failed", "ignore:.*too short")
class TestBatches:
    SIZES = {1: 4, (1, 16, 64): 3, 5: 2}  # noqa: RUF012

    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({}, {(1, 32): [3, 4], (1, 64): [1, 3], (5, 32): [1, 2, 2, 2], (9, 32): [1, 1, 1]}),
            ({"drop_last": True}, {(1, 32): [4], (1, 64): [3], (5, 32): [2, 2, 2], (9, 32): [1, 1, 1]}),
            ({"fill_batches": True}, {(1, 32): [4, 4], (1, 64): [3, 3], (5, 32): [2, 2, 2, 2], (9, 32): [1, 1, 1]}),
            ({"spread": True}, {(1, 32): [3, 4], (1, 64): [1, 3], (5, 32): [1, 2, 2, 2], (9, 32): [1, 1, 1]}),
        ],
    )
    @pytest.mark.parametrize("cached", [False, True])
    def test_each_bucket_has_its_batch_size(self, mixed, options, expected, cached):
        ds = bucketed(mk.from_folder(mixed), batch_size=self.SIZES)
        ds = mk.cache(ds, None, encoders=POOL, keep="pixels", workers=0, progress=False) if cached else ds
        found = {}
        for batch in mk.Loader(ds, shuffle=True, workers=0, **options):
            found.setdefault((batch["video"].shape[1], batch["video"].shape[-1]), []).append(len(batch["key"]))
        assert {name: sorted(sizes) for name, sizes in found.items()} == expected

    def test_the_loaders_batch_size_is_for_the_others_and_says_so(self, mixed):
        with pytest.warns(UserWarning, match="batch_size=3 does not hold"):
            batches = list(mk.Loader(bucketed(mk.from_folder(mixed), batch_size={1: 11}), batch_size=3, workers=0))
        assert sorted(len(batch["key"]) for batch in batches) == [1, 3, 3, 3, 4, 7]

    @pytest.mark.parametrize("stop", [1, 4, 9])
    def test_resuming(self, mixed, stop):
        ds = bucketed(mk.from_folder(mixed), batch_size=self.SIZES, extract="slide")
        whole = [batch["key"] for batch in mk.Loader(ds, shuffle=True, workers=0)]
        loader, later = (mk.Loader(ds, shuffle=True, workers=0) for _ in range(2))
        first = [batch["key"] for _, batch in zip(range(stop), loader, strict=False)]
        later.load_state_dict(saved(loader))
        assert first + [batch["key"] for batch in later] == whole

    @pytest.fixture(scope="class")
    def known(self, mixed, tmp_path_factory):
        ds, quiet = mk.from_folder(mixed), {"workers": 0, "progress": False}
        facts = mk.measure(ds, tmp_path_factory.mktemp("facts"), measures=[], **quiet)
        chunks = bucketed(ds, extract="slide", batch_size=self.SIZES)
        return {
            "cache": mk.cache(bucketed(ds), None, encoders=POOL, **quiet),
            "cached chunks": mk.cache(chunks, None, encoders=POOL, **quiet),
            "columns": bucketed(ds.join(facts, partial=True)),
        }

    @pytest.mark.parametrize("name", ["cache", "cached chunks", "columns"])
    @pytest.mark.parametrize("seed", range(8))
    def test_the_length_is_that_of_each_epoch(self, known, name, seed):
        rng = np.random.default_rng(seed)
        choices = [{"drop_last": True}, {"group_window": 5}, {"rank": 1, "world_size": 2}, {"spread": True}]
        choices += [{"batch_frames": 12} if name == "columns" else {}, {"lanes": 2} if seed % 2 else {"max_samples": 7}]
        options = {key: value for own in choices if rng.random() < 0.4 for key, value in own.items()}
        loader = mk.Loader(
            known[name].repeat(2),
            batch_size=None if "chunks" in name else 3,
            shuffle=True,
            seed=seed,
            workers=0,
            **options,
        )
        for _ in range(2):
            before, during = len(loader), [len(loader) for _ in loader]
            assert during == [before] * before and before

    def test_stored_columns_give_the_length_with_no_video_opened(self, known, monkeypatch):
        monkeypatch.setattr(mk.Video, "__init__", lambda *_, **__: pytest.fail("a video was opened"))
        ds = known["columns"].exclude(["v10.mp4"])
        assert len(mk.Loader(ds, batch_size=3, workers=0)) == 3 + 2 + 3 + 1

    def test_headers_are_read_only_when_asked(self, mixed):
        seen = []
        ds = bucketed(mk.from_folder(mixed).map(lambda sample: seen.append(sample["key"]) or sample))
        loader, state = mk.Loader(ds, batch_size=3, workers=0), torch.get_rng_state()
        with pytest.raises(TypeError, match=r"loader.count\(\)"):
            len(loader)
        assert not seen and loader.count() == len(loader) == 9 and state.equal(torch.get_rng_state())
        assert loader.report().read == 0 and len(keys(loader)) == 21

    def test_the_chart(self, mixed):
        ds = mk.from_folder(mixed).map(mk.Bucket(sizes=[(32, 32)], frames=[5, 9], fps=16), mk.Decode())
        for charted in (ds, mk.cache(ds, None, encoders=POOL, workers=0, progress=False)):
            (ax,) = mk.chart(charted).axes
            names, texts = ([text.get_text() for text in own] for own in (ax.get_yticklabels(), ax.texts))
            assert dict(zip(names, texts, strict=True)) == {
                "video 32x32, 1 frame": f"11: {4 * 0.75 / 11:.0%} cropped, up to 75%",
                "video 32x32, 5 frames": "7: 0% cropped",
                "video 32x32, 9 frames": "3: 0% cropped",
                "dropped: not_media": "1",
                "dropped: too_short": "1",
            }


@pytest.mark.parametrize(
    ("ds", "options", "expected"),
    [
        (mk.from_items([{}] * 5).flat_map(lambda sample: [sample] * 3), {"batch_size": 2}, 8),
        (mk.from_items([{"input_ids": [1] * 4}] * 5), {"batch_tokens": 8}, 3),
    ],
)
def test_counting_children_and_tokens(ds, options, expected):
    loader = mk.Loader(ds, workers=0, **options)
    assert loader.count() == expected == Counter(True for _ in loader)[True]
    with pytest.raises(TypeError, match="no end"):
        mk.Loader(ds.repeat(), workers=0, **options).count()
