"""One figure of the engine, from whichever mediakit is first on the path: python probes.py NAME PHOTOS VIDEO"""

import sys
import time
from collections.abc import Callable, Iterable
from statistics import median
from typing import Any

import av
import torch

import mediakit as mk


def drain(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def warm_epoch(loader: mk.Loader, clock: Callable[[], float]) -> float:
    """Seconds for the second epoch."""
    with loader:
        drain(loader)
        began = clock()
        drain(loader)
        return clock() - began


def photos() -> mk.Dataset:
    return mk.from_folder(sys.argv[2]).map(mk.Decode(size=224))


def in_next(**options: Any) -> float:
    """The mean over 40 batches, with a model that takes longer than the workers do."""
    with mk.Loader(photos(), batch_size=16, workers=2, **options) as loader:
        batches, spent = iter(loader), []
        for _ in range(60):
            began = time.perf_counter()
            batch = next(batches)
            spent.append(time.perf_counter() - began)
            time.sleep(0.15)
            del batch
    return 1000 * sum(spent[20:]) / 40


def cpu_per_photo(batch_size: int) -> float:
    ds = photos()
    return 1000 * warm_epoch(mk.Loader(ds, batch_size=batch_size, workers=2), time.process_time) / len(ds)


def cpu_when_saturated() -> float:
    """Workers that hand over a photo at once keep the main process as busy as many real ones would."""
    ds = (
        mk.from_folder(sys.argv[2])
        .repeat(5)
        .map(lambda sample: sample | {"image": torch.empty(3, 224, 224, dtype=torch.uint8)})
    )
    return 1000 * warm_epoch(mk.Loader(ds, batch_size=8, workers=2), time.process_time) / len(ds)


def many_workers() -> float:
    ds = mk.from_items([{}] * 19_200).map(lambda sample: time.sleep(0.02) or sample)  # type: ignore[func-returns-value]
    return 100 * (len(ds) * 0.02 / 64) / warm_epoch(mk.Loader(ds, batch_size=64, workers=64), time.perf_counter)


def overhead(workers: int, *steps: Any) -> float:
    ds = mk.from_items({"n": n} for n in range(30_000)).map(*steps)
    runs = (warm_epoch(mk.Loader(ds, batch_size=64, workers=workers), time.perf_counter) for _ in range(3))
    return 1e6 * median(runs) / len(ds)


def opens(*steps: Any) -> float:
    real, calls = av.open, []

    def counted(*arguments: Any, **options: Any) -> Any:
        calls.append(1)
        return real(*arguments, **options)

    av.open = counted
    mk.from_items([{"video": sys.argv[3]}]).map(*steps)[0]
    return len(calls)


PROBES: dict[str, Callable[[], float]] = {
    "ms in `next()`, 16 photos": in_next,
    "the same, normalised on the CPU": lambda: in_next(normalize="imagenet"),
    "main process's CPU, ms a photo, 8 a batch": lambda: cpu_per_photo(8),
    "the same, 64 a batch": lambda: cpu_per_photo(64),
    "the same, 8 a batch, from workers that do not decode": cpu_when_saturated,
    "% of the ideal rate, 64 workers that sleep 20 ms": many_workers,
    "µs a sample, no workers, a step that does nothing": lambda: overhead(0, dict.copy),
    "the same, a function that might draw, and so is seeded": lambda: overhead(0, lambda sample: dict(sample)),
    "µs a sample, 2 workers, a step that does nothing": lambda: overhead(2, dict.copy),
    "the same, a function that is seeded": lambda: overhead(2, lambda sample: dict(sample)),
    "opens of a video for `Decode`": lambda: opens(mk.Decode(size=224)),
    "for `Quality`, `Bucket` and sound": lambda: opens(mk.Quality(), mk.Bucket(), mk.Decode(audio=True)),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    print(PROBES[sys.argv[1]]())
