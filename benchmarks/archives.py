"""Photos with captions from an archive, against the same from a folder: python benchmarks/archives.py"""

import io
import shutil
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from time import process_time

import footage
from PIL import Image
from timing import as_ratio, header, race, row

import mediakit as mk

COUNT = 100


def _epoch(ds: mk.Dataset) -> None:
    with mk.Loader(ds.map(mk.Decode(size=224)), batch_size=32, shuffle=True, workers=0) as loader:
        assert sum(len(batch["key"]) for batch in loader) == COUNT


def _sources(home: Path, photo: bytes) -> dict[str, str]:
    (folder := home / "photos").mkdir()
    for number in range(COUNT):
        (folder / f"{number}.jpg").write_bytes(photo)
        (folder / f"{number}.txt").write_text(f"photo {number}")
    with zipfile.ZipFile(home / "stored.zip", "w") as archive:
        for file in folder.iterdir():
            archive.write(file, file.name)
    packed = {name: shutil.make_archive(str(home / kind), kind, folder) for name, kind in _FORMATS.items()}
    return {"folder": str(folder), "zip, stored": str(home / "stored.zip"), **packed}


_FORMATS = {"zip, deflated": "zip", "tar": "tar", "tar.gz": "gztar"}


def archives(rounds: int) -> None:
    header("JPEG", "source", "photos per second of CPU", "against the folder")
    for width, height in ((500, 375), (1024, 768)):
        for tags in ({}, {"exif": b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0"}):  # a tagged file goes through Pillow
            Image.open(footage.photo(width, height, True)).save(photo := io.BytesIO(), "JPEG", quality=90, **tags)
            name = f"{width}x{height}, {photo.tell() // 1000} kB{', with EXIF' if tags else ''}"
            with tempfile.TemporaryDirectory() as home:
                sources = _sources(Path(home), photo.getvalue())
                runners = {kind: partial(_epoch, mk.from_folder(path)) for kind, path in sources.items()}
                times = race(runners, rounds, process_time)
            for kind, ms in times.items():
                row(name, kind, f"{1000 * COUNT / ms:,.0f}", as_ratio(times["folder"] / ms))


if __name__ == "__main__":
    archives(7)
