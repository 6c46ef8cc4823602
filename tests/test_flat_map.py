"""One record, many samples."""

import os
import random
import tracemalloc
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import comparable, keys, picture, reasons, run, saved, write_files, write_tar

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.testing.server import serve

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
QUIET = {"workers": 0, "progress": False}
ENGINES = [{"workers": 0}, {"workers": 2, "executor": "thread"}, {"workers": 2}]


def counts(report):
    parts = report.delivered, report.filtered, report.failed, report.left_over, report.pending
    assert report.read == sum(parts)
    return parts


def parts(sample):
    """Record n gives n children. Record 2 fails at once, 4 after two children, and 5 fails one of them itself."""
    for number in range(sample["n"]):
        if sample["n"] == 2 or (sample["n"], number) == (4, 2):
            raise mk.MediaError("it breaks off", reason="broken")
        yield mk.MediaError("one is bad", reason="bad_part") if (sample["n"], number) == (5, 1) else {"part": number}


def later(sample, rng):
    if sample["key"] == "3@1":
        raise mk.MediaError("it is bad", reason="bad")
    return sample | {"draw": rng.random()}


parts.version = later.version = 1
GOOD = ["1@0", "3@0", "3@2", "4@0", "4@1", "5@0", "5@2", "5@3", "5@4"]
BAD = {"0": "no_samples", "2": "broken", "3@1": "bad", "4@2": "broken", "5@1": "bad_part"}


def family(streamed=False):
    ds = mk.from_items({"n": n} for n in range(6))
    return (ds.repeat().take(6) if streamed else ds).flat_map(parts).map(later)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("streamed", [False, True])
def test_keys_draws_and_accounts(engine, streamed):
    samples, report = run(family(streamed), batch_size=4, **engine)
    assert [sample["key"] for sample in samples] == GOOD and reasons(report) == BAD
    assert counts(report) == (9, 1, 4, 0, 0) and len({sample["draw"] for sample in samples}) == 9
    assert samples == run(family())[0]


def test_what_has_no_length_says_so():
    for use in (len, lambda ds: ds[0], lambda ds: len(mk.Loader(ds))):
        with pytest.raises(TypeError, match="flat_map"):
            use(family())
    assert len(mk.Loader(family(), steps=3)) == 3 and "6 records > parts > later" in repr(family())
    assert [sample["key"] for sample in family().take(2).repeat(2)] == ["1@0", "1#1@0"]


@pytest.mark.parametrize("wrong", [lambda s: s, lambda s: None, lambda s: [1], lambda s: (1 / n for n in [0])])
def test_a_bug_is_raised_with_the_key(wrong):
    with pytest.raises((TypeError, ZeroDivisionError), match="sample '0'"):
        run(mk.from_items([{}]).flat_map(wrong))


def test_children_keep_notes_and_own_keys_and_split_again():
    def twice(sample):
        return [{"image": sample["image"], "key": "ignored", "parent": sample["key"]}] * 2

    own = mk.from_items([{"key": "a", "image": picture(0, (64, 64))}]).map(mk.Bucket(resolution=32, multiple=16))
    ds = mk.mix({"set": own.flat_map(twice).flat_map(twice).map(mk.Decode())})
    (batch,) = mk.Loader(ds, batch_size=4, workers=0)
    assert batch["key"] == ["set/a@0@0", "set/a@0@1", "set/a@1@0", "set/a@1@1"]
    assert batch["parent"] == ["a@0", "a@0", "a@1", "a@1"] and batch["image"].shape == (4, 3, 32, 32)


def test_global_draws_inside_a_generator_do_not_depend_on_pages():
    ds = mk.from_items([{}] * 2).flat_map(lambda s: ({"draw": random.random()} for _ in range(300))).map(dict.copy)
    draws = [[sample["draw"] for sample in samples] for samples in (ds, run(ds)[0], run(ds, workers=2)[0])]
    assert draws[0] == draws[1] == draws[2] and len(set(draws[0])) == 600


@pytest.mark.parametrize("streamed", [False, True])
def test_exclude_takes_childrens_keys(streamed):
    samples, report = run(family(streamed).exclude(["0", "2", "3@1", "4@2", "5@1", "5@4", "1@0"]))
    assert [sample["key"] for sample in samples] == GOOD[1:-1] and counts(report) == (7, 0, 0, 0, 0)


