import asyncio
import io
import json
import signal
import socket
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from aiohttp import web
from helpers import levels, movie, noise, picture, reasons, run
from PIL import Image
from transformers import AutoTokenizer

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.testing.models import tiny_video_vae
from mediakit.testing.samples import sample_folder
from mediakit.testing.server import serve, serve_with

pytestmark = pytest.mark.filterwarnings("ignore:skipped ")
LOCAL = {"fetch": mk.Fetch(allow_private=True, backoff=0.001), "workers": 0}


def table(folder, server, files):
    for name, data in files.items():
        if data is not None:
            (folder / name).write_bytes(data)
    return pd.DataFrame({"url": [f"{server.url}/{name}" for name in files], "caption": list(files)})


def test_quality():
    Image.new("RGBA", (130, 130), (9, 9, 9, 0)).save(clear := io.BytesIO(), "PNG")
    Image.new("RGB", (500, 500), "red").save(
        tagged := io.BytesIO(), "JPEG", quality=100, subsampling=0, comment=bytes(60_000)
    )
    dot = Image.new("L", (900, 900), 255)
    dot.putpixel((5, 5), 0)
    dot.save(dotted := io.BytesIO(), "JPEG")
    images = {
        "small": (noise(127, 200)[:100], "too_small"),  # a header is enough
        "narrow": (noise(128, 308, format="JPEG")[:700], "aspect_ratio"),
        "tall": (noise(308, 128), "aspect_ratio"),
        "grey": (picture(90, (200, 200)), "blank"),
        "red": (tagged.getvalue(), "blank"),
        "clear": (clear.getvalue(), "blank"),
        "dot": (dotted.getvalue(), None),
        **{mode: (noise(128, 307, mode), None) for mode in ("L", "P", "RGBA", "LA", "1")},
    }
    ds = mk.from_items({"key": key, "image": data} for key, (data, _) in images.items())
    samples, report = run(ds.map(mk.Quality(), mk.Decode()))
    assert reasons(report) == {key: word for key, (_, word) in images.items() if word} and not report.failed
    assert all(s["image"].shape == (3, s["original_height"], s["original_width"]) for s in samples)
    decoded = ds.subset("end:9").map(mk.Decode(), mk.Quality())
    assert reasons(run(decoded)[1]) == dict.fromkeys(("grey", "red", "clear"), "blank")


def test_quality_of_videos():
    videos = [movie([0, 0], size=(128, 128)), movie([0], size=(64, 128)), sample_folder() / "videos/red_square_up.mp4"]
    samples, report = run(
        mk.from_items({"video": video} for video in videos).map(mk.Quality(min_side=65, max_aspect=None))
    )
    assert reasons(report) == {"0": "blank", "1": "too_small"} and samples[0]["original_width"] == 180


def test_images(tmp_path):
    turned = Image.Exif()
    turned[274] = 6
    files = {"wide": noise(256, 512), "turned": noise(200, 300, format="JPEG", exif=turned), "small": noise(128, 128)}
    with serve(tmp_path) as server:
        links = table(tmp_path, server, files | {"tiny": noise(9, 9), "dead": None, "junk": b"junk"})
        (batch,) = loader = mk.recipes.web_media(links, shuffle=False, **LOCAL | {"workers": 2})
        assert reasons(loader.report()) == {"3": "too_small", "4": "http_404", "5": "not_media"}
        assert loader.report().failures.source.tolist() == links.url[3:].tolist()
        assert (batch["url"], batch["caption"], batch["image"].shape) == (
            links.url[:3].tolist(),
            list(files),
            (3, 3, 256, 256),
        )
        assert (batch["original_height"].tolist(), batch["original_width"].tolist()) == (
            [256, 300, 128],
            [512, 200, 128],
        )
        white = (batch["image"] == 255).all(1)
        assert (
            white[0].all(1).tolist() == [True] * 64 + [False] * 128 + [True] * 64 and white[1].all(0).sum() == 256 - 171
        )

        def pillow(name, size, filter):
            return np.asarray(Image.open(io.BytesIO(files[name])).resize(size, filter), int)

        options = {"shuffle": False, "numpy": True, **LOCAL}
        for filter, down, up in (
            (("bilinear", "bicubic"), Image.BILINEAR, Image.BICUBIC),
            (("area", "nearest"), Image.BOX, Image.NEAREST),
        ):
            (batch,) = mk.recipes.web_media(links, filter=filter, **options)
            assert (
                batch["image"].dtype == np.uint8
                and batch["image"].flags.c_contiguous
                and type(batch["original_width"]) is np.ndarray
            )
            assert abs(batch["image"][0, 64:192] - pillow("wide", (256, 128), down)).max() <= 2
            assert abs(batch["image"][2] - pillow("small", (256, 256), up)).max() <= 2


