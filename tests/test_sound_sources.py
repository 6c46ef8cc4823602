"""The layouts of public sets of sounds, and several classes for a sample."""

import csv
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_files

import mediakit as mk
from mediakit.core.audio import as_wav
from mediakit.core.unused_fields import unread_in
from mediakit.sources.sound_sets import open_sounds

RATE, QUIET = 8000, {"workers": 0, "progress": False}
TEXTS = ['"It began, he said', "plain words, NA", 'and ended at dusk"', '"Wholly quoted"', 'a "b" c']


def wav(level, seconds=0.1):
    "Its level rises by 0.01 in each second."
    steps = np.arange(round(seconds * RATE)) // RATE
    return as_wav(mk.Audio(samples=((level + steps) / 100).astype(np.float32)[None], sample_rate=RATE))


def sounds(pattern, count=5, seconds=0.1):
    return {pattern.format(n): wav(n, seconds) for n in range(count)}


def decoded(ds):
    return list(ds.map(mk.Decode(sample_rate=RATE)))


def level(sample):
    return round(float(sample["audio"].samples[0, 0]) * 100)


def heard(ds):
    return [(level(sample), sample["caption"]) for sample in decoded(ds)]


def lines(rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "set").mkdir()
    monkeypatch.chdir(home)
    return home


def test_librispeech(home):
    listed = lines(f"84-1-{n} {text}" for n, text in reversed(list(enumerate(TEXTS))))
    write_files(home, sounds("84/1/84-1-{}.wav") | {"84/1/84-1.trans.txt": listed, "README.TXT": "Read speech"})
    for source in (home, shutil.make_archive(f"{home}", "zip", home)):
        assert heard(mk.from_folder(source)) == list(enumerate(TEXTS))
    write_files(home, {"84/1/84-1-9.wav": wav(9)})
    assert [bool(unread_in(sample)) for sample in mk.from_folder(home)] == [False] * 5 + [True]


def test_an_id_belongs_to_the_list_of_its_own_folder(home):
    files = {"a/1.wav": wav(0), "a/trans.txt": "1 first", "b/1.wav": wav(1), "b/trans.txt": "1.wav\tsecond"}
    assert heard(mk.from_folder(write_files(home, files))) == [(0, "first"), (1, "second")]


@pytest.mark.filterwarnings("ignore:the caption is empty")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.tsv", "path\tsentence\nu1_0.wav\thello there\n"),
        ("text", "u1_0 hello there\n"),
        ("etc/txt.done.data", '( u1_0 "hello there" )\n'),
        ("trans.txt", "u1_0 0.0 1.5 hello there\n"),
        ("trans.txt", "u1_0 hello\nu1_0 there\n"),
        ("clips/u1_0.lab", "hello there"),
        ("clips/u1_0.normalized.txt", "hello there"),
        ("txt/u1.txt", "hello there"),
    ],
)
def test_transcripts_that_are_not_read_are_refused(home, name, text):
    write_files(home, {"clips/u1_0.wav": wav(0), name: text})
    for folder in [home, home / "clips"][: 1 + ("/" not in name)]:
        with pytest.raises(mk.MediaError, match=Path(name).name):
            mk.from_folder(folder).map(mk.Captions(trigger="a"))[0]


def test_other_text_troubles_no_one(home):
    write_files(home, {"dog.wav": wav(0), "README.txt": "A dog barks.\n"})
    with warnings.catch_warnings(action="error"):
        assert not unread_in(mk.from_folder(home)[0])


