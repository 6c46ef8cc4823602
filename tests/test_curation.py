"""Choosing by measured columns: join, query, duplicates, shots and bars."""

import io
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    comparable,
    dropped,
    keys,
    levels,
    movie,
    noise,
    picture,
    reasons,
    run,
    saved,
    write_files,
    write_tar,
)
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import mediakit as mk
from mediakit.core.objects import PlacedObjects
from mediakit.stored.measures.cuts import find_changes
from mediakit.testing.edited import _LANDS, _landscape, edited_folder

pytestmark = pytest.mark.filterwarnings("ignore:measure. ", "ignore:skipped ")
measure = partial(mk.measure, folder=None, progress=False, workers=0)


def names(ds):
    return [sample["key"] for sample in ds]


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_a_query_keeps_len_true_and_opens_no_file():
    ds = mk.from_items({"key": str(n), "video": f"missing/{n}.mp4", "caption": "ab"[n % 2]} for n in range(6))
    table, least = pd.DataFrame({"score": [0, 1, 2, 3, np.nan, 5]}, index=range(6)), 1  # noqa: F841
    chosen = ds.join(table).query("score >= @least and caption == 'b'")
    assert len(chosen) == 3 and names(chosen.query("key != '3'")) == ["1", "5"]
    assert names(ds.join(table).query("score.isna()")) == ["4"]
    for text, message in [("scor > 1", "no column 'scor'"), ("score", "true or false"), ("caption > 1", "fails")]:
        with pytest.raises(ValueError, match=message):
            ds.join(table).query(text)


def test_a_chosen_set_resumes_and_another_choice_is_refused():
    ds = mk.from_items([{}] * 9).join(pd.Series(range(9), name="n"))
    loader = mk.Loader(ds.query("n > 2"), batch_size=2, shuffle=True, workers=0)
    first, state = next(batches := iter(loader)), saved(loader)
    again = mk.Loader(ds.query("n > 2"), batch_size=2, shuffle=True, workers=0)
    again.load_state_dict(state)
    assert comparable(rest := list(again)) == comparable(batches) and sorted(keys([first, *rest])) == list("345678")
    with pytest.raises(ValueError):
        mk.Loader(ds.query("n < 6"), batch_size=2, shuffle=True, workers=0).load_state_dict(state)


def test_a_table_of_other_data_is_refused(tmp_path):
    one, other = (
        mk.from_folder(write_files(tmp_path / str(seed), {f"{n}.png": noise(8, 8, seed=seed + n) for n in range(3)}))
        for seed in (0, 10)
    )
    facts = measure(one)
    with pytest.raises(ValueError, match=r"other data.*not the file that was measured"):
        other.join(facts)
    with pytest.raises(ValueError, match=r"other data.*keys such as"):
        mk.from_items([{}]).join(facts)
    with pytest.raises(ValueError, match="1 records have no row"):
        one.join(facts[:2])
    joined = one.join(facts)
    write_files(tmp_path / "0", {"1.png": noise(9, 9)})
    assert reasons(run(joined)[1]) == {"1.png": "changed"}


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("clips", [mk.clips.window(5, fps=8), mk.clips.at_fps(4), mk.clips.uniform(3)], ids=repr)
def test_buckets_are_planned_without_opening_files(tmp_path, suffix, clips):
    from mediakit.testing.samples import write_video

    for n in range(4):
        frames = [Image.new("RGB", (64, 32) if n % 2 else (32, 64))] * (40, 40, 40, 61)[n]
        write_video(tmp_path / f"{n}.{suffix}", frames, 30)
    write_files(tmp_path, {"still.jpg": picture(9, (32, 64))})
    ds, steps = mk.from_folder(tmp_path), (mk.Bucket(resolution=32, multiple=8), mk.Decode(clips=clips))
    joined = ds.join(measure(ds))
    plain, planned = (list(mk.Loader(own.map(*steps), batch_size=2, workers=0)) for own in (ds, joined))
    assert [batch["key"] for batch in plain] == [batch["key"] for batch in planned]
    samples = list(joined)
    expected = [mk.Notes.of(steps[1].plan(steps[0](sample), np.random.default_rng(0))) for sample in ds]
    shutil.rmtree(tmp_path)
    found = [mk.Notes.of(steps[1].plan(steps[0](sample), np.random.default_rng(0))) for sample in samples]
    assert [(notes.bucket, notes.frames) for notes in found] == [(notes.bucket, notes.frames) for notes in expected]


