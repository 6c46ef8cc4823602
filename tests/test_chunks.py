"""Chunks and subtitles cut a file into samples, which share a decode or are spread over batches."""

import codecs
import shutil

import av
import pytest
from helpers import barcodes, comparable, dropped, keys, movie, picture, reasons, run, saved, write_files
from numbered import CONTAINERS, numbered, seconds_heard, sound

import mediakit as mk

ENDS = mk.Decode(clips=[0, -1])


def ends(ds, **options):
    return [tuple(barcodes(sample["video"].frames)) for sample in run(ds.map(ENDS), **options)[0]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seconds": 4}, [(0, 99), (100, 199)]),
        ({"seconds": 4, "tail": "keep"}, [(0, 99), (100, 199), (200, 249)]),
        ({"seconds": 4, "tail": "overlap"}, [(0, 99), (100, 199), (150, 249)]),
        ({"seconds": 6, "stride": 2}, [(0, 149), (50, 199), (100, 249)]),
        ({"seconds": 1, "stride": 6}, [(0, 24), (150, 174)]),
        ({"seconds": 5, "tail": "keep"}, [(0, 124), (125, 249)]),
        ({"frames": 81}, [(0, 80), (81, 161), (162, 242)]),
        ({"frames": 20, "fps": 5, "stride": 15}, [(0, 99), (75, 174), (150, 249)]),
    ],
    ids=str,
)
def test_chunks(options, expected):
    assert ends(mk.from_items([numbered()]).flat_map(mk.Chunks(**options))) == expected


def test_chunks_cover_every_file_in_the_corpus_once(video_case):
    path, facts = video_case
    span = mk.Span(0, mk.Video(path).duration) if mk.Video(path).cut_off else None  # or it is refused
    for chunks in (mk.Chunks(seconds=0.7, tail="keep"), mk.Chunks(frames=17, tail="keep")):
        samples, report = run(
            mk.from_items([{"video": path, "span": span}]).flat_map(chunks).map(mk.Decode(clips=slice(None)))
        )
        shown = [n for sample in samples for n in barcodes(sample["video"].frames)]
        if path.name == "dropped_frames.avi" and chunks.seconds:
            shown.remove(29)  # it is held over the start of a chunk, and so is in two
        assert shown == facts["barcodes"]
        assert not report.failed


@pytest.mark.parametrize("fps", [16, 24, 29.97])
def test_a_chunk_at_a_rate_fills_a_window_at_that_rate(fps):
    ds = mk.from_items([numbered()]).flat_map(mk.Chunks(frames=33, fps=fps))
    samples, report = run(ds.map(mk.Decode(clips=mk.clips.window(33, fps=fps, short="error"), size=16)))
    assert (len(samples), report.failed) == (int(10 * fps / 33), 0)


def test_chunks_of_spans_sounds_pictures_and_bad_files():
    items = [
        {"video": numbered(), "span": mk.Span(5, 9.5)},
        {"audio": sound(), "span": mk.Span(1, 5)},
        {"image": picture(0)},
        {"video": movie([0])},
        {"video": b"no video"},
    ]
    steps = mk.Decode(clips=[0, -1], only="video"), mk.Decode()  # a sound has no frames to number
    samples, report = run(mk.from_items(items).flat_map(mk.Chunks(seconds=2)).map(*steps))
    assert [sample["key"] for sample in samples] == ["0@0", "0@1", "1@0", "1@1", "2@0"]
    assert [barcodes(sample["video"].frames) for sample in samples[:2]] == [[125, 174], [175, 224]]
    assert [seconds_heard(sample["audio"].samples, 44100, 1) for sample in samples[2:4]] == [[1, 2], [3, 4]]
    assert reasons(report) == {"3": "too_short", "4": "not_media"}


@pytest.mark.parametrize(("suffix", "options"), CONTAINERS)
def test_clips_that_are_read_together_share_a_decode(suffix, options, monkeypatch):
    from mediakit.decode.video.pyav import PyAVReader

    decoded, frames = [], PyAVReader.frames
    monkeypatch.setattr(PyAVReader, "frames", lambda s, n, *rest: decoded.append(len(n)) or frames(s, n, *rest))
    path = numbered(suffix, options=options)
    chunks = mk.from_items([{"video": path}]).flat_map(mk.Chunks(seconds=2, stride=1))
    rows = mk.from_items({"video": path, "span": mk.Span(n, n + 2)} for n in range(9))
    for ds in (chunks, rows):
        decoded.clear()
        samples, _ = run(ds.map(mk.Decode(clips=mk.clips.at_fps(5))), batch_size=4)
        assert [barcodes(s["video"].frames) for s in samples] == [list(range(n, n + 50, 5)) for n in range(0, 201, 25)]
        assert decoded == [50]


def test_sharing_changes_no_batch():
    ds = mk.from_items([numbered(), numbered("webm")]).flat_map(mk.Chunks(seconds=2, stride=0.7))
    ds = ds.map(mk.Bucket(resolution=32, multiple=16, crop="random"), mk.Decode(clips=mk.clips.window(3, stride=4)))
    alone = {sample["key"]: sample["video"].frames for sample in ds}
    for options in ({"workers": 0}, {"workers": 2}, {"workers": 2, "executor": "thread", "spread": True}):
        samples, _ = run(ds, batch_size=4, **options)
        assert len(samples) == len(alone) and all(s["video"].frames.equal(alone[s["key"]]) for s in samples)


def test_damage_costs_only_the_clips_that_it_is_in(tmp_path):
    data = bytearray(numbered().read_bytes())
    with av.open(str(numbered())) as file:
        packet = [packet for packet in file.demux(video=0) if packet.is_keyframe][5]
        data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    ds = mk.from_items([{"video": bytes(data)}]).flat_map(mk.Chunks(seconds=2))
    assert ends(ds) == [(0, 49), (50, 99), (150, 199), (200, 249)]


