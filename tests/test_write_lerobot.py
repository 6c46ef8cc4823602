"""Writing LeRobot sets: the values that come back, bad episodes, and a folder that is whole or absent."""

import json
import shutil

import av
import numpy as np
import pandas as pd
import pytest
import torch
from test_lerobot import LENGTHS, QUIET, TOP, WRIST, add_pictures_and_depth, edit, edit_info, numbered, shown

import mediakit as mk
from mediakit.testing.robots import write_episodes

SINGLE = mk.Encode(size=16, keyframes_only=True)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    episodes = [numbered(number) for number in range(4)]
    return {own: write_episodes(tmp_path_factory.mktemp("robot"), episodes, 30, own) for own in ("v2.1", "v3.0")}


def whole(root, **options):
    (batch,) = mk.Loader(mk.from_lerobot(root, **options).map(mk.Decode()), batch_size=99, workers=0)
    return batch


def keyframes(path):
    with av.open(path) as file:
        return [frame.key_frame for frame in file.decode(video=0)]


@pytest.mark.parametrize(("version", "video"), [("v2.1", SINGLE), ("v3.0", mk.Encode(size=16))])
def test_chosen_and_trimmed_episodes_are_renumbered_and_keep_their_values(made, tmp_path, version, video):
    parts = {0: slice(None), 1: slice(2, -1), 2: slice(1), 3: slice(None)}
    ds = mk.from_lerobot(made[version], episodes=parts, names={WRIST: "hand"}, windows={"action": [0, 1]})
    options = QUIET | {"workers": int(video is SINGLE), "video": video}
    report = mk.write_lerobot(ds.exclude(["episode_000000"]), home := tmp_path / "set", **options)
    assert (report.read, report.delivered) == (3, 3) and report.prepared["psnr"] > 38 and "dB" in str(report)
    batch, index = whole(home), [*range(7, 13), 14, *range(18, 25)]
    assert batch["action"][:, 0].tolist() == shown(batch[TOP]) == [25 - own for own in shown(batch["hand"])] == index
    assert batch[TOP].shape == (14, 3, 16, 24) and batch["index"].tolist() == list(range(14))
    assert batch["episode_index"].tolist() == [0] * 6 + [1] + [2] * 7 and batch["next.done"].tolist() == [0] * 13 + [1]
    assert batch["frame_index"].tolist() == (30 * batch["timestamp"]).round().tolist() == [*range(6), 0, *range(7)]
    assert batch["task"] == ["task 1"] * 6 + ["task 0"] + ["task 1"] * 7
    assert all(keyframes(home / "videos/hand/chunk-000/file-000.mp4")) == video.keyframes_only
    table = pd.read_parquet(home / "meta/episodes/chunk-000/file-000.parquet")
    assert table["dataset_to_index"].tolist() == [6, 7, 14] and table["stats/action/max"][1].tolist() == [14, -14, 7]
    stored = mk.statistics(mk.from_lerobot(home), ["action", TOP], stored=True)
    assert stored["action"]["q10"] == pytest.approx(np.quantile(batch["action"], 0.1, axis=0))
    assert stored[TOP]["std"].ravel() == pytest.approx((batch[TOP].numpy() / 255).std((0, 2, 3)))


def test_files_roll_over(made, tmp_path, monkeypatch):
    for name, value in {"_MOST_SECONDS": 0.4, "_DATA_MB": 0, "_CHUNK_SIZE": 2}.items():
        monkeypatch.setattr(f"mediakit.stored.episodes.new_set.{name}", value)
    mk.write_lerobot(mk.from_lerobot(made["v3.0"]), tmp_path, **QUIET)
    assert [len(keyframes(path)) for path in sorted(tmp_path.glob(f"videos/{TOP}/*/*"))] == [5, 9, 11]
    assert len(list(tmp_path.glob("data/*/*"))) == 4 and shown(whole(tmp_path)[TOP]) == list(range(25))


def test_depth_stays_exact_and_pictures_become_video(made, tmp_path):
    add_pictures_and_depth(root := shutil.copytree(made["v3.0"], tmp_path / "source"))
    edit(root / "data/chunk-000/file-000.parquet", lambda table: table.insert(0, "note", list("abcde" * 5)))
    chosen = {1: slice(1, None), 3: slice(None)}
    mk.write_lerobot(mk.from_lerobot(root, episodes=chosen), home := tmp_path / "set", video=SINGLE, **QUIET)
    before, after = whole(root, episodes=chosen), whole(home)
    assert isinstance(after[TOP], mk.Depth) and after[TOP].equal(before[TOP][..., 1::2, 1::2])
    assert after["near"].equal(before["near"]) and shown(after["still"]) == shown(before["still"])
    assert after["note"] == before["note"] and (home / "videos/still").is_dir()
    for name, figures in mk.statistics(mk.from_lerobot(home), [TOP, "near"], stored=True).items():
        assert figures["q10"].item() == pytest.approx(np.quantile(after[name].numpy(), 0.1))


