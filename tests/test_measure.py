"""mk.measure: what it finds, what it keeps, and what it does again."""

import json
import os
import shutil
import subprocess
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import movie, noise, picture, reason, reasons, run, script, write_files, write_tar
from pyarrow import parquet

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.core.audio import as_wav
from mediakit.decode.container import ANY_TAGS
from mediakit.decode.video import registry
from mediakit.testing.edited import edited_folder
from mediakit.testing.samples import sample_folder
from mediakit.testing.server import serve

pytestmark = pytest.mark.filterwarnings("ignore:measure. ")
measure = partial(mk.measure, progress=False, workers=0)
ALL = ["cuts", "motion", "sharpness", "brightness", "bars", "fingerprint"]
STORED = Path(__file__).with_name("stored")


def greys(folder, count=6):
    return mk.from_folder(write_files(folder, {f"{n}.png": picture(20 * n, format="PNG") for n in range(count)}))


class Level:
    """A measure that tells which samples it saw."""

    version = 1

    def __init__(self):
        self.seen = []

    def __call__(self, sample):
        self.seen.append(sample["key"])
        return int(sample["image"][0, 0, 0]) if "image" in sample else None

    def news(self):
        seen, self.seen = sorted(self.seen), []
        return seen


def test_the_facts_of_every_video_of_the_corpus(video_case):
    path = video_case[0]
    video = mk.Video(path)
    row = measure(mk.from_items([{"key": "a", "video": path}]), None, measures=ALL).loc["a"]
    assert (row.height, row.width, row.frames) == (video.height, video.width, len(video))
    assert row.duration == pytest.approx(video.duration) and 0 <= row.brightness <= 1
    with av.open(str(path), **ANY_TAGS) if path.suffix == ".mp4" else open(os.devnull) as file:
        assert not hasattr(file, "streams") or row.has_sound == bool(file.streams.audio)


def test_every_image_of_the_corpus(image_case):
    facts = measure(mk.from_items([{"key": "a", "image": image_case[0]}]), None, measures=ALL)
    if fault := reason(mk.read_image, image_case[0]):
        assert reasons(facts.report) == {"a": fault}
        return
    pixels, row = mk.read_image(image_case[0]).float(), facts.loc["a"]
    assert (row.height, row.width) == pixels.shape[1:] and row.cuts == [] and np.isnan(row.motion)
    top, left, bottom, right = row.bars
    inside = pixels[:, top : row.height - bottom, left : row.width - right].mean((1, 2))
    assert row.brightness == pytest.approx(float(inside @ torch.tensor([0.299, 0.587, 0.114])) / 255, abs=0.03)


def test_what_each_measure_finds_in_a_dump():
    with pytest.warns(UserWarning, match="1 of 9 samples failed, such as films/broken.mp4"):
        facts = measure(mk.from_folder(edited_folder()), None, measures=ALL)
    cuts = {key: [3, 4, 7] if "trip" in key else [3] if "coast" in key else [] for key in facts.index}
    assert facts.cuts.to_dict() == {key: pytest.approx(times, abs=0.05) for key, times in cuts.items()}
    assert list(facts.index[facts.motion < 0.002]) == ["films/frozen.mp4"]
    assert facts.sharpness.idxmin() == "films/misty.mp4"
    assert {key: bars for key, bars in facts.bars.items() if any(bars)} == {"films/coast.mp4": (24, 0, 24, 0)}
    assert facts.brightness["reposts/desert.mp4"] == pytest.approx(0.8 * facts.brightness["films/desert.mp4"], abs=0.01)
    assert facts.caption_length["films/desert.mp4"] == len("yellow dunes")
    for name in ALL:  # no value depends on what is measured with it
        alone = measure(mk.from_folder(edited_folder()).take(2), None, measures=name)
        assert alone[name]["films/coast.mp4"] == facts[name]["films/coast.mp4"]


def test_a_file_is_decoded_once_for_all_measures(request):
    request.addfinalizer(lambda: registry.adopt_backends({}))
    asked = []

    class Reader:
        timeline, size = mk.Timeline.constant(50, 25), (32, 32)

        def __init__(self, source):
            pass

        def frames(self, indices):
            asked.extend(indices)
            return ((n, np.full((32, 32, 3), 4 * n, np.uint8)) for n in indices)

        @staticmethod
        def claims(head):
            return head.startswith(b"COUNTED")

    mk.register_reader("counted", Reader)
    own = {"last": lambda sample: int(sample["video"].frames[-1].max())}
    facts = measure(mk.from_items([{"video": b"COUNTED"}]), None, measures=[*ALL, own], clips=[0, 49])
    assert asked == list(range(50)) and facts["last"].tolist() == [196]


