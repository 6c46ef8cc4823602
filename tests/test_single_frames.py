"""Reading an MP4 by its index, with kept decoders, gives what a new demuxer and a new decoder give."""

import gc
import io
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from helpers import levels, movie, reason, run, run_script, write_files

import mediakit as mk
from mediakit.decode.video import direct, pyav, scaling

DIRECT = ["h264_bpyramid.mp4", "hevc.mp4", "av1.mp4"]


@pytest.fixture(autouse=True)
def _no_decoders_kept():
    direct._kept.clear()


def by_demuxer(source):
    video = mk.Video(source)
    vars(video._reader)["track"] = None
    return video


def outcome(video, frames, **options):
    try:
        return video.read(frames, **options).frames.numpy().tobytes()
    except mk.MediaError as error:
        return error.reason, error.message


def assert_same_reads(source):
    video, plain = mk.Video(source), by_demuxer(source)
    last = len(video) - 1
    for frames in (last, 0, last // 2, [1 % len(video), last], last // 3):
        for options in ({}, {"size": (50, 70)}):
            assert outcome(video, frames, **options) == outcome(plain, frames, **options), (frames, options)


def test_every_kind_of_mp4_gives_the_same_pixels(video_case):
    if video_case[0].suffix in (".mp4", ".mov"):
        assert_same_reads(video_case[0])


@pytest.mark.parametrize("name", DIRECT)
def test_damage_gives_the_same_pixels_or_error_whatever_was_read_before(files, name):
    table = mk.Video(files / name)._reader.index.table
    for number, part in (table.keys[-1], 0.3), (table.keys[-1], 0.9), (len(table) // 2, 0.5):
        data, at, size = bytearray((files / name).read_bytes()), table.pos[number], table.size[number]
        data[at + int(size * part) : at + size] = bytes(size - int(size * part))
        assert_same_reads(data)


@pytest.mark.parametrize("place", ["vertical", "colocated", "unknown"])
def test_av1_keeps_where_its_colour_samples_lie(files, place):
    with av.open(str(files / "av1.mp4")) as file, av.open(data := io.BytesIO(), "w", "mp4") as out:
        stream = out.add_stream_from_template(source := file.streams.video[0], opaque=True)
        marker = av.BitStreamFilterContext(f"av1_metadata=chroma_sample_position={place}", source, stream)
        for packet in (marked for own in file.demux(source) if own.size for marked in marker.filter(own)):
            packet.stream = stream
            out.mux(packet)
    assert_same_reads(data.getvalue())


@pytest.mark.parametrize("width", [64, 66, 70, 96])
@pytest.mark.parametrize("height", [18, 33, 48])
def test_whole_frames_have_the_values_of_packed_rgb(height, width):
    frame, rng = av.VideoFrame(width, height, "yuv420p"), np.random.default_rng(1)
    frame.colorspace = 1
    for plane in frame.planes:
        plane.update(rng.bytes(plane.buffer_size))
    pixels = scaling.to_rgb(frame, (height, width), "bilinear", None, scaling.Declared(), mk.Rendering())
    assert np.array_equal(pixels.transpose(1, 2, 0), frame.to_ndarray(format="rgb24"))


@pytest.mark.parametrize("name", DIRECT)
def test_a_file_is_demuxed_once_for_all_its_frames(files, name, monkeypatch):
    whole, opened, real = by_demuxer(files / name).read(slice(None)).frames, [], av.open
    monkeypatch.setattr(av, "open", lambda *given, **options: opened.append(1) or real(*given, **options))
    numbers = [70, 3, 41, 3, 0]
    items = [{"video": files / name, "span": mk.Span(n / 25, (n + 1) / 25)} for n in numbers]
    samples, _ = run(mk.from_items(items).map(mk.Decode(clips=[0])))
    assert [sample["video"].frames.tolist() for sample in samples] == [whole[n : n + 1].tolist() for n in numbers]
    assert len(opened) == 1


def test_long_indexes_do_not_push_each_other_out(tmp_path, monkeypatch):
    monkeypatch.setattr(pyav, "_MOST_BYTES", 300)
    monkeypatch.setattr(pyav, "_LONG_INDEX", 100)
    run(mk.from_folder(write_files(tmp_path, {f"{n}.mp4": movie([n]) for n in range(4)})).map(mk.Decode(clips=[0])))
    assert [os.path.basename(key[0].name) for key in pyav._recent] == ["1.mp4", "2.mp4", "3.mp4"]


def test_a_frame_is_its_readers_own(files):
    video = mk.Video(files / "av1.mp4")
    first = video.read(5).frames
    before = first.clone()
    video.read(5).frames.zero_()
    video.read(40)
    assert first.is_contiguous() and first.equal(before) and video.read(5).frames.equal(before)


def test_decoders_are_kept_within_bounds_and_go_with_their_video(files, monkeypatch):
    videos = [mk.Video(files / "av1.mp4") for _ in range(4)]

    def kept():
        for video in videos:
            video.read(3)
        return [video._reader.track in direct._kept.idle for video in videos]

    assert kept() == [True] * 4
    decoder = direct._kept.idle[videos[0]._reader.track][0]
    assert outcome(pickle.loads(pickle.dumps(videos[0])), 9) == outcome(videos[0], 9)
    assert direct._kept.idle[videos[0]._reader.track][0] is decoder
    monkeypatch.setattr(direct, "_MOST_DECODERS", 3)
    assert kept() == [False, True, True, True]
    monkeypatch.setattr(direct, "_MOST_PIXELS", 2 * 160 * 96)
    assert kept() == [False, False, True, True]
    videos.clear()
    gc.collect()
    assert not direct._kept.idle


def test_a_read_that_is_given_up_leaves_no_decoder(files):
    video = mk.Video(files / "av1.mp4")
    expected, frames = outcome(video, 30), video._reader._decoded(range(1, 20), False)
    next(frames)
    frames.close()
    assert not direct._kept.idle and outcome(video, 30) == expected


@pytest.mark.parametrize("name", DIRECT)
def test_threads_share_a_video(files, name):
    video, whole = mk.Video(files / name), by_demuxer(files / name).read(slice(None)).frames
    numbers = np.random.default_rng(0).integers(72, size=40).tolist()
    with ThreadPoolExecutor(4) as pool:
        frames = list(pool.map(lambda number: video.read(number).frames[0], numbers))
    assert all(frame.equal(whole[number]) for frame, number in zip(frames, numbers, strict=True))


def test_a_fork_reads_while_its_parent_holds_the_lock(files, tmp_path):
    code = f"""
        import os
        import mediakit as mk
        from mediakit.decode.video import direct
        video = mk.Video({str(files / "av1.mp4")!r})
        read = lambda: vars(video.read(41))["frames"].tobytes()
        before = read()
        with direct._kept.lock:
            if not (child := os.fork()):
                os._exit(int(read() != before))
        print(os.waitpid(child, 0)[1], read() == before)
    """
    assert run_script(tmp_path, code).stdout.split() == ["0", "True"]


def test_a_replaced_file_is_never_read_by_the_old_index(files, tmp_path):
    video = mk.Video(path := shutil.copy(files / "av1.mp4", tmp_path / "a.mp4"))
    video.read(3)
    before, other = os.stat(path), movie([90] * 72)
    # The same size and date, so only its packets show that it is another file.
    (tmp_path / "new").write_bytes(other + (before.st_size - len(other)).to_bytes(4) + b"free")
    os.truncate(tmp_path / "new", before.st_size)
    os.utime(tmp_path / "new", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace(tmp_path / "new", path)
    assert reason(video.read, 3) == "corrupt" and levels(mk.Video(path).read(3).frames) == [90]
    path.write_bytes(other)
    assert reason(video.read, 3) == "changed"
