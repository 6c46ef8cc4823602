import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import mediakit as mk
from mediakit.testing.samples import write_samples


def demo(folder, *arguments):
    command = [Path(sys.executable).with_name("mediakit"), "demo", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)


def test_the_demo_on_a_fresh_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    done = demo(tmp_path)
    assert done.returncode == 0, done.stderr
    assert "19 read = 16 delivered + 0 filtered + 3 failed" in done.stdout and "samples/s" in done.stdout
    assert "19/19" in done.stderr
    assert np.asarray(Image.open(tmp_path / "mediakit-demo.jpg")).std() > 20


@pytest.mark.parametrize("content, status, words", [(None, 2, "no images or videos"), (b"", 1, "1 failed (empty)")])
def test_the_demo_explains_a_useless_folder(tmp_path, content, status, words):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    done = demo(tmp_path, ".")
    assert done.returncode == status and words in done.stderr and "Traceback" not in done.stderr


def test_the_sample_captions_are_true(tmp_path):
    write_samples(tmp_path)
    sounds = 0
    for sample in mk.from_folder(tmp_path / "videos").map(mk.Decode(clips=[0, -1])):
        _, colour, shape, _, way = sample["caption"].split()
        frames = sample["video"].frames.int().numpy()
        first, last = (np.argwhere(np.ptp(frame, axis=0) > 60) for frame in frames)
        down, right = np.sign((last.mean(0) - first.mean(0)).round(-1))
        assert way == {(0, 1): "right", (0, -1): "left", (1, 0): "down", (-1, 0): "up"}[down, right]
        strong = tuple(frames[0][:, *first.mean(0).astype(int)] > 128)
        assert colour == {(1, 0, 0): "red", (0, 1, 0): "green", (0, 0, 1): "blue", (1, 1, 0): "yellow"}[strong]
        filled = len(first) / np.prod(np.ptp(first, axis=0) + 1)
        assert filled == pytest.approx({"square": 1, "circle": np.pi / 4, "triangle": 0.5}[shape], abs=0.08)
        with av.open(sample["url"]) as file:
            sounds += len(file.streams.audio)
    assert sounds == 4


def test_views_take_any_caption_and_the_report_escapes_it(files):
    nasty = "<script>\n" + "動画 😀 \udc80 " * 500
    ds = mk.from_items([{"video": files / "h264.mkv", "caption": nasty}, {"key": nasty, "video": b""}])
    loader = mk.Loader(ds.map(mk.Decode(size=32)), workers=0)
    with pytest.warns(UserWarning):
        (batch,) = loader
    assert mk.show(batch).image.width <= 900
    assert "<script>" not in loader.report()._repr_html_() and "&lt;script&gt;" in loader.report()._repr_html_()
    assert "text only" in mk.Batch(key=["text only"])._repr_html_()
