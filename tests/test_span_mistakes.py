"""Set-ups of spans, masks and cameras that cannot be right are refused or warned of."""

import shutil

import numpy as np
import pytest
from helpers import dropped
from numbered import numbered

import mediakit as mk
from mediakit.io.formats.cues import read_cues

WRITE = {"workers": 0, "progress": False}


def test_rolling_captions_that_were_converted_to_srt():
    cues = [
        (0, 2000, "one"),
        (2000, 2010, "one\n "),
        (2010, 4000, "one\ntwo [\\h__\\h]"),
        (4000, 4010, "two [\\h__\\h]\n "),
    ]
    cues.append((4010, 6000, "two [\\h__\\h]\nif a<b and c>d"))
    text = "\n\n".join(
        f"{n}\n00:00:0{start // 1000},{start % 1000:03} --> 00:00:0{end // 1000},{end % 1000:03}\n{words}"
        for n, (start, end, words) in enumerate(cues, 1)
    )
    assert read_cues(text) == [(0, 2, "one"), (2.01, 4, "two [ __ ]"), (4.01, 6, "if a<b and c>d")]


def test_masks_that_would_not_fit_their_pictures():
    ds, mask = mk.from_items([{"video": numbered()}]), mk.MaskPatches("tube", patch=8)
    wide, tall = (ds.map(mk.Decode(clips=[0, 1], size=size), mask)[0] for size in ((16, 32), (32, 16)))
    with pytest.raises(ValueError, match="pictures of one shape"):
        mk.Collate()([wide, tall])
    for augment in (mk.Augment({"name": "RandomCrop", "size": 8}), mk.Augment("RandomInvert", views=2)):
        with pytest.raises(ValueError, match="before mk"):
            augment(wide)
    assert mk.Augment("RandomInvert")(wide)["bool_masked_pos"] is wide["bool_masked_pos"]
    with pytest.raises(ValueError, match="found nothing to vary"):
        mk.Augment("RandomInvert", views=2)({"latents": [1]})


def test_a_second_camera_in_shards(tmp_path, monkeypatch):
    for name in ("front.mp4", "wrist.mp4"):
        shutil.copy(numbered(), tmp_path / name)
    (tmp_path / "a.csv").write_text("front,wrist,start,end\nfront.mp4,wrist.mp4,2,4\n")
    ds = mk.from_table(tmp_path / "a.csv", url="front", span=("start", "end"))
    mk.write_shards(ds, tmp_path / "shards", **WRITE)
    with pytest.raises(ValueError, match="out of step with 'wrist'"):
        mk.write_shards(ds, tmp_path / "frames", frames=mk.clips.at_fps(5), **WRITE)
    (tmp_path / "wrist.mp4").unlink()
    monkeypatch.chdir("/")
    sample = mk.from_shards(tmp_path / "shards").map(mk.Decode(fields=["video", "wrist"]))[0]
    assert sample["wrist"].start == 2 and sample["wrist"].frames.equal(sample["video"].frames)


def test_stored_sound_gains_no_padding(tmp_path):
    silent = mk.Audio(samples=np.float32([[0.5] * 800 + [0] * 200]), sample_rate=1000, padding=200)
    mk.write_shards(mk.from_items([{"audio": silent, "span": mk.Span(1, 1.8)}]), tmp_path, **WRITE)
    assert mk.from_shards(tmp_path).map(mk.Decode(sample_rate=None))[0]["audio"].duration == 0.8


@pytest.mark.parametrize("fields", [{"span": (3, 5)}, {"start": 3, "end": 5}])
def test_times_that_are_no_span(fields):
    assert dropped(mk.from_items([{"video": numbered(), **fields}]).map(mk.Decode())) == {"0": "bad_span"}
    assert len(mk.from_items([{"video": numbered(), **fields, "span": None}]).map(mk.Decode())[0]["video"]) == 8


def test_options_that_cannot_take_effect(tmp_path):
    (tmp_path / "a.csv").write_text("url,split\na.mp4,train\n")
    with pytest.raises(ValueError, match="split="):
        mk.from_table(tmp_path / "a.csv", split="val")


def test_a_test_set_needs_no_labels():
    ds = mk.from_items([{"video": numbered()}])
    (batch,) = mk.recipes.video_classes(ds, train=False, frames=2, size=16, workers=0)
    assert list(batch.inputs) == ["pixel_values"]


def test_a_cache_keeps_masks_and_cameras_and_refuses_views(tmp_path):
    ds = mk.from_items([{"video": numbered(), "wrist": numbered(), "span": mk.Span(2, 4)}])
    ds = ds.map(mk.Decode(fields=["video", "wrist"], clips=[0, 9], size=16), mk.MaskPatches("tube", patch=8))
    encoders = {"mean": mk.Encoder(lambda: lambda batch: batch["wrist"].mean((2, 3, 4)), inputs=["wrist"], version=1)}
    options = {"encoders": encoders, "variants": 1, "keep": ["pixels"], **WRITE}
    (batch,) = mk.Loader(mk.cache(ds, tmp_path / "a", **options), workers=0)
    assert batch["wrist"][0].equal(ds[0]["wrist"].frames) and batch["bool_masked_pos"].sum() == 3
    assert batch["mean"][0].allclose(ds[0]["wrist"].frames.float().mean((1, 2, 3)) / 127.5 - 1, atol=0.01)
    with pytest.raises(TypeError, match="no views"):
        views = mk.from_items([{"video": numbered()}]).map(mk.Decode(size=16, views=mk.Views(clips=2)))
        mk.cache(views, tmp_path / "b", encoders={"mean": mk.Encoder(dict, version=1)}, **WRITE)


def test_show_hides_the_masked_patches_and_draws_each_view():
    def grey_pixels(sample):
        shown = (mk.show(value).image.convert("L") for value in (sample, mk.Collate()([sample])))
        return np.array([(abs(np.asarray(picture, int) - 200) < 3).sum() for picture in shown])

    ds = mk.from_items([{"video": np.full((8, 3, 64, 64), 200, np.uint8)}])
    plain = ds.map(mk.Decode(clips=mk.clips.window(2)))
    whole = grey_pixels(plain[0])
    assert grey_pixels(plain.map(mk.MaskPatches("tube", ratio=0.75))[0]) / whole == pytest.approx(0.25, abs=0.05)
    two, three = (ds.map(mk.Decode(clips=mk.clips.window(2), views=mk.Views(clips=n)))[0] for n in (2, 3))
    assert grey_pixels(three) / grey_pixels(two) == pytest.approx(1.5, abs=0.1)
