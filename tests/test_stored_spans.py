"""Shards and caches hold a sample's span, and no more of its file than they must."""

import pytest
from helpers import barcodes
from make_corpus import cards
from numbered import CONTAINERS, RATE, numbered, seconds_heard, sound

import mediakit as mk

QUIET = {"workers": 0, "progress": False}
HEARD = mk.Decode(clips=slice(None), audio=True, sample_rate=RATE, channels=1)


def stored(ds, folder, **options):
    assert mk.write_shards(ds, folder, **QUIET, **options).failed == 0
    return mk.from_shards(folder)


@pytest.mark.parametrize(("suffix", "options"), CONTAINERS)
def test_shards_hold_the_span_with_its_sound(suffix, options, tmp_path):
    path, spans = numbered(suffix, options=options), [(0, 1), (4.48, 6.48), (9, 11)]
    ds = mk.from_items({"video": path, "span": mk.Span(*span)} for span in spans)
    shards = stored(ds, tmp_path)
    expected = [(range(25), [0, 0]), (range(112, 162), [4, 5, 5, 6]), (range(225, 250), [9, 9])]
    for index, (frames, seconds) in enumerate(expected):
        before, after = ds.map(HEARD)[index], shards.map(HEARD)[index]
        assert barcodes(after["video"].frames) == list(frames) and after["video"].frames.equal(before["video"].frames)
        assert seconds_heard(after["audio"].samples, RATE) == seconds
        assert len(shards[index]["video"].read()) < path.stat().st_size / 2
    assert shards[1]["source_span"] == {"start": 4.48, "end": 6.48}


def test_a_span_of_every_file_in_the_corpus_is_stored(video_case, tmp_path):
    path, facts = video_case
    first, stop = facts["frames"] // 2, facts["frames"] * 3 // 4
    span = mk.Span(facts["times"][first], facts["times"][stop] if stop else None)
    clip = stored(mk.from_items([{"video": path, "span": span}]), tmp_path).map(mk.Decode(clips=slice(None)))[0][
        "video"
    ]
    assert barcodes(clip.frames) == facts["barcodes"][first : stop or None]


def test_stored_spans_can_be_cut_and_stored_again(tmp_path):
    first = stored(mk.from_items([{"video": numbered(), "span": mk.Span(2.4, 6.4)}]), tmp_path / "first")
    second = stored(first.flat_map(mk.Chunks(seconds=2)), tmp_path / "second")
    assert [barcodes(s["video"].frames) for s in second.map(mk.Decode(clips=[0, -1]))] == [[60, 109], [110, 159]]


def test_frames_sounds_and_cut_videos_are_stored_as_their_spans(tmp_path):
    span = mk.Span(4, 6)
    items = [
        {"video": mk.Video(numbered(), start=4, end=6)},
        {"video": cards(range(250)), "fps": 25, "span": span},
        {"video": numbered(), "audio": sound(), "span": span},
        {"audio": sound(), "span": span},
    ]
    samples = list(stored(mk.from_items(items), tmp_path / "whole").map(HEARD))
    assert [barcodes(sample["video"].frames) for sample in samples[:3]] == [list(range(100, 150))] * 3
    assert [seconds_heard(samples[n]["audio"].samples, RATE, 1) for n in (0, 2, 3)] == [[4, 5]] * 3
    thinned = stored(mk.from_items(items[:3]), tmp_path / "frames", frames=mk.clips.at_fps(1))
    assert [barcodes(s["video"].frames) for s in thinned.map(mk.Decode(clips=slice(None)))] == [[100, 125]] * 3


def test_a_cache_tells_spans_apart_and_gives_them_back(tmp_path):
    seen = []

    def cached(*spans):
        ds = mk.from_items({"video": numbered(), "span": mk.Span(*span)} for span in spans)
        encoder = mk.Encoder(lambda: lambda batch: seen.append(len(batch["video"])) or batch["video"], version=1)
        ds = ds.map(mk.Decode(clips=mk.clips.uniform(2), audio=True, sample_rate=RATE))
        return list(mk.cache(ds, tmp_path, encoders={"latents": encoder}, keep=("pixels", "audio"), **QUIET))

    cached((1, 2), (3, 4))
    samples = cached((1, 2), (5, 6))
    assert sum(seen) == 3 and [sample["span"] for sample in samples] == [mk.Span(1, 2), mk.Span(5, 6)]
    assert [(barcodes(s["video"].frames), s["video"].start) for s in samples] == [([25, 49], 1), ([125, 149], 5)]
    assert mk.Collate()(samples)["audio_mask"].sum(1).tolist() == [RATE, RATE]
