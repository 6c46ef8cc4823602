"""Sources, arguments, limits and guards."""

import http.server
import io
import os
import pickle
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import marks
import numpy as np
import psutil
import pytest
import torch
from helpers import barcodes, hwc, reason
from make_corpus import cards, encode, ffmpeg, h264
from PIL import Image

import mediakit as mk


@pytest.fixture
def path(files):
    return files / "h264_bframes.mp4"


def test_every_kind_of_source(path):
    data = path.read_bytes()
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    with path.open("rb") as file, open(reader, "rb") as pipe:
        file.seek(100)
        sources = [path, str(path), data, bytearray(data), memoryview(data), io.BytesIO(data), file, pipe]
        videos = [mk.Video(source) for source in sources]
        assert file.tell() == 100
    for video in videos:
        assert barcodes(pickle.loads(pickle.dumps(video)).read([70, 1]).frames) == [70, 1]


@pytest.mark.parametrize(
    "name", ["a.jpg", "a.m3u8", "noextension", "concat:a|b.mp4", "%03d.png", "été 動画.mp4", "-x.txt"]
)
def test_the_name_decides_nothing(path, tmp_path, monkeypatch, name):
    shutil.copy(path, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    video = mk.Video(name)
    monkeypatch.chdir("/")
    assert barcodes(video.read([5]).frames) == [5]


def test_playlists_open_no_file_and_no_url(files, tmp_path, monkeypatch):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    shutil.copy(files / "h264.ts", tmp_path / "part.ts")
    monkeypatch.chdir(tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            for target in ("part.ts", tmp_path / "part.ts", f"http://127.0.0.1:{server.server_port}/part.ts"):
                hls = (
                    f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:3,\n{target}\n#EXT-X-ENDLIST\n"
                )
                for text in (hls, f"ffconcat version 1.0\nfile '{target}'\n"):
                    for name in ("list.m3u8", "list.mp4", "list.ffconcat"):
                        (tmp_path / name).write_text(text)
                        assert reason(mk.Video, name) == reason(mk.Video, text.encode()) == "not_media"
        finally:
            server.shutdown()
    assert requests == []


def test_kinds_of_indices(path):
    video = mk.Video(path)
    for frames in ([2, 4], (2, 4), range(2, 5, 2), slice(2, 5, 2), np.array([2, 4]), torch.tensor([2, 4]), [-70, -68]):
        assert barcodes(video.read(frames).frames) == [2, 4]
    assert barcodes(video.read(lambda timeline, rng: [len(timeline) - 1]).frames) == [71]
    assert video.read([]).frames.shape == (0, 3, 96, 160)
    for frames in ([72], [0, -73], [2**70], lambda timeline, rng: [len(timeline)]):
        with pytest.raises(IndexError, match="72 frames"):
            video.read(frames)
    for frames in ([1.0], [True], "12", None, [[1]]):
        with pytest.raises(TypeError, match="indices"):
            video.read(frames)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": (1, 2, 3)},
        {"size": 2.5},
        {"fit": "zoom"},
        {"filter": "x"},
        {"fill": 300},
        {"fill": "nocolour"},
    ],
)
def test_bad_options(path, options):
    with pytest.raises(ValueError):
        mk.Video(path).read([0], **options)


