"""Loaders that are slow for known reasons. A clock that the test moves makes each cause overwhelming."""

import io
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from aiohttp import web
from helpers import comparable, movie, write_files, write_tar
from PIL import Image
from torchvision.transforms import v2

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.engine.timing import StageTime, Timings
from mediakit.profiling import profile as profiling
from mediakit.profiling.result import Advice, AdviceList, Profile
from mediakit.testing.server import serve_with


@pytest.fixture(autouse=True)
def _any_gain_will_do(monkeypatch, tmp_path):
    monkeypatch.setattr(profiling, "_LEAST_GAIN", 0)
    monkeypatch.setattr(profiling, "default_workers", lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def slowly(monkeypatch):
    """Gives its argument, an hour later."""
    hours = []
    for module in ("engine.timing", "engine.run.epoch", "engine.run.fetching", "data.running.chain"):
        monkeypatch.setattr(f"mediakit.{module}.perf_counter", lambda: time.perf_counter() + 3600 * len(hours))

    def slowly(value):
        hours.append(1)
        return value

    return slowly


@pytest.fixture
def slow_decode(slowly, monkeypatch):
    call = mk.Decode.__call__
    monkeypatch.setattr(mk.Decode, "__call__", lambda self, sample, rng=None: slowly(call(self, sample, rng)))


def jpeg(height=32, width=32):
    Image.new("RGB", (width, height), "teal").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def photos(height, width):
    return mk.from_folder(
        write_files(Path(tempfile.mkdtemp(dir=".")), {f"{n}.jpg": jpeg(height, width) for n in range(4)})
    )


def numbers(count=24):
    return mk.from_items([{"n": n} for n in range(count)])


def profiled(ds, step=None, batches=3, **options):
    profile = mk.Loader(ds, **{"batch_size": 2, "workers": 0} | options).profile(batches, step=step)
    assert sum(profile.seconds.values()) == pytest.approx(profile.wall)
    return profile


def advice_with(profile, code):
    (advice,) = (advice for advice in profile.advice if code in advice.code)
    return advice


def pasted(advice, **names):
    exec(advice.code, names := names | {"mk": mk})
    return names["ds"]


def slow_server(slowly, body):
    async def answer(request):
        return slowly(web.Response(body=body))

    return serve_with(answer)


@pytest.fixture
def shard(tmp_path):
    write_tar(tmp_path / "a.tar", {f"{n}.jpg": jpeg() for n in range(4)})
    return (tmp_path / "a.tar").read_bytes()


def test_a_slow_shard_server(slowly, shard):
    with slow_server(slowly, shard) as server:
        profile = profiled(mk.from_shards(url := f"{server.url}/a.tar").map(mk.Decode(size=16)))
        assert profile.bottleneck == "network" and len(profile.advice) == 1
        assert len(list(pasted(advice_with(profile, "cache="), shards=url))) == 4


def test_slow_downloads(slowly):
    with slow_server(slowly, jpeg()) as server:
        links = mk.from_items([{"url": f"{server.url}/{n}.jpg"} for n in range(4)])
        profile = profiled(links.map(mk.Fetch(allow_private=True, concurrency=1, per_host=2, timeout=60), mk.Decode()))
    assert profile.bottleneck == "Fetch" and advice_with(profile, "write_shards").changes
    assert advice_with(profile, "mk.Fetch(concurrency=4, per_host=8)")


def test_a_slow_source(slowly):
    profile = profiled(mk.from_stream(lambda: (slowly({"n": n}) for n in range(4))))
    assert profile.bottleneck == "source" and advice_with(profile, "write_shards")


def test_a_slow_step(slowly):
    profile = profiled(numbers().map(lambda sample: sample, slowly))
    assert profile.bottleneck == "slowly" and [advice.code for advice in profile.advice] == [""]
    assert (profile.timings.batches, profile.timings.samples) == (3, 6)
    assert profile.seconds["slowly"] // 3600 == 6


def test_a_slow_filter(slowly):
    def is_odd(sample):
        return slowly(sample["n"] % 2)

    profile = profiled(numbers(8).filter(is_odd))
    assert profile.bottleneck == "filter"
    code = advice_with(profile, "exclude").code.replace("(is_odd))", "(is_odd), workers=0)")
    assert [sample["n"] for sample in pasted(Advice("", code), source=numbers(8), is_odd=is_odd)] == [1, 3, 5, 7]
    assert not profiled(numbers(8).filter(lambda sample, rng: slowly(True))).advice[0].code


@pytest.mark.parametrize("stage", ["collate", "after"])
def test_a_slow_collate_or_after(slowly, stage):
    profile = profiled(numbers(), **{stage: slowly if stage == "collate" else [slowly]})
    assert profile.bottleneck == ("collate" if stage == "collate" else "slowly") and advice_with(profile, "ds.map(")


def test_a_slow_training_step(slowly):
    profile = profiled(photos(800, 800).map(mk.Decode()), step=slowly)
    (advice,) = profile.advice
    assert profile.bottleneck == "training" and "loader keeps up" in advice.text and not advice.code


def test_a_training_step_that_still_waits(slowly):
    profile = profiled(numbers().map(slowly), step=lambda batch: [slowly(n) for n in range(3)])
    assert profile.bottleneck == "training" and "keeps up" not in str(profile) and "slowly" in profile.advice[0].text


def test_huge_photos_with_no_size(slow_decode):
    profile = profiled((source := photos(800, 1000)).map(mk.Decode()))
    advice = advice_with(profile, "size=")
    assert profile.bottleneck == "Decode" and advice.changes and advice.gain is not None
    assert pasted(advice, source=source)[0]["image"].shape == (3, 256, 256)


def test_a_resize_after_decode(slow_decode):
    profile = profiled(photos(200, 300).map(mk.Decode(), mk.Augment([v2.Resize(40)])))
    advice = advice_with(profile, "ds = source.map(mk.Decode(size=40, fit='shorter'), *later_steps)")
    with pytest.raises(NameError, match="later_steps"):
        pasted(advice, source=photos(200, 300))


def test_a_crop_after_decode(slow_decode):
    crop = v2.RandomResizedCrop((24, 32), scale=(0.5, 1.0))
    profile = profiled((source := photos(200, 300)).map(mk.Decode(), mk.Augment([crop])))
    advice = advice_with(profile, "RandomResizedCrop(size")
    assert pasted(advice, source=source).steps[-2:] == (mk.RandomResizedCrop((24, 32), scale=(0.5, 1.0)), mk.Decode())
    assert advice.changes and advice.gain is not None


def test_kept_pixels_are_the_same_pixels_and_leave_no_file(slow_decode, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    ds = (source := photos(60, 80)).map(mk.Decode(size=32))
    (advice,) = profiled(ds).advice
    assert not advice.changes and advice.gain is not None and not list(scratch.iterdir())
    code = advice.code.replace('"kept/"', '"kept/", workers=0')
    assert pasted(Advice("", code), source=source)[3]["image"].equal(ds[3]["image"])


def test_kept_pixels_under_a_random_crop(slow_decode):
    (advice,) = profiled(photos(60, 80).map(mk.RandomResizedCrop(28), mk.Decode())).advice
    assert advice.changes and advice.code.splitlines()[1:] == [
        """kept = mk.cache(source.map(mk.Decode(size=32, fit='shorter')), "kept/")""",
        "ds = kept.map(mk.RandomResizedCrop(size=28))",
    ]


def test_a_stream_gets_a_size_and_no_kept_pixels(slow_decode, tmp_path):
    write_tar(tmp_path / "a.tar", {f"{n}.jpg": jpeg(720, 720) for n in range(2)})
    (advice,) = profiled(mk.from_shards(tmp_path / "a.tar", stream=True).map(mk.Decode())).advice
    assert "size=256" in advice.code and advice.gain is not None


def test_encoding_keeps_what_lies_beside_the_videos(slow_decode, tmp_path):
    files = {"a.mp4": movie([90] * 100), "a.txt": "wrong", "a.caption": "right"}
    source, decode = mk.from_folder(write_files(tmp_path / "in", files)), mk.Decode(clips=mk.clips.window(4))
    (advice,) = profiled(source.map(mk.Captions(extension="caption"), decode)).advice
    assert (
        pasted(Advice("", advice.code.replace("video=", "workers=0, video=")), source=source)[0]["caption"] == "right"
    )
    assert not any(advice.code for advice in profiled(source.map(mk.Captions(dropout=0.5), decode)).advice)


def test_video_with_few_keyframes(slow_decode, tmp_path):
    source = mk.from_folder(write_files(tmp_path / "in", {f"{n}.mp4": movie([90] * 100) for n in range(2)}))
    assert len(mk.Video(tmp_path / "in/0.mp4").timeline.keyframes) == 1
    (advice,) = profiled(source.map(mk.Decode(clips=mk.clips.window(4)))).advice  # a random window cannot be kept
    assert "video=mk.Encode()" in advice.code and advice.changes and advice.gain is not None
    ds = pasted(Advice("", advice.code.replace("video=", "workers=0, video=")), source=source)
    assert ds.steps[-1] == mk.Decode(clips=mk.clips.window(4)) and len(ds[0]["video"]) == 4


def test_too_few_workers(slowly, monkeypatch):
    monkeypatch.setattr(profiling, "default_workers", lambda *_: 2)
    (advice,) = profiled(numbers().map(slowly), executor="thread").advice
    assert "workers=2" in advice.code and not advice.changes and advice.gain is not None


def test_trials_leave_the_steps_of_worker_processes_untouched():
    class Counting:
        calls = 0

        def __call__(self, sample):
            self.calls += 1
            return sample

    loader = mk.Loader(photos(720, 720).map(mk.Decode(), step := Counting()), batch_size=2, workers=1)
    smaller, kept = profiling.decoding_advice(loader, is_decode_slow=True)
    assert "size=256" in smaller.code and "mk.cache" in kept.code and step.calls == 0


def test_a_crop_of_decoded_clips_and_no_advice_once_they_are_kept(slow_decode):
    source = mk.from_items([{"video": movie([90] * 4)}] * 2)
    profile = profiled(source.map(mk.Decode(clips=[0, 1]), mk.RandomResizedCrop(8)))
    assert advice_with(profile, "ds = source.map(mk.RandomResizedCrop(size=8), mk.Decode(clips=[0, 1]))")
    kept = mk.cache(source.map(mk.Decode(clips=[0, 1])), "kept", workers=0, progress=False)
    assert [advice.code for advice in profiled(kept.map(mk.Decode(clips=[0]))).advice] == [""]


def test_advice_that_gains_too_little_is_left_out(slow_decode, monkeypatch):
    monkeypatch.setattr(profiling, "_LEAST_GAIN", float("inf"))
    assert [advice.code for advice in profiled(photos(60, 80).map(mk.Decode(size=32))).advice] == [""]


@pytest.mark.parametrize("taken", [0, 2, 11])
def test_the_loader_and_the_generators_stay_as_they_were(taken):
    def draw(sample):
        return sample | {"draw": random.random()}

    make = partial(mk.Loader, numbers().map(draw), batch_size=2, shuffle=True, workers=0)
    plain, batches = make(), iter(loader := make())
    given = [next(batches) for _ in range(taken)]
    before = loader.state_dict(), loader.report().read, random.getstate(), np.random.get_state()[1].tolist()
    loader.profile(4)
    assert (loader.state_dict(), loader.report().read, random.getstate(), np.random.get_state()[1].tolist()) == before
    assert comparable([*given, *batches, *loader]) == comparable([*plain, *plain])


def test_bad_arguments():
    with pytest.raises(ValueError, match="batches"):
        profiled(numbers(), batches=0)
    with pytest.raises(TypeError, match="step is a function"):
        profiled(numbers(), step=0.1)


def test_a_users_text_is_escaped():
    name = "<img src=x>$a$"
    stages = (StageTime(name, "step", "workers", 2, 2.0, 1.0),)
    profile = Profile(Timings(0, 1.0, 1, 2, stages), AdviceList([Advice(name, name, name)]))
    assert "<img src=x>" not in (html := profile._repr_html_()) and html.count("&lt;img src=x&gt;") == 5
    assert str(profile).startswith(f"Bottleneck: {name}, with 100%") and mk.show(profile).image.width > 0


def test_the_command_names_a_slow_server(slowly, shard, capsys):
    with slow_server(slowly, shard) as server:
        assert main(["check", f"{server.url}/a.tar", "--workers", "0"]) == 0
    assert "Bottleneck: network" in (out := capsys.readouterr().out) and "cache=" in out
