"""Datasets by hub name, through Hugging Face's own client and a small hub on loopback."""

import io
import os
import re
import zipfile
from hashlib import sha1
from pathlib import Path

import pandas as pd
import pytest
from aiohttp import web
from helpers import levels, movie, noise, picture, reason, reasons, run, write_files

import mediakit as mk
from mediakit.testing.server import serve_with

COMMIT = "1" * 40
ROOT = Path("repositories").resolve()
SENT = []  # The size of each answer with a file


def entry(path, repository):
    facts = {"path": str(path.relative_to(repository)), "oid": sha1(str(path).encode()).hexdigest()}
    return facts | {"type": "file" if path.is_file() else "directory", "size": path.stat().st_size}


async def hub(request):
    found = re.fullmatch(r"(?:/api)?/datasets/(\w+/\w+)(?:/([\w-]+)/\w+/?(.*))?", request.path)
    if not found or not (repository := ROOT / found[1]).is_dir():
        return web.Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
    action, path, headers = found[2], repository / (found[3] or ""), {"X-Repo-Commit": COMMIT}
    if not path.exists():
        return web.Response(status=404, headers=headers | {"X-Error-Code": "EntryNotFound"})
    if action == "resolve":
        SENT.append(len(range(path.stat().st_size)[request.http_range]))
        return web.FileResponse(path, headers=headers)
    if action == "tree":
        paths = path.rglob("*") if request.query.get("recursive", "").lower() == "true" else path.iterdir()
        return web.json_response([entry(each, repository) for each in sorted(paths)])
    if action == "paths-info":
        paths = [repository / name for name in (await request.post()).getall("paths")]
        return web.json_response([entry(each, repository) for each in paths if each.exists()])
    return web.json_response({"id": found[1], "sha": COMMIT})


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def links(stream):
    rows = pd.DataFrame([(f"https://example.org/{n}.jpg", f"row {n}") for n in range(6)], columns=["URL", "TEXT"])
    parts = {"train-00000-of-00002": rows[:2], "train-00001-of-00002": rows[2:5], "test-00000-of-00001": rows[5:]}
    write_files(ROOT / "owner/links/data", {f"{name}.parquet": part.to_parquet() for name, part in parts.items()})
    for split, expected in (("train", rows[:5]), ("test", rows[5:])):
        table = mk.from_table("owner/links", split=split, stream=stream)
        assert [[row["url"], row["caption"]] for row in table] == expected.values.tolist()
    with pytest.raises(ValueError, match="'train', 'test'"):
        mk.from_table("owner/links", split="other", stream=stream)
    with pytest.raises(FileNotFoundError, match="owner/none"):
        mk.from_table("owner/none", split="train", stream=stream)


def greys(ds, kind, *steps, workers=0):
    samples, report = run(ds.map(*steps, mk.Decode(size=16)), workers=workers)
    got = [(sample["caption"], *levels([getattr(sample[kind], "frames", sample[kind])])) for sample in samples]
    assert sorted(got) == [("grey 40", 40), ("grey 80", 80)], report


def media(stream):
    cells = [{"image": {"bytes": picture(level), "path": None}, "text": f"grey {level}"} for level in (40, 80)]
    write_files(ROOT / "owner/embedded", {"train.parquet": pd.DataFrame(cells).to_parquet()})
    greys(mk.from_table("owner/embedded", split="train", stream=stream), "image")
    for kind, end, make in (("image", "jpg", picture), ("video", "mp4", lambda level: movie([level] * 2))):
        files = {f"{level}.{end}": make(level) for level in (40, 80)}
        files["metadata.csv"] = f"file_name,text\n40.{end},grey 40\n80.{end},grey 80\n"
        write_files(ROOT / f"owner/{kind}s/train", files)
        write_files(ROOT / f"owner/zipped_{kind}s", {"train.zip": zipped(files)})
        for name in (f"owner/{kind}s", f"owner/zipped_{kind}s"):
            greys(ds := mk.from_table(name, split="train", stream=stream), kind)
            greys(ds, kind, mk.Fetch())
            greys(mk.from_table(datasets.load_dataset(name, split="train", streaming=stream)), kind)
        greys(mk.from_table(ROOT / name, split="train", stream=stream), kind)
    greys(ds, kind, workers=1)


def other_repositories_stay_closed():
    own, private = f"hf://datasets/owner/pointers@{COMMIT}", f"hf://datasets/owner/pointers_private@{COMMIT}"
    urls = [f"{own}/a.jpg", f"{own}/gone.jpg", f"{private}/a.jpg", f"zip://a.jpg::{private}/a.zip", f"{own}/../a.jpg"]
    urls += [f"{own}/a.jpg::{private}/a.jpg", f"zip://a.jpg::{ROOT}/owner/pointers_private/a.zip"]
    write_files(ROOT / "owner/pointers_private", {"a.jpg": picture(0), "a.zip": zipped({"a.jpg": picture(0)})})
    write_files(ROOT / "owner/pointers", {"a.jpg": picture(0), "train.csv": "\n".join(["url", *urls])})
    ds, expected = mk.from_table("owner/pointers", split="train"), ["not_found", *["blocked"] * 4, "outside_root"]
    for steps in ([], [mk.Fetch()]):
        assert reasons(run(ds.map(*steps, mk.Decode()))[1]) == dict(zip("123456", expected, strict=True))
    assert reason(lambda: ds.map(mk.Fetch(max_bytes=10))[0]) == "too_large"
    assert not any("private" in request for request in server.requests)


def an_archive_is_read_in_ranges():
    files = {f"{n}.png": noise(128, 128, seed=n) for n in range(100)}
    write_files(ROOT / "owner/large", {"train.zip": (archive := zipped(files))})
    rows = list(mk.from_table("owner/large", split="train", stream=True))
    SENT.clear()
    for row in rows[::25]:
        assert row["image"].read() == files[row["url"].removeprefix("zip://").partition("::")[0]]
    assert 0 < sum(SENT) < len(archive) / 5, SENT


if __name__ == "__main__":
    with serve_with(hub) as server:
        os.environ.pop("HF_TOKEN", None)
        os.environ.update(HF_ENDPOINT=server.url, HF_HOME=os.path.abspath("home"), HF_UPDATE_DOWNLOAD_COUNTS="0")
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_XET="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
        import datasets  # it reads those variables now

        datasets.config.USE_PARQUET_EXPORT = False  # that service lives on another host
        for stream in (False, True):
            links(stream)
            media(stream)
        other_repositories_stay_closed()
        an_archive_is_read_in_ranges()
