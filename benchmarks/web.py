"""Loading from URLs against a thread pool and img2dataset, over a slow and faulty server on loopback.

Run as a script, this is that server.
"""

import asyncio
import io
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import footage
import numpy as np
from aiohttp import web as http
from memory import peak_megabytes
from PIL import Image, ImageOps
from timing import as_ratio, header, race, row

SIDE, TIMEOUT, ROWS, BATCH = 256, 3, 6000, 64
SIZES = ((500, 375), (640, 480), (600, 800), (1024, 683), (300, 300), (1280, 960))


def serve() -> None:
    """50 ms for each answer; a tenth of the links are dead, and one in a hundred never answers."""
    from mediakit.testing.server import serve_with

    photos = [footage.photo(*size, tiled=False).read_bytes() for size in SIZES]

    async def answer(request: Any) -> Any:
        number = int(request.path[1:-4])
        await asyncio.sleep(600 if number % 100 == 55 else 0.05)
        return http.Response(status=404) if number % 10 == 0 else http.Response(body=photos[number // 10 % len(photos)])

    with serve_with(answer) as server:
        print(server.url, flush=True)
        sys.stdin.read()


@contextmanager
def server() -> Iterator[str]:
    with subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout is not None
        yield process.stdout.readline().strip()


def table(folder: str, url: str, rows: int) -> str:
    Path(path := f"{folder}/{rows}.csv").write_text(
        "url,caption\n" + "".join(f"{url}/{n}.jpg,photo {n}\n" for n in range(rows))
    )
    return path


def check(count: int) -> None:
    assert count == ROWS * 89 // 100, f"{count} of {ROWS} rows were delivered"


def one_picture(opener: Any, url: str) -> Any:
    try:
        image = Image.open(io.BytesIO(opener.open(url, timeout=TIMEOUT).read())).convert("RGB")
    except OSError:
        return None
    return np.asarray(ImageOps.pad(image, (SIDE, SIDE), Image.Resampling.BILINEAR, color="white"))


def thread_pool(urls: list[str], threads: int) -> int:
    count, batch = 0, []
    with ThreadPoolExecutor(threads) as pool:
        for picture in pool.map(partial(one_picture, build_opener(ProxyHandler({}))), urls):
            batch += [] if picture is None else [picture]
            if len(batch) == BATCH:
                count, batch = count + len(np.stack(batch)), []
    return count + len(batch)


def img2dataset() -> Path:
    """Its pins clash with ours, so it gets a virtual environment of its own."""
    if not (command := footage.DATA / "img2dataset/bin/img2dataset").exists():
        subprocess.run([sys.executable, "-m", "venv", command.parents[1]], check=True)
        subprocess.run([command.with_name("pip"), "install", "-q", "img2dataset"], check=True)
    return command


def to_shards(command: list[Any]) -> None:
    with tempfile.TemporaryDirectory() as out:
        quiet = {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled", "no_proxy": "127.0.0.1"}
        subprocess.run([*command, out], check=True, capture_output=True, env=os.environ | quiet)
        reports = [json.loads(path.read_text()) for path in Path(out).glob("*.json")]
        check(sum(report.get("successes", report.get("delivered")) for report in reports))


def web(rounds: int) -> None:
    import mediakit as mk

    for size in SIZES:
        footage.photo(*size, tiled=False)
    warnings.filterwarnings("ignore", "skipped ")
    with server() as url, tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2) as processes:
        links, urls = table(folder, url, ROWS), [f"{url}/{n}.jpg" for n in range(ROWS)]
        options = {"fetch": mk.Fetch(allow_private=True, timeout=TIMEOUT, retries=0), "batch_size": BATCH, "workers": 2}
        loaders = {str(ordered): mk.recipes.web_media(links, ordered=ordered, **options) for ordered in (True, False)}
        runners: dict[str, Any] = {
            f"{threads}": lambda threads=threads: check(
                sum(processes.map(thread_pool, [urls[: ROWS // 2], urls[ROWS // 2 :]], [threads] * 2))
            )
            for threads in (32, 128)
        }
        runners |= {name: lambda each=each: check(sum(len(b["image"]) for b in each)) for name, each in loaders.items()}
        rates = {name: 1000 * ROWS / ms for name, ms in race(runners, rounds // 2).items()}
        header("to batches", "mediakit, rows/s", "2 × 32 threads", "2 × 128 threads", "speed-up")
        for name, loader in loaders.items():
            loader.close()
            ratio = as_ratio(rates[name] / max(rates["32"], rates["128"]))
            row(f"ordered={name}", *(f"{rates[key]:.0f}" for key in (name, "32", "128")), ratio)

        ours = (
            f"prepare --allow-private --timeout {TIMEOUT} --retries 0 --workers 2 --size {SIDE} --fit pad --fill white"
        )
        ours += f" --quality 95 {links}"
        theirs = f"--url_list {links} --input_format csv --caption_col caption --output_format webdataset"
        theirs += f" --image_size {SIDE}"
        theirs += f" --timeout {TIMEOUT} --processes_count 2 --number_sample_per_shard {ROWS // 2} --compute_hash None"
        theirs += " --extract_exif False --downscale_interpolation area --thread_count"
        commands = {"ours": [Path(sys.executable).with_name("mediakit"), *ours.split()]}
        commands |= {threads: [img2dataset(), *theirs.split(), threads, "--output_folder"] for threads in ("32", "128")}
        rates = {
            n: 1000 * ROWS / ms
            for n, ms in race({n: partial(to_shards, c) for n, c in commands.items()}, rounds // 2).items()
        }
        header("to shards", "mediakit, rows/s", "img2dataset, 2 × 32 threads", "2 × 128 threads", "speed-up")
        row(
            "whole command",
            *(f"{rate:.0f}" for rate in rates.values()),
            as_ratio(rates["ours"] / max(rates["32"], rates["128"])),
        )

        header("web_media", "3,000 rows, MB", "30,000 rows, MB", "3,000 rows and 0.5 s a batch, MB")
        fetch = f"mk.Fetch(allow_private=True, timeout={TIMEOUT}, retries=0)"
        code = "for batch in mk.recipes.web_media({!r}, fetch=" + fetch + ", batch_size=64, workers=2): time.sleep({})"
        row(
            "peak",
            *(
                peak_megabytes(code.format(table(folder, url, n), pause))
                for n, pause in ((3000, 0), (30_000, 0), (3000, 0.5))
            ),
        )


if __name__ == "__main__":
    serve()