def test_videos_span_the_whole_file(tmp_path):
    with serve(tmp_path) as server:
        links = table(tmp_path, server, {"no-extension": movie(range(0, 248, 8), 10, (128, 256))})
        (batch,) = mk.recipes.web_media(links, quality=mk.Quality(drop_blank=False), numpy=True, **LOCAL)
    assert batch["video"].shape == (1, 16, 256, 256, 3) and (batch["video"][0, :, :64] == 255).all()
    assert levels(torch.from_numpy(batch["video"][0, :, 64:192]), 8) == list(range(0, 248, 16))


def test_endless_ranks_steps_and_collate(tmp_path):
    with serve(tmp_path) as server:
        links = table(tmp_path, server, dict.fromkeys("abcdefgh", noise(128, 128)))
        options = {
            "extra_steps": [lambda s: s | {"caption": s["caption"].upper()}],
            "batch_size": 4,
            "endless": True,
            **LOCAL,
        }
        options["collate"] = lambda samples: [sample["caption"] for sample in samples]
        first, second = (list(islice(mk.recipes.web_media(links, rank=n, world_size=2, **options), 5)) for n in (0, 1))
    assert (
        all(sorted(a + b) == list("ABCDEFGH") for a, b in zip(first, second, strict=True))
        and len(set(map(tuple, first))) > 3
    )