def test_a_bad_episode_is_left_out_by_name(made, tmp_path):
    root = shutil.copytree(made["v2.1"], tmp_path / "source")
    (root / f"videos/chunk-000/{WRIST}/episode_000000.mp4").unlink()
    edit(root / "data/chunk-000/episode_000002.parquet", lambda table: table.pop("next.done"))
    with pytest.warns(UserWarning, match="left out 2 episodes"):
        report = mk.write_lerobot(mk.from_lerobot(root), tmp_path / "set", **QUIET)
    assert dict(report.failures[["key", "reason"]].values) == {
        "episode_000000": "not_found",
        "episode_000002": "bad_episode",
    }
    assert shown(whole(tmp_path / "set")[TOP]) == [*range(5, 14), *range(18, 25)]
    with pytest.raises(mk.MediaError, match="no good episode"):
        mk.write_lerobot(mk.from_lerobot(root, episodes=[0]), tmp_path / "set", overwrite=True, **QUIET)
    assert len(mk.from_lerobot(tmp_path / "set")) == 16 and not (tmp_path / ".set.part").exists()


def test_a_second_call_replaces_the_whole_set_or_is_refused(made, tmp_path):
    home, first, second = tmp_path / "set", *(mk.from_lerobot(made["v3.0"], episodes=[n]) for n in (1, 3))
    (tmp_path / ".set.part/set/data").mkdir(parents=True)
    (tmp_path / ".set.part/set/data/killed.parquet").touch()
    mk.write_lerobot(first, home, **QUIET)
    assert shown(whole(home)[TOP]) == list(range(5, 14)) and not list(home.rglob("killed*"))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        mk.write_lerobot(second, home, **QUIET)
    mk.write_lerobot(second, home, overwrite=True, **QUIET)
    assert shown((batch := whole(home))[TOP]) == batch["action"][:, 0].tolist() == list(range(18, 25))
    with pytest.raises(ValueError, match="the set that is read"):
        mk.write_lerobot(mk.from_lerobot(home), home, overwrite=True)
    with pytest.raises(FileExistsError, match="did not make"):
        mk.write_lerobot(first, made["v2.1"], overwrite=True)


def test_a_written_episode_is_known_as_its_source(made, tmp_path):
    source = mk.from_lerobot(made["v3.0"])
    mk.write_lerobot(source.exclude(["episode_000000"]), tmp_path / "once", **QUIET)
    mk.write_lerobot(mk.from_lerobot(tmp_path / "once", episodes=[1, 2]), tmp_path / "twice", **QUIET)
    twice = mk.from_lerobot(tmp_path / "twice")
    assert [own["action"][0] for own in twice.exclude(mk.from_lerobot(made["v3.0"], episodes=[3]))] == [14, 15, 16, 17]
    assert len(source.exclude(twice)) == LENGTHS[0] + LENGTHS[1]


def test_chosen_joints_are_written_with_their_names(made, tmp_path):
    root = shutil.copytree(made["v2.1"], tmp_path / "source")
    edit_info(root, lambda info: info["features"]["action"].update(names=["a", "b", "c"]))
    mk.write_lerobot(mk.from_lerobot(root, joints={"action": ["c", "a"]}, cameras=[]), tmp_path / "set", **QUIET)
    assert mk.from_lerobot(tmp_path / "set")[3]["action"].equal(torch.tensor([7.0, 3]))
    assert json.loads((tmp_path / "set/meta/info.json").read_text())["features"]["action"]["names"] == ["c", "a"]


@pytest.mark.parametrize(
    ("change", "options", "text"),
    [
        (lambda ds: ds.map(mk.Decode(size=8)), {}, "cannot store what Decode does"),
        (lambda ds: ds.filter(bool), {}, "cannot store what filter does"),
        (lambda ds: ds.subset("random:12"), {}, "has gaps"),
        (lambda ds: ds.repeat(2), {}, "before any mix, repeat"),
        (lambda ds: mk.mix([ds, ds]), {}, "one set"),
        (lambda ds: ds, {"video": mk.Encode(fps=10)}, "the rate stays 30"),
    ],
)
def test_what_cannot_be_honoured_is_refused(made, tmp_path, change, options, text):
    with pytest.raises(ValueError, match=text):
        mk.write_lerobot(change(mk.from_lerobot(made["v3.0"])), tmp_path / "set", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("write", [mk.write_shards, mk.write_folder])
def test_other_writers_take_keyframes_only_for_another_setting(made, tmp_path, write):
    ds = mk.from_folder(made["v2.1"] / "videos/chunk-000" / TOP).take(1)
    write(ds, tmp_path / "usual", video=mk.Encode(size=16), **QUIET)
    assert not any(b"keyframes_only" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(ValueError, match="keyframes_only was None and is True"):
        write(ds, tmp_path / "usual", video=SINGLE, **QUIET)
    write(ds, tmp_path / "single", video=SINGLE, **QUIET)
    stored = (mk.from_shards if write is mk.write_shards else mk.from_folder)(tmp_path / "single")
    assert mk.Video(stored[0]["video"]).timeline.keyframes.tolist() == list(range(5))
