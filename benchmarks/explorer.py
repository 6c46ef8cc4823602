"""The dataset explorer on a table of a million photos with their measurements."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import footage
import numpy as np
import pandas as pd
from timing import header, race, row

import mediakit as mk

ROWS = 1_000_000


def measurements(keys: list[str]) -> pd.DataFrame:
    """Made up, in the columns of `mk.measure`. Half of the rows lack those that only a video has."""
    rng, is_video = np.random.default_rng(0), np.arange(len(keys)) % 2 == 0
    of_all = {
        "height": rng.choice([360, 480, 720, 1080], len(keys)),
        "width": rng.choice([640, 854, 1280, 1920], len(keys)),
        "caption_length": rng.poisson(60, len(keys)),
        "sharpness": rng.lognormal(-3, 1, len(keys)),
        "brightness": rng.beta(4, 5, len(keys)),
    }
    of_videos = {
        "frames": rng.integers(10, 3000, len(keys)),
        "fps": rng.choice([24, 25, 29.97, 60], len(keys)),
        "duration": rng.lognormal(2, 1, len(keys)),
        "constant_rate": rng.random(len(keys)) < 0.9,
        "has_sound": rng.random(len(keys)) < 0.7,
        "motion": rng.lognormal(-4, 1.5, len(keys)),
    }
    return pd.DataFrame(of_all | {name: np.where(is_video, each, np.nan) for name, each in of_videos.items()}, keys)


def explorer(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        keys = list(map(str, range(ROWS)))
        table = Path(folder, "photos.parquet")
        photo = footage.photo(640, 480, tiled=False)
        pd.DataFrame({"image": [photo.name] * ROWS, "caption": "A photo."}).to_parquet(table, row_group_size=10_000)
        facts = measurements(keys)

        def joined() -> mk.Dataset:
            return mk.from_table(table, root=photo.parent).join(facts).map(mk.Decode(size=224))

        def shown(name: str) -> Any:
            widget = mk.explore(ds, marks=Path(folder, name))
            widget._repr_mimebundle_()
            return widget

        ds, limits = joined(), [0.0]

        def move() -> None:
            limits.append(limits[-1] + 0.001)  # each time among other samples, so no tile is ready
            opened.keep("motion", limits[-1])

        def sort() -> None:
            opened.sort.value = "sharpness" if opened.sort.value != "sharpness" else "brightness"

        began = perf_counter()
        opened = shown("marks.json")
        first = {"the first opening, with its imports": 1000 * (perf_counter() - began)}
        began = perf_counter()
        move()
        first["the first move of a threshold"] = 1000 * (perf_counter() - began)
        opened.mark_page.click()
        jobs: dict[str, Callable[[], object]] = {
            "before exploring: `from_table` and `join`": joined,
            "open: 11 histograms and 10 tiles": lambda: shown("none.json"),
            "the same with marks from earlier": lambda: shown("marks.json"),
            "move a threshold: the count and 6 tiles": move,
            "sort by a column": sort,
            "turn the page": opened.next.click,
            "mark a tile": lambda: opened.mark(0),
        }
        times = race(jobs, rounds) | first
        assert not opened.alert.value and "failed" not in opened.grid.value + opened.edges.value
        assert len(opened.dataset) == opened.choice.kept.sum() <= (~(facts["motion"] < limits[-1])).sum()
    header(f"{ROWS:,} records", "seconds")
    for name, ms in times.items():
        row(name, f"{ms / 1000:.2f}")


if __name__ == "__main__":
    explorer(rounds=7)
