"""Measuring, checking, drawing, marking and trimming a robot's episodes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.testing.robots import _write_video, write_episodes

TOP, WRIST, QUIET = "observation.images.top", "observation.images.wrist", {"workers": 0, "progress": False}
KEYS = [f"episode_{number:06d}" for number in range(6)]


def episode(number):
    """20 frames: 5 at rest, 12 on the way, and 3 at rest. The third joint only trembles."""
    way = np.concatenate([np.zeros(5), np.arange(1, 13), np.full(3, 13)]) * (number + 1)
    joints = np.stack([way, -way, 0.001 * (np.arange(20) % 2)], 1).astype(np.float32)
    frames = np.broadcast_to((40 + 10 * np.arange(20, dtype=np.uint8))[:, None, None, None], (20, 32, 48, 3))
    return {"observation.state": joints, "action": joints, TOP: frames, WRIST: frames, "task": "<b>Pick</b> $it$"}


def video(folder, number):
    return folder / f"videos/chunk-000/{WRIST}/episode_{number:06d}.mp4"


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Episode 0 is good, 1 frozen, 2 black; the video of 3 is missing, that of 4 short, and that of 5 off."""
    episodes = [episode(number) for number in range(6)]
    episodes[1][TOP], episodes[2][WRIST] = episodes[1][TOP][[3] * 20], 0 * episodes[2][WRIST]
    folder = write_episodes(tmp_path_factory.mktemp("faulty"), episodes, version="v2.1")
    video(folder, 3).unlink()
    _write_video(video(folder, 4), episodes[4][WRIST][:17], 10)
    _write_video(video(folder, 5), episodes[5][WRIST], 5)
    return folder


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return write_episodes(tmp_path_factory.mktemp("good"), [episode(number) for number in range(3)])


def test_measure_finds_each_fault(faulty):
    ds = mk.from_lerobot(faulty)
    with pytest.warns(UserWarning, match="3 of 6"):
        rows = mk.measure(ds, None, **QUIET)
    assert list(rows.index) == KEYS and set(rows.length) == {20} and set(rows.duration) == {2}
    assert set(rows.idle_start) == {5 / 20} and set(rows.idle_end) == {3 / 20}
    # Two joints have four third differences of 1, and the trembling one 17 of 0.004.
    assert rows.jerk.iloc[0] == pytest.approx(1000 * ((8 + 17 * 0.004**2) / 51) ** 0.5)
    assert list(rows.frozen_share[:2]) == [0, 1] and list(rows.frozen_cameras[:2]) == ["", TOP]
    assert list(rows.black_share[:3]) == [0, 0, 1] and list(rows.black_cameras[:3]) == ["", "", WRIST]
    assert list(rows.video_frames.iloc[[0, 4, 5]]) == [20, 17, 20]
    assert list(rows.worst_miss.iloc[[0, 4, 5]]) == pytest.approx([0, 0.3, 0.1], abs=1e-6)
    assert list(rows.query("problem != ''").index) == list(rows.report.failures.key) == KEYS[3:]
    kept = ds.exclude(rows.query("problem != '' or frozen_share > 0.5").index)
    queried = ds.join(rows).query("problem == '' and frozen_share <= 0.5")
    assert [s["key"] for s in kept] == [s["key"] for s in queried] == [f"{KEYS[0]}/{n:06d}" for n in range(20)]


def test_measure_reads_again_only_what_changed(faulty, tmp_path):
    folder = Path(shutil.copytree(faulty, tmp_path / "set"))
    ds = mk.from_lerobot(folder, episodes=[0, 3])
    with pytest.warns(UserWarning, match="1 of 2"):
        mk.measure(ds, tmp_path / "facts", **QUIET)
    shutil.copy(video(folder, 0), video(folder, 3))
    assert list(mk.measure(ds, tmp_path / "facts", **QUIET).problem) == ["", ""]
    assert sum(len(pd.read_parquet(part)) for part in tmp_path.glob("facts/_parts/*/*.parquet")) == 3
    assert len(ds.join(tmp_path / "facts").query("length == 20")) == 40


def test_measure_of_trimmed_episodes_that_share_a_video(good):
    ds = mk.from_lerobot(good, episodes={1: slice(4, None), 2: slice(None)})
    rows = mk.measure(ds, None, workers=1, progress=False)
    assert list(rows.length) == [16, 20] and list(rows.idle_start) == [1 / 16, 5 / 20]
    assert list(rows.video_frames) == [20, 20] and list(rows.frozen_share) == [0, 0]
    with pytest.raises(ValueError, match="before any mix"):
        mk.measure(ds.repeat(2), None, **QUIET)
    with pytest.raises(ValueError, match="leave out measures"):
        mk.measure(ds, None, measures=["cuts"], **QUIET)


def test_check_names_every_bad_episode(faulty):
    ds = mk.from_lerobot(faulty, windows={TOP: [-1, 0]})
    for own in (ds, ds.map(mk.RandomResizedCrop(16), mk.Decode())):
        report = mk.check(own, **QUIET)
        assert report.read == 6 and list(report.failures.key) == KEYS[3:] and list(report.samples.frames) == [20] * 3
    assert len(ds.exclude(report)) == 60 and mk.check(ds, limit=2, **QUIET).read == 2
    assert mk.check(mk.from_lerobot(faulty, episodes={3: slice(2)}).repeat(2), **QUIET).failed == 4


def test_the_commands_take_a_lerobot_folder(faulty, good, tmp_path, capsys):
    saved = ["--save", str(tmp_path / "report.csv"), "--html", str(tmp_path / "report.html")]
    assert main(["check", str(faulty), "--workers", "0", *saved]) == 1
    printed = capsys.readouterr().out
    assert [key for key in KEYS if key in printed] == KEYS[3:]
    assert len(mk.from_lerobot(faulty).exclude(tmp_path / "report.csv")) == 60
    assert main(["check", str(good), "--workers", "0", "--no-timestamps"]) == 0
    assert main(["measure", str(good), str(tmp_path / "facts"), "--workers", "0", "--limit", "2"]) == 0
    assert list(pd.read_parquet(tmp_path / "facts/table.parquet").length) == [20, 20]