def test_common_voice(home):
    rows = [f"c\tcv_{n}.wav\t{text}\t\ten" for n, text in enumerate(TEXTS)]
    parts = {"validated.tsv": rows, "train.tsv": rows[:3], "dev.tsv": rows[3:]}
    tables = {name: lines(["client_id\tpath\tsentence\tage\tlocale", *own]) for name, own in parts.items()}
    write_files(home, sounds("clips/cv_{}.wav") | tables)
    assert (
        heard(mk.from_table("validated.tsv")) == heard(mk.from_table(["train.tsv", "dev.tsv"])) == [*enumerate(TEXTS)]
    )
    assert [(s["caption"], s["locale"]) for s in mk.from_table(home, split="dev")] == [(t, "en") for t in TEXTS[3:]]
    with pytest.raises(ValueError, match="would be read twice"):
        mk.from_table(home)
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        table = pd.DataFrame({"path": list(sounds("cv_{}.wav")), "sentence": TEXTS})
        table.to_csv("saved.tsv", sep="\t", index=False, quoting=quoting)
        assert heard(mk.from_table("saved.tsv")) == list(enumerate(TEXTS))


def test_a_namesake_in_another_folder_is_not_taken(home):
    table = "path,text\n0.wav,hello\n"
    write_files(home, {"train/0.wav": wav(0), "test.csv": table, "other/a.csv": table})
    assert not any(Path(mk.from_table(name)[0]["audio"]).exists() for name in ("test.csv", "other/a.csv"))
    write_files(home, {"test/0.wav": wav(1), "all.csv": table, "notes.csv": "n,text\n0,hello there\n"})
    assert heard(mk.from_table("test.csv")) == [(1, "hello")] and "audio" not in mk.from_table("notes.csv")[0]
    with pytest.raises(ValueError, match="root="):
        mk.from_table("all.csv")


def test_ljspeech(home):
    write_files(home, sounds("wavs/LJ001-{}.wav"))
    write_files(home, {"metadata.csv": lines(f"LJ001-{n}|{text} 1|{text} one" for n, text in enumerate(TEXTS))})
    zipped = shutil.make_archive(f"{home}", "zip", home)
    for ds in (mk.from_table(home), mk.from_folder(home), mk.from_folder(zipped), mk.from_table(home, root=zipped)):
        assert heard(ds) == [(n, f"{text} one") for n, text in enumerate(TEXTS)]
    assert mk.from_table(home, caption="raw_text")[1]["caption"] == f"{TEXTS[1]} 1"
    write_files(home, {"a.txt": lines(f"wavs/LJ001-{n}.wav|7|{text}" for n, text in enumerate(TEXTS))})
    assert heard(mk.from_table("a.txt")) == list(enumerate(TEXTS))
    for text in ("LJ001-0|good morning|buenos días\n", "LJ001-0,good morning\nLJ001-1,good night\n"):
        with pytest.raises(mk.MediaError, match="columns="):
            mk.from_table(write_files(home, {"a.txt": text}) / "a.txt")
    assert heard(mk.from_table("a.txt", columns=["id", "caption"])) == [(0, "good morning"), (1, "good night")]


def test_nemo(home):
    rows = [{"duration": 1, "text": "whole"}] * 101
    rows += [
        {"offset": 1, "duration": 2, "text": "part", "_skipme": ""},
        {"offset": 3, "duration": None, "text_filepath": "a.txt"},
        {"offset": 0, "duration": 1, "normalized_text": "plain", "_skipme": False},
        {"duration": 4, "text": "bad", "_skipme": "low score"},
        {"duration": 4, "text_filepath": "../secret.txt"},
    ]
    manifest = lines({"audio_filepath": str(home / "a.wav")} | row for row in rows)
    write_files(home, {"a.wav": wav(0, 4), "a.txt": "from a\nfile\n", "m.json": manifest, "../secret.txt": "no"})
    ds = mk.from_table("m.json").subset("end:6")
    found = [(level(s), s["audio"].samples.shape[1] / RATE, s["caption"]) for s in decoded(ds.take(4))]
    assert found == [(0, 4, "whole"), (1, 2, "part"), (3, 1, "from a file"), (0, 1, "plain")]
    loader = mk.Loader(ds.map(mk.Decode()), batch_size=4, workers=0)
    with warnings.catch_warnings(action="ignore"):
        assert [len(batch["key"]) for batch in loader] == [4]
    assert (loader.report().filtered, loader.report().failed) == (1, 1)
    assert "span" not in mk.from_table("m.json", span=False)[101]


