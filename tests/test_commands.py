"""The commands pass over nothing in silence, and speak of their own flags."""

import json
import os
import re
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest
from helpers import movie, picture, write_files, write_tar
from make_corpus import ffmpeg

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.cli.kinds import KINDS


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main([*map(str, words), "--workers", "0"])
        return status, "".join(capsys.readouterr())

    return run


def test_pictures_beside_a_tar_are_not_passed_as_clear(tmp_path, run):
    write_files(tmp_path, {"a.jpg": b"broken", "b.jpg": picture(0), "c.zip": b"", "b.txt": "a cat"})
    write_tar(tmp_path / "0.tar", {"x.jpg": picture(0)})
    status, said = run("check", tmp_path)
    assert status == 2 and "choose with --kind folder" in said
    status, said = run("check", tmp_path, "--kind", "shards")
    assert status == 0 and "2 .jpg, 1 .zip" in said
    said = run("check", tmp_path, "--kind", "folder")[1]
    assert "1 failed" in said and "1 .tar" in said and "1 .txt" not in said


def test_a_stray_tar_is_named_in_the_page_and_stops_the_commands_that_write(tmp_path, run):
    folder = write_files(tmp_path / "in", {"a.jpg": picture(0), "b.jpg": picture(9)})
    write_tar(folder / "old.tar", {"x.jpg": picture(0)})
    run("check", folder, "--kind", "shards", "--html", tmp_path / "a.html")
    assert "passes over these files: 2 .jpg" in (tmp_path / "a.html").read_text()
    for command in ("prepare", "measure"):
        status, said = run(command, folder, tmp_path / command)
        assert status == 2 and "choose with --kind" in said and not (tmp_path / command).exists()
        status, said = run(command, folder, tmp_path / command, "--kind", "folder")
        assert status == 0 and "2 delivered" in said and "1 .tar" in said


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("check a.csv --span a b c", "--span takes one or two columns"),
        ("check a.csv --encoding klingon", "--encoding is a name"),
        ("check a.csv --delimiter ab", "--delimiter is one character"),
        ("check in --root x", "--root is not for this kind"),
        ("check in --span a", "--span is not for this kind"),
        ("check in --reg in", "--reg is not for this kind"),
        ("check in --role a image --kind kohya", "--role is not for this kind"),
        ("prepare in out --url a --kind folder", "--url is not for this kind"),
        ("measure in out --no-timestamps", "--no-timestamps is not for this kind"),
        ("measure in out --measures blur", "not 'blur'"),
        ("measure nothere out", "nothere: No such file"),
        ("demo nothere", "nothere"),
        ("prepare in out --fit pad", "--fit is for resizing"),
        ("check nothere", "mediakit: nothere: No such file"),
        ("prepare in out --size 0", "--size must be"),
        ("prepare in out --per-host 0", "--per-host must be"),
        ("prepare in out --video-quality 300", "--video-quality is from"),
    ],
)
def test_a_wrong_flag_is_named(tmp_path, monkeypatch, run, words, expected):
    monkeypatch.chdir(write_files(tmp_path, {"a.csv": "path\nin/a.jpg", "in/a.jpg": picture(0)}))
    status, said = run(*words.split())
    assert status == 2 and expected in said


def test_check_takes_every_source_that_has_a_path():
    in_memory = {"from_items", "from_sequence", "from_stream"}
    sources = {name for name in dir(mk) if name.startswith("from_")} - in_memory
    assert sources == {f"from_{kind}" for kind in KINDS if kind != "file"}


KOHYA = {
    "train/3_ohwx dog/a.jpg": picture(0),
    "train/3_ohwx dog/a.caption": "ohwx dog, sitting",
    "train/3_ohwx dog/b.jpg": picture(9),
    "reg/1_dog/c.jpg": picture(5),
}


