"""Fields, transparency and crops; and headers that the data does not bear out."""

import io
import struct

import av
import numpy as np
import pytest
from declared import numbered, with_box
from helpers import barcodes, hwc, reason, run
from make_corpus import cards, encode, ffmpeg, with_matrix
from PIL import Image, ImageDraw

import mediakit as mk

LOSSLESS, WHOLE = "-c:v libx264 -qp 0", mk.Rendering(deinterlace=True)


def by_ffmpeg(path, options, dtype=np.uint8):
    ffmpeg("-v fatal -i", path, options, out := path.with_name(f"{path.name}.raw"))
    return np.fromfile(out, dtype)


@pytest.mark.parametrize("codec", ["libx264 -crf 4", "mpeg2video -q:v 1"])
def test_an_interlaced_still_shrinks_like_any_other(tmp_path, codec):
    ImageDraw.Draw(disc := Image.new("RGB", (240, 160))).ellipse((30, 10, 210, 150), fill=(230, 230, 230))
    encode(path := tmp_path / "a.ts", f"-c:v {codec} -flags +ildct+ilme", np.stack([disc] * 2), filters="setfield=tff")
    for size in ((38, 56), (75, 113)):
        frame = hwc(mk.Video(path).read([0], size=size, fit="stretch").frames[0])
        assert np.abs(frame - np.asarray(disc.resize(size[::-1], Image.BILINEAR), int)).max() <= 10


@pytest.mark.parametrize("first", ["tff", "bff"])
def test_deinterlacing_is_ffmpegs_bwdif_however_a_frame_is_reached(tmp_path, first):
    source = f"-f lavfi -i testsrc2=s=96x64:r=50:d=0.64 -vf interlace=scan={first}:lowpass=0 -flags +ildct+ilme"
    ffmpeg(f"{source} -c:v libx264 -crf 10 -g 5 -x264-params {first}=1", path := tmp_path / "a.mkv")
    theirs = by_ffmpeg(path, "-vf bwdif=send_frame -f rawvideo -pix_fmt rgb24").reshape(16, 64, 96, 3).astype(int)
    video = mk.Video(path)
    whole = video.read(slice(None), rendering=WHOLE).frames
    assert np.abs(hwc(whole) - theirs).mean() < 0.3 < 2 < np.abs(hwc(video.read(slice(None)).frames) - theirs).mean()
    for indices in ([0], [15], [4, 5], [9, 2, 14]):
        assert video.read(indices, rendering=WHOLE, threads=2).frames.equal(whole[indices])
    assert mk.Decode(clips=[0], rendering=WHOLE)({"video": path, "span": mk.Span(0.2, 0.4)})["video"].frames.equal(
        whole[5:6]
    )


def test_deinterlacing_leaves_progressive_frames_alone(files):
    video = mk.Video(files / "vp9.webm")
    assert video.read([0, 30, 71], rendering=WHOLE).frames.equal(video.read([0, 30, 71]).frames)


@pytest.mark.parametrize("codec", ["libvpx -auto-alt-ref 0 -b:v 2M", "libvpx-vp9 -lossless 1"])
def test_webm_transparency_lies_on_white(tmp_path, codec):
    frames = np.zeros((8, 32, 32, 4), np.uint8)
    frames[..., 1], frames[..., 3] = 200, 36 * np.arange(8)[:, None, None]
    options = f"-f rawvideo -pix_fmt rgba -s 32x32 -i - -c:v {codec} -g 3 -pix_fmt yuva420p"
    ffmpeg(options, path := tmp_path / "a.webm", stdin=frames.tobytes())
    share = frames[:, 0, 0, 3:] / 255
    expected = share * (0, 200, 0) + (1 - share) * 255
    for size in (None, 8):
        np.testing.assert_allclose(
            mk.Video(path).read([7, 0, 4], size=size).frames[..., 4, 4], expected[[7, 0, 4]], atol=4
        )
    clip = mk.Decode(clips=[0, 1])({"video": path, "span": mk.Span(0.16, 0.3)})["video"]
    np.testing.assert_allclose(clip.frames[..., 4, 4], expected[4:6], atol=4)
    assert mk.probe(path).transparent


