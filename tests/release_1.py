"""Loaders and a cache whose results were recorded with the first release, commit 8aae796, in `stored/release_1`.

To record them: run this file with that commit's package first on PYTHONPATH.
"""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from helpers import movie, picture, write_files, write_tar

import mediakit as mk

HOME = Path(__file__).with_name("stored") / "release_1"
DATA = HOME / "data"
SIZES = [(16, 16), (16, 32), (48, 16), (40, 40)]


def spoil(sample, rng):
    if rng.random() < 0.15:
        raise mk.MediaError("spoilt") if rng.random() < 0.5 else mk.Filtered("unwanted")
    return sample | {"draw": int(rng.integers(1000)), "input_ids": rng.integers(1, 9, rng.integers(1, 12))}


class Own(mk.Decode):
    """A user's subclass draws under its own name, and is no part of a version 1 state."""


def items():
    files = sorted(path for path in (DATA / "folder").iterdir() if path.suffix != ".txt")
    return mk.from_items(
        {"video" if path.suffix == ".mp4" else "image": path.read_bytes(), "caption": f"{path.stem}, b, c"}
        for path in files
    )


def loaders():
    """Each case's dataset and options."""
    folder, table = mk.from_folder(DATA / "folder"), mk.from_table(DATA / "table.csv")
    shards, stream = (mk.from_shards(DATA / "shards", stream=stream) for stream in (False, True))
    decode = mk.Decode(clips=mk.clips.window(2), size=8, images_as_video=True)
    bucket = mk.Bucket(resolution=32, multiple=16, crop="random", flip_x=0.5)
    captions = mk.Captions(dropout=0.3, shuffle_tags=True)
    whole = mk.Decode(clips=slice(None), images_as_video=True)
    coin = folder.filter(lambda sample, rng: rng.random() < 0.8)
    chats = mk.from_chats(DATA / "chats.jsonl").map(mk.Chat(mk.byte_tokenizer()))
    three = {"batch_size": 3}
    return {
        "folder": (coin.map(decode, captions, mk.Augment(["RandomHorizontalFlip"])), three),
        "subclass": (folder.map(Own(clips=mk.clips.window(2), size=8, images_as_video=True)), three),
        "buckets": (folder.map(spoil, bucket, whole, captions), three | {"group_window": 7}),
        "small window": (items().repeat(3).map(bucket, whole), three | {"buffer_bytes": 9000}),
        "mixed window": (mk.mix([items().map(bucket, whole)] * 2), three | {"buffer_bytes": 5000}),
        "frames": (items().map(whole, spoil), {"batch_frames": 7}),
        "table": (table.map(spoil, spoil), three | {"drop_last": True, "rank": 1, "world_size": 2}),
        "shards": (shards.map(decode, spoil), three | {"steps": 9}),
        "stream": (stream.map(decode, spoil), three | {"shuffle_buffer": 5}),
        "streamed ranks": (stream.repeat(2).map(bucket, whole), three | {"rank": 0, "world_size": 2}),
        "mix": (mk.mix({"a": folder.map(spoil), "b": table.map(spoil)}, weights=[1, 2]).map(decode, spoil), three),
        "streamed mix": (mk.mix([stream.map(spoil), items().map(spoil)], weights=[2, 1]).map(decode), three),
        "chats": (chats, {"batch_tokens": 200}),
        "packed": (chats, {"batch_tokens": 200, "collate": mk.Collate(pack=True)}),
    }


def loader(case, seed, **more):
    ds, options = case
    return mk.Loader(
        ds, **{"shuffle": True, "seed": seed, "workers": 0, "collate": mk.Collate(pad_id=0)} | options | more
    )


def summary(batch):
    """What no library's version can change: every choice and draw, and the shape of the pixels."""
    chosen = ("key", "caption", "draw", "frame_indices", "crop_top", "crop_left", "flip_x", "caption_dropped")
    row = {
        name: batch[name].tolist() if torch.is_tensor(batch[name]) else batch[name] for name in chosen if name in batch
    }
    shaped = [name for name in ("video", "input_ids", "latents") if torch.is_tensor(batch.get(name))]
    return row | {name: list(batch[name].shape) for name in shaped}


def cached(folder, encode):
    images = mk.from_items(
        {"image": path.read_bytes(), "caption": path.stem} for path in sorted(DATA.glob("folder/*.png"))[:4]
    )
    steps = mk.Bucket(resolution=32, multiple=16, flip_x=0.5), mk.Decode(), mk.Captions(dropout=0.5, trigger="sks")
    encoders = {
        "latents": mk.Encoder(lambda: encode, version=1),
        "text": mk.Encoder(lambda: encode, inputs=["caption"], version=1),
    }
    ds = mk.mix([images.map(*steps), images.take(1).map(*steps)])
    return mk.cache(ds, folder, encoders=encoders, variants=2, workers=0, progress=False)


def encode(batch):
    if "caption" in batch:
        return torch.tensor([[len(text)] for text in batch["caption"]])
    return batch["pixels"][:, :1, ::16, ::16]


def served(ds):
    with mk.Loader(ds, batch_size=2, shuffle=True, workers=0) as batches:
        return [summary(batch) | {"text": batch["text"].tolist()} for _ in range(3) for batch in batches]


def written():
    return mk.from_shards(DATA / "shards").map(mk.Quality(min_side=1, drop_blank=False))


def make_data():
    media = {f"{n:02}.png": picture(10 * n, SIZES[n % 4], "PNG") for n in range(12)}
    media |= {f"{n:02}.mp4": movie(range(0, 10 * (n % 3 + 3), 10)) for n in range(12, 16)}
    write_files(DATA / "folder", media | {"00.txt": "red, round, small", "12.txt": "grey, moving"})
    rows = "".join(f"folder/{name},picture {name}\n" for name in media)
    turns = [
        [{"role": "user", "content": "?" * n}, {"role": "assistant", "content": "!" * (n * 7 % 30)}]
        for n in range(1, 17)
    ]
    chats = "".join(json.dumps({"messages": messages}) + "\n" for messages in turns)
    write_files(DATA, {"table.csv": "path,caption\n" + rows, "chats.jsonl": chats})
    for number in range(3):
        write_tar(DATA / f"shards/{number}.tar", list(media.items())[number::3])


def record():
    make_data()
    runs = {}
    for name, case in loaders().items():
        for seed in (0, 7):
            batches, states, run = [], [], loader(case, seed)
            for batch in run:
                batches.append(summary(batch))
                states.append(run.state_dict())
            cut = len(batches) // 2
            runs[f"{name}, seed {seed}"] = {"batches": batches, "cut": cut, "state": states[cut - 1]}
            runs[f"{name}, seed {seed}"]["next epoch"] = [batch["key"] for batch in run]
    with tempfile.TemporaryDirectory() as folder:
        runs["cache"] = served(cached(folder, encode))
        shutil.copytree(folder, HOME / "cache", ignore=shutil.ignore_patterns("*lock"))
    with tempfile.TemporaryDirectory() as folder:
        mk.write_shards(written(), folder, max_count=6, shuffle=True, workers=0, progress=False)
        shutil.copytree(
            folder, HOME / "written", ignore=shutil.ignore_patterns("lock", "*2.tar", "*2.jsonl", "*.parquet")
        )
    lines = (f"{json.dumps(name)}: {json.dumps(run, separators=(',', ':'))}" for name, run in runs.items())
    (HOME / "runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for path in [HOME / "runs.json", *HOME.glob("written/.mediakit/*.jsonl")]:  # their drops name files
        path.write_text(path.read_text().replace(f"{HOME}/", ""))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    record()
