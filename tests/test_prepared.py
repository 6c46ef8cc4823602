"""mk.Encode, in shards, folders and saved clips. ffmpeg and PyAV say what the files hold."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from helpers import levels, movie, noise, picture, plain_decode, reason, reasons, write_files

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.core.audio import as_wav
from mediakit.testing.edited import edited_folder
from mediakit.testing.samples import write_video

pytestmark = pytest.mark.filterwarnings("ignore:measure. ", "ignore:skipped ", "ignore:write_folder. ")
QUIET = {"progress": False, "workers": 0}
write_folder, write_shards = partial(mk.write_folder, **QUIET), partial(mk.write_shards, **QUIET)


def prepared(source, folder, **options):
    sample = source if isinstance(source, dict) else {"video": source}
    report = write_folder(mk.from_items([{"key": "v"} | sample]), folder, video=mk.Encode(**options))
    return folder / "v.mp4", report


def listing(folder):
    return sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file() and ".mediakit" not in p.parts)


def test_every_video_of_the_corpus_keeps_its_pictures_and_times(video_case, tmp_path):
    source = mk.Video(video_case[0])
    if fault := "truncated" if source.cut_off else reason(source.read, slice(None), size=8):
        with pytest.raises(mk.MediaError, match=fault):
            prepared(video_case[0], tmp_path)
        return
    path, _ = prepared(video_case[0], tmp_path, quality=95)
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
        assert not frames[0].rotation and file.streams.video[0].sample_aspect_ratio in (None, 0, 1)
    assert [frame.time for frame in frames] == pytest.approx(source.times, abs=1e-3)
    assert mk.Video(path).duration == pytest.approx(source.duration, abs=1e-3)
    height, width = source.height // 2 * 2, source.width // 2 * 2
    chosen = np.linspace(0, len(source) - 1, 4, dtype=int)
    expected = source.read(chosen).frames[:, :, :height, :width].movedim(1, -1).numpy()
    assert np.abs(np.stack([frames[n].to_ndarray(format="rgb24") for n in chosen]) - 1.0 * expected).mean() < 4


def test_the_layout_the_tags_and_the_colours(tmp_path):
    colours = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200], [0, 0, 0], [255, 255, 255]], np.uint8)
    frames = np.tile(np.repeat(colours, 32, axis=0), (40, 64, 1, 1))
    path, report = prepared({"video": torch.from_numpy(frames).permute(0, 3, 1, 2), "fps": 30000 / 1001}, tmp_path)
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        codec, kinds = stream.codec_context, "".join("?IPB"[frame.pict_type] for frame in file.decode(stream))
        assert (codec.name, codec.pix_fmt, str(stream.average_rate)) == ("h264", "yuv420p", "30000/1001")
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
    assert kinds == 2 * "IBBBBBBBPBBBBBBBP" + "IBBBBP"
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    command = ["ffmpeg", "-v", "error", "-i", path, "-frames:v", "1", "-pix_fmt", "rgb24", "-f", "rawvideo", "-"]
    shown = np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.uint8).reshape(64, 160, 3)
    assert np.abs(shown[32, 16::32] - 1.0 * colours).max() <= 3
    assert report.prepared["videos"] == 1 and "PSNR is" in repr(report)


@pytest.mark.parametrize(("fps", "expected"), [(5, [0, 20, 40, 60, 80]), (4, [0, 20, 50, 70]), (20, None)])
def test_a_new_rate_takes_the_nearest_frames(tmp_path, fps, expected):
    video = mk.Video(prepared(movie(range(0, 100, 10), 10), tmp_path, fps=fps)[0])
    assert levels(video.read(slice(None)).frames) == (expected or [10 * (n // 2) for n in range(20)])
    assert (video.fps, video.duration) == (fps, 1)


def test_sizes(tmp_path):
    for number, (size, wanted, expected) in enumerate([((90, 160), 45, (44, 78)), ((160, 90), 36, (64, 36))]):
        video = mk.Video(prepared(movie([0], size=size), tmp_path / str(number), size=wanted)[0])
        assert (video.height, video.width) == expected
    assert mk.Video(prepared(movie([0]), tmp_path / "small", size=256)[0]).height == 32
    ds = mk.from_items([{"video": movie([0], size=(64, 128))}, {"image": picture(0, (64, 128))}])
    write_shards(ds, tmp_path / "both", size=32, video=mk.Encode())
    write_shards(ds, tmp_path / "size", size=32)
    for name in ("both", "size"):
        assert [mk.probe(s.get("video") or s["image"]).size for s in mk.from_shards(tmp_path / name)] == [(16, 32)] * 2


def flash_and_click(path):
    """Both at 2 s."""
    from PIL import Image

    wave = np.zeros(4 * 16000)
    wave[32000:32160] = 0.9 * np.sin(np.arange(160))
    write_video(path, [Image.new("RGB", (32, 32), "white" if n == 50 else "black") for n in range(100)], 25, wave)
    return path, wave


@pytest.mark.parametrize(
    ("span", "options", "at"), [(None, {}, 2), (mk.Span(1.01, 3), {}, 0.96), (None, {"fps": 50}, 2)]
)
def test_sound_stays_in_step(tmp_path, span, options, at, monkeypatch):
    monkeypatch.setattr("mediakit.stored.writing.encoding._SOUND_SECONDS", 0.7)
    source, wave = flash_and_click(tmp_path / "a.mp4")
    sound = as_wav(mk.Audio(samples=wave[None].astype(np.float32), sample_rate=16000))
    path, _ = prepared({"video": source, "span": span, "audio": sound}, tmp_path / "out", **options)
    assert plain_decode(path).max((1, 2, 3)).argmax() / options.get("fps", 25) == at
    for file in (path, path.with_suffix(".wav")):
        command = ["ffmpeg", "-v", "error", "-i", file, "-vn", "-f", "f32le", "-"]
        heard = np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.float32)
        assert (np.abs(heard) > 0.3).argmax() / 16000 == pytest.approx(at, abs=0.002)


def test_shots_and_crops_become_clips_with_true_columns(tmp_path):
    ds = mk.from_folder(edited_folder()).query("key == 'films/coast.mp4'")
    ds = ds.join(mk.measure(ds, None, measures=["cuts", "bars"], **QUIET))
    write_shards(ds.flat_map(mk.Shots()).map(mk.CropBars()), tmp_path / "shots", video=mk.Encode(size=72))
    write_shards(ds, tmp_path / "whole", video=mk.Encode(size=96, fps=10))
    for name in ("shots", "whole"):
        stored = mk.from_shards(tmp_path / name)
        for sample, (_, row) in zip(
            stored, mk.measure(stored, None, measures=["cuts", "bars"], **QUIET).iterrows(), strict=True
        ):
            assert "span" not in sample and sample["bars"] == list(row.bars)
            for column in ("height", "width", "frames", "fps", "duration", "cuts", "blanks", "shots", "file_bytes"):
                assert sample[column] == pytest.approx(row[column])
    assert [s["source_span"] for s in mk.from_shards(tmp_path / "shots")] == [
        {"start": 0, "end": 3},
        {"start": 3, "end": 6},
    ]
    assert [s["duration"] for s in mk.from_shards(tmp_path / "whole").flat_map(mk.Shots())] == [3, 3]
    bucketed = ds.map(mk.CropBars(), mk.Bucket(resolution=64, multiple=16, flip_x=1))
    write_folder(bucketed, tmp_path / "bucket")
    expected = bucketed.map(mk.Decode(clips=[9]))[0]["video"].frames
    assert (mk.Video(tmp_path / "bucket/films/coast.mp4").read(9).frames - expected.float()).abs().mean() < 6


def test_shards_finish_alike_and_refuse_other_settings(tmp_path):
    ds = mk.from_items({"video": movie([10 * n] * 3)} for n in range(4))
    first = write_shards(ds, tmp_path, video=mk.Encode(size=16), max_count=2)
    assert write_shards(ds, tmp_path, video=mk.Encode(size=16), max_count=2).prepared == first.prepared
    assert first.prepared["videos"] == 4 and first.prepared["tried"] == 3
    assert first.prepared["bytes"] == sum(len(s["video"].read()) for s in mk.from_shards(tmp_path))
    for video in (None, mk.Encode(size=24)):
        with pytest.raises(ValueError, match="other settings"):
            write_shards(ds, tmp_path, video=video, max_count=2)
    with pytest.raises(ValueError, match="choose one"):
        write_shards(ds, tmp_path / "other", video=mk.Encode(), frames=[0])
    for options in ({"size": (2, 2)}, {"fps": 0}, {"quality": 101}):
        with pytest.raises(ValueError):
            mk.Encode(**options)


def test_a_folder_has_every_sample_under_a_safe_name(tmp_path):
    names = ["a.png", "A.jpg", "../../out.png", "/abs/b.png", "a/.hidden", "x" * 300, "c:\\d?.png", "\udcff.png"]
    items = [{"key": key, "image": noise(8, 8, seed=n), "caption": f"<{n}>", "n": n} for n, key in enumerate(names)]
    report = write_folder(mk.from_items([*items, {"key": "text"}]), out := tmp_path / "deep/out")
    assert reasons(report) == {"text": "media_count"} and listing(tmp_path) == [f"deep/out/{n}" for n in listing(out)]
    for ds in (mk.from_folder(out), mk.from_table(out)):
        found = {sample["caption"]: Path(sample["image"]).read_bytes() for sample in ds}
        assert found == {item["caption"]: item["image"] for item in items}
    assert [sample["n"] for sample in mk.from_table(out)] == list(range(len(names)))


def test_a_folder_is_brought_up_to_date_and_no_input_is_replaced(tmp_path):
    raw = write_files(tmp_path / "raw", {f"{n}.mp4": movie([50 * n] * 2) for n in range(4)} | {"0.txt": "old"})
    before, out = {name: (raw / name).read_bytes() for name in listing(raw)}, raw / "out"
    again = partial(write_folder, folder=out, video=mk.Encode())
    again(mk.from_folder(raw))
    times = {name: (out / name).stat().st_mtime_ns for name in listing(out)}
    assert {name: (raw / name).read_bytes() for name in before} == before

    write_files(raw, {"0.txt": "new", "1.mp4": movie([250] * 2), "4.mp4": movie([0]), "out/4.mp4": b"mine"})
    (out / "2.mp4").unlink()
    assert set(reasons(again(mk.from_folder(raw))).values()) <= {"in_output_folder", "not_media"}
    assert [name for name in times if (out / name).stat().st_mtime_ns == times[name]] == ["3.mp4"]
    assert (out / "0.txt").read_text() == "new" and levels(mk.Video(out / "1.mp4").read(0).frames) == [250]
    assert (out / "4.mp4").read_bytes() == b"mine" and len(mk.from_table(out)) == 5
    with pytest.raises(ValueError, match="1 samples of an earlier run, such as '0'"):
        again(mk.from_folder(raw).exclude(["0.mp4"]))
    with pytest.raises(FileExistsError, match="from something else"):
        write_folder(mk.from_folder(raw), raw)
    with pytest.raises(mk.MediaError, match="in_output_folder"):
        again(mk.from_folder(out))
    with pytest.raises(ValueError, match="other settings"):
        write_folder(mk.from_folder(raw), out, video=mk.Encode(fps=3))


def test_without_encode_only_parts_are_encoded(tmp_path):
    film = movie(range(0, 60, 10))
    items = {"whole": {}, "part": {"span": mk.Span(2, 4)}, "frames": {"video": [picture(0), picture(90)], "fps": 2}}
    write_folder(mk.from_items({"key": key, "video": film} | item for key, item in items.items()), tmp_path)
    assert (tmp_path / "whole.mp4").read_bytes() == film and mk.Video(tmp_path / "frames.mp4").fps == 2
    assert [levels(mk.Video(tmp_path / f"{n}.mp4").read(slice(None)).frames) for n in ("part", "frames")] == [
        [20, 30],
        [0, 90],
    ]


def test_a_killed_command_finishes_the_folder(tmp_path):
    write_files(tmp_path / "raw", {f"{n:02}.mp4": movie([n * 4] * 40) for n in range(60)})
    arguments = ["prepare", str(tmp_path / "raw"), str(out := tmp_path / "out"), "--files", "--video-size", "16"]
    with subprocess.Popen(
        [Path(sys.executable).with_name("mediakit"), *arguments], stderr=subprocess.DEVNULL
    ) as process:
        while len(list(out.glob("*.mp4"))) < 3 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    with (out / ".mediakit/files.jsonl").open("ab") as log:
        log.write(b'{"key": "5')
    first = os.stat(out / "00.mp4").st_mtime_ns
    assert main([*arguments, "--workers", "0"]) == 0 and os.stat(out / "00.mp4").st_mtime_ns == first
    assert listing(out) == [*(f"{n:02}.mp4" for n in range(60)), "metadata.jsonl"]


def test_the_command_takes_folders_and_shards(tmp_path, capsys):
    write_files(tmp_path / "raw", {"a.mp4": movie([0] * 8, 8, (64, 64)), "a.txt": "dark", "b.png": picture(9)})
    run = lambda *words: main(["prepare", *map(str, words), "--workers", "0"])  # noqa: E731
    assert run(tmp_path / "raw", tmp_path / "one", "--video-fps", "4") == 0
    assert "encoded 1 videos to" in capsys.readouterr().out
    assert run(tmp_path / "one", tmp_path / "two", "--video-size", "32") == 0
    video, image = sorted(mk.from_shards(tmp_path / "two"), key=lambda sample: "image" in sample)
    facts = mk.probe(video["video"])
    assert (facts.frames, facts.height, video["caption"], image["image"]) == (4, 32, "dark", picture(9))
    assert run(tmp_path / "one", tmp_path / "one", "--encode") == 2 and "other settings" in capsys.readouterr().err
    assert (
        run(tmp_path / "raw", tmp_path / "x", "--files", "--size", "8") == 2 and "--size is" in capsys.readouterr().err
    )


def test_a_clip_saves_itself(tmp_path):
    source, _ = flash_and_click(tmp_path / "a.mp4")
    sample = mk.from_items([source]).map(mk.Decode(clips=mk.clips.window(50, position="center"), audio=True))[0]
    sample["video"].save(tmp_path / "b.mp4", audio=sample["audio"], video=mk.Encode(size=16))
    sound = mk.read_audio(tmp_path / "b.mp4")
    assert plain_decode(tmp_path / "b.mp4").max((1, 2, 3)).argmax() == 25
    assert int((sound.samples[0].abs() > 0.3).int().argmax()) / sound.sample_rate == pytest.approx(1, abs=0.002)

    video = mk.Video(source)
    video.read([5, 10, 35], size=(15, 21)).save(tmp_path / "c.mp4")
    assert mk.Video(tmp_path / "c.mp4").times.tolist() == [0, 0.2, 1.2] and mk.probe(tmp_path / "c.mp4").size == (
        14,
        20,
    )
    for error, call in [
        (FileExistsError, lambda: video.read(0).save(source)),
        (ValueError, lambda: video.read(0).save(tmp_path / "d.gif")),
        (ValueError, lambda: video.read([3, 1]).save(tmp_path / "d.mp4")),
        (FileNotFoundError, lambda: video.read(0).save(tmp_path / "no/d.mp4")),
    ]:
        with pytest.raises(error):
            call()
    video.read([50, 1]).save(tmp_path / "c.mp4", video=mk.Encode(fps=2), overwrite=True)
    assert levels(mk.Video(tmp_path / "c.mp4").read([0, 1]).frames, 255) == [255, 0]
    assert listing(tmp_path) == ["a.mp4", "b.mp4", "c.mp4"]


def test_version_1_of_a_folder_is_not_written_again(tmp_path):
    stored = Path(__file__).with_name("stored")
    out = shutil.copytree(stored / "folder_v1", tmp_path / "out")
    times = [(out / f"{n}.png").stat().st_mtime_ns for n in range(2)]
    assert write_folder(mk.from_folder(stored / "squares").take(3), out).delivered == 3
    assert [(out / f"{n}.png").stat().st_mtime_ns for n in range(2)] == times
    assert [json.loads(line)["file_name"] for line in (out / "metadata.jsonl").open()] == ["0.png", "1.png", "2.png"]


def test_encoding_repeats_and_refuses_a_file_that_is_cut_off(tmp_path):
    source = edited_folder() / "films/desert.mp4"
    copies = {prepared(source, tmp_path / str(n), size=128)[0].read_bytes() for n in range(4)}
    (data,) = copies
    with pytest.raises(mk.MediaError, match="truncated"):
        prepared(data[: len(data) // 2], tmp_path / "half")


def test_uneven_and_repeated_frames_are_saved_at_their_times(tmp_path):
    video = mk.Video(edited_folder() / "films/desert.mp4")
    for name, frames in {"loose": mk.clips.at_fps(5, tolerance=0.3), "twice": [0, 0, 5]}.items():
        (clip := video.read(frames, size=16)).save(tmp_path / f"{name}.mp4")
        assert mk.Video(tmp_path / f"{name}.mp4").times == pytest.approx(np.unique(clip.times))


def test_labelled_layouts_keep_their_classes(tmp_path):
    name, _ = flash_and_click(write_files(tmp_path, {"raw/run/x_01.mp4": b""}) / "raw/run/x_01.mp4")
    write_files(tmp_path, {"raw/sit/y_02.mp4": name.read_bytes()})
    write_files(tmp_path, {"k.csv": "label,id,time_start,time_end\nsit,y,2,9\nrun,x,1,9\n"})
    both = ["--labels", "--no-audio", "--workers", "0"]
    assert main(["prepare", str(tmp_path / "raw"), str(tmp_path / "shards"), *both]) == 0
    table = ["--path", "raw/{label}/{id}_{time_start:02d}.mp4", "--span", "none", "--files"]
    assert main(["prepare", str(tmp_path / "k.csv"), str(tmp_path / "files"), *table, *both]) == 0
    shards, files = mk.from_shards(tmp_path / "shards"), mk.from_table(tmp_path / "files", span=False)
    assert shards.classes == files.classes == ["run", "sit"]
    assert [sample["label"] for sample in (*shards, *files)] == [0, 1, 1, 0]
    assert mk.probe(shards[0]["video"]).channels is None