def test_transparency_has_keyframes_of_its_own(tmp_path):
    rng = np.random.default_rng(0)
    frames = np.zeros((24, 64, 64, 4), np.uint8)
    frames[..., :3] = (
        rng.integers(0, 256, (3, 1, 64, 64, 3)).repeat(8, 1).reshape(24, 64, 64, 3)
    )  # cuts in colour alone
    frames[..., 3] = (np.arange(64) + 2 * np.arange(24)[:, None, None]) * 2
    options = "-f rawvideo -pix_fmt rgba -s 64x64 -i - -c:v libvpx -auto-alt-ref 0 -b:v 4M -pix_fmt yuva420p"
    ffmpeg(options, path := tmp_path / "a.webm", stdin=frames.tobytes())
    with av.open(path) as file:
        keys = sum(packet.is_keyframe for packet in file.demux())
    video = mk.Video(path)
    whole = video.read(slice(None)).frames
    assert len(video.timeline.keyframes) < keys and video.read([1, 18]).frames.equal(whole[[1, 18]])
    assert mk.Video(path, start=0.72).read([0]).frames.equal(whole[18:19])


@pytest.fixture(scope="module")
def bordered(tmp_path_factory):
    """The cards, inside a border that is 8 wide at the top, 20 at the left, 24 at the bottom and 12 at the right."""
    path, frames = tmp_path_factory.mktemp("aperture") / "a.mp4", cards(range(3))
    encode(path, LOSSLESS, np.pad(frames, ((0, 0), (8, 24), (20, 12), (0, 0)), constant_values=255), pix_fmt="yuv444p")
    return path


def clap(mp4, width, height, across, down):
    return with_box(mp4, b"avc1", b"clap" + struct.pack(">8i", width, 1, height, 1, 2 * across, 2, down, 1))


def pixel_crop(path):
    ffmpeg("-i", path, "-c copy -write_crc32 0 -metadata:s title=" + "x" * 13, mkv := path.with_suffix(".mkv"))
    data, title = mkv.read_bytes(), b"\x53\x6e\x8d" + b"x" * 13  # 16 bytes, which the crop takes in its place
    video = data.index(b"\xb0\x81\xc0\xba\x81\x80")
    crop = b"".join(bytes([0x54, side, 0x81, depth]) for side, depth in {0xBB: 8, 0xCC: 20, 0xAA: 24, 0xDD: 12}.items())
    return (data[: video - 1] + bytes([data[video - 1] + 16]) + crop + data[video:]).replace(title, b"")


@pytest.mark.parametrize("container", ["mp4", "mkv"])
def test_only_the_aperture_is_shown(bordered, container):
    video = mk.Video(clap(bordered.read_bytes(), 160, 96, 4, -8) if container == "mp4" else pixel_crop(bordered))
    assert np.abs(hwc(video.read(slice(None)).frames) - cards(range(3)).astype(int)).max() <= 2
    assert barcodes(video.read([2, 0], size=(48, 80)).frames) == [2, 0]
    corner = mk.Placement((48, 80), (48, 80), part=(0.5, 0.5, 1, 1))
    assert video.read([1], size=corner).frames.equal(video.read([1]).frames[..., 48:, 80:])


def test_an_aperture_turns_with_the_picture_and_must_lie_inside_it(bordered):
    turned = mk.Video(with_matrix(clap(bordered.read_bytes(), 160, 96, 4, -8), 0, 1, -1, 0))
    assert np.abs(hwc(turned.read([0]).frames[0]) - np.rot90(cards([0])[0], -1).astype(int)).max() <= 2
    for impossible in ((400, 96, 0, 0), (160, 96, 90, 0), (0, 0, 0, 0)):
        assert mk.probe(clap(bordered.read_bytes(), *impossible)).size == (128, 192)


def test_each_frame_has_the_time_that_it_was_made_for(made_case):
    path, facts = made_case
    video = mk.Video(path)
    numbers = barcodes(video.read(slice(None)).frames)
    assert set(numbers) <= set(facts["made_for"]) and len(numbers) >= len(facts["made_for"]) - 2 * ("xvid" in path.name)
    np.testing.assert_allclose(video.times, np.array(numbers) / 25, atol=1e-3)
    assert not video.cut_off


