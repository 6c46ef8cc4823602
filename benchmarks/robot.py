"""Robot episodes beside LeRobotDataset, whose interpreter LEROBOT_PYTHON names: as they are, prepared, and kept."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import footage
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet
from timing import as_ratio, header, race, row

import mediakit as mk

FPS, SECONDS, JOINTS = 30, 10, 14
LENGTH = FPS * SECONDS  # Of an episode
CAMERAS = dict(zip(("observation.images.top", "observation.images.wrist"), footage.SOURCES, strict=True))
WINDOWS, PLACE = {"action": range(50)}, "chunk-{chunk_index:03d}/file-{file_index:03d}"
EPISODES_IN_A_FILE = 2500  # Of rows, which makes about LeRobot's 100 MB


def _rows(episodes: np.ndarray[Any, Any]) -> pa.Table:
    index = np.arange(episodes[0] * LENGTH, (episodes[-1] + 1) * LENGTH)
    values = np.random.default_rng(episodes[0]).random((2, len(index) * JOINTS), np.float32)
    action, state = (pa.FixedSizeListArray.from_arrays(own, JOINTS) for own in values)
    columns = {"action": action, "observation.state": state, "timestamp": (index % LENGTH / FPS).astype(np.float32)}
    columns |= {
        "frame_index": index % LENGTH,
        "episode_index": index // LENGTH,
        "index": index,
        "task_index": 0 * index,
    }
    return pa.table(columns)


def _write_video(path: Path, source: str, episodes: int) -> None:
    """Copies of one episode, encoded with LeRobot's defaults."""
    episode = footage.video(source, "640x480", SECONDS, f"-r {FPS} -g 2 -crf 30 -preset 12", "av1")
    path.parent.mkdir(parents=True)
    looped = ["-stream_loop", str(episodes - 1), "-i", str(episode), "-c", "copy", "-movflags", "+faststart"]
    subprocess.run(["ffmpeg", "-v", "error", *looped, str(path)], check=True)


