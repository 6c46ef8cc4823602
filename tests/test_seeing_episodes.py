"""Measuring, checking, drawing, marking and trimming a robot's episodes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lab import BROWSER
from playwright.sync_api import expect, sync_playwright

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
    rows = mk.measure(ds, None, **QUIET)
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


def test_show_draws_cameras_and_windows(good, faulty):
    ds = mk.from_lerobot(good, windows={TOP: [-2, 0, 2], "action": range(-3, 3)})
    decoded = ds.map(mk.Decode())
    batch = next(iter(mk.Loader(decoded, batch_size=1, workers=0, normalize="imagenet")))
    for shown in (ds[0], decoded[0], batch):
        html = (picture := mk.show(shown))._repr_html_()
        assert html.count("image/jpeg") == 4 and html.count("padding</div>") == 1 and "3 of 6 padded" in html
        assert "<b>" not in html and picture.image.width > 200
    assert "not decoded yet" in mk.show(ds[0])._repr_html_()
    assert mk.show(ds.take(2))._repr_html_().count("image/jpeg") == 2
    assert "cannot be drawn" in mk.show(mk.from_lerobot(faulty, episodes=[3])[0])._repr_html_()


def windows(ds):
    return [(s["key"], s["action"].tolist(), s["action_is_pad"].tolist()) for s in ds]


def test_marks_and_trims_are_those_of_the_source(good, tmp_path):
    options, path = {"windows": {"action": range(-2, 3)}}, tmp_path / "marks.json"
    ds = mk.from_lerobot(good, **options)
    explorer = mk.explore(ds.join(pd.DataFrame({"score": [1, 2, 3]}, KEYS[:3])), marks=path)
    assert [tile.record.key for tile in explorer.grid.tiles] == KEYS[:3]
    explorer.mark(0)
    assert json.loads(path.read_text())["version"] == 4 and len(explorer.dataset) == 40
    assert len(mk.Marks(path).apply(ds.repeat(2))) == 80
    explorer.trim(1, slice(2, -10))
    explorer.trim_idle_ends()
    expected = windows(mk.from_lerobot(good, episodes={1: slice(2, -10), 2: slice(4, 18)}, **options))
    assert windows(explorer.dataset) == expected
    stored = mk.Marks(Path(__file__).parent / "stored/marks_v3.json")
    assert windows(stored.apply(ds)) == expected and stored.table.equals(mk.Marks(path).table)
    assert windows(stored.apply(ds.take(50))) == expected[:14]
    explorer.keep("score", 3)
    names = {"mk": mk, "ds": explorer.choice.explored}
    exec(explorer.code, names)
    assert windows(explorer.dataset) == windows(names["clean"]) == expected[8:]
    with pytest.raises(ValueError, match="before any mix"):
        stored.apply(ds.repeat(2))
    with pytest.raises(ValueError, match="no frame"):
        explorer.trim(1, slice(5, 5))


def test_marks_do_not_land_on_other_episodes_of_the_same_number(tmp_path):
    mk.explore(mk.from_lerobot(write_episodes(tmp_path, [episode(0)])), marks=tmp_path / "marks.json").mark(0)
    other = mk.from_lerobot(write_episodes(tmp_path, [episode(1)]))
    with pytest.warns(UserWarning, match="not applied"):
        assert len(mk.Marks(tmp_path / "marks.json").apply(other)) == 20


def test_a_mark_on_a_frame_of_a_mix_drops_its_episode(good, faulty, tmp_path):
    ds = mk.mix({"a": mk.from_lerobot(good), "b": mk.from_lerobot(faulty, episodes=[4])})
    explorer = mk.explore(ds, page_size=1, marks=tmp_path / "marks.json")
    explorer.mark(0)
    assert len(explorer.dataset) == len(ds) - 20


def test_the_viewers_buttons_trim(good, tmp_path):
    explorer = mk.explore(mk.from_lerobot(good, episodes={1: slice(2, None)}), marks=tmp_path / "marks.json")
    presses = ("first", 0.45, 6, 20), ("last", 1.25, 6, 15), ("idle", 0, 4, 18), ("untrim", 0, 2, 20)
    for action, seconds, first, end in presses:
        explorer._pressed({"do": action, "rows": [0], "seconds": seconds})
        assert [sample["frame_index"] for sample in explorer.dataset] == list(range(first, end))


def test_an_episode_plays_with_a_cursor(faulty, tmp_path):
    explorer = mk.explore(mk.from_lerobot(faulty, episodes=[0, 3]), marks=tmp_path / "marks.json")
    explorer.open(1)
    assert "<video" in explorer.detail.value and "episode_000003.mp4" in explorer.detail.value
    if not BROWSER:
        pytest.skip("needs Chromium")
    explorer.open(0)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=["--disable-background-networking"]).new_page()
        page.set_content(explorer.detail.value)
        player = page.locator("video")
        expect(player).to_have_js_property("readyState", 4, timeout=60_000)
        assert player.evaluate("v => [v.duration, v.videoWidth / v.videoHeight]") == [2, 3]
        page.locator(".mk-plot").first.click(position={"x": 215, "y": 50})
        expect(page.locator(".mk-cursor").last).to_have_css("left", "215px", timeout=60_000)
        assert player.evaluate("v => v.currentTime") == 0.5 and not page.locator("b").count()
