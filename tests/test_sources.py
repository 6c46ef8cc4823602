import shutil

import pytest
from helpers import barcodes, keys

import mediakit as mk


def fill(folder, files, layout):
    for name, content in layout.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else (files / content).read_bytes())
    return folder


def test_what_a_folder_holds(files, tmp_path):
    media = {"a2.JPG": "grey.jpg", "a10.Mp4": "one_frame.mp4", "deep/er/a2.png": "alpha.png", "v1.2.webm": "vp9.webm"}
    hidden = dict.fromkeys(["._a2.JPG", ".hidden.mp4", ".cache/b.jpg", "__MACOSX/._c.jpg", "notes.pdf"], b"junk")
    captions = {"a2.txt": b"two\n", "A10.TXT": b"ten", "v1.2.txt": b"dotted", "v1.txt": b"not this"}
    ds = mk.from_folder(fill(tmp_path / ".parent" / "set", files, media | hidden | captions))
    found = [(s["key"], "video" in s, s["caption"]) for s in ds]
    assert found == [
        ("a2.JPG", False, "two"),
        ("a10.Mp4", True, "ten"),
        ("v1.2.webm", True, "dotted"),
        ("deep/er/a2.png", False, ""),
    ]


def test_content_decides_between_image_and_video(files, tmp_path):
    layout = {
        "a.jpg": "vp9.webm",
        "b.mp4": "grey.jpg",
        "c.webp": "animated.webp",
        "d.webp": "exif_8.webp",
        "e.png": "animated.gif",
        "f.jpg": "h264.ts",
    }
    ds = mk.from_folder(fill(tmp_path, files, layout)).map(mk.Decode(clips=[3]))
    found = [barcodes(s["video"].frames if "video" in s else s["image"][None])[0] for s in ds]
    assert found == [3, 77, 3, 77, 3, 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_captions_as_people_save_them(files, tmp_path, encoding, newline):
    text = "a café, “1,000”\nNA"
    fill(tmp_path, files, {"a.jpg": "grey.jpg", "a.txt": f"{text}\n\n".replace("\n", newline).encode(encoding)})
    assert mk.from_folder(tmp_path)[0]["caption"] == text


@pytest.mark.filterwarnings("ignore:skipped")
def test_links_and_bad_captions_are_accounted_for(files, tmp_path):
    root = fill(tmp_path / "set", files, {"a.jpg": "grey.jpg", "b.jpg": "grey.jpg", "b.txt": b"\x81\x00\x00\x8d"})
    (root / "linked").symlink_to(fill(tmp_path / "elsewhere", files, {"c.jpg": "grey.jpg"}))
    (root / "loop").symlink_to(root)
    (root / "dangling.mp4").symlink_to(tmp_path / "gone")
    (root / "self.mp4").symlink_to(root / "self.mp4")
    loader = mk.Loader(mk.from_folder(root).map(mk.Decode()), workers=0)
    assert keys(loader) == ["a.jpg", "linked/c.jpg"]
    failures = loader.report().failures
    assert dict(zip(failures.key, failures.reason, strict=True)) == {
        "b.jpg": "corrupt",
        "dangling.mp4": "not_found",
        "self.mp4": "io",
    }


def test_a_moved_folder_resumes(files, tmp_path):
    fill(tmp_path / "old", files, {"a.jpg": "grey.jpg", "b.jpg": "grey.jpg"})
    first = mk.Loader(mk.from_folder(tmp_path / "old"), workers=0)
    next(iter(first))
    second = mk.Loader(mk.from_folder(shutil.move(tmp_path / "old", tmp_path / "new")), workers=0)
    second.load_state_dict(first.state_dict())
    assert keys(second) == ["b.jpg"]


def test_a_folder_with_nothing_is_an_error(files, tmp_path):
    with pytest.raises(FileNotFoundError, match="no images or videos"):
        mk.from_folder(tmp_path)
    with pytest.raises(NotADirectoryError):
        mk.from_folder(files / "grey.jpg")


def test_items_of_every_kind_reach_a_worker(files):
    path = files / "h264.mkv"
    with path.open("rb") as file:
        ds = mk.from_items([path, *({"video": v} for v in (path, path.read_bytes(), file, mk.Video(path)))])
    (batch,) = mk.Loader(ds.map(mk.Decode(clips=[9])), batch_size=5, workers=1)
    assert barcodes(batch["video"][:, 0]) == [9] * 5
    assert batch["key"] == [str(path), "1", "2", "3", "4"]


def test_datasets_and_items_never_change():
    def grow(sample):
        sample["tags"].append("more")
        return sample

    items = [{"tags": []}]
    ds = mk.from_items(items)
    grown = ds.map(grow)
    assert grown[0]["tags"] == grown[-1]["tags"] == ["more"]
    assert ds[0]["tags"] == [] and items == [{"tags": []}]
    with pytest.raises(IndexError):
        ds[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: mk.from_items("a.mp4"),
        lambda: mk.from_items([3]),
        lambda: mk.from_items([]).map(mk.Decode),
        lambda: mk.Decode(clips=8),
        lambda: mk.Loader([{}]),
    ],
)
def test_common_slips_are_type_errors(make):
    with pytest.raises(TypeError):
        make()