def test_esc50(home):
    rows = ["filename,fold,target,category,take", "1-0.wav,1,7,dog,A", "1-1.wav,1,3,rain,B", "1-2.wav,2,7,dog,A"]
    write_files(home, sounds("audio/1-{}.wav") | {"meta/esc50.csv": lines(rows)})
    ds = mk.from_table("meta/esc50.csv", roles={"category": "label"}, labels=True)
    assert ds.classes == ["dog", "rain"] and [(level(s), s["label"]) for s in decoded(ds)] == [(0, 0), (1, 1), (2, 0)]
    ds = mk.from_table("meta/esc50.csv", roles={"target": "label"}, types={"target": int})
    assert [sample["label"] for sample in ds] == [7, 3, 7]


HOT = [[1, 0, 1], [0, 1, 0], [1, 1, 0]]
NAMES = [["/m/a", "/t/c"], ["/m/b"], ["/m/b", "/m/a"]]


def audioset(home, seconds=1):
    top = ["# Segments csv created Sun Mar  5", "# num_ytids=3, num_segs=3, num_unique_labels=3, num_positive_labels=5"]
    rows = [f'--Yt{n}, 2.000, 3.000, "{",".join(names)}"' for n, names in enumerate(NAMES)]
    table = lines([*top, "# YTID, start_seconds, end_seconds, positive_labels", *rows])
    return write_files(home, sounds("audio/--Yt{}.wav", 3, seconds) | {"a.csv": table}) / "a.csv"


def labels_of(ds):
    labels = [sample["label"] for sample in ds]
    assert {str(label.dtype).removeprefix("torch.") for label in labels} == {"float32"}
    return [label.tolist() for label in labels]


def test_audioset(home):
    ds = mk.from_table(audioset(home), labels=True)
    assert (ds.classes, labels_of(ds), [*map(level, decoded(ds))]) == (["/m/a", "/m/b", "/t/c"], HOT, [0, 1, 2])
    assert labels_of(mk.from_table("a.csv", labels=ds.classes[::-1])) == [own[::-1] for own in HOT]
    with pytest.raises(mk.MediaError, match="start_seconds"):
        decoded(mk.from_table(audioset(home, 5), labels=True))
    assert [*map(level, decoded(mk.from_table("a.csv", span=("start_seconds", "end_seconds"))))] == [2, 3, 4]


@pytest.mark.parametrize(
    "cells",
    [
        NAMES,
        [[0, 2], [1], [1, 0]],
        HOT,
        np.array(HOT, float).tolist(),
        ["a;c", "b", "b;a"],
        ["['a', 'c']", "b", "b, a"],
    ],
)
def test_forms_of_several_labels(cells):
    audio = [{"bytes": wav(n), "path": f"{n}.wav"} for n in range(3)]
    pq.write_table(pa.table({"audio": audio, "labels": cells, "human_labels": [["x"]] * 3}), "a.parquet")
    assert labels_of(mk.from_table("a.parquet", labels=True)) == HOT


def test_a_comma_in_one_name():
    names = ["tench, Tinca tinca", "maillot", "maillot, tank suit"]
    table = pd.DataFrame({"label": names})
    assert mk.from_table(table, labels=True).classes == sorted(names)
    assert [sample["label"] for sample in mk.from_table(table, labels=names)] == [0, 1, 2]


def test_several_labels_last(home, tmp_path):
    ds = mk.from_table(audioset(home), labels=True)
    mk.write_shards(ds, tmp_path / "shards", **QUIET)
    mk.write_folder(ds, tmp_path / "folder", **QUIET)
    copies = [
        mk.from_shards(tmp_path / "shards"),
        mk.from_folder(tmp_path / "folder"),
        mk.from_table(tmp_path / "folder"),
    ]
    for copy in [own.map(mk.Decode()) for own in copies] + [mk.cache(ds.map(mk.Decode()), tmp_path / "cache", **QUIET)]:
        (batch,) = mk.Loader(copy, batch_size=3, workers=0)
        assert (copy.classes, labels_of(copy), batch["label"].tolist()) == (ds.classes, HOT, HOT)
        with pytest.raises(ValueError, match="several classes"):
            copy.balance()
    assert sorted(own for side in ds.split(0.3, stratify="label") for own in labels_of(side)) == sorted(HOT)
    assert len(ds.balance(lambda sample: len(sample["label_name"]))) == 4


