import base64
import csv
import io
import json
import re
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import keys, levels, movie, noise, picture, plain_decode, reasons, saved, write_files, write_tar
from PIL import Image

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.testing.samples import sample_folder
from mediakit.testing.server import serve

pytestmark = pytest.mark.filterwarnings("ignore:skipped ")
NASTY = [
    '"><script>alert(1)</script>',
    "<img src=x onerror=alert(1)>",
    "$x^2$ \\(y\\)",
    "שלום 猫 🐈",
    "\udcff",
    "long " * 1500,
]
QUIET = {"workers": 0, "progress": False}


class Parsed(HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.texts, self.images, self.text = set(), [], [], ""
        source = (
            value
            if isinstance(value, str)
            else (value._repr_html_() if hasattr(value, "_repr_html_") else value._repr_mimebundle_()["text/html"])
        )
        self.feed(source.encode().decode())

    def handle_starttag(self, tag, attrs):
        self.tags |= {tag, *dict(attrs)}
        if tag == "img":
            self.text += dict(attrs)["alt"]
            self.images.append(Image.open(io.BytesIO(base64.b64decode(dict(attrs)["src"].partition(",")[2]))))

    def handle_data(self, data):
        self.texts.append(data)
        self.text += data


@pytest.mark.parametrize("text", NASTY, ids=range(len(NASTY)))
def test_text_stays_text(text, tmp_path):
    def refuse(sample):
        raise mk.MediaError(text, reason=text, source=text)

    ds = mk.from_items([{"key": text, "caption": text, "image": picture(0), text: text}]).map(mk.Decode())
    report, explorer = mk.check(ds.map(refuse), **QUIET), mk.explore(ds)
    explorer.open(0)
    chat = mk.encode_chat(
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": text.replace("\udcff", "?")}],
        mk.byte_tokenizer(),
    )
    views = [ds, ds.map(refuse), mk.Collate()(list(ds)), mk.show(ds[0]), report, mk.show({text: text})]
    for view in [*views, mk.show(chat), explorer, mk.explore(report), mk.explore(mk.Loader(ds, workers=0))]:
        page = Parsed(view)
        assert not page.tags & {"script", "onerror"} and not any(re.search(r"\$.*\$|\\\(", part) for part in page.texts)
        assert text[:20].replace("\udcff", "?") in page.text or not text.isascii()
    for view in views:
        (view if hasattr(view, "part") else mk.show(view)).save(tmp_path / "a.png")
        assert Image.open(tmp_path / "a.png").width <= 900


def test_a_batch_shows_masks_controls_sound_and_tokens(tmp_path):
    half = np.repeat(np.uint8([[0] * 32 + [255] * 32]), 64, 0)
    write_files(tmp_path, {"main/a.png": picture(200, (64, 64)), "control/a.png": picture(0), "mask/a.txt": ""})
    Image.fromarray(half).save(tmp_path / "mask/a.png")
    steps = [mk.Companions(kind, tmp_path / kind) for kind in ("mask", "control")]
    ds = mk.from_folder(tmp_path / "main").map(*steps, mk.Decode())
    plain, masked, controlled = (
        np.asarray(i.convert("L"), int) for i in Parsed(next(iter(mk.Loader(ds, workers=0, normalize="clip")))).images
    )
    assert (
        abs(plain - 200).max() < 3
        and abs(masked[:, 40:] - 200).max() < 5
        and masked[:, :24].max() < 90
        and abs(controlled - 80).max() < 3
    )

    sounds = mk.from_folder(sample_folder() / "videos").take(2).map(mk.Decode(size=8, audio=True))
    assert mk.Collate()(list(sounds))._repr_html_().count("<audio") == 1

    turns = [
        [{"role": "user", "content": "q"}, {"role": "assistant", "content": answer}] for answer in ("yes", "never")
    ]
    chats = list(mk.from_items({"messages": chat} for chat in turns).map(mk.Chat(mk.byte_tokenizer())))
    for collate in (mk.Collate(side="left"), mk.Collate(pack=True), mk.Collate(inputs_only=True)):
        batch = collate(chats)
        assert re.findall(r"(\d+) supervised", Parsed(batch).text) == ["5", "7"]
        batch["labels"].fill_(-100)
        assert re.findall(r"(\d+) supervised", Parsed(batch).text) == ["0", "0"]


def test_a_report_charts_buckets_lengths_and_padding():
    ds = mk.from_items([{"video": movie([0] * n)} for n in (2, 2, 6)]).map(mk.Decode(clips=slice(None)))
    list(loader := mk.Loader(ds, batch_size=3, workers=0))
    assert re.search(r"samples by frames2: 2, 6: 1paddingframes: 44\.4%", Parsed(loader.report()).text)
    list(
        loader := mk.Loader(mk.from_items([{"image": picture(0, (16, 32))}] * 2).map(mk.Bucket(multiple=8)), workers=0)
    )
    assert "samples by bucketimage 32x16: 2" in Parsed(loader.report()).text


@pytest.mark.parametrize("stream", [False, True])
def test_exploring_decodes_only_what_is_on_screen(tmp_path, stream):
    members = [
        (f"{n:03}.{end}", value)
        for n in range(50)
        for end, value in (("jpg", picture(n) if n != 1 else b"x"), ("txt", f"Cat {n % 5}"), ("json", {"n": n}))
    ]
    write_tar(tmp_path / "a.tar", members)
    ran = []
    ds = mk.from_shards(tmp_path, stream=stream).map(
        lambda s: ran.append(s["n"]) or s, mk.Decode(), lambda s, rng: s | {"roll": rng.random()}
    )
    explorer = mk.explore(ds, page_size=4)
    assert ran == [0, 1, 2, 3] and "failed in Decode: not_media" in Parsed(explorer).text and explorer.back.disabled

    def after(action):
        ran.clear()
        action()
        assert not explorer.alert.value
        return list(ran)

    assert after(explorer.next.click) == [4, 5, 6, 7] and after(explorer.back.click) == []
    assert after(lambda: explorer.search.set_trait("value", "cat 3")) == [8, 13, 18]
    explorer.column.value = "n"
    assert after(lambda: explorer.rule.set_trait("value", ">40")) == [43, 48] and explorer.next.disabled
    assert after(lambda: explorer.open(1)) == [48]
    first = Parsed(explorer.detail.value).text
    explorer.reroll.click()
    rolls = [re.search(r"roll([\d.]+)", text)[1] for text in (first, Parsed(explorer.detail.value).text)]
    assert float(rolls[0]) == list(ds.exclude(["a.tar/001"]))[47]["roll"] != float(rolls[1])


def test_the_detail_plays_frames_and_sound_and_names_a_bug():
    ds = (
        mk.from_folder(sample_folder() / "videos")
        .take(1)
        .map(mk.Decode(size=32, audio=True), mk.Tokenize(mk.byte_tokenizer()))
    )
    (explorer := mk.explore(ds.map(lambda sample: sample["nothing"]))).open(0)
    page = Parsed(explorer.detail.value)
    assert 8 in [getattr(image, "n_frames", 1) for image in page.images] and "audio" in page.tags
    assert all(words in page.text for words in ("after Decode", "supervised", "bug in <lambda>: KeyError"))


def played(sample):
    (explorer := mk.explore(mk.from_items([sample]))).open(0)
    return base64.b64decode(re.search(r'data:video/mp4;base64,([^"]*)', explorer.detail.value)[1])


def test_a_video_plays_as_it_is_or_as_a_copy(tmp_path):
    common = sample_folder() / "videos/red_circle_right.mp4"
    assert played({"video": common}) == common.read_bytes()
    whole = movie(range(0, 200, 5), fps=1)  # without loss, which not every browser can play
    assert played({"video": whole}) != whole
    assert levels(torch.tensor(plain_decode(played({"video": whole, "span": mk.Span(2, 5)}))), 5) == [10, 15, 20]
    (tmp_path / "a.mp4").write_bytes(whole)
    subprocess.run(["ffmpeg", "-v", "error", "-i", "a.mp4", "-c:v", "ffv1", "a.mkv"], cwd=tmp_path, check=True)
    assert levels(torch.tensor(plain_decode(played({"video": tmp_path / "a.mkv"}))), 5) == list(range(0, 150, 5))


def test_the_video_explorers_code_gives_its_frames():
    explorer = mk.explore(mk.Video(sample_folder() / "videos/red_circle_right.mp4"))
    explorer.size.value, explorer.count.value, explorer.seed = 24, 5, 3
    for sampler, fit in zip(explorer.sampler.options, explorer.fit.options * 2, strict=False):
        explorer.sampler.value, explorer.fit.value = sampler, fit
        exec(explorer.code, scope := {"mk": mk})
        assert scope["clip"].frames.equal(explorer.clip.frames) and not explorer.alert.value
    explorer.fps.value = 0.01
    assert "the grid needs" in explorer.alert.value


def test_exploring_a_loader_disturbs_nothing():
    ds, options = (
        mk.from_items([{"image": picture(0)}] * 6).map(mk.Decode()),
        {"batch_size": 2, "shuffle": True, "workers": 1},
    )
    loader, alone = mk.Loader(ds, **options), mk.Loader(ds, **options | {"workers": 0})
    expected, batches = [[b["key"] for b in alone] for _ in range(2)], iter(loader)
    next(batches)
    state, explorer, seen = saved(loader), mk.explore(loader), []
    for _ in range(4):
        seen.append(None if "epoch ends" in explorer.shown.value else explorer.batch["key"])
        explorer.next.click()
    assert seen == [*expected[0][1:], None, expected[1][0]] and saved(loader) == state
    assert [batch["key"] for batch in batches] == expected[0][1:]


def test_failures_by_host_and_shard(tmp_path):
    write_tar(tmp_path / "07.tar", {"a.jpg": b"x", "b.jpg": b""})
    with serve(tmp_path) as server:
        links = mk.from_items([{"url": f"{server.url}/{n}.jpg?sig=secret"} for n in range(25)]).map(
            mk.Fetch(allow_private=True)
        )
        explorer = mk.explore(mk.check(mk.mix([mk.from_shards(tmp_path), links]), **QUIET))
        assert "secret" not in links._repr_html_() + Parsed(explorer).text
    for by, expected in (("host", server.url[7:]), ("shard", str(tmp_path / "07.tar")), ("stage", "Fetch")):
        explorer.by.value = by
        explorer.group.value = expected
        assert f"of {2 if by == 'shard' else 25}" in explorer.rows.value
    explorer.next.click()
    assert "21 to 25 of 25" in explorer.rows.value


def test_check_tells_what_is_there(tmp_path):
    write_files(
        tmp_path,
        {"a.png": noise(20, 30), "b.mp4": movie([0] * 6, 4, (16, 32)), "c.jpg": noise(99, 99, format="JPEG")[:2000]},
    )
    subprocess.run(["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "sine=d=2", tmp_path / "d.flac"], check=True)
    files = mk.from_folder(tmp_path, media=["image", "video", "audio"])
    for ds in (files, mk.mix({"x": files.map(mk.Bucket(multiple=8), mk.Decode())})):
        report = mk.check(ds, **QUIET)
        rows = report.samples[["codec", "width", "height", "fps", "duration"]].astype(object).fillna(0).values.tolist()
        assert rows == [["png", 30, 20, 0, 0], ["h264", 32, 16, 4, 1.5], ["flac", 0, 0, 0, 2]] and list(
            reasons(report).values()
        ) == ["truncated"]
    chat = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "yes"}]}
    report = mk.check(mk.from_items([chat]).repeat().map(mk.Chat(mk.byte_tokenizer())), limit=3, **QUIET)
    tokens = len("User: q\nAssistant: yes\n") + 2
    assert (
        report.samples[["tokens", "supervised"]].values.tolist() == [[tokens, 5 / tokens]] * 3
        and "Chat" in report.timings
    )
    with pytest.raises(ValueError, match="limit="):
        mk.check(files.repeat())


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_saved_report_excludes_its_failures(tmp_path, suffix):
    names = ["=cmd()", "+1", "-1", "@a", "\t=1", " =1", "'x", "007", "NA", "a;=1", 'a,"b"\nc', "猫"]
    items = [{"key": name, "image": b"junk"} for name in names] + [
        {"key": "good", "image": picture(0), "caption": "=1+1"}
    ]
    report = mk.check(ds := mk.from_items(items), **QUIET)
    report.save(path := tmp_path / f"report{suffix}")
    assert keys(mk.Loader(ds.exclude(path), workers=0)) == ["good"] == keys(mk.Loader(ds.exclude(str(path)), workers=0))
    if suffix == ".csv":
        with open(path, encoding="utf-8-sig", newline="") as file:
            assert not [cell for row in csv.reader(file) for cell in row if re.match(r"\s*[-=+@]|\t", cell)]
    else:
        assert pd.read_parquet(path)[["key", "outcome"]].values.tolist() == [
            *([n, "failed"] for n in names),
            ["good", "delivered"],
        ]