def test_sounds_texts_and_spans(tmp_path):
    trip, sound = (
        edited_folder() / "films/trip.mp4",
        as_wav(mk.Audio(samples=np.zeros((1, 8000), np.float32), sample_rate=8000)),
    )
    items = {
        "text": {"caption": ["a", "abc"]},
        "sound": {"audio": sound, "span": mk.Span(0.25, 0.75)},
        "part": {"video": trip, "span": mk.Span(3.4, 8)},
        "two": {"image": [picture(0), picture(9)]},
        "one": {"image": [picture(0)]},
    }
    facts = measure(mk.from_items({"key": key} | item for key, item in items.items()), tmp_path, measures=ALL)
    assert facts.kind.to_dict() == {"text": "text", "sound": "audio", "part": "video", "one": "image"}
    assert facts.duration[["sound", "part"]].tolist() == pytest.approx([0.5, 4.6])
    assert facts.cuts["part"] == [4, 7] and facts.caption_length["text"] == 3
    assert reasons(facts.report) == {"two": "media_count"}
    assert facts.height.dtype == facts.motion.dtype == float and facts.has_sound.dtype == bool


def test_a_rerun_measures_only_what_is_new(tmp_path):
    ds, level, out = greys(tmp_path / "data"), Level(), tmp_path / "facts"
    again = partial(measure, folder=out, measures=["brightness", {"level": level}])
    first = again(ds)
    assert len(level.news()) == 6 and first.level.tolist() == [0, 20, 40, 60, 80, 100]
    pd.testing.assert_frame_equal(again(ds), first)
    assert level.news() == [] and again(ds).report.delivered == 6

    write_files(tmp_path / "data", {"2.png": picture(200, format="PNG"), "9.png": picture(9, format="PNG")})
    write_files(tmp_path / "data", {"3.txt": "a caption"})
    (tmp_path / "data/0.png").unlink()
    os.utime(tmp_path / "data/4.png", (0, 0))
    facts = again(ds := mk.from_folder(tmp_path / "data"))
    assert level.news() == ["2.png", "3.png", "9.png"]
    assert facts.level.tolist() == [20, 200, 60, 80, 100, 9] == (255 * facts.brightness).round().tolist()
    assert facts.caption_length["3.png"] == 9

    assert "bars" in measure(ds, out, measures=["bars", {"level": level}]) and level.news() == []
    assert again(ds.take(2)).level.tolist() == [20, 200] and again(ds).equals(facts) and level.news() == []
    moved = mk.from_folder(shutil.copytree(tmp_path / "data", tmp_path / "moved", copy_function=shutil.copy))
    assert again(moved).level.equals(facts.level) and level.news() == []
    level.version = 2
    assert again(ds).level.equals(facts.level) and len(level.news()) == 6
    assert again(ds, size=8).level.equals(facts.level) and len(level.news()) == 6


def test_a_function_is_known_by_its_code_and_what_it_refers_to(tmp_path):
    ds = greys(tmp_path / "data", 1)

    def scaled(factor):
        return lambda sample: factor

    def given(sample, factor):
        return factor

    table = {"factor": 8}
    functions = [lambda s: 1, lambda s: 2, scaled(3), scaled(4), partial(given, factor=5), partial(given, factor=6)]
    functions += [lambda s, n=7: n, lambda s: table["factor"]]
    assert [measure(ds, tmp_path / "out", measures={"x": f}).x.item() for f in functions] == list(range(1, 9))
    table["factor"] = 9
    assert measure(ds, tmp_path / "out", measures={"x": functions[-1]}).x.item() == 9


def test_columns_of_numbers_text_and_vectors(tmp_path):
    def several(sample):
        level = sample["image"].float().mean()
        own = {"whole": int(level), "text": f"grey {level:.0f}", "vector": torch.full((3,), level).bfloat16()}
        return own | {"dark": level < 30, "some": 1.5 if level else None}

    facts = measure(ds := greys(tmp_path / "data", 3), tmp_path / "out", measures=[several])
    for table in (facts, pd.read_parquet(tmp_path / "out/table.parquet")):
        assert table.whole.tolist() == [0, 20, 40] and table.text.tolist() == ["grey 0", "grey 20", "grey 40"]
        assert table.dark.tolist() == [True, True, False] and table.some.isna().tolist() == [True, False, False]
        assert np.stack(table.vector).tolist() == [[0] * 3, [20] * 3, [40] * 3]
    assert next(iter(mk.Loader(ds.join(tmp_path / "out"), batch_size=3, workers=0)))["vector"].shape == (3, 3)