def test_a_range_of_sound_is_that_part_of_a_decode_from_the_start(sound_case, tmp_path):
    (path := tmp_path / sound_case[0].name).write_bytes(sound_case[0].read_bytes())
    audio, theirs = mk.read_audio(path), by_ffmpeg(path, "-f f32le", np.float32)
    whole, rate = audio.samples[0].numpy(), audio.sample_rate
    assert len(whole) == len(theirs) and np.abs(whole - theirs).max() < 0.05  # a shift of one sample gives 0.05 or more
    assert np.abs(whole - theirs).mean() < 1e-4 and mk.probe(path).duration == pytest.approx(audio.duration, abs=1e-3)
    for start in (0.3, 3.1, 6.5, int(audio.duration) - 1):
        part = mk.read_audio(path, start=start, end=start + 0.25).samples[0].numpy()
        assert np.abs(part - whole[round(start * rate) :][: len(part)]).max() < 0.003, start


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv", "a.wmv", "a.ivf"])
def test_a_file_cut_between_two_frames_is_flagged(tmp_path, name):
    codec = {"a.mp4": "-c:v mpeg4 -movflags faststart", "a.ivf": "-c:v libvpx", "a.mkv": "-c:v mpeg4"}.get(name, "")
    numbered(path := tmp_path / name, f"{codec} -q:v 2 -g 1")
    with av.open(path) as file:
        cut = path.read_bytes()[: [packet.pos for packet in file.demux()][15]]
    assert not mk.Video(path).cut_off and mk.probe(path).cut_off is None
    assert (
        mk.Video(cut).cut_off and mk.Video(cut, end=0.1).cut_off and mk.probe(cut).cut_off and len(mk.Video(cut)) < 20
    )


def test_no_whole_file_is_flagged(video_case):
    path, facts = video_case
    assert mk.Video(path).cut_off == ("acceptable" in facts)


def test_an_avi_that_declares_too_many_frames_is_flagged_in_reports(files, tmp_path):
    data = bytearray((files / "mpeg4.avi").read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 500)
    (path := tmp_path / "short.avi").write_bytes(data)
    assert len(mk.Video(path)) == 72 and "cut off" in repr(mk.Video(path))
    ds = mk.from_items([{"video": path}, {"video": files / "mpeg4.avi"}])
    with pytest.warns(UserWarning, match="skipped .*cut off"):
        assert "short.avi" in str(run(ds.map(mk.Decode(clips=[0], size=8)))[1])
        assert mk.check(ds, workers=0, progress=False).failures.reason.tolist() == ["truncated"]


def wav_header(seconds, rate=16000):
    size = 2 * rate * seconds
    return struct.pack(
        "<4sI8sIHHIIHH4sI", b"RIFF", size + 36, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", size
    )


def test_a_sound_that_is_too_long_is_refused_before_it_is_read(tmp_path, monkeypatch):
    from mediakit.decode.audio import track

    with open(path := tmp_path / "long.wav", "wb") as file:  # a sparse file
        file.write(wav_header(5 * 3600))
        file.truncate(44 + 5 * 3600 * 32000)
    wave, decoded = track.wave_of, []
    monkeypatch.setattr(track, "wave_of", lambda frame: decoded.append(frame.samples) or wave(frame))
    with pytest.raises(mk.MediaError, match=r"long\.wav: .*mk\.Span.*max_bytes=") as caught:
        mk.Decode()({"audio": path})
    assert caught.value.reason == "too_large" and sum(decoded) < 5 * 16000
    assert mk.Decode()({"audio": path, "span": mk.Span(17000, 17002)})["audio"].duration == 2
    assert reason(mk.read_audio, io.BytesIO(wav_header(5 * 3600) + bytes(32000)), sample_rate=44100) == "truncated"


def test_the_limit_holds_for_compressed_sound(sound_case):
    assert reason(mk.read_audio, sound_case[0], sample_rate=44100, max_bytes=4 * 44100 * 5) == "too_large"
    assert mk.read_audio(sound_case[0], start=2, end=6, sample_rate=44100, max_bytes=4 * 44100 * 5).duration == 4


