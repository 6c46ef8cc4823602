"""Measures of sounds against FFmpeg's and by construction, their copies, and what `mediakit check` says of them."""

import shutil
import tracemalloc
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import picture, write_files

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.core.audio import as_wav
from mediakit.decode.audio import blocks
from mediakit.testing.speech import speech_folder, write_sound

STORED = Path(__file__).with_name("stored") / "sounds_v1"
LEVELS = ["loudness", "clipping", "silence"]


def measure(ds, folder=None, measures=LEVELS):
    return mk.measure(ds, folder, measures=measures, workers=0, progress=False)


def sound(samples, rate=16000):
    return mk.Audio(samples=np.atleast_2d(samples).astype(np.float32), sample_rate=rate)


def tone(hertz, seconds=1, rate=16000):
    return np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


def items(**sounds):
    return mk.from_items({"key": key, "audio": as_wav(own)} for key, own in sounds.items())


def sentence(number, **options):
    return mk.read_audio(next(speech_folder().glob(f"sentences/*/{number:02}.flac")), **options)


def ebur128(path):
    """By FFmpeg's own meter, which writes its running figure into each frame."""
    with av.open(path) as file:
        graph, out = av.filter.Graph(), path.with_suffix(".log")
        nodes = (
            graph.add("ebur128", "metadata=1"),
            graph.add("ametadata", f"print:key=lavfi.r128.I:file={out}:direct=1"),
        )
        graph.link_nodes(graph.add_abuffer(file.streams.audio[0]), *nodes, graph.add("abuffersink")).configure()
        for frame in file.decode(audio=0):
            graph.push(frame)
            with suppress(BlockingIOError):
                while True:
                    graph.pull()
    return float(out.read_text().rpartition("=")[2])


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22050, 1), (48000, 2)])
def test_loudness_is_that_of_ffmpeg(tmp_path, rate, channels):
    talk = mk.read_audio(speech_folder() / "talk/talk.ogg", end=9, sample_rate=rate, channels=channels)
    write_sound(path := tmp_path / "a.flac", talk)
    row = measure(mk.from_folder(tmp_path)).iloc[0]
    assert (row.sample_rate, row.channels) == (rate, channels)
    assert row.loudness == pytest.approx(ebur128(path), abs=0.1)


def test_levels_by_construction():
    gap = np.concatenate([tone(997) / 10, np.zeros(48000)])
    sounds = {"gap": gap, "hot": 2 * tone(997), "none": np.zeros(8000), "short": tone(997, 0.01) / 10}
    facts = measure(items(**{key: sound(own) for key, own in sounds.items()}))
    assert facts.silence.tolist() == [0.75, 0, 1, 0]
    assert facts.clipping.tolist() == pytest.approx([0, 2 / 3, 0, 0], abs=0.01)
    assert facts.loudness[["none", "short"]].tolist() == pytest.approx([-70, -23], abs=0.3)
    spans = [{"key": str(start), "audio": as_wav(sound(gap)), "span": mk.Span(start, start + 1)} for start in (0, 2)]
    decoded = {"key": "decoded", "audio": sound(gap), "span": mk.Span(0, 1)}
    facts = measure(mk.from_items([*spans, decoded]))
    assert facts.silence.tolist() == [0, 1, 0] and facts.loudness.tolist() == pytest.approx([-23, -70, -23], abs=0.1)


def test_samples_that_are_no_numbers_fail():
    with pytest.warns(UserWarning, match="not numbers"):
        assert measure(mk.from_items([{"audio": sound(tone(440) * np.nan)}])).empty


