"""Order, accounting, errors and resume."""

import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import barcodes, comparable, keys

import mediakit as mk

pytestmark = pytest.mark.filterwarnings("ignore:skipped")


def numbers(count, bad=(), unwanted=()):
    def draw(sample, rng):
        if sample["n"] in bad:
            raise mk.MediaError("it is bad", reason="bad")
        return sample | {"draw": rng.random()}

    ds = mk.from_items({"n": n} for n in range(count))
    return ds.filter(lambda sample: sample["n"] not in unwanted, reason="unwanted").map(draw)


def counts(report):
    parts = report.delivered, report.filtered, report.failed, report.left_over, report.pending
    assert report.read == sum(parts)
    return parts


def test_real_files_give_identical_batches_with_any_workers(files):
    names = [
        "h264.ts",
        "hevc.mp4",
        "empty.mp4",
        "vp9.webm",
        "exif_6.jpg",
        "animated.gif",
        "html.jpg",
        "rotate_90.mp4",
        "h264.avi",
    ]
    ds = mk.from_items(files / name for name in names).map(mk.Decode(clips=mk.clips.window(4), images_as_video=True))
    runs = []
    for workers, executor in ((0, "process"), (1, "process"), (3, "process"), (1, "thread"), (3, "thread")):
        with mk.Loader(ds, batch_size=3, shuffle=True, seed=1, workers=workers, executor=executor) as loader:
            runs.append([list(loader), list(loader)])
            assert counts(loader.report()) == (7, 0, 2, 0, 0)
        for epoch, expected in zip(runs[-1], runs[0], strict=True):
            assert keys(epoch) == keys(expected)
            assert all(
                a["video"].equal(b["video"]) and a["times"].equal(b["times"])
                for a, b in zip(epoch, expected, strict=True)
            )
    starts = [{}, {}]
    for epoch, found in zip(runs[0], starts, strict=True):
        for batch in epoch:
            for key, frames, indices in zip(batch["key"], batch["video"], batch["frame_indices"], strict=True):
                found[key] = int(indices[0])
                assert key.endswith(".jpg") or barcodes(frames) == indices.tolist()
    assert list(starts[0]) != list(starts[1]) and starts[0].keys() == starts[1].keys() and starts[0] != starts[1]


def test_epochs_and_seeds():
    loader = mk.Loader(numbers(30), batch_size=4, shuffle=True, workers=0)
    epochs = [comparable(loader) for _ in range(3)]
    assert len({tuple(keys(epoch)) for epoch in epochs}) == 3
    assert all(sorted(map(int, keys(epoch))) == list(range(30)) for epoch in epochs)
    loader.set_epoch(1)
    assert comparable([next(iter(loader))]) == epochs[1][:1]
    assert comparable(loader) == epochs[2]
    assert keys(mk.Loader(numbers(30), shuffle=True, seed=1, workers=0)) not in map(keys, epochs)


def test_a_new_iterator_ends_the_old_one_loudly():
    loader = mk.Loader(numbers(9), workers=0)
    old = iter(loader)
    next(old)
    assert len(keys(loader)) == 9
    with pytest.raises(RuntimeError, match="ended"):
        next(old)


def test_a_filter_changes_no_draw_and_global_generators_are_untouched():
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    (whole,), (part,) = (
        mk.Loader(ds, batch_size=9, shuffle=True, workers=0)
        for ds in (numbers(9), numbers(9).filter(lambda s, rng: rng.random() < 0.5))
    )
    draws = dict(zip(whole["key"], whole["draw"].tolist(), strict=True))
    assert 0 < len(part["key"]) < 9 and part["draw"].tolist() == [draws[key] for key in part["key"]]
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


@pytest.mark.parametrize("workers", [0, 2])
def test_every_sample_is_accounted_for(workers):
    loader = mk.Loader(numbers(12, bad={1, 11}, unwanted={2}), batch_size=4, drop_last=True, workers=workers)
    assert counts(loader.report()) == (0, 0, 0, 0, 0) and loader.report().failures.empty
    with warnings.catch_warnings(record=True, action="always") as caught:
        seen = [counts(loader.report()) for _ in loader]
    assert seen == [(4, 1, 1, 0, 0), (8, 1, 1, 0, 0)] and len(loader) == 3
    assert len(caught) == 1 and "it is bad" in str(caught[0].message)
    report = loader.report()
    assert counts(report) == (8, 1, 2, 1, 0)
    assert report.failures[["key", "stage", "reason", "outcome"]].values.tolist() == [
        ["1", "draw", "bad", "failed"],
        ["2", "filter", "unwanted", "filtered"],
        ["11", "draw", "bad", "failed"],
    ]
    assert report.left_overs[["key", "reason"]].values.tolist() == [["10", "drop_last"]]
    assert set(report.timings) == {"source", "filter", "draw", "queues", "collate", "waiting"}


