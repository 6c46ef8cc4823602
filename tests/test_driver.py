"""What runs in the background, and that it stops."""

import dataclasses
import os
import socket
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import comparable, keys, run_script

import mediakit as mk
from mediakit.core.notes import notes_of_all
from mediakit.data.running.job import Record
from mediakit.data.streams import FirstRecords, Parts
from mediakit.testing.samples import sample_folder


def ours():
    return [thread.name for thread in threading.enumerate() if "mediakit" in thread.name]


def in_background(collate):
    collate.global_rng = False
    return collate


def test_records_and_collate_leave_the_training_thread_and_after_does_not():
    def here(*_):
        return threading.current_thread().name

    ds = mk.from_sequence([{}] * 9, key=lambda index: f"{here()} {index}")
    collate = in_background(lambda samples: [samples[0]["key"].split()[0], here()])
    options = {"collate": collate, "after": [lambda b: (*b, here())]}
    assert set(mk.Loader(ds, workers=1, **options)) == {("mediakit-driver", "mediakit-driver", here())}
    assert set(mk.Loader(ds, workers=0, **options)) == {(here(),) * 3}


def test_work_goes_on_while_the_model_runs_but_only_so_far():
    made = threading.Semaphore(0)
    loader = mk.Loader(mk.from_items([{}] * 50), workers=1, collate=in_background(lambda s: made.release() or s))
    next(batches := iter(loader))
    assert all(made.acquire(timeout=60) for _ in range(3)) and not made.acquire(timeout=0.2)
    assert (loader.report().read, loader.state_dict()["cursor"]) == (1, 1)
    batches.close()
    assert not ours()


def test_a_collate_that_draws_leaves_the_training_loops_generator_alone():
    def run(workers):
        torch.manual_seed(0)
        loader = mk.Loader(mk.from_items([{}] * 9), workers=workers, collate=lambda samples: torch.rand(()).item())
        return [draw for batch in loader for draw in (batch, torch.rand(()).item())]

    torch.manual_seed(0)
    assert [torch.rand(()).item() for _ in range(9)] == run(0)[1::2]
    assert run(0) == run(1) and len(set(run(0))) == 18


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_an_error_in_collate_comes_after_the_batches_before_it(executor):
    loader = mk.Loader(
        mk.from_items({"n": n} for n in range(9)), workers=1, executor=executor, collate=lambda s: 6 // (3 - s[0]["n"])
    )
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(loader)
    assert seen == [2, 3, 6] and loader.report().delivered == 3 and not ours()


def test_a_break_stops_a_driver_that_waits_for_a_silent_source():
    release = threading.Event()

    class Stalls(Parts):
        parts = 1

        def part(self, number):
            yield from (Record.of({"key": str(n)}) for n in range(2))
            release.wait(60)

        def fingerprint(self):
            return ""

    assert keys(islice(mk.Loader(mk.Dataset(Stalls()), workers=1), 1)) == ["0"]
    assert "mediakit-driver" not in ours()
    release.set()


def test_close_stops_a_driver_that_waits_for_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        rows = [{}] * 2 + [{"url": f"http://127.0.0.1:{server.getsockname()[1]}/a.jpg"}] * 9
        with mk.Loader(
            mk.from_items(rows).map(mk.Fetch(allow_private=True, timeout=250), dict.copy), workers=1
        ) as loader:
            next(batches := iter(loader))
            time.sleep(0.1)
        assert not ours() and batches.ended


def test_a_program_may_end_in_the_middle_of_an_epoch(tmp_path):
    code = """
        import torch, mediakit as mk
        collate = lambda samples: [torch.ones(500, 500) @ torch.ones(500, 500) for _ in range(20)]
        next(batches := iter(mk.Loader(mk.from_items([{}]).repeat().map(dict.copy), workers=1, collate=collate)))
    """
    assert run_script(tmp_path, code).stderr == ""


