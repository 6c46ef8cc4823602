"""Timing runners against each other, and printing the results as Markdown."""

from collections.abc import Callable
from statistics import median
from time import perf_counter


def race(
    runners: dict[str, Callable[[], object]], rounds: int, clock: Callable[[], float] = perf_counter
) -> dict[str, float]:
    """Median milliseconds. The runners take turns, in a rotating order, after a warm-up round."""
    names, times = list(runners), {name: list[float]() for name in runners}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            began = clock()
            runners[name]()
            times[name].append(1000 * (clock() - began))
    return {name: median(values[1:]) for name, values in times.items()}


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def as_ratio(ratio: float) -> str:
    return f"{ratio:.2f}×"