def test_a_long_sound_is_read_in_blocks(tmp_path, monkeypatch):
    talk = mk.read_audio(speech_folder() / "talk/talk.ogg", sample_rate=16000, end=60).samples.numpy()
    write_sound(tmp_path / "a.wav", sound(np.tile(talk, 6)))
    whole = measure(ds := mk.from_folder(tmp_path), measures=[*LEVELS, "fingerprint"])
    monkeypatch.setattr(blocks, "_SAMPLES", 2**17)  # so that six minutes are long
    tracemalloc.start()
    parts = measure(ds, measures=[*LEVELS, "fingerprint"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * talk.nbytes
    assert parts[LEVELS].to_numpy() == pytest.approx(whole[LEVELS].to_numpy(), abs=1e-4)
    assert len(mk.duplicates(parts, against=whole)) == 1


def test_characters_a_second_follow_the_transcript(tmp_path):
    data = tmp_path / "data"
    write_files(data, {"a.wav": as_wav(sound(tone(440, 2))), "a.txt": "x" * 200, "b.png": picture(0), "b.txt": "b"})
    ds, out = mk.from_folder(data, media=["audio", "image"]), tmp_path / "facts"
    facts = measure(ds, out)
    assert facts.characters_per_second["a.wav"] == 100 and facts.loc["b.png", [*LEVELS, "channels"]].isna().all()

    explorer = mk.explore(ds.join(out), marks=tmp_path / "marks.json")
    explorer.keep("characters_per_second", high=25)
    assert len(explorer.dataset) == 1
    explorer.correct(0, "x" * 40)
    assert explorer.choice.kept.all() and explorer.dataset[0]["characters_per_second"] == 20

    (data / "a.txt").write_text("x" * 30)
    assert ds.join(out)[0]["characters_per_second"] == 15
    assert measure(ds, out).characters_per_second["a.wav"] == 15


def test_your_own_measures_keep_their_names():
    def loudness(sample):
        return {"loudness": 1, "channels": "mono"}

    row = measure(items(a=sound(tone(440))), measures=[loudness]).iloc[0]
    assert (row.loudness, row.channels) == (1, "mono")


def test_what_release_2_stored_is_brought_up_to_date(tmp_path):
    ds, out = mk.from_folder(STORED / "files"), shutil.copytree(STORED / "release_2", tmp_path / "facts")
    assert ds.join(out)[0]["duration"] == pytest.approx(0.6)
    facts = measure(ds, out, ["fingerprint"])
    assert facts.sample_rate.tolist() == [8000, 22050] and mk.duplicates(facts).nunique() == 1
    assert len(mk.duplicates(facts, against=STORED / "fingerprints.parquet")) == 2


def test_copies_are_found_and_other_sentences_are_not(tmp_path):
    for number in range(0, 12, 2):  # one voice
        write_sound(tmp_path / f"{number}/original.wav", sentence(number, sample_rate=44100))
        write_sound(tmp_path / f"{number}/stereo.mp3", sentence(number, sample_rate=22050, channels=2))
        late = np.pad(sentence(number, sample_rate=8000).samples[0].numpy(), (1105, 300))
        write_sound(tmp_path / f"{number}/late and quiet.m4a", sound(late / 8, 8000))
    write_files(tmp_path, {"pictures/a.png": picture(9), "pictures/b.png": picture(9)})
    facts = measure(ds := mk.from_folder(tmp_path, media=["audio", "image"]), measures=["fingerprint"])
    groups = mk.duplicates(facts)
    assert groups.tolist() == groups.index.str.partition("/", expand=False).str[0].factorize()[0].tolist()
    assert {sample["key"].partition("/")[2] for sample in ds.join(facts).dedupe()} == {"original.wav", "a.png"}
    test = facts.loc[["pictures/a.png", "4/original.wav"]]
    leaks = mk.duplicates(facts.drop(test.index), against=test)
    assert leaks.tolist() == ["4/original.wav", "4/original.wav", "pictures/a.png"]


def test_long_recordings_of_one_voice_stay_apart():
    rng, words = np.random.default_rng(0), [sentence(n, sample_rate=8000).samples[0].numpy() for n in range(0, 24, 2)]
    talks = {
        key: sound(np.concatenate([words[n] for n in rng.integers(0, 12, 200)])[: 8000 * 300], 8000) for key in "ab"
    }
    assert mk.duplicates(measure(items(**talks), measures=["fingerprint"])).nunique() == 2


def test_tones_noises_and_silences_stay_apart(tmp_path):
    rng, pitches = np.random.default_rng(0), (50, 60, 440, 441, 880, 5000, 5300)
    sounds = {f"{hertz}": tone(hertz) / 2 for hertz in pitches}
    sounds |= {f"noise {n}": rng.normal(0, 0.1, 16000) for n in range(2)}
    sounds |= {f"hum and {n}": tone(100) / 2 + sentence(n).samples[0, :16000].numpy() / 10 for n in (0, 2)}
    sounds |= {"silence": np.zeros(16000), "more silence": np.zeros(16000), "longer 440": tone(440, 3) / 2}
    for name, own in sounds.items():
        write_sound(tmp_path / f"{name}.wav", sound(own))
    for hertz in (440, 5000):
        write_sound(tmp_path / f"{hertz}.mp3", sound(tone(hertz, rate=44100) / 4, 44100))
    groups = mk.duplicates(measure(mk.from_folder(tmp_path), measures=["fingerprint"]))
    assert groups.nunique() == len(sounds)
    assert groups["440.mp3"] == groups["440.wav"] and groups["5000.mp3"] == groups["5000.wav"]


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.webm", "a.mkv"])
def test_a_video_file_with_only_sound_is_a_sound(tmp_path, capsys, name):
    write_sound(
        tmp_path / f"made{'.mp4' if name in ('a.mp4', 'a.mov') else '.webm'}", sound(tone(440, 2, 48000), 48000)
    )
    next(tmp_path.iterdir()).rename(tmp_path / name)
    ds = mk.from_folder(tmp_path)
    assert ds.map(mk.Decode())[0]["audio"].duration == pytest.approx(2, abs=0.1)
    assert measure(ds).kind.tolist() == ["audio"]
    assert main(["check", str(tmp_path / name), "--workers", "0"]) == 0
    assert "1 sound (2 s)" in capsys.readouterr().out


def test_check_counts_the_hours_of_spans(tmp_path):
    write_sound(tmp_path / "a.wav", sound(np.zeros(4000 * 100), 100))
    spans = [{"key": str(n), "audio": tmp_path / "a.wav", "span": mk.Span(n, n + 1800)} for n in range(3)]
    assert "3 sounds (1.5 h)" in repr(mk.check(mk.from_items(spans), workers=0, progress=False))


def test_check_names_the_sounds_of_a_mixed_folder(tmp_path, capsys):
    write_files(tmp_path, {"a.png": picture(0), "b.png": picture(9), "notes/c.wav": as_wav(sound(tone(440)))})
    assert main(["check", str(tmp_path), "--workers", "0"]) == 0
    assert "notes/c.wav; --media audio reads them" in capsys.readouterr().out
    assert main(["check", str(tmp_path), "--workers", "0", "--media", "audio"]) == 0
    assert "left out" not in capsys.readouterr().out


def test_the_copy_with_a_transcript_stays(tmp_path):
    files = {"a.wav": as_wav(sentence(0, sample_rate=32000)), "b.wav": as_wav(sentence(0)), "b.txt": "Its words."}
    ds = mk.from_folder(write_files(tmp_path, files))
    assert [sample["key"] for sample in ds.join(measure(ds, measures=["fingerprint"])).dedupe()] == ["b.wav"]