@pytest.mark.parametrize("batch_size", [3, 8])
def test_batches_in_the_workers_memory_are_whole_and_apart(batch_size):
    def arrays(sample):
        if sample["n"] % 97 == 50:
            raise mk.Filtered("hole")
        n = sample["n"]
        return {
            "odd": torch.full((70_001,), n % 256, dtype=torch.uint8),
            "wide": torch.full((9000,), n / 2),
            "np": np.full(5000, n),
        }

    ds = mk.from_items({"n": n} for n in range(400)).map(arrays)
    batches = list(mk.Loader(ds, batch_size=batch_size, workers=2))
    starts = [batch["odd"].data_ptr() for batch in batches]
    assert batch_size * 70_001 in np.diff(starts)  # some are neighbours in one block, and so were not copied
    for batch in batches[::2]:
        batch["odd"].zero_()
    assert comparable(batches[1::2][-9:]) == comparable(
        list(mk.Loader(ds, batch_size=batch_size, workers=0))[1::2][-9:]
    )
    for batch in batches[1::2]:
        numbers = torch.tensor(list(map(int, batch["key"])))[:, None]
        assert (batch["odd"] == numbers % 256).all() and (batch["wide"] == numbers / 2).all()
        assert batch["odd"].untyped_storage().nbytes() == batch["odd"].nbytes


def test_the_plan_says_what_runs_where():
    def clips(sample):
        return [sample]

    ds = mk.from_items([{}]).repeat().take(9).map(mk.Fetch()).flat_map(clips).map(mk.Bucket(), mk.Decode())
    plan = mk.Loader(ds, batch_size=4, lanes=2, workers=3, device="cpu", after=[len]).plan()
    assert [(row.stage, row.where) for row in plan] == [
        ("source", "driver thread"),
        ("lanes", "driver thread"),
        ("download", "event loop"),
        ("split", "3 processes"),
        ("plan", "3 processes"),
        ("group", "driver thread"),
        ("work", "3 processes"),
        ("batch", "driver thread"),
        ("collate", "driver thread"),
        ("device", "driver thread"),
        ("after", "training thread"),
    ]
    assert "16,384 samples or 256 MiB for each lane" in repr(plan) and "Bucket &gt; Decode.plan" in plan._repr_html_()
    assert {row.where for row in mk.Loader(ds.take(1), workers=0).plan()} == {"training thread", "event loop"}
    assert not ours()


@pytest.mark.parametrize(("workers", "read_ahead"), [(1, False), (0, True), (1, True)])
def test_exclude_on_a_stream_draws_only_on_the_training_thread(workers, read_ahead):
    video, threads = sample_folder() / "videos", set()
    path = str(min(video.glob("*.mp4")))

    def seconds(sample):
        threads.add(threading.current_thread().name)
        torch.rand(1)
        return [sample | {"span": mk.Span(start, start + 0.25)} for start in (0, 0.25, 0.5)]

    held_out = mk.from_items([{"video": path, "span": mk.Span(0.3, 0.4)}])
    stream = mk.from_stream(lambda: [{"key": "a", "video": path}])
    ds = stream.flat_map(seconds).exclude(held_out)
    if read_ahead:  # `take` reads the stream on one more thread
        ds = dataclasses.replace(ds, _records=FirstRecords(ds._records, 1))
    state = torch.get_rng_state()
    assert keys(mk.Loader(ds, workers=workers, collate=lambda samples: {"key": [samples[0]["key"]]})) == ["a@0", "a@2"]
    assert threads == {threading.current_thread().name} and torch.get_rng_state().equal(state)


@pytest.mark.filterwarnings("ignore:skipped")
def test_several_tasks_fill_one_batch_in_place_whatever_befalls_a_sample(monkeypatch):
    def arrays(sample):
        if (n := sample["n"]) == 50:
            os._exit(1)
        if n == 70:
            raise mk.Filtered("hole")
        fields = {"pixels": np.full(70_000 + (n == 90), n, np.uint8)}
        return fields | {"twin": np.full(70_000 if n == 100 else 9, 255 - n, np.uint8)}

    def rows(samples):
        collated.append(samples[0]["pixels"].ctypes.data + 7 * 70_000 == samples[-1]["pixels"].ctypes.data)
        return notes_of_all(samples, ())

    collated = []
    monkeypatch.setattr("mediakit.engine.run.prefetch._CHUNK_BYTES", 150_000)  # two samples in a task
    monkeypatch.setattr("mediakit.engine.run.assembly.notes_of_all", lambda samples, _: rows(samples))
    with mk.Loader(mk.from_items({"n": n} for n in range(160)).map(arrays), batch_size=8, workers=2) as loader:
        batches = list(loader)
    assert keys(batches) == [str(n) for n in range(160) if n not in (50, 70)]
    assert loader.report().failures["reason"].tolist() == ["crashed", "hole"] and collated[1:5] == [True] * 4
    for row in (row for batch in batches for row in batch.rows()):
        assert (row["pixels"] == int(row["key"])).all() and (row["twin"] == 255 - int(row["key"])).all()