def test_children_are_downloaded_and_made_from_downloads(tmp_path):
    write_files(tmp_path, {f"{n}.jpg": picture(10 * n) for n in range(4)} | {"list.bin": "3 9 1"})
    with serve(tmp_path) as server:
        url, fetch = server.url, mk.Fetch(allow_private=True)
        ds = mk.from_items([{"url": f"{url}/list.bin"}] * 2).map(fetch)
        ds = ds.flat_map(lambda s: [{"url": f"{url}/{n}.jpg"} for n in s["image"].decode().split()])
        for engine in ENGINES:
            samples, report = run(ds.map(fetch, mk.Decode()), **engine)
            assert [int(sample["image"].max()) for sample in samples] == [30, 10] * 2
            assert list(reasons(report)) == ["0@1", "1@1"]


def scatter(sample, rng):
    for number in range(rng.integers(0, 7)):
        if rng.random() < 0.05:
            raise mk.MediaError("it breaks off")
        yield {"image": picture(0, (16, 16 + 16 * (number % 2))), "input_ids": rng.integers(1, 9, rng.integers(1, 20))}


def spoil(sample, rng):
    if rng.random() < 0.15:
        raise mk.MediaError("spoilt") if rng.random() < 0.5 else mk.Filtered("unwanted")
    return sample


def scenario(folder, rng, streams):
    write_tar(folder / "a.tar", {f"{n}.txt": "x" for n in range(14)})
    plain = mk.from_items({"image": picture(0), "input_ids": [1] * n} for n in range(1, 6))
    ds = mk.from_shards(folder / "a.tar", stream=streams).flat_map(scatter)
    ds = rng.choice([ds, ds.flat_map(lambda s, rng: [s] * rng.integers(3)), mk.mix([ds, plain])])
    batcher = rng.choice(["fixed", "buckets", "tokens", "packed"])
    steps = [mk.Bucket(resolution=32, multiple=16)] * (batcher == "buckets") + [mk.Decode(), spoil]
    options = {"batch_size": 3} if batcher in ("fixed", "buckets") else {"batch_tokens": 40}
    options |= {"collate": mk.Collate(pad_id=0, pack=batcher == "packed"), "drop_last": rng.random() < 0.3}
    return ds.map(*steps), options | {"shuffle": True, "group_window": rng.choice([5, None]), "shuffle_buffer": 6}


@pytest.mark.parametrize("seed", range(24))
def test_resuming_between_any_two_children(tmp_path, seed):
    ds, options = scenario(tmp_path, rng := random.Random(seed), streams=seed % 2)
    loader, batches, states = mk.Loader(ds, workers=0, **options), [], []
    for batch in loader:
        batches.append(batch)
        states.append(saved(loader))
        counts(loader.report())
    assert any(state["children"] for state in states)
    for cut in rng.sample(range(len(states)), 4):
        resumed = mk.Loader(ds, workers=rng.choice([0, 2]), executor="thread", **options)
        resumed.load_state_dict(states[cut])
        assert comparable(resumed) == comparable(batches[cut + 1 :])
        assert counts(resumed.report()) == counts(loader.report())
        assert comparable([resumed.replay(batches[cut].ticket)]) == comparable(batches[cut : cut + 1])


@pytest.mark.parametrize("seed", range(16))
def test_other_ranks_or_no_order_get_the_remaining_children(tmp_path, seed):
    ds, options = scenario(tmp_path, rng := random.Random(seed), streams=False)
    options |= {"drop_last": False, "max_failure_rate": 1, "executor": "thread", "ordered": seed % 2 == 0}
    whole, given, states = mk.Loader(ds, workers=0, **options), [], None
    for ranks, most in zip(rng.choice([[2, 3, 1], [1, 2, 2], [3, 1, 2]]), (1, 1, 999), strict=True):
        loaders = [mk.Loader(ds, workers=2, rank=n, world_size=ranks, **options) for n in range(ranks)]
        for loader in loaders:
            states is None or loader.load_state_dict(states)
            if not saved(loader)["finished"]:
                given += keys(batch for _, batch in zip(range(most), loader._even_if_empty(), strict=False))
        states = list(map(saved, loaders))
    assert sorted(given) == sorted(keys(whole))
    assert sum(loader.report().read for loader in loaders) == whole.report().read