def test_bad_sources(path, tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    assert reason(mk.Video, tmp_path / "pipe.mp4") == "not_media"
    assert reason(mk.Video, tmp_path) == "empty"
    assert reason(mk.Video, "") == "not_found"
    with pytest.raises(mk.MediaError, match="no known kind of URL") as caught:
        mk.Video("nonsense://user:secret@host/a.mp4")
    assert "secret" not in str(caught.value)
    with path.open() as text, pytest.raises(TypeError, match="'rb'"):
        mk.Video(text)
    with pytest.raises(ValueError, match="at_fps"):
        mk.Video(path, fps=2)


def test_a_replaced_file_is_noticed(path, files, tmp_path):
    video = mk.Video(shutil.copy(path, tmp_path / "a.mp4"))
    shutil.copy(files / "rotate_90.mp4", tmp_path / "a.mp4")
    assert reason(video.read, [0]) == "changed"


@pytest.mark.parametrize(
    "name", ["h264_bframes.mp4", "h264.ts", "sorenson.flv", "raw.h264", "av1.mp4", "anamorphic.mp4", "animated.gif"]
)
def test_the_pixel_limit_is_exact(files, name):
    assert reason(mk.Video, files / name, max_pixels=160 * 96 - 1) == "too_large"
    assert len(mk.Video(files / name, max_pixels=160 * 96).read([3])) == 1


def test_limits_hold_when_frames_grow(files):
    video = mk.Video(files / "resolution_change.mp4", max_pixels=160 * 96)
    assert (reason(video.read, [0]), reason(video.read, [71])) == (None, "too_large")


def test_limits_refuse_before_allocating(path):
    video = mk.Video(path)
    tracemalloc.start()
    assert reason(video.read, [0] * 1000, size=2000) == reason(video.read, [0], size=50_000) == "too_large"
    assert tracemalloc.get_traced_memory()[1] < 10**6
    tracemalloc.stop()
    exact = 2 * 3 * 96 * 160
    assert reason(mk.Video(path, max_bytes=exact - 1).read, [0, 1]) == "too_large"
    assert len(mk.Video(path, max_bytes=exact).read([0, 1])) == 2


def test_nothing_stays_open_and_threads_can_share(files):
    before = psutil.Process().num_fds()
    videos = [mk.Video(files / name) for name in ("h264.mkv", "hevc.mp4", "animated.gif")]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: barcodes(videos[n % 3].read([n]).frames)[0], range(72)))
    assert found == list(range(72))
    assert psutil.Process().num_fds() == before


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="needs the system's I/O counters")
def test_a_long_mp4_is_not_read_whole(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(24, 96, 160, 3), dtype=np.uint8)
    encode(tmp_path / "part.mp4", h264(), noise)
    ffmpeg("-stream_loop 99 -i", tmp_path / "part.mp4", "-c copy", path := tmp_path / "long.mp4")
    mk.Video(tmp_path / "part.mp4").read([0])
    before = psutil.Process().io_counters().read_chars
    assert len(mk.Video(path).read(range(1200, 1216))) == 16
    assert psutil.Process().io_counters().read_chars - before < 0.05 * path.stat().st_size


def test_a_folder_of_frames(tmp_path):
    for number, card in enumerate(cards(range(12))):
        Image.fromarray(card).save(tmp_path / f"Frame_{number}.{'PNG' if number % 2 else 'jpg'}", quality=95)
    for name in ("._Frame_0.jpg", ".DS_Store", "notes.txt"):
        (tmp_path / name).write_text("no picture")
    video = mk.Video(tmp_path, fps=4)
    assert (len(video), video.fps, video.duration, video.width, mk.Video(tmp_path).fps) == (12, 4, 3, 160, 1)
    assert barcodes(video.read(slice(None)).frames) == list(range(12))
    assert mk.Decode(clips=mk.clips.at_fps(1))({"video": tmp_path, "fps": 4})["video"].indices.tolist() == [0, 4, 8]

    Image.fromarray(marks.draw(2, 320, 192)).save(tmp_path / "Frame_2.jpg")
    Image.new("RGB", (96, 96), "white").save(tmp_path / "Frame_3.PNG")
    assert barcodes(video.read([2]).frames) == [2]
    assert video.read([3]).frames[0, 0, 0].tolist() == [0] * 32 + [255] * 96 + [0] * 32
    (tmp_path / "Frame_10.jpg").write_bytes(b"")
    with pytest.raises(mk.MediaError, match=r"Frame_10\.jpg"):
        video.read([9, 10])


@pytest.mark.parametrize("codec", ["png", "qtrle", "prores_ks -profile:v 4444"])
def test_transparent_video_lies_on_white(files, tmp_path, codec):
    ffmpeg("-i", files / "alpha.png", f"-c:v {codec}", tmp_path / "a.mov")
    frame = hwc(mk.Video(tmp_path / "a.mov").read([0], size=80, fit="longer").frames[0])
    assert min(marks.window_colour(frame)) >= 250
    assert marks.barcode(frame) == 77
