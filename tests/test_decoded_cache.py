"""`mk.cache` with no encoders: the samples come back as they were decoded."""

import datetime
import decimal
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import is_dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_models import smolvlm
from helpers import picture, resize_rounding, write_files
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import mediakit as mk
from mediakit.cli.upkeep import prune
from mediakit.steps.decoded_pictures import cropped
from mediakit.stored.cache import raw_entries
from mediakit.stored.cache.packing import unpack
from mediakit.testing.samples import sample_folder

QUIET = {"workers": 0, "progress": False}
ran = []


def noted(sample):
    ran.append(sample["key"])
    return sample


noted.version = 1


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, torch.Tensor):
        assert one.dtype == other.dtype
        assert torch.equal(one, other)
        assert vars(one) == vars(other)
    elif isinstance(one, np.ndarray):
        np.testing.assert_array_equal(one, other, strict=True)
    elif isinstance(one, mk.Clip | mk.Audio) or is_dataclass(one):
        assert_same({name: getattr(one, name) for name in vars(one)}, {n: getattr(other, n) for n in vars(other)})
    elif isinstance(one, dict):
        assert one.keys() - {"_notes"} == other.keys() - {"_notes"}
        for name in one.keys() - {"_notes"}:
            assert_same(one[name], other[name])
    elif isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    else:
        assert one == other


def batches(ds, **options):
    return [dict(batch) for batch in mk.Loader(ds, **{"batch_size": 2, "workers": 0} | options)]


def pixels(number, shape=(3, 20, 30)):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(number))


def drawn(sample):
    return sample | {"image": pixels(sample["n"])}


def made(count=6):
    return mk.from_items([{"n": n} for n in range(count)]).map(drawn, noted)


@pytest.fixture
def masked(tmp_path):
    """Pictures whose mask is their own red channel."""
    (tmp_path / "data").mkdir()
    (tmp_path / "masks").mkdir()
    for n in range(4):
        image = pixels(n, (40 + 8 * n, 48, 3)).numpy()
        Image.fromarray(image).save(tmp_path / f"data/{n}.png")
        Image.fromarray(image[..., 0]).save(tmp_path / f"masks/{n}.png")
    return mk.from_folder(tmp_path / "data").map(mk.Companions("mask", tmp_path / "masks"))


def media(kind):
    return mk.from_folder(sample_folder() / kind)


@pytest.mark.parametrize(
    "make",
    [
        lambda: media("images").map(mk.Captions(), mk.Decode()),
        lambda: media("images").map(mk.Bucket(resolution=64, multiple=16), mk.Decode()),
        lambda: media("videos").map(mk.Decode(size=32, audio=True)),
        lambda: media("videos").map(mk.Decode(clips=mk.clips.uniform(2), size=32, views=mk.Views(crops=2))),
        lambda: media("videos").flat_map(mk.Chunks(seconds=1)).map(mk.Decode(size=32)),
        lambda: mk.from_items(
            [{"audio": {"array": np.linspace(-1, 1, n), "sampling_rate": 8000}} for n in (90, 50)]
        ).map(mk.Decode()),
    ],
)
def test_samples_and_batches_are_those_of_the_files(tmp_path, make):
    assert_same(list(kept := mk.cache(make(), tmp_path, **QUIET)), list(make()))
    assert_same(batches(kept), batches(make()))
    assert_same(list(mk.cache(make(), None, **QUIET)), list(make()))
    assert len(list(tmp_path.rglob("*.raw"))) == 1


def typed(sample):
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 9))
    return sample | {
        "boxes": boxes,
        "half": torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T,
        "none": torch.zeros(0, 4),
        "scalars": [torch.tensor(True), np.float16(1.5), np.arange(6)[::2], (1, "a"), b"\0\1", None],
        "odd": {1: "one", "$": "tensor"},
        "_id": Path("a/b"),
        "when": [datetime.datetime(2020, 1, 2, 3, 4), datetime.date(2020, 1, 2), decimal.Decimal("1.10")],
    }


def test_every_field_keeps_its_type(tmp_path):
    ds = made(2).map(typed)
    mk.cache(ds, tmp_path, **QUIET)
    assert_same(list(mk.cache(ds, tmp_path, **QUIET)), list(ds))


