"""Choosing by meaning: swapped labels among real pictures, a search of a million embeddings, and a map of 100,000."""

import os
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
import torch
from timing import header, race, row

import mediakit as mk

PICTURES, WIDTH = 1000, 768


def swapped_labels(folder: str) -> None:
    """5% of the labels are changed to another class, in each of five draws."""
    ds = mk.from_folder(folder, labels=True).subset(f"random:{PICTURES}", seed=1)
    embedding = mk.meaning.embedding("facebook/dinov2-small")
    ds = ds.join(mk.measure(ds, os.environ.get("EMBEDDINGS"), measures=embedding, workers=0, progress=False))
    true, shares = pd.Series({sample["key"]: sample["label"] for sample in ds}), []
    for rng in map(np.random.default_rng, range(5)):
        swapped, labels = rng.choice(true.index, len(true) // 20, replace=False), true.copy()
        labels[swapped] = (true[swapped] + rng.integers(1, len(ds.classes), len(swapped))) % len(ds.classes)
        first = mk.meaning.label_doubts(ds.join(labels.rename("label")))["label_doubt"].nlargest(len(true) // 10)
        shares.append(np.isin(swapped, first.index).mean())
    header(f"{len(true):,} pictures of {len(ds.classes)} classes", "mean", "worst draw")
    row("swapped labels among the first 10% shown", f"{np.mean(shares):.1%}", f"{min(shares):.1%}")


def _made_up(rows: int) -> mk.Dataset:
    """Fifty groups of vectors."""
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(rows, WIDTH, generator=generator)
    vectors.view(-1, 50, WIDTH).add_(torch.randn(50, WIDTH, generator=generator) / 2)
    table = pd.DataFrame({"embedding": list(vectors.numpy()), "group": np.arange(rows) % 50})
    return mk.from_table(pd.DataFrame({"caption": ["A sample."] * rows})).join(table)


def _seconds(work: Callable[[], object]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began


def meaning(rounds: int) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(2)  # as in a notebook
    if folder := os.environ.get("CLASS_FOLDERS"):
        swapped_labels(folder)
    header(f"vectors of {WIDTH} numbers", "seconds")
    with tempfile.TemporaryDirectory() as home:
        explorer = mk.explore(_made_up(100_000), marks=Path(home, "marks.json"))
        row("a map of 100,000, with its imports", f"{_seconds(explorer.meaning.toggle_map):.1f}")
        explorer, places = mk.explore(_made_up(1_000_000), marks=Path(home, "marks.json")), count()
        row("the first search of a million", f"{_seconds(lambda: explorer.like(0)):.1f}")
        later = race({"search": lambda: explorer.like(1 + next(places) % 9)}, rounds)["search"]
        row("a later search, with its histogram and tiles", f"{later / 1000:.2f}")
        assert len({tile.row % 50 for tile in explorer.grid.tiles}) == 1
    torch.set_num_threads(threads)