def test_a_large_image_keeps_its_detail_for_a_function():
    ds = mk.from_items([{"image": (data := noise(1400, 1500))}])
    same = {"same": lambda sample: sample["image"].equal(mk.read_image(data))}
    assert measure(ds, None, measures=["bars", same], size=None).same.item()


def test_encoders_run_in_batches_and_only_on_what_changed(tmp_path):
    sizes = []

    def model(batch):
        sizes.append(len(batch["caption"]))
        return {"mean": batch["pixels"].flatten(1).mean(1), "said": [text.upper() for text in batch["caption"]]}

    def measured(caption):
        items = [{"image": picture(51 * n, format="PNG"), "caption": "grey" if n else caption} for n in range(5)]
        items += [{"video": movie([255] * 3), "caption": "film"}, {"caption": "no picture"}]
        encoder = mk.Encoder(lambda: model, inputs=["pixels", "caption"], version=1, name="e")
        return measure(mk.from_items(items), tmp_path, measures=encoder, batch_size=2, workers=1)

    facts = measured("black")
    assert sorted(sizes) == [1, 1, 2, 2]
    assert facts.e_mean.tolist() == pytest.approx([-1, -0.6, -0.2, 0.2, 0.6, 1, np.nan], abs=0.01, nan_ok=True)
    assert measured("dark").e_said.tolist()[:6] == ["DARK", *["GREY"] * 4, "FILM"] and sizes[4:] == [1]


