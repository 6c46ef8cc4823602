"""The whole loader against torchcodec in a DataLoader, and against SPDL."""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import footage
import torch
from footage import SIZES
from peers import SEEK_MODES, SIDE, SpdlBatches, TorchcodecClips
from timing import as_ratio, header, race, row

import mediakit as mk


def loader(rounds: int) -> None:
    header(
        "size",
        "workers",
        "mediakit, videos/s",
        *(f"torchcodec {mode}" for mode in SEEK_MODES),
        "SPDL",
        "against torchcodec",
        "against SPDL",
    )
    for size, count in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = footage.copies([footage.video(source, size, 20) for source in footage.SOURCES], count, Path(folder))
            ds = mk.from_folder(folder).map(mk.Decode(clips=mk.clips.uniform(8), size=SIDE, fit="stretch"))
            for warm in (True, False):
                ours = mk.Loader(ds, batch_size=4, workers=2)

                def epoch(batches: Iterable[Any], warm: bool = warm, count: int = count) -> None:
                    assert sum(len(b["video"] if isinstance(b, dict) else b) for b in batches) == count
                    if isinstance(batches, mk.Loader) and not warm:
                        batches.close()

                options: dict[str, Any] = {"batch_size": 4, "num_workers": 2, "persistent_workers": warm}
                theirs = [torch.utils.data.DataLoader(TorchcodecClips(paths, mode), **options) for mode in SEEK_MODES]
                loaders = [ours, *theirs, SpdlBatches(paths)]
                ms = race({str(n): partial(epoch, each) for n, each in enumerate(loaders)}, rounds // 2)
                ours.close()
                mine, *others, spdl = (1000 * count / value for value in ms.values())
                rates = (f"{rate:.1f}" for rate in (mine, *others, spdl))
                row(
                    size,
                    "running" if warm else "started each epoch",
                    *rates,
                    as_ratio(mine / max(others)),
                    as_ratio(mine / spdl),
                )