def test_a_record_may_hold_a_type_that_numpy_lacks(tmp_path):
    ds = mk.from_items([{"embedding": torch.tensor([1.5, n], dtype=torch.bfloat16)} for n in range(2)])
    assert_same(list(mk.cache(ds, tmp_path, **QUIET)), list(ds))


def test_a_chat_is_kept_with_its_tokens(tmp_path):
    chat = mk.Chat(smolvlm())
    ds = mk.from_chats(sample_folder() / "chats.jsonl").take(2).map(mk.Decode(clips=mk.clips.uniform(2), size=64), chat)
    kept = mk.cache(ds, tmp_path, **QUIET)
    assert_same(batches(kept), batches(ds))
    assert repr(mk.show(kept[0])) == repr(mk.show(ds[0]))


def test_a_later_decode_gives_the_rate_that_it_is_asked_for():
    sounds = mk.from_items([{"audio": {"array": np.linspace(-0.25, 0.25, 80), "sampling_rate": 8000}}])
    kept = mk.cache(sounds.map(mk.Decode(sample_rate=8000, channels=1)), None, **QUIET)
    assert kept.map(mk.Decode(sample_rate=None, channels=1, peak=1))[0]["audio"].samples.max() == pytest.approx(1)
    assert kept.map(mk.Decode())[0]["audio"].sample_rate == 8000
    for earlier in (kept, sounds.map(mk.Decode())):
        assert earlier.map(mk.Decode(sample_rate=16000))[0]["audio"].samples.shape[1] == 160


def test_what_cannot_be_kept_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'image' is not decoded"):
        mk.cache(media("images"), tmp_path, **QUIET)
    with pytest.raises(TypeError, match="'tags': a set cannot be stored"):
        mk.cache(made().map(lambda sample: sample | {"tags": {1}}), tmp_path, **QUIET)
    with pytest.raises(ValueError, match="RandomResizedCrop draws random numbers"):
        mk.cache(media("images").map(mk.RandomResizedCrop(8), mk.Decode()), tmp_path, **QUIET)
    for name in ("subprocess:Popen", "mediakit.io.storage:Path", "mediakit.io.storage:os.system"):
        with pytest.raises(ValueError, match="does not hold values of the class"):
            unpack({"$": "record", "class": name, "attributes": {}}, np.zeros(0, np.uint8))


def darkened(sample):
    sample["image"].floor_divide_(2)
    return sample