def test_a_span_keeps_its_transparency_in_a_shard(tmp_path):
    frames = np.zeros((12, 32, 32, 4), np.uint8)
    frames[..., 3], frames[5, ..., 3] = 255, 0
    options = "-f rawvideo -pix_fmt rgba -s 32x32 -i - -c:v libvpx-vp9 -lossless 1 -g 3 -pix_fmt yuva420p"
    ffmpeg(options, path := tmp_path / "a.webm", stdin=frames.tobytes())
    ds = mk.from_items([{"video": str(path), "span": mk.Span(0.16, 0.28)}])
    mk.write_shards(ds, tmp_path / "out", workers=0, progress=False)
    (sample,) = mk.from_shards(tmp_path / "out").map(mk.Decode(clips=[0, 1, 2]))
    np.testing.assert_allclose(sample["video"].frames[:, 0, 4, 4], [0, 255, 0], atol=4)


@pytest.fixture(scope="module")
def program_stream(tmp_path_factory):
    numbered(path := tmp_path_factory.mktemp("mpeg") / "a.mpg", "-c:v mpeg2video -bf 2 -q:v 1 -s 160x96", 30)
    with av.open(path) as file:
        return path.read_bytes(), [bytes(packet) for packet in file.demux() if packet.size]


def inside(data, packet):
    """A place in the file that lies well inside this packet's picture."""
    starts = (packet[at : at + 24] for at in range(len(packet) // 2, len(packet) - 60))
    return next(data.index(part) for part in starts if data.count(part) == 1)


@pytest.mark.parametrize("packet", [13, 14, 15])
def test_a_program_stream_cut_inside_a_frame_is_a_shorter_video(program_stream, packet):
    data, packets = program_stream
    video = mk.Video(data[: inside(data, packets[packet])])
    assert video.cut_off and not mk.Video(data).cut_off and packet - 1 <= len(video) <= packet
    assert barcodes(video.read(slice(None)).frames) == list(range(len(video)))
    np.testing.assert_allclose(video.times, np.arange(len(video)) / 25, atol=1e-3)


def test_a_damaged_last_frame_fails_only_its_own_video(tmp_path):
    numbered(whole := tmp_path / "whole.h264", "-c:v libx264 -bf 0 -qp 4")
    with av.open(whole) as file:
        last = [packet.size for packet in file.demux() if packet.size][-1]
    (cut := tmp_path / "cut.h264").write_bytes(whole.read_bytes()[: -last // 2])
    assert reason(mk.Video(cut).read, [19]) == "corrupt"
    ds, options = mk.from_items([{"video": cut}, {"video": whole}]), {"workers": 0, "progress": False}
    assert mk.write_shards(ds, tmp_path / "out", video=mk.Encode(), **options).failed == 1
    (sample,) = mk.from_shards(tmp_path / "out").map(mk.Decode(clips=[0, 19]))
    assert barcodes(sample["video"].frames) == [0, 19]


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
@pytest.mark.parametrize(
    "options",
    [
        "-bf 2 -force_key_frames expr:lt(n,5)",
        "-bf 3 -force_key_frames expr:lt(n,2)",
        "-bf 3 -force_key_frames expr:eq(n,2)+eq(n,5)",
        "-bf 2 -force_key_frames expr:eq(n,2)+eq(n,5) -flags +cgop",
        "-bf 2 -g 99 -force_key_frames expr:lt(n,5) -vf select='not(between(n,14,17))' -fps_mode passthrough",
        "-bf 2 -force_key_frames expr:lt(n,9) -vf select='not(between(n,3,5))' -fps_mode passthrough",
    ],
)
def test_xvid_may_begin_to_wait_at_any_frame(tmp_path, name, options):
    numbered(path := tmp_path / name, f"-c:v libxvid -q:v 2 {options}", 29)
    video = mk.Video(path)
    np.testing.assert_allclose(video.times, np.array(barcodes(video.read(slice(None)).frames)) / 25, atol=1e-3)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_a_streams_own_crop_is_applied_at_the_left_too(bordered, tmp_path, codec):
    how = "copy" if codec == "h264" else "libx265 -x265-params lossless=1:log-level=none"
    crop = f"-bsf:v {codec}_metadata=crop_top=8:crop_left=20:crop_bottom=24:crop_right=12"
    ffmpeg("-i", bordered, f"-c:v {how} {crop}", path := tmp_path / "a.mp4")
    video = mk.Video(path)
    assert np.abs(hwc(video.read(slice(None)).frames) - cards(range(3)).astype(int)).max() <= 2
    assert barcodes(video.read([2, 0], size=(48, 80)).frames) == [2, 0]