def test_resuming_runs_no_later_step_twice_and_survives_a_parent_that_now_fails():
    ran, broken = [], []

    def ten(sample):
        if broken and sample["key"] == "0":
            raise mk.MediaError("it is gone")
        return [{}] * 10

    ds = mk.from_items([{}] * 2).flat_map(ten).map(lambda sample: ran.append(sample["key"]) or sample)
    next(iter(loader := mk.Loader(ds, batch_size=4, workers=0)))
    state = saved(loader)
    ran.clear()
    loader.load_state_dict(state)
    assert keys(loader) == ran == [f"0@{n}" for n in range(4, 10)] + [f"1@{n}" for n in range(10)]
    broken.append(True)
    loader.load_state_dict(state)
    assert len(keys(loader)) == 10 and counts(loader.report()) == (14, 0, 1, 0, 0)
    with pytest.raises(ValueError, match="ten was"):
        mk.Loader(mk.from_items([{}] * 2), batch_size=4).load_state_dict(state)


@pytest.mark.parametrize("engine", ENGINES[::2])
def test_memory_is_bounded_for_100_000_children(tmp_path, engine):
    def many(sample):
        with open(tmp_path / "calls", "a") as log:
            log.write("x")
        return ({"n": n, "data": os.urandom(2000)} for n in range(100_000))  # 200 MB in all

    loader = mk.Loader(mk.from_items([{}]).flat_map(many), batch_size=500, **engine)
    tracemalloc.start()
    total = sum(int(batch["n"].sum()) + (len(str(loader.state_dict())) > 2000) for batch in loader)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == sum(range(100_000)) and peak < 20e6 and (tmp_path / "calls").read_text() == "x"


def test_an_endless_generator_ends_with_the_steps():
    ds = mk.from_items([{}]).flat_map(lambda sample: ({"n": n} for n in count()))
    with mk.Loader(ds, batch_size=200, steps=3, workers=1) as loader:
        assert [int(batch["n"][-1]) for _ in range(2) for batch in loader] == [199, 399, 599] * 2


@pytest.mark.parametrize("at", [3, 300])
def test_a_crash_in_the_generator_costs_the_rest_of_its_record_alone(at):
    def fragile(sample):
        for n in range(400):
            if (sample["key"], n) == ("0", at):
                os._exit(1)
            yield {}

    samples, report = run(mk.from_items([{}] * 2).flat_map(fragile), workers=1)
    # The child before the crash is lost with it, since the generator is kept one ahead.
    assert reasons(report) == {f"0@{at - 1}": "crashed"} and len(samples) == at - 1 + 400


def test_a_worker_killed_between_pages_loses_nothing():
    ds, seen = mk.from_items([{}]).flat_map(lambda s: ({"n": n, "pid": os.getpid()} for n in range(2000))), []
    for batch in mk.Loader(ds, batch_size=100, workers=1):
        seen += batch["n"].tolist()
        if len(seen) == 100:
            os.kill(int(batch["pid"][0]), 9)
    assert seen == list(range(2000))


def test_torchs_loader_gets_each_child_once():
    stream = family().to_torch(on_error="replace")
    assert sorted(s["key"] for s in torch.utils.data.DataLoader(stream, None, num_workers=2)) == GOOD