def test_hugging_face(home):
    datasets = pytest.importorskip("datasets")
    write_files(home, sounds("train/{}.wav", 3) | {"train/metadata.csv": "file_name,text\n0.wav,a\n1.wav,b\n2.wav,c\n"})
    audio = [{"bytes": wav(0), "path": "0.wav"}, {"bytes": wav(1), "path": None}, {"path": str(home / "train/2.wav")}]
    kinds = {"audio": datasets.Audio(), "caption": datasets.Value("string")}
    features = datasets.Features(kinds | {"labels": datasets.List(datasets.ClassLabel(names=["z", "y", "x"]))})
    table = pa.table({"audio": audio, "caption": list("abc"), "labels": [[0, 2], [1], [1, 0]]}, features.arrow_schema)
    hub = datasets.Dataset(table)
    pq.write_table(table, "a.parquet")
    sources = [mk.from_table(own) for own in (hub, hub.to_iterable_dataset(), "a.parquet")]
    sources += [mk.from_items(hub), mk.from_items(hub.to_iterable_dataset()), mk.from_sequence(hub)]
    for ds in (*sources, mk.from_table(home, split="train"), mk.from_folder("train")):
        assert heard(ds) == list(enumerate("abc"))
    assert hub.features["audio"].decode
    for ds in (mk.from_table(own, labels=True) for own in (hub, "a.parquet")):
        assert (ds.classes, labels_of(ds)) == (["z", "y", "x"], HOT)


def test_kaldi_and_lhotse_are_named(home):
    write_files(home, {"wav.scp": "a touch ran |\n", "text": "a hello there\n", "segments": "a a 0 1\n"})
    for open_set, source in [(mk.from_folder, home), *((mk.from_table, own) for own in (home, "wav.scp", "text"))]:
        with pytest.raises(ValueError, match="Kaldi"):
            open_set(source)
    recording = {"id": "a", "sources": [{"type": "command", "source": "touch ran"}], "sampling_rate": RATE}
    said = {"id": "s", "recording_id": "a", "start": 1, "duration": 1, "text": "hello there"}
    for row in (recording, {"id": "c", "supervisions": [said], "recording": recording, "type": "MonoCut"}, said):
        with pytest.raises(ValueError, match="Lhotse"):
            mk.from_table(write_files(home, {"a.jsonl": lines([row]), "a.wav": wav(0, 3)}) / "a.jsonl")
    ds = mk.from_table("a.jsonl", path="{recording_id}.wav", span=("start", "duration"))
    assert heard(ds) == [(1, "hello there")] and not Path("ran").exists()


def test_one_label_in_each_row_may_still_be_multi_hot(home):
    write_files(home, sounds("audio/s{}.wav", 2) | {"a.csv": "id,positive_labels\ns0,a\ns1,b\n"})
    assert labels_of(mk.from_table("a.csv", labels=True)) == [[1, 0], [0, 1]]
    assert labels_of(mk.from_table("a.csv", labels=["c", "b", "a"])) == [[0, 0, 1], [0, 1, 0]]
    write_files(home, {"test.csv": "id,labels\ns0,b\ns1,c\n"})
    assert [sample["label"] for sample in mk.from_table("test.csv", labels=True)] == [0, 1]
    write_files(home, {"train.csv": 'id,labels\ns0,"a,b"\ns1,"b,c"\n'})
    assert labels_of(mk.from_table("test.csv", labels=True)) == [[0, 1, 0], [0, 0, 1]]
    pictures = pd.DataFrame({"path": ["a.jpg", "b.jpg"], "class_labels": ["a", "b"]})
    assert [sample["label"] for sample in mk.from_table(pictures, root=home, labels=True)] == [0, 1]