def test_the_command_takes_any_source(tmp_path, capsys):
    chat = {
        "image": "one/a.jpg",
        "conversations": [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": "a"}],
    }
    files = {
        "one/a.jpg": picture(0),
        "t.csv": "url\none/a.jpg\n",
        "t.jsonl": '{"url": "one/a.jpg"}',
        "c.json": json.dumps([chat]),
    }
    files |= {"hf/metadata.csv": "file_name,text\na.jpg,x\n", "hf/a.jpg": picture(0), "hf/other.jpg": b"junk"}
    write_files(
        tmp_path,
        files | {"c.jsonl": json.dumps(chat), "m.yaml": "datasets:\n- json_path: c.json\n", "bad/<i>.jpg": b"x"},
    )
    write_tar(tmp_path / "tars/0.tar", {"a.jpg": picture(0)})
    for name in (
        "one",
        "one/a.jpg",
        "t.csv",
        "t.jsonl",
        "c.json",
        "c.jsonl",
        "m.yaml",
        "hf",
        "tars",
        "tars/{0..0}.tar",
    ):
        assert main(["check", str(tmp_path / name), "--workers", "0"]) == 0, name
        assert "1 read = 1 delivered" in capsys.readouterr().out
    tokenizer = ["--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct", "--workers", "0"]
    assert main(["check", str(tmp_path / "c.json"), *tokenizer]) == 0 and "supervised" in capsys.readouterr().out
    page, table = tmp_path / "page.html", tmp_path / "out.csv"
    assert main(["check", str(tmp_path / "bad"), "--html", str(page), "--save", str(table), "--workers", "0"]) == 1
    assert "<i>.jpg" in Parsed(page.read_text()).text and not re.search(r'(src|href)="(?!data:)', page.read_text())
    assert pd.read_csv(table)["reason"].tolist() == ["not_media"]
    for arguments in (["gone"], ["gone.csv"], [str(tmp_path / "one"), "--html", "no/such/page.html"]):
        assert main(["check", *arguments]) == 2


def test_tensors_that_are_no_pictures_still_show():
    batch = mk.Batch(key=["a"], latents=torch.zeros(1, 16, 4, 4), video=torch.zeros(1, 2, 16, 4, 4))
    assert "video: float32[2, 16, 4, 4]" in Parsed(batch).text
    assert "float32[1, 16, 4, 4]" in Parsed(mk.Batch(latents=batch["latents"])).text
