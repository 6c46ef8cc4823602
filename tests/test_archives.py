"""An archive gives what its unpacked folder gives."""

import gzip
import io
import os
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import keys, levels, movie, picture, reason, run, saved, write_files, write_tar

import mediakit as mk
from mediakit.cli.kinds import kind_of
from mediakit.core.notes import Notes
from mediakit.io.archives import index as archive_index
from mediakit.io.archives import members, unpacked
from mediakit.io.archives import paths as inside
from mediakit.io.archives.opening import is_archive, roots_of
from mediakit.io.archives.tree import Tree
from mediakit.io.roots import SourceFolders, under_root

STORED = Path(__file__).parent / "stored"
FILES = {
    "cat/10.png": picture(10, format="PNG"),
    "cat/10.txt": "ten",
    "cat/2.jpg": picture(20),
    "cat/2.jpg.txt": "two",
    "cat/._2.jpg": "the Finder's",
    "cat-dog/é.jpg": picture(30),
    "dog/deep/a.mp4": movie([40, 50, 60, 70]),
    "dog/deep/a.txt": "a film",
    "dog/deep/a.en.srt": "1\n00:00:01,000 --> 00:00:03,000\nwoof\n",
    "dog/z.jpg": picture(80),
    "dog/z.caption": "zed",
}
QUIET = {"workers": 0, "progress": False}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/mediakit"