def test_batches_have_the_same_fields_and_a_cache_and_shards_take_the_columns(tmp_path):
    ds = mk.from_folder(edited_folder())
    measure(ds, folder=tmp_path / "facts", measures=["cuts", "bars", "fingerprint", "motion"])
    ds = ds.join(tmp_path / "facts", partial=True).query("motion >= 0")
    decoded = ds.map(mk.Decode(size=16, clips=[0]))
    assert len({tuple(batch) for batch in mk.Loader(decoded, batch_size=2, workers=0)}) == 1
    mean = mk.Encoder(lambda: lambda batch: batch["pixels"].flatten(1).mean(1), version=1)
    cached = mk.cache(decoded, tmp_path / "cache", encoders={"mean": mean}, progress=False, workers=0)
    assert [sample["motion"] for sample in cached] == [sample["motion"] for sample in ds]
    mk.write_shards(ds, tmp_path / "shards", progress=False, workers=0)
    assert len(mk.from_shards(tmp_path / "shards").query("motion > 0.002").dedupe()) == 5


def photo(name):
    return _landscape(name).crop((0, 0, 240, 144))


def altered(image):
    yield encoded(image, "JPEG", quality=25)
    yield encoded(image.resize((100, 60)))
    yield encoded(ImageEnhance.Brightness(image).enhance(0.6))
    yield encoded(ImageOps.expand(image, (0, 30)))
    yield encoded(ImageOps.expand(image, (40, 0), "white"))
    yield encoded(ImageOps.expand(ImageOps.mirror(image), (25, 0)).resize((200, 100)), "JPEG", quality=50)


@pytest.fixture(scope="module")
def copies():
    files = {name: [*altered(photo(name)), encoded(photo(name).resize((480, 288)))] for name in _LANDS}
    ds = mk.from_items({"key": f"{name}/{n}", "image": d} for name in files for n, d in enumerate(files[name]))
    return ds, measure(ds, measures=["fingerprint", "bars"])


def test_altered_copies_are_found_and_the_largest_is_kept(copies):
    ds, facts = copies
    assert mk.duplicates(facts).tolist() == [n for n in range(len(_LANDS)) for _ in range(7)]
    assert names(ds.join(facts).dedupe()) == [f"{name}/6" for name in _LANDS]
    assert names(ds.join(facts).dedupe(keep="first")) == [f"{name}/0" for name in _LANDS]
    assert names(ds.join(facts).query("width < 400").dedupe(keep="-height * width")) == [f"{n}/1" for n in _LANDS]
    assert len(ds.join(facts).query("width > 9999").dedupe()) == 0


def test_copies_between_two_sets(copies):
    facts = copies[1]
    test = facts.iloc[[6, 13]].rename(index=lambda key: f"test/{key}")
    leaks = mk.duplicates(facts, against=test)
    assert leaks.to_dict() == {key: f"test/{key[:-1]}6" for key in facts.index[:14]}
    assert mk.duplicates(facts[14:], against=test).empty and mk.duplicates(facts, against=test[:0]).empty


def test_blank_pictures_and_stills_of_a_video_are_told_apart():
    items = [{"image": picture(level, (64, 64))} for level in (0, 0, 128, 255)]
    items += [{"video": movie([0] * count)} for count in (3, 3, 9)]
    assert mk.duplicates(measure(mk.from_items(items), measures="fingerprint")).tolist() == [0, 0, 1, 2, 3, 3, 4]


