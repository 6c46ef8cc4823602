"""What a start and a resume cost, on a set and on one ten times as large. Each is run in a new process."""

import io
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
from PIL import Image
from pyarrow import parquet
from timing import header, row

CHAT = json.dumps({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}) + "\n"
PROGRAM = """
import time, mediakit as mk
mk.Loader, mk.from_chats, mk.from_table, mk.mix
{before}
began = time.perf_counter()
{timed}
print(time.perf_counter() - began, int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1024)
"""
FIRST = "loader = mk.Loader(ds, batch_size=8, shuffle=True, collate=list, workers=0{}); next(iter(loader))"


def measured(folder: Path, timed: str, before: str = "") -> str:
    program, env = PROGRAM.format(before=before, timed=timed), os.environ | {"XDG_CACHE_HOME": f"{folder}/cache"}
    seconds, peak = map(float, subprocess.check_output([sys.executable, "-c", program], cwd=folder, env=env).split())
    return f"{seconds:.2f} s, {peak:,.0f} MB"


def write_rows(path: Path, count: int) -> None:
    with path.open("w") as file:
        file.write("url,caption\n")
        file.writelines(f"https://images.example.org/photos/{n:x}.jpg,photo {n} outdoors\n" for n in range(count))


def write_parquet(path: Path, count: int) -> None:
    """Chats of about 400 characters, in row groups of 10,000."""
    rng, words = random.Random(0), [f"word{n}" for n in range(5000)]

    def turn(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(words, k=length))}

    group = pa.table({"messages": [[turn("user", 10), turn("assistant", 35)] for _ in range(10_000)]})
    with parquet.ParquetWriter(path, group.schema) as writer:
        for _ in range(count // len(group)):
            writer.write_table(group)


def write_shards(folder: Path, count: int) -> None:
    """Of 300 pictures each. Only the very first is wide."""
    square, wide = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (16, 16)).save(square, "JPEG")
    Image.new("RGB", (32, 8)).save(wide, "JPEG")
    for shard in range(count):
        with tarfile.open(folder / f"{shard:03}.tar", "w") as tar:
            for number in range(300):
                data, info = (square if shard or number else wide).getvalue(), tarfile.TarInfo(f"{number}.jpg")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def resume(folder: Path, shards: int) -> str:
    write_shards(folder, shards)
    before = f"""
from itertools import islice
ds = mk.from_shards('.', stream=True).map(mk.Bucket(resolution=16, multiple=8), mk.Decode())
first, second = (mk.Loader(ds, batch_size=4, workers=0) for _ in range(2))
for batch in islice(first, {shards * 300 * 9 // 40}):
    state = first.state_dict()
"""
    return measured(folder, "second.load_state_dict(state); next(iter(second))", before)


def costs(folder: Path, factor: int) -> dict[str, str]:
    write_rows(folder / "a.csv", 1_000_000 * factor)
    write_rows(folder / "large.csv", 100_000 * factor)
    write_rows(folder / "small.csv", 1_000 * factor)
    with (folder / "a.jsonl").open("w") as file:
        file.writelines(CHAT * 1_000_000 for _ in range(factor))
    write_parquet(folder / "a.parquet", 1_000_000 * factor)
    table, chats = (
        f"ds = mk.{source}\n{FIRST.format('')}" for source in ("from_table('a.csv')", "from_chats('a.jsonl')")
    )
    mixed = "ds = mk.mix([mk.from_table('large.csv'), mk.from_table('small.csv')], weights=[0.05, 0.95])\n"
    return {
        "a CSV file of 1M rows, to the first shuffled batch": measured(folder, table),
        "the same, at a later start": measured(folder, table),
        "1M chats, to the first shuffled batch": measured(folder, chats),
        "the same, at a later start ": measured(folder, chats),
        "their first `state_dict()`": measured(folder, "loader.state_dict()", chats),
        "1M chats in Parquet, to the first shuffled batch": measured(folder, chats.replace("a.jsonl", "a.parquet")),
        "100k and 1k rows mixed at 0.05 and 0.95, to the first batch": measured(
            folder, mixed + FIRST.format(", steps=100")
        ),
        "a resume at 90% of 10 streamed shards, with a rare bucket": resume(folder, 10 * factor),
    }


def scale(rounds: int) -> None:
    columns = []
    for factor in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            columns.append(costs(Path(folder), factor))
    header("wall time and peak memory", "as named", "ten times as much")
    for name in columns[0]:
        row(name, *(column[name] for column in columns))
