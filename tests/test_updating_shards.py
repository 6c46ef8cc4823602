"""A writer that is run again notices what has changed."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import webdataset
from helpers import levels, movie, noise, picture, reasons, write_files

import mediakit as mk
from mediakit.cli.commands import main

pytestmark = pytest.mark.filterwarnings("ignore:skipped ")
STORED = Path(__file__).with_name("stored")


def write(ds, folder, **options):
    return mk.write_shards(ds, folder, **{"workers": 0, "progress": False, "max_count": 2} | options)


def held(folder, field="caption"):
    """Checked against the manifest."""
    pairs = sorted((sample["json"]["key"], sample[field]) for sample in mk.from_shards(folder))
    manifest = pd.read_parquet(folder / "manifest.parquet")
    assert [key for key, _ in pairs] == sorted(manifest.key)
    assert sorted(set(manifest.shard)) == sorted(path.name for path in folder.glob("*.tar"))
    return dict(pairs)


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.tar")}


def chat(reply):
    return json.dumps({"image": "in/a.bmp", "prompt": "What?", "completion": reply}) + "\n"


FILES = {
    "in/a.bmp": noise(8, 8, format="BMP"),
    "in/a.txt": "a cat",
    "in/a.caption": "one, two",
    "in/b.png": picture(1, format="PNG"),
    "chats.jsonl": chat("A cat."),
    "table.csv": "image,caption\nin/a.bmp,a cat\n",
    "films/a.mp4": movie([1, 2]),
    "films/a.srt": "1\n00:00:00,000 --> 00:00:01,000\nHello\n",
}
OTHER_PIXELS = noise(8, 8, format="BMP", seed=1)
EDITS = {
    "caption": (lambda home: mk.from_folder(home / "in"), "in/a.txt", "a dog"),
    "image of the same size": (lambda home: mk.from_folder(home / "in"), "in/a.bmp", OTHER_PIXELS),
    "chat line": (lambda home: mk.from_chats(home / "chats.jsonl"), "chats.jsonl", chat("A dog.")),
    "chat's image": (lambda home: mk.from_chats(home / "chats.jsonl"), "in/a.bmp", OTHER_PIXELS),
    "cell": (lambda home: mk.from_table(home / "table.csv"), "table.csv", "image,caption\nin/a.bmp,a dog\n"),
    "streamed row's image": (lambda home: mk.from_table(home / "table.csv", stream=True), "in/a.bmp", OTHER_PIXELS),
    "caption in a mix": (
        lambda home: mk.mix([mk.from_folder(home / "films"), mk.from_folder(home / "in")]).map(
            mk.Captions(extension="caption")
        ),
        "in/a.caption",
        "one, six",
    ),
    "subtitle": (
        lambda home: mk.from_folder(home / "films").flat_map(mk.Subtitles()),
        "films/a.srt",
        FILES["films/a.srt"].replace("Hello", "Howdy"),
    ),
}


def members(folder):
    found = webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False)
    return sorted(sorted((name, v) for name, v in sample.items() if name[0] != "_") for sample in found)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_refused_and_then_updated_and_a_copy_is_accepted(tmp_path, edit):
    source, name, data = EDITS[edit]
    write(source(write_files(tmp_path / "data", FILES)), out := tmp_path / "out")
    before = shards(out)
    copy = shutil.copytree(tmp_path / "data", tmp_path / "elsewhere", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "data")
    assert not write(source(copy), out).notices and shards(out) == before

    times = (copy / name).stat()
    write_files(copy, {name: data})
    os.utime(copy / name, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(ValueError, match=r"1 changed.*update=True"):
        write(source(copy), out)
    assert shards(out) == before and (out / "manifest.parquet").exists()
    assert "1 changed" in write(source(copy), out, update=True).notices[0]
    write(source(copy), tmp_path / "fresh")
    assert members(out) == members(tmp_path / "fresh") and not write(source(copy), out).notices


def test_an_update_runs_only_what_is_new_and_keeps_the_account(tmp_path):
    home = write_files(tmp_path / "in", {f"{n}.png": picture(n, format="PNG") for n in range(7)} | {"7.png": b"?"})
    ran = []

    def source():
        return mk.from_folder(home).map(lambda s: ran.append(s["key"]) or s).filter(lambda s: s["caption"] != "no")

    write_files(home, {"6.txt": "no", "8.png": b"?"})
    write(source(), out := tmp_path / "out")
    untouched = shards(out)["shard-000002.tar"]
    write_files(home, {"0.txt": "new", "6.txt": "yes", "7.png": picture(7), "9.png": picture(9)})
    for name in ("2.png", "3.png"):
        (home / name).unlink()
    with pytest.raises(ValueError, match=r"3 changed \(such as '0.png'\), 1 added .* 2 removed"):
        write(source(), out)
    ran.clear()
    report = write(source(), out, update=True)
    assert ran == ["0.png", "6.png", "7.png", "9.png"] and reasons(report) == {"8.png": "not_media"}
    assert held(out) == {f"{n}.png": {0: "new", 6: "yes"}.get(n, "") for n in (0, 1, 4, 5, 6, 7, 9)}
    assert (report.read, report.delivered, shards(out)["shard-000002.tar"]) == (8, 7, untouched)
    assert sorted(shards(out)) == [f"shard-00000{n}.tar" for n in range(4)]


def test_a_file_that_is_gone_keeps_its_stored_copy(tmp_path):
    ds = mk.from_items([{"image": write_files(tmp_path, {"a.png": picture(1)}) / "a.png"}])
    write(ds, tmp_path / "out")
    (tmp_path / "a.png").unlink()
    with pytest.warns(UserWarning, match="1 samples cannot be read now"):
        write(ds, tmp_path / "out", update=True)
    assert held(tmp_path / "out", "image") == {"0": picture(1)}


def test_an_update_leaves_other_failures_to_be_retried(tmp_path):
    down = {"1"}

    def source(caption):
        def flaky(sample):
            if sample["key"] in down:
                error = mk.MediaError("busy", reason="io", retryable=True)
                error.exhausted = True
                raise error
            return sample

        return mk.from_items([{"caption": caption}, {"caption": "b"}]).map(flaky)

    write(source("old"), tmp_path)
    down.clear()
    assert reasons(write(source("new"), tmp_path, update=True)) == {"1": "io"}
    assert not write(source("new"), tmp_path, retry_failed=True).failed and held(tmp_path) == {"0": "new", "1": "b"}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(12))
def test_runs_that_are_killed_between_edits_end_with_each_sample_once(tmp_path, monkeypatch, seed):
    """Each run dies at a random write to the disk, after which it can change nothing more."""
    rng, left, data = random.Random(seed), [0], {str(n): 0 for n in range(6)}

    def dying(function):
        def call(*arguments, **options):
            left[0] -= 1
            if left[0] < 0:
                raise Killed
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, dying(getattr(os, name)))

    def parts(sample):
        return [sample | {"part": n} for n in range(1 + sample["edit"] % 3)] if seed % 2 else [sample | {"part": 0}]

    def source():
        ds = mk.from_items({"key": key, "edit": edit} for key, edit in data.items())
        return (ds.flat_map(parts) if seed % 2 else ds).filter(lambda sample: sample["edit"] % 5 != 4)

    def expected():
        kept = {key: edit for key, edit in data.items() if edit % 5 != 4}
        return {f"{k}@{n}": e for k, e in kept.items() for n in range(1 + e % 3)} if seed % 2 else kept

    for turn in range(14):
        if turn and rng.random() < 0.6:
            data |= {str(rng.randrange(1, 9)): rng.randrange(100) for _ in range(3)}
            data.pop(str(rng.randrange(1, 9)), None)
        left[0] = rng.randrange(24) if turn < 13 else 10**6
        try:
            report = write(source(), tmp_path, update=True, max_removed=1)
        except Killed:
            left[0] = 10**6
            keys = [sample["json"]["key"] for tar in tmp_path.glob("*.tar") for sample in mk.from_shards(tar)]
            assert len(set(keys)) == len(keys)
        else:
            left[0] = 10**6
            assert held(tmp_path, "edit") == expected() and report.delivered == len(expected())
            assert len(set(report.failures.key)) == report.filtered
    assert not list(tmp_path.rglob("*.part"))


def test_an_unfinished_folder_is_not_resumed_over_an_edit(tmp_path):
    stop = {"3"}

    def source(first):
        def step(sample):
            if sample["key"] in stop:
                raise Killed
            return sample

        return mk.from_items({"caption": caption} for caption in (first, "b", "c", "d")).map(step)

    with pytest.raises(Killed):
        write(source("old"), tmp_path)
    with pytest.raises(ValueError, match="1 changed"):
        write(source("new"), tmp_path)
    with pytest.raises(Killed):
        write(source("new"), tmp_path, update=True)
    stop.clear()
    with pytest.raises(ValueError, match="update of it was cut short"):
        write(source("new"), tmp_path)
    write(source("new"), tmp_path, update=True)
    assert held(tmp_path) == {"0": "new", "1": "b", "2": "c", "3": "d"}


def test_prepare_updates_when_it_is_asked(tmp_path, capsys):
    write_files(tmp_path, {"in/a.png": picture(1), "in/a.txt": "old"})
    command = ["prepare", str(tmp_path / "in"), str(tmp_path / "out"), "--workers", "0"]
    assert main(command) == 0
    write_files(tmp_path, {"in/a.txt": "new", "in/b.png": picture(2)})
    assert main(command) == 2 and "--update" in capsys.readouterr().err
    assert main([*command, "--update"]) == 0 and "1 added" in capsys.readouterr().out
    assert held(tmp_path / "out") == {"a.png": "new", "b.png": ""}


def test_version_1_says_that_it_cannot_be_compared(tmp_path):
    out = shutil.copytree(STORED / "shards_v1", tmp_path / "out")
    ds = mk.from_items({"image": path, "caption": path.stem} for path in sorted(STORED.glob("squares/*.png")))
    with pytest.warns(UserWarning, match="is not noticed"):
        assert write(ds, out, max_count=3).delivered == 5
    with pytest.raises(ValueError, match="cannot be updated"):
        write(ds, out, max_count=3, update=True)
    assert shards(out) == shards(STORED / "shards_v1")


@pytest.mark.parametrize(
    ("old", "new", "end"),
    [(b"one", b"two", "extra"), (torch.zeros(2).bfloat16(), torch.ones(2).bfloat16(), "extra.safetensors")],
)
def test_write_folder_sees_the_content_of_any_field(tmp_path, old, new, end):
    seen = []
    for value in (old, old, new):
        mk.write_folder(mk.from_items([{"image": picture(1), "extra": value}]), tmp_path, workers=0, progress=False)
        seen.append(((tmp_path / f"0.{end}").read_bytes(), (tmp_path / f"0.{end}").stat().st_mtime_ns))
    assert seen[0] == seen[1] and seen[1][0] != seen[2][0]


@pytest.mark.parametrize("stream", [False, True])
def test_children_that_are_excluded_or_joined_count(tmp_path, stream):
    ds = mk.from_table(pd.DataFrame({"url": ["https://example.org/a.jpg"] * 2}), stream=stream)
    ds = ds.flat_map(lambda sample: [{"caption": "x"}, {"caption": "y"}])
    write(ds.exclude(["0@1"]), tmp_path)
    with pytest.raises(ValueError, match="1 changed"):
        write(ds.exclude(["0@0"]), tmp_path)
    write(ds.exclude(["0@0"]), tmp_path, update=True)
    assert held(tmp_path) == {"0@1": "y", "1@0": "x", "1@1": "y"}
    for score in (1, 2):
        scores = pd.Series({"0@0": 0, "0@1": 0, "1@0": 0, "1@1": score}, name="score")
        write(ds.join(scores), tmp_path / "joined", update=True)
        assert held(tmp_path / "joined", "score") == scores.to_dict()


def stored_data():
    """What `shards_v2` was last updated with, and `folder_v2` written from."""
    control, film = (
        (STORED / "squares/4.png").read_bytes(),
        np.arange(0, 100, 10, np.uint8).repeat(48).reshape(10, 4, 4, 3),
    )
    items = [
        {"image": STORED / "squares/1.png", "control": control},
        {"video": mk.Video(film, fps=10).read([1, 2, 6])},
        {"image": STORED / "squares/2.png", "caption": "new"},
        mk.Notes.add({"latents": torch.arange(4).view(2, 2).bfloat16()}, bucket="image 16x16"),
    ]
    attach = mk.Companions("control", column="control")
    return mk.from_items(items).map(lambda sample: attach(sample) if "control" in sample else sample)


def test_version_2_of_shards_is_read_and_recognised(tmp_path):
    out = shutil.copytree(STORED / "shards_v2", tmp_path / "out")
    back = {s["json"]["key"]: s for s in mk.from_shards(out, buckets=True).map(mk.Decode(clips=slice(None), size=2))}
    assert levels([back["0"]["image"], back["0"]["control"]]) == [10, 40] and back["0"]["control"].shape == (3, 2, 2)
    assert (back["1"]["video"].times.tolist(), levels(back["1"]["video"].frames)) == ([0, 0.1, 0.5], [10, 20, 60])
    assert back["2"]["caption"] == "new" and back["3"]["latents"].equal(torch.tensor([[0, 1], [2, 3]]).bfloat16())
    assert mk.Notes.of(back["3"]).bucket == "image 16x16"
    assert write(stored_data(), out).delivered == 4 and shards(out) == shards(STORED / "shards_v2")


def test_version_2_of_a_folder_is_not_written_again(tmp_path):
    out = shutil.copytree(STORED / "folder_v2", tmp_path / "out")
    before = (out / ".companions/control/0.png").stat().st_mtime_ns
    assert mk.write_folder(stored_data().take(1), out, workers=0, progress=False).delivered == 1
    assert (out / ".companions/control/0.png").stat().st_mtime_ns == before