def many_files(folder, form):
    paths = [shutil.copy(numbered(), folder / f"{name}.mp4") for name in "abcdef"]
    if form == "chunks":
        return mk.from_folder(folder).flat_map(mk.Chunks(seconds=2))
    spans = [(path, mk.Span(start, start + 2)) for path in paths for start in range(0, 10, 2)]
    return mk.from_items({"key": f"{path.name} {span}", "video": path, "span": span} for path, span in spans)


@pytest.mark.parametrize("form", ["chunks", "rows"])
def test_spread_batches_hold_one_clip_of_a_file_and_resume(form, tmp_path):
    ds = many_files(tmp_path, form).map(mk.Decode(clips=mk.clips.window(2), size=16))

    def loader(**options):
        return mk.Loader(ds, **{"batch_size": 4, "shuffle": True, "spread": True, "workers": 0} | options)

    batches = list(loader())
    assert len(set(keys(batches))) == 30 and [len(batch["key"]) for batch in batches] == [4] * 7 + [2]
    assert all(len({key[0] for key in batch["key"]}) == len(batch["key"]) for batch in batches)
    assert keys(loader(seed=1)) != keys(batches)
    with loader(workers=2) as pooled:
        assert comparable(pooled) == comparable(batches)
    for window in (None, 12):
        whole = comparable(loader(group_window=window))
        for stop in (1, 3, 6):
            first, second = loader(group_window=window), loader(group_window=window)
            head = [batch for _, batch in zip(range(stop), first, strict=False)]
            second.load_state_dict(saved(first))
            assert comparable([*head, *second]) == whole
    assert comparable([loader().replay(batches[2].ticket)]) == comparable(batches[2:3])


@pytest.mark.parametrize("form", ["chunks", "rows"])
def test_with_steps_a_pass_is_spread_before_the_next_begins(form, tmp_path):
    ds = many_files(tmp_path, form)
    first, second, whole = (mk.Loader(ds, batch_size=3, shuffle=True, spread=True, steps=25, workers=0) for _ in "abc")
    order = keys(whole)
    assert ["#1" in key for key in order] == [False] * 30 + [True] * 30 + [False] * 15 and len(set(order)) == 75
    head = [batch for _, batch in zip(range(9), first, strict=False)]
    second.load_state_dict(saved(first))
    assert keys([*head, *second]) == order


SRT = """1
00:00:01,000 --> 00:00:03,000
<i>Café</i> &amp; <font color="red">bar</font>
{\\an8}on top

2
00:00:03,200 --> 00:00:03,600
2 < 3

3
00:00:08,000 --> 00:00:10,400
42
"""
VTT = """WEBVTT - a title

NOTE not a cue

STYLE
::cue { color: red }

opening
00:01.000 --> 00:03.000 align:start
<v Ann><c.loud>Café</c> &amp; bar</v>
on top

00:00:03.200 --> 00:00:03.600
2 &lt; 3

00:08.000 --> 00:10.400
42
"""
CUES = [("Café & bar on top", 25, 74), ("2 < 3", 80, 89), ("42", 200, 249)]


def cues(ds, *arguments, **options):
    samples, _ = run(ds.flat_map(mk.Subtitles(*arguments, **options)).map(ENDS))
    return [(sample["caption"], *barcodes(sample["video"].frames)) for sample in samples]


def beside(folder, files):
    return mk.from_folder(write_files(folder, {"a.mp4": numbered().read_bytes(), **files}))


@pytest.mark.parametrize(("name", "text"), [("a.srt", SRT), ("a.en.VTT", VTT)], ids=["srt", "vtt"])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", "  \n") + "\n\n").encode(),
    ],
    ids=["plain", "notepad", "utf-16", "cp1252", "cr", "spaces"],
)
def test_subtitles_as_people_save_them(name, text, save, tmp_path):
    assert cues(beside(tmp_path, {name: save(text)})) == CUES


def test_short_cues_are_merged_but_not_over_a_silence(tmp_path):
    ds = beside(tmp_path, {"a.srt": SRT})
    assert cues(ds, min_seconds=1) == [("Café & bar on top 2 < 3", 25, 89), CUES[2]]
    assert cues(ds, min_seconds=1, max_gap=5) == [CUES[0], ("2 < 3 42", 80, 249)]


def test_subtitles_named_by_a_column(tmp_path):
    beside(tmp_path, {"subs/x.vtt": VTT, "t.csv": "video,subs\na.mp4,subs/x.vtt\n"})
    assert cues(mk.from_table(tmp_path / "t.csv"), "subs") == CUES
    assert cues(mk.from_items([{"video": numbered(), "subs": SRT, "span": mk.Span(2.5, 9.5)}]), "subs") == [
        CUES[1],
        ("42", 200, 237),
    ]


def test_languages_and_files_that_cannot_be_used(tmp_path):
    ds = beside(tmp_path / "two", {"a.en-GB.srt": SRT, "a.de.srt": SRT.replace("42", "43")})
    assert cues(ds, language="en") == CUES and cues(ds, language="de")[2][0] == "43"
    for missing, language in ((ds, None), (ds, "fr"), (beside(tmp_path / "none", {}), None)):
        assert dropped(missing.flat_map(mk.Subtitles(language=language))) == {"a.mp4": "no_subtitles"}
    broken = SRT.replace("00:00:03,200 -->", "0:3 ->")
    for text, expected in (("<html>", "bad_subtitles"), (broken, "bad_subtitles"), ("WEBVTT\n", "no_cues")):
        assert dropped(beside(tmp_path / "bad", {"a.srt": text}).flat_map(mk.Subtitles())) == {"a.mp4": expected}