def test_kohya_folders_are_checked_with_their_repeats_and_captions(tmp_path, run):
    write_files(tmp_path, KOHYA)
    status, said = run("check", tmp_path / "train")
    assert status == 0 and "2 read" in said and "--kind kohya" in said
    saved = tmp_path / "a.csv"
    assert run("check", tmp_path / "train", "--kind", "kohya", "--reg", tmp_path / "reg", "--save", saved)[0] == 0
    assert pd.read_csv(saved).caption.value_counts().to_dict() == {"ohwx dog, sitting": 3, "ohwx dog": 3, "dog": 6}


def test_a_trainers_file_is_checked_and_its_refusals_name_flags(tmp_path, run):
    subset = f"[[datasets]]\nfancy = 1\n[[datasets.subsets]]\nimage_dir = '{tmp_path}/set'\nnum_repeats = 2\n"
    write_files(tmp_path, {"a.toml": subset, "set/a.jpg": picture(0), "set/a.txt": "a dog"})
    command = ["check", tmp_path / "a.toml", "--defaults", "resolution", "64", "--save", tmp_path / "a.csv"]
    status, said = run(*command)
    assert status == 2 and "pass --defaults 'caption_extension' .txt" in said
    command += ["--defaults", "caption_extension", ".txt"]
    status, said = run(*command)
    assert status == 2 and "pass --ignore 'fancy'" in said
    assert run(*command, "--ignore", "fancy")[0] == 0
    assert pd.read_csv(tmp_path / "a.csv").caption.tolist() == ["a dog", "a dog"]