def test_check_and_the_views():
    assert counts(mk.check(family(), **QUIET)) == (9, 1, 4, 0, 0)
    explorer = mk.explore(family())
    explorer.open(3)
    assert "3@0" in explorer.detail.value and "3@2" in family()._repr_html_()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cache_has_a_record_for_each_child(tmp_path, capsys, workers):
    encoded, data = [], write_files(tmp_path / "data", {"a.png": picture(10, format="PNG"), "b.png": b"junk"})

    def levels(sample):
        for n in range(4):
            yield mk.Filtered("odd") if n == 1 else {"image": sample["image"] + n}

    def encode(batch):
        encoded.extend(batch["pixels"])
        return batch["pixels"][:, 0, 0, 0]

    levels.version, options = 1, {"normalize": None, "progress": False, "workers": workers}

    def served(ds):
        cached = mk.cache(ds, tmp_path / "cache", encoders={"level": mk.Encoder(lambda: encode, version=1)}, **options)
        samples, report = run(cached)
        assert len(cached) == report.read
        return {sample["key"]: int(sample["level"]) for sample in samples}, reasons(report)

    ds = mk.from_folder(data).map(mk.Decode()).flat_map(levels)
    expected = {"a.png@0": 10, "a.png@2": 12, "a.png@3": 13}, {"a.png@1": "odd", "b.png": "not_media"}
    assert served(ds) == served(ds) == expected and len(encoded) == 3
    assert main(["cache", "prune", str(tmp_path / "cache")]) == main(["cache", "info", str(tmp_path / "cache")]) == 0
    assert "samples: 3, and 2 that failed" in capsys.readouterr().out
    assert served(ds.exclude(["a.png@1", "a.png@3", "b.png"])) == ({"a.png@0": 10, "a.png@2": 12}, {})
    assert len(mk.cache(ds, None, encoders={}, **QUIET).exclude(["a.png"])) == 1
    write_files(data, {"a.png": picture(11, (17, 16), "PNG")})
    assert served(ds)[0] == {"a.png@0": 11, "a.png@2": 13, "a.png@3": 14} and len(encoded) == 6


def test_a_caches_variants_may_have_different_children(tmp_path):
    def some(sample, rng):
        return [{"draw": rng.random()} for _ in range(rng.integers(4))]

    some.version = 1
    ds = mk.from_items({"n": n} for n in range(8)).flat_map(some)
    with pytest.raises(ValueError, match="some draws random numbers"):
        mk.cache(ds, None, encoders={}, **QUIET)
    loaders = [mk.Loader(d, workers=0) for d in (ds, mk.cache(ds, tmp_path, encoders={}, variants=2, **QUIET))]
    live, cached = ([comparable(loader) for _ in range(2)] for loader in loaders)
    assert live == cached and keys(live[0]) != keys(live[1])


def test_a_cache_does_not_remember_a_passing_failure_of_a_child(tmp_path):
    down = [True]

    def flaky(sample):
        if down and sample["key"] == "3@2":
            raise mk.MediaError("the network is down", reason="dns")
        return sample

    flaky.version = 1
    ds = family().subset("first:4").subset("end:1").map(flaky)
    assert reasons(run(mk.cache(ds, tmp_path, encoders={}, variants=1, **QUIET))[1]) == {"3@1": "bad", "3@2": "dns"}
    down.clear()
    assert reasons(run(mk.cache(ds, tmp_path, encoders={}, variants=1, **QUIET))[1]) == {"3@1": "bad"}


def written(folder):
    return pd.read_parquet(folder / "manifest.parquet")["key"].tolist()


def test_the_writer_goes_on_between_two_children(tmp_path):
    stop = ["5@2"]

    def interrupt(sample):
        if sample["key"] in stop:
            raise KeyboardInterrupt
        return sample

    with pytest.raises(KeyboardInterrupt):
        mk.write_shards(family().map(interrupt), tmp_path, max_count=2, **QUIET)
    stop.clear()
    report = mk.write_shards(family().map(interrupt), tmp_path, max_count=2, progress=False, workers=1)
    assert written(tmp_path) == GOOD and reasons(report) == BAD
    assert [sample["part"] for sample in mk.from_shards(tmp_path)] == [int(key[-1]) for key in GOOD]


def test_the_writer_retries_just_the_children_that_might_pass(tmp_path):
    down = [True]

    def busy():
        error = mk.MediaError("the server is busy", reason="http_503", retryable=True)
        error.exhausted = True
        return error

    def four(sample):
        for n in range(4):
            if down and (sample["key"], n) == ("1", 2):
                raise busy()
            yield busy() if down and n == 1 else mk.Filtered("first") if n == 0 else {"data": np.arange(n)}

    ds = mk.from_items([{}] * 2).flat_map(four)
    assert counts(mk.write_shards(ds, tmp_path, **QUIET)) == (2, 2, 3, 0, 0)
    down.clear()
    assert counts(mk.write_shards(ds, tmp_path, retry_failed=True, **QUIET)) == (6, 2, 0, 0, 0)
    assert sorted(written(tmp_path)) == [f"{record}@{n}" for record in "01" for n in (1, 2, 3)]