class Awkward(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


@pytest.mark.parametrize("workers, executor", [(0, "process"), (2, "thread"), (2, "process")])
@pytest.mark.parametrize(
    "fault, kind",
    [
        (lambda s: 1 / 0, ZeroDivisionError),
        (lambda s: s["missing"], KeyError),
        (lambda s: None, TypeError),
        (lambda s: Path("/no/such/file").read_bytes(), FileNotFoundError),
        (lambda s: next(iter([])), RuntimeError),
    ],
)
def test_a_bug_is_raised_with_its_key_after_the_batches_before_it(workers, executor, fault, kind):
    ds = numbers(9).map(lambda sample: fault(sample) if sample["n"] == 5 else sample)
    loader, seen = mk.Loader(ds, batch_size=2, workers=workers, executor=executor, device="cpu"), []
    with pytest.raises(kind, match="sample '5'"):
        for batch in loader:
            seen += batch["key"]
    assert seen == ["0", "1", "2", "3"] and counts(loader.report()) == (4, 0, 0, 0, 1)
    mended = mk.Loader(numbers(9), batch_size=2, workers=0)
    mended.load_state_dict(loader.state_dict())
    assert keys(mended) == ["4", "5", "6", "7", "8"]


def test_errors_that_do_not_pickle_still_arrive():
    class Blurry(mk.MediaError):
        def __init__(self, score, limit):
            super().__init__(f"{score} is under {limit}", reason="blurry")

    def step(sample):
        if sample["n"]:
            raise Blurry(1, 2) if sample["n"] == 1 else Awkward("this", "that")
        return sample

    loader = mk.Loader(numbers(3).map(step), workers=1)
    with pytest.raises(RuntimeError, match=r"Awkward: this and that \[sample '2'"):
        list(loader)
    assert loader.report().failures[["reason", "message"]].values.tolist() == [["blurry", "1 is under 2"]]


def test_runs_that_give_up():
    for ds, options, expected, words in (
        (numbers(5, bad=range(5)), {}, "nothing_delivered", r"5 failed \(bad\)"),
        (numbers(5, unwanted=range(5)), {}, "nothing_delivered", "unwanted"),
        (numbers(5), {"batch_size": 8, "drop_last": True}, "nothing_delivered", "drop_last"),
        (numbers(0), {}, "nothing_delivered", "empty"),
        (numbers(10**4, bad=range(10**4)), {}, "too_many_failures", "100 of 100"),
        (numbers(20, bad=range(5)), {"max_failure_rate": 0.2}, "too_many_failures", "5 of 20"),
        (numbers(20, bad={7}), {"on_error": "raise"}, "bad", "sample '7'"),
    ):
        with pytest.raises(mk.MediaError, match=words) as caught:
            list(mk.Loader(ds, workers=0, **options))
        assert caught.value.reason == expected
    assert len(keys(mk.Loader(numbers(20, bad=range(5)), max_failure_rate=0.25, workers=0))) == 15


@pytest.mark.parametrize("seed", range(40))
def test_resume_gives_exactly_the_rest(seed):
    rng = random.Random(seed)
    count = rng.randint(30, 150)
    ds = numbers(count, bad=rng.sample(range(count), 4), unwanted=rng.sample(range(count), 4))
    options = {"batch_size": rng.randint(1, 7), "shuffle": rng.random() < 0.7, "drop_last": rng.random() < 0.5}
    options |= {"seed": seed, "world_size": (size := rng.randint(1, 2)), "rank": rng.randrange(size)}

    def make():
        engine = {"workers": rng.choice([0, 1, 3]), "executor": rng.choice(["thread", "thread", "process"])}
        return mk.Loader(ds, **options, **engine, device=rng.choice([None, "cpu"]))

    with make() as first, make() as second:
        first.set_epoch(3)
        states, batches = [first.state_dict()], []
        for batch in first:
            batches += comparable([batch])
            states.append(json.loads(json.dumps(first.state_dict())))
        report, finished, following = first.report(), first.state_dict(), comparable(first)
        for cut in (0, rng.randrange(len(states)), len(batches)):
            second.load_state_dict(states[cut])
            assert second.state_dict() == states[cut]
            if rng.random() < 0.5:
                second.set_epoch(3)
            assert comparable(second) == batches[cut:]
            assert counts(second.report()) == counts(report) and second.report().failures.equals(report.failures)
        assert comparable(second) == following
        second.load_state_dict(finished)
        assert comparable(second) == following


def test_resume_runs_nothing_twice_and_the_state_stays_small():
    ran = []
    ds = numbers(5000, unwanted=range(0, 5000, 2)).map(lambda sample: ran.append(sample["n"]) or sample)
    loader = mk.Loader(ds, batch_size=2000, workers=0)
    next(iter(loader))
    state = loader.state_dict()
    assert len(json.dumps(state | {"older": []})) < 10_000  # but for the keys of failures
    ran.clear()
    loader.load_state_dict(state)
    assert len(keys(loader)) == 500 and ran == list(range(4001, 5000, 2))
    assert counts(loader.report()) == (2500, 2500, 0, 0, 0)


def test_a_stored_version_1_state_resumes():
    """Stored states must keep working: this also pins the shuffle and the draws."""
    stored = json.loads(Path(__file__).with_name("stored").joinpath("loader_state_v1.json").read_text())
    loader = mk.Loader(numbers(12, bad={3}), batch_size=2, shuffle=True, seed=4, workers=0)
    loader.load_state_dict(stored["state"])
    assert comparable(loader) == stored["remaining"]


def test_a_foreign_state_is_refused_by_name():
    state = mk.Loader(numbers(9)).state_dict()
    for loader, given, words in (
        (mk.Loader(numbers(8)), state, "records was 9 and is 8"),
        (mk.Loader(mk.from_items({"key": f"k{n}"} for n in range(9))), state, "keys was"),
        (mk.Loader(numbers(9), seed=1, batch_size=2), state, "seed was 0.*batch_size was 1"),
        (mk.Loader(numbers(9)), state | {"version": 5}, "version 5"),
        (mk.Loader(numbers(9)), state | {"cursor": 10}, "damaged"),
        (mk.Loader(numbers(9)), {"version": 1}, "damaged"),
        (mk.Loader(numbers(9)), {}, "not the state"),
    ):
        with pytest.raises(ValueError, match=words):
            loader.load_state_dict(given)


def test_ranks_cover_the_epoch_once(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    shares = []
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        shares += keys(mk.Loader(numbers(20), batch_size=3, shuffle=True, workers=0))
    assert sorted(map(int, shares)) == list(range(20))
    assert keys(mk.Loader(numbers(2), workers=0)) == []


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"workers": -1},
        {"executor": "ray"},
        {"seed": 1.5},
        {"timeout": 0},
        {"on_error": "ignore"},
        {"max_failure_rate": 2},
        {"rank": 2, "world_size": 2},
        {"world_size": 2},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mk.Loader(numbers(3), **options)


def test_a_failure_names_the_file_unless_its_key_does(tmp_path):
    rows = [{"key": "7", "image": tmp_path / "gone.jpg"}, {"key": "a.jpg", "image": tmp_path / "a.jpg"}, {}]
    (tmp_path / "a.jpg").touch()
    loader = mk.Loader(mk.from_items(rows).map(mk.Decode()), workers=0)
    with pytest.warns(UserWarning) as warned:
        assert len(list(loader)) == 1
    assert str(warned[0].message).startswith(f"skipped 7: no such file ({tmp_path}/gone.jpg).")
    assert repr(loader.report()).splitlines()[1:3] == [
        f"  1 failed (not_found), such as 7: no such file ({tmp_path}/gone.jpg)",
        "  1 failed (empty), such as a.jpg: the file has no bytes",
    ]


def test_a_subclass_of_decode_gets_a_generator_for_images_too():
    class Noisy(mk.Decode):
        def __call__(self, sample, rng=None):
            return sample | {"draw": rng.random()}

    ds = mk.from_items([{"image": b""}] * 2).map(Noisy())
    assert ds[0]["draw"] == ds[0]["draw"] != ds[1]["draw"]