@pytest.mark.parametrize("memory", [False, True])
def test_a_step_that_works_in_place_changes_no_later_epoch(tmp_path, memory):
    ds = mk.cache(made(2), tmp_path, memory=memory, **QUIET).map(darkened).repeat(3)
    assert_same([sample["image"] for sample in ds], [pixels(n) // 2 for n in (0, 1)] * 3)


def test_held_samples_use_few_file_descriptors(tmp_path):
    before = len(os.listdir("/dev/fd"))
    held = list(mk.cache(made(2), tmp_path, **QUIET).repeat(200))
    assert len(os.listdir("/dev/fd")) - before < 140
    assert_same(held[-1]["image"], pixels(1))


def test_a_crop_is_torchvisions_and_the_mask_follows_it(masked, tmp_path):
    crop = mk.RandomResizedCrop((16, 24), flip_x=0.5)
    kept = mk.cache(masked.map(mk.Decode()), tmp_path / "cache", **QUIET)
    flips = set()
    for whole, sample, planned in zip(
        kept.repeat(3), kept.repeat(3).map(crop), masked.repeat(3).map(crop), strict=True
    ):
        (height, width), plan = whole["image"].shape[1:], mk.Notes.of(planned).crop
        top, left, bottom, right = (
            round(share * side) for share, side in zip(plan.part, (height, width) * 2, strict=True)
        )
        expected = v2.functional.resized_crop(whole["image"], top, left, bottom - top, right - left, [16, 24])
        expected = expected.flip(-1) if plan.flip_x else expected
        assert (sample["image"].int() - expected).abs().max() <= resize_rounding()
        assert (sample["mask"][0] * 255 - sample["image"][0]).abs().max() < 1.5
        flips.add(plan.flip_x)
    assert flips == {False, True}
    assert_same(batches(kept.map(crop, mk.Decode())), batches(kept.map(crop), workers=1))


def test_later_steps_draw_anew_and_copy_no_whole_picture(tmp_path):
    kept = mk.cache(made(), tmp_path, **QUIET)
    loader = mk.Loader(kept.map(mk.RandomResizedCrop(8)), batch_size=6, workers=0)
    assert not torch.equal(next(iter(list(loader)))["image"], next(iter(list(loader)))["image"])
    whole = kept[0]
    assert mk.Augment([v2.RandomCrop(8)])(whole)["image"].untyped_storage().data_ptr() == whole["image"].data_ptr()
    (start,) = (
        line.split("-")[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line
    )
    assert 0 < whole["image"].data_ptr() - int(start, 16) < 4096


def test_what_cannot_follow_a_crop_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'boxes' lies on a picture of 9x8"):
        mk.cache(made().map(typed), None, **QUIET).map(mk.RandomResizedCrop(8))[0]
    bucketed = media("images").map(mk.Bucket(resolution=64, multiple=16), mk.Decode())
    with pytest.raises(ValueError, match="such as Bucket"):
        mk.cache(bucketed, None, **QUIET).map(mk.RandomResizedCrop(8))[0]


def test_frames_are_chosen_among_those_kept(tmp_path):
    videos = media("videos")
    kept = mk.cache(videos.map(mk.Decode(clips=slice(1, None, 2), size=32)), tmp_path, **QUIET)
    for sampler in (mk.clips.window(3, stride=2), mk.clips.uniform(5), [4, 0, 0]):
        for sample, source in zip(kept.map(mk.Decode(clips=sampler)), videos, strict=True):
            expected = mk.Video(source["video"]).read(sample["video"].indices, size=32)
            assert (sample["video"].indices % 2 == 1).all()
            assert_same([sample["video"].frames, sample["video"].times], [expected.frames, expected.times])
    assert kept.map(mk.Decode(clips=[4, 0, 0]))[0]["video"].indices.tolist() == [9, 1, 1]
    window = kept.map(mk.Decode(clips=mk.clips.window(3, stride=2)))[0]["video"]
    assert window.fps == pytest.approx(mk.Video(videos[0]["video"]).fps / 4)
    assert_same(kept.map(mk.Decode())[0], kept[0])
    with pytest.raises(TypeError, match="decoded already"):
        kept.map(mk.Decode(size=8))[0]
    with pytest.raises(ValueError, match="the sound would not follow"):
        list(mk.cache(videos.map(mk.Decode(size=8, audio=True)), None, **QUIET).map(mk.Decode(clips=[0])))


def test_it_says_its_size_and_refuses_what_does_not_fit(tmp_path, monkeypatch, capsys):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    ran.clear()
    with pytest.raises(OSError, match=r"need about 180kB in .* where 158kB are free"):
        mk.cache(made(100), tmp_path, **QUIET)
    assert {"1", "98"} < set(ran)
    monkeypatch.undo()
    assert len(mk.cache(made(100), tmp_path, workers=0)) == 100
    assert "cache: the decoded samples need about 122kB" in capsys.readouterr().err


def test_ranks_take_runs_and_read_file_by_file(tmp_path):
    write_files(tmp_path / "data", {f"{name}.png": picture(n) for n, name in enumerate("ab")})
    rows = [{"key": f"{n:03}", "image": str(tmp_path / f"data/{'ab'[n % 2]}.png")} for n in range(200)]
    ran.clear()
    mk.cache(mk.from_items(rows).map(mk.Decode(), noted), tmp_path / "cache", rank=1, world_size=2, **QUIET)
    assert sorted(ran[:100]) == [row["key"] for row in rows[100:]]
    assert ran[100:] == [row["key"] for row in rows[0:100:2] + rows[1:100:2]]
    assert ran[32:100] == sorted(ran[32:100], key=lambda key: (int(key) % 2, key))


KILLED = """
import os, sys, torch, mediakit as mk
def drawn(sample):
    if sample["n"] == int(os.environ["STOP"]):
        os.kill(os.getpid(), 9)
    print(sample["n"], flush=True)
    return sample | {"image": torch.full((3, 64, 64), sample["n"], dtype=torch.uint8)}
drawn.version = 1
kept = mk.cache(mk.from_items([{"n": n} for n in range(200)]).map(drawn), sys.argv[1], workers=0, progress=False)
assert [int(sample["image"].float().mean()) for sample in kept] == list(range(200))
"""


def test_a_kill_loses_only_what_was_on_its_way(tmp_path):
    def run(stop):
        command = [sys.executable, "-c", KILLED, tmp_path]
        done = subprocess.run(
            command, env=os.environ | {"STOP": str(stop)}, capture_output=True, text=True, check=False
        )
        return done.returncode, done.stdout.split()

    code, first = run(191)
    assert code == -signal.SIGKILL
    code, second = run(-1)
    assert code == 0
    assert len(set(first + second)) == 200
    assert len(second) < 100


def test_damage_costs_only_its_sample_and_a_copy_none(tmp_path, monkeypatch):
    monkeypatch.setattr(raw_entries, "FILE_BYTES", 5000)
    kept = mk.cache(made(), tmp_path / "one", **QUIET)
    files = list(shutil.copytree(tmp_path / "one", tmp_path / "two").rglob("*.raw"))
    assert len(files) == 2
    ran.clear()
    assert_same(list(mk.cache(made(), tmp_path / "two", **QUIET)), list(kept))
    assert not ran
    for path in files:
        path.write_bytes(path.read_bytes().replace(pixels(4).numpy().tobytes()[:16], bytes(16)))
    assert_same(list(mk.cache(made(), tmp_path / "two", **QUIET)), list(kept))
    assert ran == ["4"]

    for path in (tmp_path / "one").rglob("*.raw"):
        os.truncate(path, 2000)
    loader = mk.Loader(kept, workers=0, max_failure_rate=1)
    assert [key for batch in loader for key in batch["key"]] == ["0", "3"]
    assert set(loader.report().failures["reason"]) == {"damaged_cache"}


def test_pruning_frees_the_disk_under_a_running_reader(tmp_path):
    write_files(tmp_path / "data", {f"{n}.png": picture(n) for n in range(4)})
    ds = mk.from_folder(tmp_path / "data").map(mk.Decode(size=64))
    mk.cache(ds, tmp_path / "cache", **QUIET)
    (tmp_path / "data/1.png").write_bytes(picture(99))
    kept = mk.cache(ds, tmp_path / "cache", **QUIET)
    prune(tmp_path / "cache")
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.raw")) == 4 * (64 + 3 * 64 * 64)
    assert [int(sample["image"].max()) for sample in kept] == [0, 99, 2, 3]


def test_version_1_of_raw_entries(tmp_path):
    home = shutil.copytree(Path(__file__).with_name("stored") / "raw_entries_v1", tmp_path / "v1")
    (entries := raw_entries.RawEntries(home)).catch_up()
    ((name, place),) = entries.places.items()
    sample = unpack(json.loads((home / "sample.json").read_text()), entries.read(name, place))
    assert sample["video"].frames.flatten().tolist() == list(range(24))
    assert (sample["video"].times.tolist(), sample["span"]) == ([0, 0.5], mk.Span(1, 2))


def test_any_crop_has_pillows_pixels():
    rng = np.random.default_rng(0)
    for number in range(60):
        height, width, rows, columns = rng.integers(1, 24, 4).tolist()
        frames, flip = pixels(number, (2, 3, height, width)), bool(number % 2)
        crop = mk.Placement((rows, columns), (rows, columns), part=(0, 0, 1, 1), flip_x=flip)
        planes = (Image.fromarray(plane.numpy()) for plane in frames.flatten(0, 1))
        expected = np.array([plane.resize((columns, rows), Image.Resampling.BILINEAR) for plane in planes], int)
        expected = expected[..., ::-1] if flip else expected
        for given in (frames, frames.float()):
            assert np.abs(cropped(given, crop).flatten(0, 1).numpy() - expected).max() <= 1.5, (given.dtype, crop)
    classes = cropped(torch.tensor([[1, 9]]), mk.Placement((1, 4), (1, 4), part=(0, 0, 1, 1), flip_x=True))
    assert classes.tolist() == [[9, 9, 1, 1]]