def test_a_tables_report_shows_each_rows_file_and_marks_a_cut_off_video(tmp_path, run):
    ffmpeg("-f lavfi -i testsrc2=s=96x64:r=25:d=4 -c:v libx264 -g 25", whole := tmp_path / "whole.mkv")
    table = "path,start_sec,end_sec\nwhole.mkv,0,0.5\nshort.mkv,0,0.5\nbad.mkv,0,0.5"
    write_files(
        tmp_path, {"a.csv": table, "short.mkv": whole.read_bytes()[: whole.stat().st_size // 2], "bad.mkv": b"no"}
    )
    outputs = "--html", tmp_path / "a.html", "--save", tmp_path / "report.csv"
    status, said = run("check", tmp_path / "a.csv", "--span", "start_sec", "end_sec", *outputs)
    assert status == 1 and "keys of the cut-off samples: 1\n" in said and "downloads" not in said
    saved = pd.read_csv(tmp_path / "report.csv").sort_values("key")
    assert [Path(file).name for file in saved.source] == ["whole.mkv", "short.mkv", "bad.mkv"]
    page = (tmp_path / "a.html").read_text()
    tiles = page[page.index("<img", page.index("Dataset")) : page.index("reasons: 1")]
    assert re.findall(r"cut off|\w+\.mkv", tiles)[:4] == ["whole.mkv", "whole.mkv", "cut off", "short.mkv"]


def test_a_links_secret_stays_out_of_the_report(tmp_path, run):
    with members_only(write_files(tmp_path, {"a.jpg": picture(0)})) as url:
        write_files(tmp_path, {"a.csv": f"url\n{url}/a.jpg?token=hush"})
        outputs = "--html", tmp_path / "a.html", "--save", tmp_path / "report.csv"
        assert run("check", tmp_path / "a.csv", "--allow-private", *outputs)[0] == 0
    for text in ((tmp_path / name).read_text() for name in ("a.html", "report.csv")):
        assert f"{url}/a.jpg" in text and "hush" not in text


def test_the_page_names_flags_too(tmp_path, run):
    write_files(tmp_path, {"a.csv": "url\nhttp://127.0.0.1:9/a.jpg"})
    run("check", tmp_path / "a.csv", "--html", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert "--allow-private" in page and "allow_private" not in page


def test_a_report_in_the_folder_changes_no_later_check(tmp_path, run):
    write_files(tmp_path, {"a.jpg": picture(0), "b.jpg": picture(9)})
    for name in ("report.parquet", "report.csv", "report.parquet"):
        status, said = run("check", tmp_path, "--save", tmp_path / name, "--html", tmp_path / "report.html")
        assert status == 0 and "2 read = 2 delivered" in said and "warning" not in said


def test_a_name_that_is_not_utf8_loses_no_report(tmp_path, run):
    good, bad = os.fsdecode(b"caf\xe9.jpg"), os.fsdecode(b"b\xe9.jpg")
    ds = mk.from_folder(folder := write_files(tmp_path / "in", {good: picture(0), bad: b"broken"}))
    for name in ("a.csv", "a.parquet"):
        status, said = run("check", folder, "--save", tmp_path / name, "--html", tmp_path / "a.html")
        assert status == 1 and "1 delivered + 0 filtered + 1 failed" in said
        assert [sample["key"] for sample in ds.exclude(tmp_path / name)] == [good]
    report = mk.check(ds, workers=0)
    assert report.samples.key.tolist() == [good] == [sample["key"] for sample in ds.exclude(report)]
    assert b"b\\udce9.jpg" in str(report).encode()
    assert run("measure", folder, tmp_path / "facts")[0] == run("prepare", folder, tmp_path / "shards")[0] == 0


def test_messages_name_flags(tmp_path, run):
    write_files(tmp_path, {"a.csv": "url,start,end\nhttp://127.0.0.1:9/a.mp4,0,1", "in/a.jpg": picture(0)})
    write_files(tmp_path, {"b.csv": "path,start,end\nb.mp4,0,1", "b.mp4": movie([0] * 4)})
    said = run("check", tmp_path / "a.csv")[1] + run("check", tmp_path / "b.csv")[1]
    assert (
        "see --allow-private" in said
        and "--role 'start' start --role 'end' end" in said
        and "=" not in said.replace(" = ", "")
    )
    assert run("prepare", tmp_path / "in", tmp_path / "out", "--size", 8)[0] == 0
    assert "--size was 8 and is 4" in run("prepare", tmp_path / "in", tmp_path / "out", "--size", 4)[1]


@pytest.mark.parametrize("command", ["prepare", "demo", "check", "measure", "cache"])
def test_every_flag_has_help(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    entries = re.findall(r"^  \S.*(?:\n {6,}.*)*", capsys.readouterr().out, re.MULTILINE)
    assert len(entries) > 2 and [entry for entry in entries if not re.search(r"\S\s{2,}[^\s(]", entry)] == []


def test_a_dry_run_of_prune_deletes_nothing(tmp_path, capsys):
    encoders = {"latents": mk.Encoder(lambda: lambda batch: batch["pixels"], version=1)}
    ds = mk.from_folder(write_files(tmp_path / "in", {"a.jpg": picture(0), "b.jpg": picture(99)})).map(mk.Decode())
    mk.cache(ds, tmp_path / "cache", encoders=encoders, workers=0, progress=False)
    (tmp_path / "in/b.jpg").unlink()
    for flags, words, left in [(["--dry-run"], "would delete: 1 entries", 2), ([], "deleted: 1 entries", 1)]:
        assert main(["cache", "prune", str(tmp_path / "cache"), *flags]) == 0 and words in capsys.readouterr().out
        assert len(list(tmp_path.rglob("*.safetensors"))) == left


def test_the_page_speaks_of_files(tmp_path, run):
    source = "-f lavfi -i testsrc2=s=96x64:r=25:d=4 -c:v libx264 -g 25"
    ffmpeg(source, whole := tmp_path / "whole.mp4")
    ffmpeg(source, short := tmp_path / "short.mkv")
    damaged = bytearray(whole.read_bytes())
    at = len(damaged) // 3
    damaged[at : 2 * at] = b"\xff" * at  # the first frame still decodes
    files = {"a.jpg": picture(0), "a.txt": "<b>long " * 40, "b.jpg": picture(9), "whole.mp4": whole.read_bytes()}
    folder = write_files(tmp_path / "<in>", files | {"short.mkv": short.read_bytes()[: short.stat().st_size // 2]})
    status, said = run("check", folder)
    assert status == 1 and re.search(
        r"(?s)Checked: 4 read.*1 failed \(truncated\), such as short.mkv.*cut off after", said
    )
    run("check", write_files(folder, {"bad.mp4": bytes(damaged)}), "--html", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert "failed in decode: corrupt" in page and "Get a new copy" in page and "<b>long" not in page
    assert page.rindex("short.mkv") < page.rindex("good: 3")
    assert "&lt;in&gt;</title>" in page and "viewport" in page and page.count("<details>") == 1


def test_the_guide_uses_flags_that_exist(capsys):
    cells = json.loads((Path(__file__).parents[1] / "nbs/guides/commands.ipynb").read_text())["cells"]
    lines = [line.split() for cell in cells for line in cell["source"] if line.startswith("mediakit ")]
    assert len(lines) > 5
    for _, command, *words in lines:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert {word for word in words if word.startswith("--")} <= set(
            re.findall(r"--[\w-]+", capsys.readouterr().out)
        )


@contextmanager
def members_only(folder):
    """Lists its folders, and gives b.jpg only for a token."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith("b.jpg") and self.headers["X-Token"] != "yes":
                self.send_error(403)
            else:
                super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_refused_links_are_tried_again_with_a_header(tmp_path, run):
    with members_only(write_files(tmp_path, {"a.jpg": picture(0), "b.jpg": picture(9)})) as url:
        write_files(tmp_path, {"a.csv": f"url\n{url}/a.jpg\n{url}/b.jpg\n{url}/gone.jpg"})
        command = "prepare", tmp_path / "a.csv", tmp_path / "out", "--allow-private"
        assert "1 of the failures might pass" in run(*command)[1]
        assert "2 delivered + 0 filtered + 1 failed" in run(*command, "--retry-failed", "--header", "X-Token: yes")[1]
    assert [sample["image"] for sample in mk.from_shards(tmp_path / "out")] == [picture(0), picture(9)]


@pytest.mark.parametrize("name", ["shards", "shards/"])
def test_the_url_of_a_folder_is_not_called_a_damaged_shard(tmp_path, name):
    write_tar(tmp_path / "shards/0.tar", {"x.jpg": picture(0)})
    with members_only(tmp_path) as url, pytest.raises(ValueError, match=r"is a web page.*name its shards"):
        list(mk.from_shards(f"{url}/{name}"))


def test_every_flag_that_a_remedy_names_exists(tmp_path, run, capsys):
    write_files(tmp_path, {"a.csv": "path,caption\n,a cat\na.jpg,a dog", "a.jpg": picture(0)})
    run("check", tmp_path / "a.csv", "--html", tmp_path / "a.html")
    with pytest.raises(SystemExit):
        main(["check", "--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    named = set(re.findall(r"(?<=with )--[a-z-]+", (tmp_path / "a.html").read_text()))
    assert "--role" in named and named <= flags


def test_check_says_when_it_has_found_nothing(tmp_path, run):
    write_files(tmp_path, {"a.csv": "path,caption\n", "photos/a.jpg": picture(0)})
    status, said = run("check", tmp_path / "a.csv")
    assert status == 1 and "holds no sample" in said and "Bottleneck" not in said
    status, said = run("check", tmp_path / "photos", "--kind", "shards")
    assert status == 2 and "it holds no .tar" in said


def test_a_zip_of_other_media_is_not_left_out_unasked(tmp_path, run):
    folder = write_files(tmp_path / "in", {"more/a.jpg": picture(0)})
    with zipfile.ZipFile(folder / "more/b.zip", "w") as archive:
        archive.writestr("photos/b.jpg", picture(9))
    for command in ("measure", "prepare"):
        status, said = run(command, folder, tmp_path / command)
        assert status == 2 and "such as b.jpg; unpack it" in said and not (tmp_path / command).exists()
    status, said = run("check", folder, "--kind", "folder")
    assert status == 0 and "1 delivered" in said
    write_files(folder, {"photos/b.jpg": picture(9)})
    status, said = run("check", folder)
    assert status == 0 and "2 delivered" in said