def test_a_cut_sound_may_be_shorter_than_its_row_says(home):
    write_files(home, {"a.wav": wav(0, 3), "a.csv": "path,start_seconds,end_seconds\na.wav,20,30\n"})
    assert decoded(mk.from_table("a.csv"))[0]["audio"].duration == 3
    with pytest.raises(mk.MediaError, match="if they count milliseconds"):
        decoded(mk.from_table(write_files(home, {"a.csv": "path,start,end\na.wav,200,900\n"}) / "a.csv"))


@pytest.mark.parametrize("good", [1, 3])
def test_a_short_row_of_ljspeech_spoils_no_other(home, good):
    rows = [f"LJ-{n}|it was the year 1|it was the year one" for n in range(good)] + ['LJ-3|"only raw', "LJ-4|raw too"]
    write_files(home, sounds("wavs/LJ-{}.wav") | {"metadata.csv": lines(rows)})
    assert [sample["caption"] for sample in mk.from_table(home)] == ["it was the year one"] * good + ["", ""]


def urbansound(home):
    table = "slice_file_name,start,end,fold,class\n1-3.wav,5,5.1,1,dog\n0-3.wav,7,7.1,0,bell\n"
    return write_files(home, sounds("audio/fold{0}/{0}-3.wav", 2) | {"metadata/sounds.csv": table})


def test_urbansound(home):
    for root in (None, urbansound(home) / "audio", home):
        ds = mk.from_table("metadata/sounds.csv", roles={"class": "label"}, labels=True, root=root)
        assert [(level(sample), sample["label"]) for sample in decoded(ds)] == [(1, 1), (0, 0)]
    with pytest.raises(FileNotFoundError, match="nowhere' does not exist"):
        mk.from_table("metadata/sounds.csv", root="nowhere")
    with pytest.raises(ValueError, match="root="):
        mk.from_table(write_files(home, {"audio/fold0/1-3.wav": wav(5)}) / "metadata/sounds.csv")


def classes_in(source):
    from transformers import Wav2Vec2FeatureExtractor

    (batch,) = mk.recipes.speech(source, Wav2Vec2FeatureExtractor(), train=False, workers=0)
    return batch.inputs["labels"].tolist()


def test_the_recipe_takes_no_other_folders_for_classes(home):
    for folder in (urbansound(home), home / "audio"):
        with pytest.raises(ValueError, match=r"mk\.from_table\(.*sounds\.csv"):
            classes_in(folder)
    shutil.rmtree("metadata")
    with pytest.raises(ValueError, match="only class would be 'audio'"):
        classes_in(home)
    assert classes_in("audio") == [0, 1]
    write_files(home, {"audio/metadata.csv": "file_name,label\nfold0/0-3.wav,z\nfold1/1-3.wav,a\n"})
    assert classes_in("audio") == [1, 0]


def test_the_recipe_opens_what_the_sources_do(home):
    datasets = pytest.importorskip("datasets")
    table = pa.table({"audio": [{"bytes": wav(n), "path": f"{n}.wav"} for n in range(2)], "label": ["z", "a"]})
    (home / "hub/data").mkdir(parents=True)
    pq.write_table(table, "hub/data/train-0.parquet")
    mk.write_shards(ds := mk.from_table(table, labels=True), "shards", **QUIET)
    mk.write_folder(ds, "folder", **QUIET)
    for source in ("hub", "hub/data", datasets.Dataset(table), "shards", "shards/*.tar", "folder"):
        assert classes_in(source) == [1, 0], source


@pytest.mark.filterwarnings("ignore:the caption is empty")
def test_the_recipe_refuses_unread_transcripts_at_once(home):
    write_files(home, sounds("clips/cv_{}.wav", 1) | {"train.tsv": "path\tsentence\ncv_0.wav\thello there\n"})
    with pytest.raises(ValueError, match=r"train\.tsv"):
        open_sounds(home, has_classes=False)
    assert heard(open_sounds("train.tsv", has_classes=False)) == [(0, "hello there")]
