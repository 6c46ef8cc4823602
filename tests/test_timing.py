"""Where a loader says that its time went, on a clock that only the tests move."""

import io
import tarfile
from itertools import islice

import pytest
from aiohttp import web
from helpers import keys
from PIL import Image

import mediakit as mk
from mediakit.engine.timing import COLLATE, IDLE, QUEUES, SENDING, SOURCE, TRAINING, WORKERS, Timer
from mediakit.testing.server import serve_with


class Clock:
    now = 0.0

    def passes(self, seconds, result=None):
        self.now += seconds
        return result


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in ("engine.timing", "engine.run.epoch", "engine.run.fetching", "data.running.chain"):
        monkeypatch.setattr(f"mediakit.{module}.perf_counter", lambda: clock.now)
    return clock


def png():
    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def slow_server(clock, body):
    async def answer(request):
        return clock.passes(100, web.Response(body=body))

    return serve_with(answer)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_shard_server_is_named(clock, workers):
    with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as tar:
        for number in range(8):
            member = tarfile.TarInfo(f"{number}.png")
            member.size = len(png())
            tar.addfile(member, io.BytesIO(png()))
    with slow_server(clock, shard.getvalue()) as server:
        ds = mk.from_shards(f"{server.url}/a.tar").map(mk.Decode(size=16), lambda sample: clock.passes(1, sample))
        with mk.Loader(ds, batch_size=4, workers=workers, executor="thread") as loader:
            assert len(list(loader)) == 2
    report = loader.report()
    assert report.slowest_step == "network" and report.timings["network"] >= 100 and report.timings["<lambda>"] == 8


def test_a_slow_download_is_named(clock):
    with slow_server(clock, png()) as server:
        ds = mk.from_items([{"url": f"{server.url}/a.png"}]).map(mk.Fetch(allow_private=True, concurrency=7))
        list(loader := mk.Loader(ds, workers=0))
    assert loader._timer.timings(with_start_up=True).stages == (("Fetch", "download", "network", 7, 100, 100),)
    assert loader.report().slowest_step == "Fetch"


def test_every_stage_has_its_part_of_the_loop(clock, monkeypatch):
    def crop(sample):
        return clock.passes(2, sample)

    def mixup(batch):
        return clock.passes(50, batch)

    ds = mk.from_sequence([{}] * 12, key=lambda index: clock.passes(1, str(index))).map(crop)
    loader = mk.Loader(ds, batch_size=4, workers=0, device="cpu", after=[mixup], collate=lambda s: clock.passes(3, s))
    monkeypatch.setattr(loader._pipeline.assembly.transfer, "send", lambda batch: clock.passes(5, (batch, None)))
    for _ in loader:
        clock.passes(70)
    clock.passes(1000)
    timings, each = loader._timer.timings(), {"source": 4, "crop": 8, "collate": 3, "transfer": 5, "mixup": 50}
    assert timings[:4] == (70, 2 * 70 + 3 * 70, 2, 8)
    after_start_up = {name: 2 * seconds for name, seconds in each.items()} | {"training": 210}
    assert [(s.name, s.busy, s.in_loop) for s in timings.stages] == [(n, s, s) for n, s in after_start_up.items()]
    assert loader.report().timings == {name: 3 * seconds for name, seconds in each.items()} | {"waiting": 36}
    assert loader.report().slowest_step == "mixup"


def test_a_wait_goes_to_what_the_background_thread_was_held_up_by(clock):
    timer = Timer()
    timer.workers["workers"] = 8
    timer.loop.switch(TRAINING)
    timer.background.switch(SOURCE)
    clock.passes(30)  # hidden behind the training step
    with timer.waiting_for_background():
        for activity, seconds in {SOURCE: 1, WORKERS: 20, COLLATE: 4, QUEUES: 2}.items():
            timer.background.switch(activity)
            clock.passes(seconds)
        timer.background.switch(IDLE)
    timer.steps[WORKERS].update({"Decode": 120, "flip": 24, SENDING: 16})
    assert timer.timings().wall == 57
    assert {(s.name, s.where): (s.workers, s.busy, s.in_loop) for s in timer.timings().stages} == {
        ("source", "background thread"): (1, 31, 1),
        ("Decode", "workers"): (8, 120, 15),
        ("flip", "workers"): (8, 24, 3),
        ("queues", "workers"): (8, 16, 2),
        ("queues", "background thread"): (1, 2, 2),
        ("collate", "background thread"): (1, 4, 4),
        ("training", "training thread"): (1, 30, 30),
    }


def test_the_parts_add_up_with_worker_processes():
    ds = mk.from_items([{}] * 20).flat_map(lambda sample: [sample] * 2).map(dict.copy)
    with mk.Loader(ds, batch_size=4, workers=2) as loader:
        list(loader)
    for timings in (loader._timer.timings(), whole := loader._timer.timings(with_start_up=True)):
        assert sum(stage.in_loop for stage in timings.stages) == pytest.approx(timings.wall)
    assert {s.name: s.workers for s in whole.stages if s.where == "workers"}.items() >= {("copy", 2), ("queues", 2)}


def test_a_twin_goes_on_from_the_same_place_and_disturbs_nothing():
    ds = mk.from_items([{}] * 12)
    options = {"batch_size": 2, "shuffle": True, "workers": 0}
    first, second = (keys(loader) for loader in [mk.Loader(ds, **options)] * 2)
    loader = mk.Loader(ds, after=iter([dict]), **options)
    batches = iter(loader)
    next(batches)
    state, report = loader.state_dict(), loader.report()
    with loader._twin(ds.map(dict.copy), workers=1, executor="thread") as twin:
        assert keys(twin) == first[2:] and twin._pipeline.assembly.after == (dict,)
    assert keys(loader._twin()) == first[2:]
    assert keys(loader._twin(batch_size=3)) == first
    assert keys(islice(loader._twin(ds.take(2), shuffle=False), 1)) == ["0", "1"]
    assert loader.state_dict() == state and loader.report().read == report.read == 2
    assert keys(batches) == first[2:] and keys(loader._twin()) == second == keys(loader)