def write_set(root: Path, episodes: int, cameras: dict[str, str]) -> Path:
    """A set of version 3.0, with one file of video for each camera."""
    numbers = np.arange(episodes)
    files, zeros = numbers // EPISODES_IN_A_FILE, 0 * numbers
    for folder in ("data/chunk-000", "meta/episodes/chunk-000"):
        (root / folder).mkdir(parents=True)
    for file in np.unique(files):
        table = _rows(numbers[files == file])
        parquet.write_table(
            table, root / f"data/chunk-000/file-{file:03d}.parquet", row_group_size=LENGTH, use_dictionary=False
        )
    features: dict[str, Any] = {name: {"dtype": "int64", "shape": [1], "names": None} for name in table.column_names}
    for name, width in {"action": JOINTS, "observation.state": JOINTS, "timestamp": 1}.items():
        features[name] |= {"dtype": "float32", "shape": [width]}
    lines = {"episode_index": numbers, "length": zeros + LENGTH, "data/chunk_index": zeros, "data/file_index": files}
    lines |= {"dataset_from_index": numbers * LENGTH, "dataset_to_index": (numbers + 1) * LENGTH}
    for name, source in cameras.items():
        _write_video(root / f"videos/{name}/chunk-000/file-000.mp4", source, episodes)
        features[name] = {"dtype": "video", "shape": [480, 640, 3], "names": ["height", "width", "channels"]}
        starts = numbers * float(SECONDS)
        place = {"chunk_index": zeros, "file_index": zeros, "from_timestamp": starts, "to_timestamp": starts + SECONDS}
        lines |= {f"videos/{name}/{column}": values for column, values in place.items()}
    parquet.write_table(pa.table(lines), root / "meta/episodes/chunk-000/file-000.parquet")
    pd.DataFrame({"task_index": [0]}, pd.Index(["Pick it up"], name="task")).to_parquet(root / "meta/tasks.parquet")
    info = {"codebase_version": "v3.0", "fps": FPS, "features": features, "chunks_size": 1000, "total_tasks": 1}
    info |= {"total_episodes": episodes, "total_frames": episodes * LENGTH}
    info |= {"data_path": f"data/{PLACE}.parquet", "video_path": f"videos/{{video_key}}/{PLACE}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def _ours(loader: mk.Loader, count: int) -> None:
    assert sum(len(batch["action"]) for batch in loader) == count


def _theirs(peer: "subprocess.Popen[str]", root: Path, count: int) -> None:
    assert peer.stdin and peer.stdout
    print(count, root, file=peer.stdin, flush=True)
    assert int(peer.stdout.readline()) == count


def _rates(jobs: dict[str, tuple[mk.Dataset, int]], roots: dict[Path, int], rounds: int) -> dict[str, float]:
    """Samples a second, by the job's name, and LeRobot's by its set's path."""
    with ExitStack() as stack:
        runners, counts = dict[str, Any](), dict[str, int]()
        if python := os.environ.get("LEROBOT_PYTHON"):
            command = [python, str(Path(__file__).with_name("lerobot_peer.py"))]
            env = os.environ | {"PYTHONPATH": "", "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": f"{min(roots)}-rows"}
            peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
            stack.enter_context(peer)
            for root, count in roots.items():
                runners[str(root)], counts[str(root)] = partial(_theirs, peer, root, count), count
        for name, (ds, count) in jobs.items():
            chosen = ds.repeat(count // len(ds) + 1).subset(f"random:{count}")
            loader = stack.enter_context(mk.Loader(chosen, batch_size=32, shuffle=True, workers=2))
            runners[name], counts[name] = partial(_ours, loader, count), count
        return {name: 1000 * counts[name] / spent for name, spent in race(runners, rounds).items()}


def _speed(home: Path, episodes: int, long_episodes: int, count: int, rounds: int) -> None:
    short, long = write_set(home / "short", episodes, CAMERAS), write_set(home / "long", long_episodes, CAMERAS)
    video = mk.Encode(size=224, keyframes_only=True)
    report = mk.write_lerobot(mk.from_lerobot(short), home / "prepared", video=video, progress=False)
    size = report.prepared["bytes"] / sum(path.stat().st_size for path in short.rglob("*.mp4"))

    def decoded(root: Path) -> mk.Dataset:
        return mk.from_lerobot(root, windows=WINDOWS).map(mk.Decode(size=224))

    of_long, kept = (
        f"as they are, files of {long_episodes * SECONDS / 60:.3g} min",
        mk.cache(decoded(short), home / "kept", progress=False),
    )
    jobs = {
        f"as they are, files of {episodes * SECONDS / 60:.3g} min": (decoded(short), count),
        of_long: (decoded(long), count),
        f"prepared: {report.prepared['psnr']:.1f} dB, {size:.2f} of the size": (decoded(home / "prepared"), 4 * count),
        "kept pixels": (kept, 12 * count),
    }
    rates = _rates(jobs, {short: count, long: count}, rounds)
    header("two cameras and 50 actions, two workers", "samples a second", "LeRobot, on the source", "speed-up")
    for name in jobs:
        theirs = rates.get(str(long if name == of_long else short))
        row(name, f"{rates[name]:,.0f}", *([f"{theirs:,.0f}", as_ratio(rates[name] / theirs)] if theirs else ["", ""]))


_OPEN = """import itertools, sys, time, psutil, torch, mediakit as mk
from_lerobot = mk.from_lerobot  # the first use imports it
began = time.perf_counter()
ds = from_lerobot(sys.argv[1], windows={"action": range(50)})
opened = time.perf_counter()
with mk.Loader(ds.repeat(20) if len(ds) < 10**4 else ds, batch_size=32, shuffle=True, workers=2) as loader:
    next(batches := iter(loader))
    first = time.perf_counter()
    assert len(list(itertools.islice(batches, 150))) == 150
    memories = [child.memory_info() for child in psutil.Process().children(recursive=True)]
print(f"{opened - began:.2f} s,{first - began:.2f} s,{max(own.rss - own.shared for own in memories) / 1e6:.0f} MB")"""


def _opening(home: Path, sizes: list[int]) -> None:
    header("rows only, in a new process", "to open", "to the first batch", "a worker's own memory")
    for episodes in sizes:
        root = write_set(home / f"rows-{episodes}", episodes, {})
        env = os.environ | {"XDG_CACHE_HOME": str(home / "cache")}
        for start in ("first", "later"):
            printed = subprocess.check_output([sys.executable, "-c", _OPEN, str(root)], env=env, text=True)
            row(f"{episodes * LENGTH:,} frames, {start} start", *printed.strip().split(","))


def robot(rounds: int, tiny: bool = False) -> None:
    footage.DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=footage.DATA) as temporary:
        _speed(Path(temporary), *((1, 2, 64) if tiny else (6, 120, 800)), rounds)
        _opening(Path(temporary), [10] if tiny else [334, 33_334])


if __name__ == "__main__":  # only to see that it runs
    robot(1, tiny=True)
