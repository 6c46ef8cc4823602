"""The dataset explorer on a table of a million photos with their measurements."""

import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path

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
        keys = [f"photo_{number:07}" for number in range(ROWS)]
        table, marks = Path(folder, "photos.parquet"), Path(folder, "marks.json")
        photo = str(footage.photo(640, 480, tiled=False).resolve())
        pd.DataFrame({"key": keys, "image": photo, "caption": "A photo."}).to_parquet(table, row_group_size=10_000)
        facts = measurements(keys)

        def joined() -> mk.Dataset:
            return mk.from_table(table).join(facts).map(mk.Decode(size=224))

        ds, turns = joined(), count(1)
        opened = mk.explore(ds, marks=marks)

        def move() -> None:
            opened.keep("motion", low := 0.001 * next(turns))
            limits.append(low)

        def sort() -> None:
            opened.sort.value = "sharpness" if opened.sort.value != "sharpness" else "brightness"

        limits: list[float] = []
        jobs: dict[str, Callable[[], object]] = {
            "before exploring: `from_table` and `join`": joined,
            "open: 11 histograms and 10 tiles (target 2)": lambda: mk.explore(ds, marks=marks)._repr_mimebundle_(),
            "move a threshold: the count and 6 tiles (target 0.5)": move,
            "sort by a column": sort,
            "turn the page": opened.next.click,
            "mark a tile": lambda: opened.mark(0),
        }
        times = race(jobs, rounds)
        assert not opened.alert.value and "failed" not in opened.grid.value + opened.edges.value
        assert len(opened.dataset) == opened.choice.kept.sum() <= (~(facts["motion"] < limits[-1])).sum()
    header(f"{ROWS:,} records", "seconds")
    for name, ms in times.items():
        row(name, f"{ms / 1000:.2f}")


if __name__ == "__main__":
    explorer(rounds=7)