@pytest.mark.parametrize("count", [300, 25_000])
def test_duplicates_by_embeddings(count):
    vectors = np.random.default_rng(0).standard_normal((count, 48)).astype(np.float32)
    vectors[-50:] = 3 * vectors[:50] + 0.1 * vectors[50:100]
    table = pd.DataFrame({"seen": [*vectors, None, None]})
    assert mk.duplicates(table, by="seen").tolist() == [*range(count - 50), *range(50), count - 50, count - 49]
    leaks = mk.duplicates(table[count // 2 :], against=table[: count // 2], by="seen")
    assert leaks.to_dict() == {str(count - 50 + n): str(n) for n in range(50)}
    assert mk.duplicates(table, by="seen", threshold=1).is_unique


def test_mistakes_with_duplicates(copies):
    ds, facts = copies
    for call, message in [
        (lambda: ds.dedupe(), r"measures=\['fingerprint'\]"),
        (lambda: ds.join(facts).dedupe(keep="sharpness"), "needs a column 'sharpness'"),
        (lambda: ds.join(facts).dedupe(keep="kind"), "must give a number"),
        (lambda: ds.join(facts).repeat().dedupe(), "no end"),
        (lambda: mk.duplicates(facts, threshold=90), "from 0 to 1"),
        (lambda: mk.duplicates(facts, by="kind", threshold=0.5), "compared whole"),
        (lambda: mk.duplicates(pd.DataFrame({"v": [[1, 2], [1]]}), by="v"), "of one length"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert len(ds.join(facts).filter(lambda sample: True).dedupe()) == len(ds.join(facts).dedupe())


def test_a_stream_is_deduped(tmp_path):
    members = {f"{n}.png": encoded(photo(name)) for n, name in enumerate(["blue waves", "grey cliffs", "blue waves"])}
    ds = mk.from_shards(write_tar(tmp_path / "a.tar.gz", members, "w:gz"))
    assert names(ds.join(measure(ds, measures="fingerprint")).dedupe()) == names(ds)[:2]
    assert names(mk.from_items({"caption": text} for text in ["", "a", "", "a"]).dedupe(by="caption")) == list("012")


def scenes(lengths, fps):
    """Each shot has its own mean grey, so a frame from the wrong shot shows."""
    squares = np.kron(np.indices((4, 4)).sum(0) % 2 * 60 - 30, np.ones((8, 8), int))[..., None]
    shots = [40 + squares, 200 - squares]
    return movie([shots[n % 2] for n, length in enumerate(lengths) for _ in range(length)], fps)


@pytest.mark.parametrize("fps", [24, 30, 7])
def test_shots_hold_exactly_their_own_frames(fps):
    lengths = np.random.default_rng(fps).integers(fps, 3 * fps, 6).tolist()
    ds = mk.from_items([{"video": scenes(lengths, fps)}])
    shots = ds.join(measure(ds, measures="cuts")).flat_map(mk.Shots()).map(mk.Decode(clips=slice(None)))
    assert [levels(shot["video"].frames) for shot in shots] == [[40 + 160 * (n % 2)] * m for n, m in enumerate(lengths)]
    assert [shot["duration"] for shot in shots] == pytest.approx([length / fps for length in lengths])


def test_measured_shots_join_when_a_file_has_none_that_is_long_enough():
    lengths = {"long": [10, 30], "short": [10, 10]}
    ds = mk.from_items([{"key": key, "video": scenes(own, 10)} for key, own in lengths.items()])
    shots = ds.join(measure(ds, measures="cuts")).flat_map(mk.Shots(min_seconds=2))
    joined = shots.join(measure(shots, measures="brightness"))
    assert [sample["key"] for sample in joined if sample["brightness"] > 0] == ["long@1"]


def test_an_epoch_with_every_sample_filtered_says_why():
    ds = mk.from_items([{"token_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}]).map(mk.Tokenize(max_length=2))
    with pytest.raises(mk.MediaError, match=r"1 filtered \(too_long\).*it has 3 tokens, and max_length is 2"):
        list(mk.Loader(ds, workers=0))


def test_shots_by_length_and_their_account():
    ds = mk.from_items([{"key": "v", "video": scenes([10, 70, 25], 10)}, {"key": "i", "image": picture(1)}])
    ds = ds.join(measure(ds, measures="cuts"))

    def spans(ds, **options):
        samples, report = run(ds.flat_map(mk.Shots(**options)))
        return {s["key"]: (s["span"].start, s["span"].end) for s in samples if "span" in s}, reasons(report)

    assert spans(ds, min_seconds=2) == ({"v@1": (1, 8), "v@2": (8, 10.5)}, {"v@0": "too_short"})
    assert list(spans(ds, max_seconds=4, trim=0.5)[0].values()) == [(0, 0.5), (1.5, 4.5), (4.5, 7.5), (8.5, 10.5)]
    assert list(spans(ds, min_seconds=3, max_seconds=3)[0].values()) == [(1, 4), (4, 7)]
    assert list(spans(ds.map(lambda s: s | {"span": mk.Span(5, 9)}))[0].values())[:2] == [(5, 8), (8, 9)]
    assert names(ds.flat_map(mk.Shots()).query("duration > 2")) == ["v@1", "v@2"]
    with pytest.raises(ValueError, match="needs the column `cuts`"):
        list(mk.from_items([{"video": movie([0])}]).flat_map(mk.Shots()))
    assert dropped(mk.from_items([{"video": movie([0]), "cuts": None}]).flat_map(mk.Shots())) == {"0": "not_measured"}


def test_shots_are_measured_chosen_and_deduped_on_their_own(tmp_path):
    ds = mk.from_folder(edited_folder()).query("key.str.contains('trip')")
    ds = ds.join(measure(ds, measures="cuts"))
    shots = ds.flat_map(mk.Shots(trim=0.3))
    facts = measure(shots, folder=tmp_path, measures=["fingerprint", "brightness"])
    assert list(facts.index) == [f"{folder}/trip.mp4@{n}" for folder in ("films", "reposts") for n in range(4)]
    assert [shot["brightness"] for shot in shots.join(facts)] == facts.brightness.tolist()
    assert names(shots.join(facts).query("duration > 1").dedupe()) == [f"films/trip.mp4@{n}" for n in (0, 2, 3)]
    assert set(dropped(ds.flat_map(mk.Shots(trim=0.1)).join(facts)).values()) == {"changed"}


def test_cuts_of_a_file_are_not_used_on_a_stored_part_of_it(tmp_path):
    ds = mk.from_items([{"video": scenes([30, 30], 10)}])
    ds = ds.join(measure(ds, measures="cuts"))
    mk.write_shards(ds.flat_map(mk.Chunks(seconds=4, tail="overlap")), tmp_path, progress=False, workers=0)
    stored = mk.from_shards(tmp_path)
    assert set(dropped(stored.flat_map(mk.Shots())).values()) == {"changed"}
    shots = stored.join(measure(stored, measures="cuts")).flat_map(mk.Shots())
    assert [shot["duration"] for shot in shots] == pytest.approx([3, 1, 1, 3])


def test_transitions_across_the_blocks_of_a_long_video():
    rng = np.random.default_rng(0)
    pictures = np.kron(rng.integers(0, 255, (4, 3, 9, 16)), np.ones((4, 4)))
    frames = np.repeat(pictures, [1500, 1495, 700, 305], axis=0)
    frames[2985:3005] *= np.abs(np.arange(-10, 10) / 10)[:, None, None, None]
    frames[[1499 - 40, 3400, 3401]] = 255
    assert find_changes(frames.astype(np.uint8), np.arange(4000) / 25).cuts == pytest.approx(
        [60, 119.8, 147.8], abs=0.05
    )


def boxed_set(tmp_path, bars, size=(48, 80)):
    top, left, bottom, right = bars
    inside = np.random.default_rng(0).integers(150, 160, (*size, 3), np.uint8)
    whole = Image.fromarray(np.pad(inside, ((top, bottom), (left, right), (0, 0))))
    write_files(tmp_path, {"a.png": encoded(whole), "v/0.png": encoded(whole), "v/1.png": encoded(whole)})
    ds = mk.from_items([{"image": tmp_path / "a.png"}, {"video": tmp_path / "v"}])
    facts = measure(ds, measures="bars")
    assert facts.bars.tolist() == [bars] * 2
    return ds.join(facts).map(mk.CropBars()), torch.from_numpy(inside).permute(2, 0, 1)


@pytest.mark.parametrize("bars", [(12, 0, 12, 0), (0, 20, 0, 7), (9, 11, 5, 13)])
def test_no_bar_is_left_at_any_size(tmp_path, bars):
    ds, inside = boxed_set(tmp_path, bars)

    def pictures(*steps):
        for sample in ds.map(*steps):
            for view in views if isinstance(views := sample.get("image", sample.get("video")), list) else [views]:
                yield view.frames[0] if isinstance(view, mk.Clip) else view

    assert all(pixels.equal(inside) for pixels in pictures(mk.Decode()))
    for steps, size in [
        ([mk.Decode(size=20)], (20, 20)),
        ([mk.Decode(size=(130, 33), fit="stretch")], (130, 33)),
        ([mk.Decode(size=24, fit="shorter")], (24, 40)),
        ([mk.Decode(size=40, fit="pad", fill=155)], (40, 40)),
        ([mk.Decode(size=24, views=mk.Views(crops=3))], (24, 24)),
        ([mk.Bucket(resolution=32, multiple=8, crop="random", flip_x=1), mk.Decode()], (24, 40)),
    ]:
        assert {(pixels.shape[1:], int(pixels.min()) > 140) for pixels in pictures(*steps)} == {(size, True)}


def test_masks_and_boxes_follow_the_crop(tmp_path):
    ds, _ = boxed_set(tmp_path, (12, 0, 12, 0))
    mask = np.zeros((72, 80), np.uint8)
    mask[12:36] = 255
    write_files(tmp_path, {"masks/a.png": encoded(Image.fromarray(mask))})
    sample = ds.map(mk.Companions("mask", tmp_path / "masks"), mk.Decode())[0]
    assert sample["mask"].shape == (1, 48, 80) and sample["mask"][0].mean(1).tolist() == [1] * 24 + [0] * 24
    chat = {"messages": [{"role": "user", "content": "<bbox>"}], "objects": {"bbox": [[0, 12, 40, 36]]}}
    sample = ds.map(lambda sample: sample | chat, mk.Decode())[0]
    assert mk.Notes.of(sample).get(PlacedObjects).objects.marks[0].shares == pytest.approx((0, 0, 0.5, 0.5))


def test_a_planned_crop_is_never_dropped_in_silence(tmp_path):
    ds, _ = boxed_set(tmp_path / "data", (12, 0, 12, 0))
    write = partial(mk.write_shards, ds.take(1), progress=False, workers=0)
    write(tmp_path / "whole")
    assert mk.from_shards(tmp_path / "whole").map(mk.Decode())[0]["image"].shape == (3, 48, 80)
    assert mk.from_shards(tmp_path / "whole").map(mk.CropBars(), mk.Decode())[0]["image"].shape == (3, 48, 80)
    write(tmp_path / "small", size=40)
    small = mk.from_shards(tmp_path / "small")
    assert small.map(mk.Decode())[0]["image"].shape == (3, 24, 40)
    assert small.map(mk.CropBars(), mk.Decode())[0]["image"].shape == (3, 24, 40)
    mk.write_shards(ds.take(1).map(lambda s: mk.Notes.add(s, bars=())), tmp_path / "half", size=40, workers=0)
    assert mk.from_shards(tmp_path / "half").map(mk.CropBars(), mk.Decode())[0]["image"].shape == (3, 24, 40)
    assert set(dropped(small.map(lambda s: s | {"bars": [9, 0, 9, 0], "height": 72}, mk.CropBars())).values()) == {
        "bad_bars"
    }
    with pytest.raises(ValueError, match=r"before mk\.Bucket"):
        ds.map(mk.Bucket(), mk.CropBars())[0]
    with pytest.raises(TypeError, match=r"before mk\.Decode"):
        ds.map(mk.Decode(), mk.CropBars())[0]
    with pytest.raises(ValueError, match="needs the column `bars`"):
        mk.from_items([{"image": picture(0)}]).map(mk.CropBars())[0]


@pytest.mark.parametrize("quality", [95, 30])
def test_sharpness_falls_with_every_step_of_blur(quality):
    crisp = _landscape("green hills").resize((1024, 288)).crop((0, 0, 512, 288))
    files = [encoded(crisp.filter(ImageFilter.GaussianBlur(r)), "JPEG", quality=quality) for r in (0, 2, 4, 8, 16)]
    scores = measure(mk.from_items({"image": data} for data in files), measures="sharpness").sharpness
    assert scores.is_monotonic_decreasing and scores.iloc[2] < 0.2 < scores.iloc[0]


def test_stored_shots_are_not_copies_of_each_other(tmp_path):
    ds = mk.from_folder(edited_folder()).query("key == 'films/trip.mp4'")
    shots = ds.join(measure(ds, measures=["cuts", "fingerprint"])).flat_map(mk.Shots())
    mk.write_shards(shots, tmp_path / "a", progress=False, workers=0)
    with pytest.raises(ValueError, match="there is none"):
        mk.from_shards(tmp_path / "a").dedupe()
    mk.write_shards(shots.join(measure(shots, measures="fingerprint")), tmp_path / "b", progress=False, workers=0)
    assert len(mk.from_shards(tmp_path / "b").dedupe()) == 4


def test_queries_on_a_table_whose_files_are_partly_broken(tmp_path, capsys):
    from mediakit.cli.commands import main
    from mediakit.testing.samples import write_video

    frames = [Image.open(io.BytesIO(noise(32, 32, seed=n))) for n in range(20)]
    write_video(tmp_path / "whole.mkv", frames, 10)
    mk.Video(tmp_path / "whole.mkv").read(slice(None)).save(tmp_path / "whole.mp4")
    halves = {f"half{path.suffix}": path.read_bytes()[: path.stat().st_size * 2 // 3] for path in tmp_path.iterdir()}
    rows = "".join(f"{name},PT2S\n" for name in ["gone.mp4", "whole.mkv", "whole.mp4", *sorted(halves)])
    write_files(tmp_path, halves | {"t.csv": f"name,duration\n{rows}"})
    assert main(["measure", str(tmp_path / "t.csv"), str(tmp_path / "out"), "--path", "{name}", "--workers", "0"]) == 0
    ds = mk.from_table(tmp_path / "t.csv", path="{name}").join(tmp_path / "out", partial=True)
    assert names(ds.query("duration > 1.9")) == names(ds.query("not cut_off and not has_sound")) == ["1", "2"]
    assert names(ds.query("cut_off")) == ["3", "4"] and len(ds.query("bar_share == 0 and cuts.str.len() < 99")) == 4
    for text in ("bars == (0, 0, 0, 0)", "cuts != []"):
        with pytest.raises(ValueError, match="holds lists"):
            ds.query(text)


def test_of_equal_copies_the_least_compressed_is_kept():
    ds = mk.from_items({"image": encoded(photo("blue waves"), "JPEG", quality=q)} for q in (40, 95, 70))
    assert names(ds.join(measure(ds, measures="fingerprint")).dedupe()) == ["1"]


def test_a_corrected_caption_has_its_new_length(tmp_path):
    ds = mk.from_items({"image": picture(n), "caption": text} for n, text in enumerate(["", "", "a long one"]))
    explorer = mk.explore(ds.join(measure(ds)), marks=tmp_path / "marks.json")
    explorer.keep("caption_length", low=5)
    explorer.correct(0, "a grey square")
    assert [(s["key"], s["caption_length"]) for s in explorer.dataset] == [("0", 13), ("2", 10)]