def pack(path, files, method=zipfile.ZIP_DEFLATED):
    if path.suffix != ".zip":
        return str(write_tar(path, files, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}"))
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return str(path)


def parts(home, files):
    """Neighbours go into different archives."""
    pairs = list(files.items())
    return [pack(home / name, dict(pairs[n::2])) for n, name in enumerate(["1.zip", "2.tar"])]


WAYS = {
    "deflated": lambda home, files: pack(home / "a.zip", files),
    "stored": lambda home, files: pack(home / "a.zip", files, zipfile.ZIP_STORED),
    "tar": lambda home, files: pack(home / "a.tar", {f"./{name}": data for name, data in files.items()}),
    "tar.gz": lambda home, files: pack(home / "a.tar.gz", files),
    "wrapped": lambda home, files: pack(home / "a.zip", {f"a/{n}": d for n, d in files.items()} | {"__MACOSX/a/": ""}),
    "inner": lambda home, files: pack(home / "a.zip", {f"x/y/{n}": d for n, d in files.items()}) + "/x/y",
    "several": parts,
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
some_ways = pytest.mark.parametrize("way", [WAYS["deflated"], parts], ids=["one", "several"])


def seen(ds, **options):
    samples, report = run(ds.map(mk.Decode(clips=slice(None))), **options)
    assert not report.failed
    pixels = [sample["video"].frames if "video" in sample else [sample["image"]] for sample in samples]
    return [(s["key"], s["caption"], s.get("label"), levels(own)) for s, own in zip(samples, pixels, strict=True)]


EXPECTED = [
    ("cat/2.jpg", "two", 0, [20]),
    ("cat/10.png", "ten", 0, [10]),
    ("cat-dog/é.jpg", "", 1, [30]),
    ("dog/z.jpg", "", 2, [80]),
    ("dog/deep/a.mp4", "a film", 2, [40, 50, 60, 70]),
]


@pytest.mark.parametrize(
    "way", [*WAYS.values(), lambda home, files: write_files(home / "f", files)], ids=[*WAYS, "folder"]
)
def test_keys_captions_labels_and_pixels(way, tmp_path):
    assert seen(mk.from_folder(way(tmp_path, FILES), labels=True)) == EXPECTED


def test_in_worker_processes(tmp_path):
    pairs = list(FILES.items())
    pack(tmp_path / "p0.zip", dict(pairs[:6])), pack(tmp_path / "p1.tar.gz", dict(pairs[6:]))
    ds = mk.from_folder([tmp_path / "p*.zip", tmp_path / "p{1..1}.tar.gz"], labels=True)
    assert seen(ds, workers=1) == EXPECTED and len(pickle.dumps(ds[4]["video"])) < 1000


@each_way
def test_what_lies_beside_a_file(way, tmp_path):
    ds = mk.from_folder(way(tmp_path, FILES | {"dog/default.txt": "a dog"}))
    assert ds.map(mk.Captions(extension=".caption"))[3]["caption"] == "zed"
    assert [sample["caption"] for sample in ds.map(mk.Captions())][3:] == ["a dog", "a film"]
    ((_, caption, _, frames),) = seen(ds.filter(lambda sample: "video" in sample).flat_map(mk.Subtitles()))
    assert (caption, frames) == ("woof", [50, 60])


def companions(ds, *arguments, **options):
    samples = run(ds.map(mk.Companions("control", *arguments, **options), mk.Decode()))[0]
    return [levels([sample["image"], sample["control"]]) for sample in samples]


@some_ways
def test_companions(way, tmp_path):
    files = {"r/1.jpg": picture(10), "r/1_0.jpg": picture(20), "s/1.jpg": picture(30), "s/1_0.jpg": picture(40)}
    ds = mk.from_folder(way(tmp_path, files))
    assert companions(ds, pattern="{stem}_0") == [[10, 20], [30, 40]]
    assert companions(ds, draw=1) == [[10, 20], [20, 10], [30, 40], [40, 30]]
    controls = {"r/1.jpg": picture(50), "s/1.jpg": picture(60)}
    for folder in (write_files(tmp_path / "c", controls), pack(tmp_path / "c.zip", controls)):
        assert companions(ds, folder) == [[10, 50], [30, 60]]


def rows(roots, *cells):
    """As a table gives them."""
    roots = roots_of(roots)

    def opened(sample):
        kind = "image" if sample["cell"].endswith(".jpg") else "video"
        return Notes.add(sample | {kind: under_root(sample["cell"], roots)}, SourceFolders(roots=roots))

    return mk.from_items([{"caption": "", **cell} for cell in cells]).map(opened)


@pytest.mark.parametrize("is_zip", [False, True])
def test_companions_mirror_a_tables_subfolders(is_zip, tmp_path):
    files = {"data/r/1.jpg": picture(10), "data/s/1.jpg": picture(30)}
    root = pack(tmp_path / "a.zip", files) if is_zip else write_files(tmp_path, files) / "data"
    controls = write_files(tmp_path / "c", {"r/1.jpg": picture(50), "s/1.jpg": picture(60)})
    assert companions(rows([root], {"cell": "r/1.jpg"}, {"cell": "s/1.jpg"}), controls) == [[10, 50], [30, 60]]


def test_a_tables_other_files(tmp_path):
    files = {"a.mp4": movie([10, 20]), "b.mp4": movie([30, 40]), "c.jpg": picture(50)}
    files |= {"frames/2.jpg": picture(60), "frames/10.jpg": picture(70)}
    roots = [pack(tmp_path / "a.zip", files)]
    ds = rows(roots, {"cell": "a.mp4", "side": "b.mp4", "still": "c.jpg", "edges": "c.jpg"})
    decode = mk.Decode(fields=["video", "side", "still"], clips=slice(None))
    sample = ds.map(mk.Companions("control", column="edges"), decode)[0]
    assert levels([*sample["side"].frames, sample["still"], sample["control"][0]]) == [30, 40, 50, 50]
    mk.write_shards(ds, tmp_path / "shards", **QUIET)
    back = mk.from_shards(tmp_path / "shards").map(mk.Decode(fields=["video", "side"], clips=slice(None)))[0]
    assert levels(back["side"].frames) == [30, 40]
    clip = rows(roots, {"cell": "frames", "fps": 4}).map(mk.Decode(clips=slice(None)))[0]["video"]
    assert levels(clip.frames) == [60, 70] and clip.times.tolist() == [0, 0.25]


def test_under_root(tmp_path):
    one = pack(tmp_path / "1.zip", {"data/a.txt": "a", "data/same.txt": "s", "data/odd.txt": "1"})
    two = pack(tmp_path / "2.tar", {"b/b.txt": "b", "same.txt": "s", "odd.txt": "2"})
    roots = roots_of([one, write_files(tmp_path / "f", {"c.txt": "c"}), two])
    for cell in ("a.txt", "data/a.txt", "./data\\a.txt", f"{one}/data/a.txt"):
        found = under_root(cell, roots)
        assert (found.name, found.is_member, found.read()) == (f"{one}/data/a.txt", True, b"a")
    assert under_root("b/b.txt", roots).read() + under_root("same.txt", roots).read() == b"bs"
    assert under_root("c.txt", roots) == str(tmp_path / "f/c.txt")
    bad = {"odd.txt": "ambiguous_file", "none.txt": "not_found", "../1.zip": "outside_root", one: "outside_root"}
    assert {cell: reason(under_root, cell, roots) for cell in bad} == bad


def test_what_a_root_may_be(tmp_path):
    (tmp_path / "folder.zip").mkdir()
    assert not is_archive(str(tmp_path / "folder.zip")) and roots_of([tmp_path / "none"]) == (str(tmp_path / "none"),)
    with pytest.raises(FileNotFoundError):
        roots_of([tmp_path / "none.zip"])
    with pytest.raises(ValueError, match="download it"):
        roots_of(["memory://a.zip"])
    archive = pack(tmp_path / "a.zip", {"a.jpg": picture(0), "metadata.csv": "rows"})
    assert kind_of(archive) == "folder" and Tree.of([archive]).location("metadata.csv").read() == b"rows"
    other = pack(tmp_path / "b.zip", {"a.jpg": picture(90)})
    assert reason(mk.from_folder, [archive, other]) == "ambiguous_file"


def test_classes_follow_the_training_set(tmp_path):
    train, val = {"a/1.jpg": picture(0), "b/1.jpg": picture(0)}, {"b/1.jpg": picture(0)}
    both = {
        f"{split}/{name}": data for split, own in {"train": train, "val": val}.items() for name, data in own.items()
    }
    pack(tmp_path / "train.zip", {f"train/{name}": data for name, data in train.items()})
    for folder in (pack(tmp_path / "val.zip", {"val/b/1.jpg": picture(0)}), pack(tmp_path / "all.tar", both) + "/val"):
        assert mk.from_folder(folder, labels=True)[0]["label"] == 1
    with pytest.raises(ValueError, match=r"x\.zip/data as the folder"):
        mk.from_folder(pack(tmp_path / "x.zip", {f"data/{name}": data for name, data in train.items()}), labels=True)
    assert len(mk.from_folder(tmp_path / "all.tar", skip=tmp_path / "all.tar/train")) == 1


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_a_cut_off_archive_is_refused(name, tmp_path):
    whole = Path(pack(tmp_path / name, {f"{n}.txt": "text" for n in range(4)})).read_bytes()
    for size in (0, 100, 1024, 2048, 2100) if name == "a.tar" else (0, len(whole) // 2, len(whole) - 4):
        (tmp_path / name).write_bytes(whole[:size])
        assert reason(roots_of, [tmp_path / name]) in ("corrupt", "truncated")


def test_bad_members(tmp_path):
    assert reason(roots_of, [pack(tmp_path / "out.tar", {"../a.jpg": "a"})]) == "outside_root"
    assert reason(roots_of, [pack(tmp_path / "long.tar.gz", {"a" * 2**21: "a"})]) == "too_large"
    odd = pack(tmp_path / "bz.zip", {"a.txt": "a"}, zipfile.ZIP_BZIP2)
    assert reason(under_root("a.txt", (odd,)).read) == "unsupported"
    path = Path(pack(tmp_path / "a.zip", {"a.txt": "a cat"}, zipfile.ZIP_STORED))
    before = under_root("a.txt", (str(path),))
    path.write_bytes(path.read_bytes().replace(b"a cat", b"a bat"))
    os.utime(path, (1, 1))
    assert (reason(before.read), reason(under_root("a.txt", (str(path),)).read)) == ("changed", "corrupt")


def test_links_stay_inside(tmp_path):
    home = write_files(tmp_path / "f", {"a.txt": "a"})
    os.link(home / "a.txt", home / "hard.txt"), os.symlink("a.txt", home / "soft.txt")
    os.symlink(home / "a.txt", home / "out.txt")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(home, ".")
    roots = roots_of([tmp_path / "a.tar"])
    assert [under_root(name, roots).read() for name in ("hard.txt", "soft.txt")] == [b"a", b"a"]
    assert reason(under_root("out.txt", roots).read) == "unsupported"


def test_bombs(tmp_path, monkeypatch):
    for module in (members, unpacked):
        monkeypatch.setattr(module, "UNPACKED_BYTES", 2**16)
    files = {"a.jpg": bytes(2**20)}
    assert reason(under_root("a.jpg", (pack(tmp_path / "a.zip", files),)).read) == "too_large"
    assert reason(roots_of, [pack(tmp_path / "a.tar.gz", files)]) == "too_large"


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_seeking_in_a_large_member(method, tmp_path):
    rng = np.random.default_rng(0)
    data = rng.bytes(3 * 2**20) + bytes(2**21) + rng.bytes(12345)
    location = under_root("a", (pack(tmp_path / "a.zip", {"a": data, "b": "next"}, method),))
    with location.open() as file:
        assert not isinstance(file, io.BytesIO)
        for start in (len(data) - 9, 0, 2**20 - 3, *rng.integers(len(data), size=9).tolist()):
            file.seek(start)
            assert file.read(70000) == data[start : start + 70000]
    assert location.read() == data and location.head() == data[:512]


def test_the_cache_of_unpacked_tars_is_bounded(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(unpacked, "CACHE_BYTES", 25000)  # a small tar has 10,240 bytes
    paths = [pack(tmp_path / f"{n}.tar.gz", {"a.txt": str(n)}) for n in range(3)]
    found = [under_root("a.txt", roots_of([path])) for path in paths]
    assert len(list(cache.glob("unpacked/*.tar"))) == 2 and [own.read() for own in found] == [b"0", b"1", b"2"]
    assert reason(roots_of, paths) == reason(roots_of, [pack(tmp_path / "x.tar.gz", {"a": "a" * 30000})]) == "too_large"
    assert not list(cache.glob("unpacked/.*"))


def test_a_long_index_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_index, "LEAST_MEMBERS", 1)
    path = pack(tmp_path / "a.tar", {"a.txt": "a"})
    roots_of([path])
    with monkeypatch.context() as patch:
        patch.setattr(archive_index, "_scan", None)
        assert inside.Archive(path).member("a.txt").read() == b"a"
    pack(tmp_path / "a.tar", {"b.txt": "b" * 20000})
    assert inside.Archive(path).member("a.txt") is None


def test_a_stored_index_and_copy(tmp_path, monkeypatch, cache):
    path = str(shutil.copy(STORED / "archives_v1/set.tar.gz", tmp_path))
    index = (STORED / "archives_v1/index.npz").read_bytes()
    name, copy = unpacked.cached_name(path), gzip.decompress(Path(path).read_bytes())
    write_files(cache, {f"archives/{name}.v1.npz": index, f"unpacked/{name}.v1.tar": copy})
    monkeypatch.setattr(archive_index, "_scan", None), monkeypatch.setattr(unpacked, "_fill", None)
    assert [under_root(cell, (path,)).read() for cell in ("a.txt", "b/c.txt")] == [b"one", b"two"]


PHOTOS = {f"{n}.jpg": picture(10 * n) for n in range(8)}


def test_split_and_exclude_read_no_member(tmp_path, monkeypatch):
    ds, loose = mk.from_folder(pack(tmp_path / "a.zip", PHOTOS)), mk.from_folder(write_files(tmp_path / "f", PHOTOS))
    with monkeypatch.context() as patch:
        patch.setattr(members.Member, "whole_file", None)
        halves = ds.split(0.5)
        rest = ds.exclude(halves[0])
    assert list(map(seen, halves)) == list(map(seen, loose.split(0.5))) and seen(rest) == seen(halves[1])


def test_resume(tmp_path):
    def loader():
        ds = mk.from_folder(tmp_path / "a.zip").map(mk.Decode())
        return mk.Loader(ds, batch_size=2, shuffle=True, workers=0)

    pack(tmp_path / "a.zip", PHOTOS)
    batches = iter(first := loader())
    next(batches)
    (resumed := loader()).load_state_dict(state := saved(first))
    assert keys(resumed) == keys(batches)
    pack(tmp_path / "a.zip", PHOTOS | {"3.jpg": picture(0, (64, 64))})
    with pytest.raises(ValueError, match="other data"):
        loader().load_state_dict(state)


def test_stored_results_follow_an_edit_of_one_member(tmp_path):
    encoded = []

    def level(batch):
        encoded.append(len(batch["pixels"]))
        return batch["pixels"].float().mean((2, 3))

    for number, files in enumerate([PHOTOS, PHOTOS | {"3.jpg": picture(200, (32, 16))}]):
        ds, expected = mk.from_folder(pack(tmp_path / "a.zip", files)), [0, 10, 20, (30, 200)[number], 40, 50, 60, 70]
        table = mk.measure(ds, tmp_path / "measures", **QUIET)
        assert [sample["height"] for sample in ds.join(table)][2:5] == [16, (16, 32)[number], 16]
        mk.write_shards(ds, tmp_path / "shards", update=True, **QUIET)
        mk.write_folder(ds, tmp_path / "folder", **QUIET)
        for back in (mk.from_shards(tmp_path / "shards"), mk.from_folder(tmp_path / "folder")):
            assert sorted(own[0] for *_, own in seen(back)) == sorted(expected)
        options = {"encoders": {"level": mk.Encoder(lambda: level, version=1)}, "normalize": None}
        cached = mk.cache(ds.map(mk.Decode(size=8)), tmp_path / "kept", **options, **QUIET)
        assert levels(torch.as_tensor(sample["level"]) for sample in cached) == expected
        assert sum(encoded) == 8 + number
    assert str(tmp_path) not in "".join(path.read_text("latin-1") for path in (tmp_path / "shards").glob("*.tar"))


def test_whose_caption_a_jpg_txt_is(tmp_path):
    files = dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "c.png", "d.jpg", "d.jpg.png"], picture(0))
    files |= {name: name for name in ("a.JPG.txt", "b.txt", "b.jpg.txt", "c.txt", "c.png.txt", "d.jpg.txt")}
    ds = mk.from_folder(write_files(tmp_path / "f", files))
    for own in (ds, ds.map(mk.Captions(encoding="cp1251"))):
        assert [sample["caption"] for sample in own] == ["a.JPG.txt", "b.txt", "c.txt", "c.png.txt", "", "d.jpg.txt"]


def test_skip_and_generated_controls_in_a_wrapped_archive(tmp_path):
    path = pack(tmp_path / "a.zip", {"a/r/1.jpg": picture(10), "a/s/1.jpg": picture(30), "a/masks/1.jpg": picture(0)})
    ds = mk.from_folder(path, skip=f"{path}/masks")
    mk.controls.generate(ds, tmp_path / "made", lambda image: image.point(lambda level: 2 * level), version=1, **QUIET)
    assert companions(ds, tmp_path / "made") == [[10, 20], [30, 60]]
    assert companions(ds, shutil.make_archive(str(tmp_path / "packed"), "zip", tmp_path / "made")) == [
        [10, 20],
        [30, 60],
    ]