def test_a_vision_model_gives_its_pooled_vector():
    from transformers import SiglipVisionConfig, SiglipVisionModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    model = SiglipVisionModel(SiglipVisionConfig(image_size=32, patch_size=16, **sizes))
    ds = mk.from_items([{"image": noise(32, 32)}, {"video": movie([0, 255])}])
    facts = measure(ds, None, measures={"seen": mk.Encoder(lambda: model, version=1)}, size=32, clips=[0, 1])
    pixels = [mk.read_image(noise(32, 32))[None], mk.Video(movie([0, 255])).read([0, 1]).frames]
    expected = [model(pixel_values=frames / 127.5 - 1).pooler_output.mean(0).detach() for frames in pixels]
    np.testing.assert_allclose(np.stack(facts.seen), np.stack(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": ["blur"]}, "cuts, motion.*not 'blur'"),
        ({"measures": [3]}, "a name, a function"),
        ({"measures": [lambda s: 1]}, "name it as in"),
        ({"measures": ["cuts", "cuts"]}, "two measures are named"),
        ({"measures": {"x": lambda s: {"width": 1}}}, "cannot give a column 'width'"),
        ({"measures": {"x": lambda s: s["image"]}}, "a number, a text or a vector"),
        ({"measures": {"x": lambda s: "a" if s["key"] == "0.png" else 1}}, "one kind of value"),
        ({"measures": {"x": mk.Encoder(dict)}}, "needs version="),
        ({"measures": {"x": mk.Encoder(dict, inputs=["captoin"], version=1)}}, "no sample has the inputs"),
        ({"measures": {"x": threading.Lock().acquire}}, "give it a version"),
        ({"folder": "s3://data/facts"}, "local or mounted"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        measure(greys(tmp_path / "data", 2), **{"folder": tmp_path / "out"} | options)


def test_datasets_and_folders_that_are_refused(tmp_path):
    ds = greys(tmp_path / "data", 2)
    for bad, message in [(ds.map(mk.Decode()), "before mk.Decode"), (mk.mix([ds.repeat()]), "no end")]:
        with pytest.raises(ValueError, match=message):
            measure(bad, None)
    pd.DataFrame({"mine": [1]}).to_parquet(tmp_path / "table.parquet")
    with pytest.raises(ValueError, match="would be replaced"):
        measure(ds, tmp_path)
    measure(ds, out := tmp_path / "out")
    part = next(out.glob("_parts/*/*.parquet"))
    parquet.write_table(pa.table({"_token": [1]}, metadata={"mediakit.measures": "2"}), part)
    with pytest.raises(ValueError, match="later mediakit"):
        measure(ds, out)
    assert len(measure(ds.take(0), None, measures=ALL)) == 0


def test_failures_are_kept_until_the_file_changes(tmp_path):
    write_files(tmp_path / "data", {"bad.jpg": noise(64, 64, format="JPEG")[:900], "dark.png": picture(0)})
    ds, level = greys(tmp_path / "data", 2).filter(lambda s: s["key"] != "1.png", reason="odd"), Level()

    def strict(sample):
        if level(sample) == 0 and sample["key"] == "dark.png":
            raise mk.Filtered("dark")

    strict.version = 1
    for seen in (["0.png", "dark.png"], []):
        report = measure(ds, tmp_path / "out", measures=[strict]).report
        assert reasons(report) == {"bad.jpg": "truncated", "dark.png": "dark", "1.png": "odd"}
        assert (report.read, report.delivered, report.filtered, report.failed) == (4, 1, 2, 1) and level.news() == seen
    write_files(tmp_path / "data", {"bad.jpg": picture(5)})
    assert list(measure(ds, tmp_path / "out", measures=[strict]).index) == ["0.png", "bad.jpg"]


def test_urls_are_downloaded_once(tmp_path):
    greys(tmp_path / "data", 3)
    with serve(tmp_path / "data") as server:
        (tmp_path / "t.csv").write_text("url\n" + "".join(f"{server.url}/{n}.png\n" for n in range(4)))
        ds = mk.from_table(tmp_path / "t.csv").map(mk.Fetch(allow_private=True))
        level = {"level": Level()}
        facts = measure(ds, tmp_path / "out", measures=["brightness", level])
        assert facts.level.tolist() == [0, 20, 40] and facts.report.failed == 1
        server.requests.clear()
        assert measure(ds, tmp_path / "out", measures=["brightness", level]).equals(facts)
        assert len(server.requests) == 1  # the missing one
        chosen = ds.join(facts).query("brightness > 0.1").map(mk.Bucket(resolution=16, multiple=8), mk.Decode())
        assert [int(sample["image"].max()) for sample in run(chosen)[0]] == [40] and len(server.requests) == 2


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_shards_and_mixes(tmp_path, name):
    members = {f"{n}.png": picture(20 * n, format="PNG") for n in range(4)}
    shards = mk.from_shards(write_tar(tmp_path / name, members, "w:gz" if name.endswith("gz") else "w"))
    for ds, levels in [(shards, [0, 20, 40, 60]), (mk.mix([shards, greys(tmp_path / "data", 2)]), None)]:
        level = Level()
        facts = measure(ds, tmp_path / "out", measures={"level": level})
        assert list(facts.index) == [sample["key"] for sample in ds] and levels in (None, facts.level.tolist())
        level.news()
        assert measure(ds, tmp_path / "out", measures={"level": level}).equals(facts) and level.news() == []
        samples = run(ds.join(facts).query("level > 10").map(mk.Decode()))[0]
        assert samples and all(sample["level"] == sample["image"].max() > 10 for sample in samples)
        assert len(samples) == (facts.level > 10).sum()


def test_rows_that_become_several_spans(tmp_path):
    write_files(tmp_path, {"a.mp4": movie([0, 0, 102, 102, 204, 204])})
    (tmp_path / "t.jsonl").write_text(json.dumps({"video": "a.mp4", "start": [0, 2, 4], "end": [2, 4, 6]}))
    ds = mk.from_table(tmp_path / "t.jsonl", span=("start", "end"))
    facts = measure(ds, tmp_path / "out", measures="brightness")
    assert facts.brightness.tolist() == pytest.approx([0, 0.4, 0.8], abs=0.01)
    assert [sample["span"].start for sample in ds.join(facts).query("brightness > 0.2")] == [2, 4]


def test_media_that_a_step_swapped_in_is_measured_and_not_trusted(tmp_path):
    ds = greys(tmp_path / "data", 2)
    for level in (51, 102):
        swapped = ds.map(lambda sample, level=level: sample | {"image": picture(level, (8, 24), "PNG")})
        facts = measure(swapped, tmp_path / "out", measures="brightness")
        assert facts.brightness.tolist() == pytest.approx([level / 255] * 2)
    assert ds.join(facts).map(mk.Bucket(resolution=32, multiple=8))[0]["original_width"] == 16


WORKER = """
    import os, sys, time
    import mediakit as mk

    def level(sample):
        with open(f"{sys.argv[1]}/seen", "a") as file:
            file.write(f"{sample['key']} {os.environ.get('RANK')}\\n")
        while os.path.exists(f"{sys.argv[1]}/hold") and sample["key"] == "4.png":
            time.sleep(0.05)
        return int(sample["image"].max())

    facts = mk.measure(mk.from_folder(f"{sys.argv[1]}/data"), f"{sys.argv[1]}/out", measures=[level], workers=0)
    print(facts.level.tolist())
"""


def stored_rows(folder):
    return sum(parquet.read_metadata(path).num_rows for path in folder.glob("_parts/level-*/[!.]*.parquet"))


def test_a_killed_run_keeps_what_it_had_and_ranks_share_the_rest(tmp_path):
    greys(tmp_path / "data", 10)
    (tmp_path / "hold").touch()
    command = [*script(tmp_path, WORKER), tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while stored_rows(tmp_path / "out") < 4 and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    (tmp_path / "hold").unlink()
    (tmp_path / "seen").unlink()
    ranks = [
        subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"RANK": rank, "WORLD_SIZE": "3"})
        for rank in "01"  # the third never starts
    ]
    assert [json.loads(rank.communicate()[0]) for rank in ranks] == [list(range(0, 200, 20))] * 2
    seen = [line.split()[0] for line in (tmp_path / "seen").read_text().splitlines()]
    assert sorted(seen) == [f"{n}.png" for n in range(4, 10)]


def test_workers_give_the_same_table(tmp_path):
    ds = mk.from_folder(sample_folder())
    alone, shared = (measure(ds, None, measures=ALL, workers=workers) for workers in (0, 2))
    pd.testing.assert_frame_equal(alone, shared)
    assert list(alone.index) == [key for key in map(ds._records.key, range(len(ds))) if key in alone.index]


def test_the_command(tmp_path, capsys):
    greys(tmp_path / "data", 2)
    write_files(tmp_path, {"data/bad.jpg": b"<html>", "empty/bad.jpg": b"<html>"})
    command = ["measure", str(tmp_path / "data"), str(tmp_path / "out"), "--workers", "0"]
    assert main(command) == 0 and "3 read = 2 delivered + 0 filtered + 1 failed" in capsys.readouterr().out
    assert set(ALL) < set(pd.read_parquet(tmp_path / "out/table.parquet"))
    assert pd.read_csv(tmp_path / "out/failures.csv").key.tolist() == ["bad.jpg"]
    assert main([*command, "--measures", "blur"]) == 2 and "not 'blur'" in capsys.readouterr().err
    assert main(["measure", str(tmp_path / "empty"), str(tmp_path / "none"), "--workers", "0"]) == 1


def test_version_1_of_the_store_opens(tmp_path):
    out, level = shutil.copytree(STORED / "measures_v1", tmp_path / "out"), Level()
    ds = mk.from_folder(STORED / "squares")
    expected = [int(mk.read_image(STORED / f"squares/{n}.png")[0, 0, 0]) for n in range(5)]
    assert [sample["level"] for sample in ds.join(out)] == expected
    assert measure(ds, out, measures=[*ALL, {"level": level}]).level.tolist() == expected and level.news() == []
    assert all(len(list(folder.iterdir())) == 1 for folder in out.glob("_parts/*/") if "facts" not in folder.name)


def test_the_tutorials_models_write_and_judge_captions(tmp_path, monkeypatch):
    """Its cells, with small models of the same classes in place of 2 GB of weights."""
    import transformers
    from chat_models import smolvlm

    from mediakit.testing.models import tiny_smolvlm

    model, processor = tiny_smolvlm(smolvlm())
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    siglip = transformers.SiglipModel(transformers.SiglipConfig(text_config=small, vision_config=small))
    load = transformers.AutoProcessor.from_pretrained
    monkeypatch.setattr(transformers.AutoModelForImageTextToText, "from_pretrained", lambda _: model)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda _, **__: (siglip, {"missing_keys": []}))
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lambda n: processor if "Smol" in n else load(n))
    monkeypatch.setattr(mk, "measure", measure)

    ds = mk.from_folder(edited_folder()).query("key == 'films/coast.mp4'")
    clips = ds.join(measure(ds, None, measures="cuts")).flat_map(mk.Shots())
    scope = {"mk": mk, "clips": clips, "work": SimpleNamespace(name=tmp_path)}
    for cell in json.loads((STORED.parents[1] / "nbs/recipes/curation.ipynb").read_text())["cells"]:
        if cell["source"][0].startswith("#| notest"):
            exec("".join(cell["source"]).replace("> 0.05", "> -1"), scope)  # these weights are random
    assert [shot["caption"] for shot in scope["captioned"]] == scope["written"].caption.tolist()
    assert scope["scores"].embedding_agreement.between(-1, 1).tolist() == [True, True]