def test_a_dead_network_raises(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for rows in (3, 3000):
            links = pd.DataFrame({"url": [f"http://127.0.0.1:{closed.getsockname()[1]}/a"] * rows})
            for endless in (False, True):
                with pytest.raises(mk.MediaError, match=r"failed \(connection\)"):
                    next(iter(mk.recipes.web_media(links, endless=endless, **LOCAL)))

    def dies_later(sample):
        if int(sample["key"]) >= 3000:
            error = mk.MediaError("down", reason="dns", retryable=True)
            error.exhausted = True
            raise error
        return sample

    with pytest.raises(mk.MediaError, match="1,000 samples in a row"):
        run(mk.from_items([{}] * 5000).map(dies_later), max_failure_rate=0.8)


def test_latents_equal_the_vaes_own(tmp_path):
    files = {f"é{'a' * n}.mp4": movie(range(10 * n, 10 * n + 90, 10)) for n in range(5)} | {
        "still.jpg": picture(0),
        "dead": None,
    }
    vae, loads = tiny_video_vae(), []
    encoder = mk.Encoder(lambda: loads.append(1) or vae)
    with serve(tmp_path) as server:
        links, options = (
            table(tmp_path, server, files),
            {"size": 32, "n_frames": 9, "batch_size": 2, "device": "cpu", **LOCAL},
        )
        loader = mk.recipes.video_latents(links, encoder, **options)
        assert not loads
        batches = list(loader)
        assert [len(batch["key"]) for batch in batches] == [2, 2, 1] and "video" not in batches[0]
        assert reasons(loader.report()) == {"5": "no_video", "6": "http_404"}
        for batch in batches:
            pixels = torch.stack([mk.Video(files[name]).read(range(9)).frames for name in batch["caption"]])
            torch.testing.assert_close(
                batch["latents"], vae.encode(pixels.transpose(1, 2) / 127.5 - 1).latent_dist.mean
            )
            assert not batch["latents"].requires_grad
            for ids, mask, caption in zip(batch["input_ids"], batch["attention_mask"], batch["caption"], strict=True):
                assert ids[mask == 1].tolist() == [256, *caption.encode(), 257] and set(ids[mask == 0].tolist()) <= {
                    258
                }

        def latents(model, **more):
            return torch.cat([batch["latents"] for batch in mk.recipes.video_latents(links, model, **options | more)])

        assert latents(vae).equal(latents(encoder)) and loads == [1]
        assert latents(lambda video: video).shape == (5, 3, 9, 32, 32) == latents(torch.nn.Dropout()).shape
        assert latents(torch.nn.Dropout()).equal(latents(mk.Encoder(lambda: lambda batch: {"latents": batch["video"]})))
        assert len(latents(vae, max_samples=3, table={"stream": True}, shuffle_buffer=2)) == 3
        assert latents(torch.nn.Conv3d(3, 1, 1), device="meta").device.type == "meta"

        t5 = AutoTokenizer.from_pretrained("google-t5/t5-small")
        (batch,) = mk.recipes.video_latents(links[4:5], vae, tokenizer=t5, max_length=3, **options)
        assert batch["input_ids"].tolist() == [[*t5.encode(links.caption[4])[:2], t5.eos_token_id]]


def test_encoder_mistakes():
    with pytest.raises(TypeError, match="lambda: vae"):
        mk.Encoder(tiny_video_vae())
    with pytest.raises(TypeError, match="signed"):
        mk.Encoder(tiny_video_vae)({"video": torch.zeros(1, 1, 3, 8, 8, dtype=torch.uint8)})
    with pytest.raises(KeyError, match="needs control"):
        mk.Encoder(tiny_video_vae, inputs=["control"])({"caption": ["a"]})
    with pytest.raises(TypeError, match="with 2 rows"):
        mk.Encoder(lambda: lambda batch: torch.zeros(1), inputs=["caption"])({"caption": ["a", "b"]})


def test_prepare_resumes_and_retries_only_what_might_pass(tmp_path, capsys):
    busy, open_from = {n for n in range(60) if n % 10 == 1}, 30

    async def answer(request):
        n = int(request.path[1:])
        status = 404 if n % 10 == 0 else 503 if n in busy else 200
        if n >= open_from:
            await asyncio.sleep(600)
        return web.Response(status=status, body=picture(n))

    def written():
        samples = list(mk.from_shards(out))
        assert all(sample["image"] == picture(int(sample["caption"])) for sample in samples)
        return sorted(int(sample["caption"]) for sample in samples)

    with serve_with(answer) as server:
        (links := tmp_path / "links.csv").write_text(
            "URL;TEXT\n" + "".join(f"{server.url}/{n};{n}\n" for n in range(60))
        )
        command = [
            "prepare",
            str(links),
            str(out := tmp_path / "out"),
            "--allow-private",
            "--retries",
            "0",
            "--max-count",
            "5",
        ]
        with subprocess.Popen(
            [Path(sys.executable).with_name("mediakit"), *command], stderr=subprocess.DEVNULL
        ) as process:
            while len(list(out.glob("*.tar"))) < 4 and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
        assert process.returncode == 130 and len(before := written()) == 20

        open_from, server.requests[:] = 60, []
        assert main([*command, "--workers", "0", "--timeout", "9"]) == 0 and written() == [
            n for n in range(60) if n % 10 > 1
        ]
        shown = capsys.readouterr()
        assert (
            "60/60" in shown.err
            and "6 of the failures" in shown.out
            and not {f"/{n}" for n in before} & set(server.requests)
        )

        for still in ({1, 11, 21, 31, 41, 51}, {1}, set(), set()):
            asked, busy, server.requests[:] = busy, still, []
            assert main([*command, "--workers", "0", "--retry-failed"]) == 0
            assert sorted(server.requests) == sorted(f"/{n}" for n in asked)
            assert written() == [n for n in range(60) if n % 10 and n not in busy]
        assert json.loads((out / "report.json").read_text())["reasons"] == {"http_404": 6}
        assert main([*command, "--size", "8"]) == 2 and "other settings" in capsys.readouterr().err
        assert (
            main([*command[:2], str(tmp_path / "guarded"), "--workers", "0"]) == 1
            and "blocked" in capsys.readouterr().err
        )
        assert main(["prepare", "none.csv", str(out)]) == 2 and "none.csv: no such file" in capsys.readouterr().err
