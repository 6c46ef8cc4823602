"""How long a full cache takes to check, and a large table to open."""

import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from memory import peak_megabytes
from PIL import Image
from pyarrow import csv, parquet
from timing import header, race, row

import mediakit as mk

SAMPLES, ROWS = 10_000, 10_000_000


def cache(rounds: int) -> None:
    encoders = {
        "latents": mk.Encoder(lambda: lambda batch: batch["pixels"][:, :, ::8, ::8], version=1),
        "text": mk.Encoder(lambda: lambda batch: torch.zeros(len(batch["caption"]), 8), inputs=["caption"], version=1),
    }
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data")).mkdir()
        for number in range(SAMPLES):
            Image.fromarray(np.random.default_rng(number).integers(0, 255, (64, 64, 3), np.uint8)).save(
                file := io.BytesIO(), "JPEG"
            )
            (data / f"{number}.jpg").write_bytes(file.getvalue())
            (data / f"{number}.txt").write_text(f"picture {number}")

        def check() -> None:
            ds = mk.from_folder(data).map(mk.Bucket(), mk.Decode(), mk.Captions(trigger="ohwx", dropout=0.1))
            assert len(mk.cache(ds, f"{folder}/cache", encoders=encoders, progress=False)) == SAMPLES

        seconds = race({"check": check}, rounds)["check"] / 1000  # the warm-up round fills it
    header("full cache", "seconds to list the folder and check")
    row(f"{SAMPLES:,} images and captions, two encoders", f"{seconds:.2f}")


def first_open(path: str) -> None:
    Path(path).touch()  # or its kept index would be used
    mk.from_table(path)


def table(rounds: int) -> None:
    header(
        f"{ROWS:,} rows",
        "file, MB",
        "seconds to open",
        "peak MB, opening and reading 1,000 rows",
        "the same for 1,000 rows",
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, write in (("csv", csv.write_csv), ("parquet", parquet.write_table)):
            peaks = []
            for count in (1000, ROWS):
                urls = pa.array(
                    f"https://images.example.org/photos/{n * 2654435761 % 2**32:x}.jpg" for n in range(count)
                )
                write(
                    pa.table({"url": urls, "caption": pa.array(f"photo {n}, outdoors" for n in range(count))}),
                    path := f"{folder}/a.{name}",
                )
                peaks.insert(0, peak_megabytes(f"list(mk.from_table({path!r}).take(1000))"))
            seconds = race({name: lambda path=path: first_open(path)}, 1)[name] / 1000
            row(name, f"{Path(path).stat().st_size / 1e6:,.0f}", f"{seconds:.2f}", *peaks)
