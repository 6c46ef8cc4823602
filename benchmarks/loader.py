"""The whole loader against torchcodec in a DataLoader, and against SPDL."""

import tempfile
from functools import partial
from pathlib import Path

import footage
from footage import SIZES
from peers import SEEK_MODES, SIDE, SpdlBatches, TorchcodecClips
from timing import as_ratio, header, race, row
from torch.utils.data import DataLoader
from training import epoch

import mediakit as mk


def loader(rounds: int) -> None:
    peers = *(f"torchcodec {mode}" for mode in SEEK_MODES), "SPDL"
    header("size", "mediakit, videos/s", *peers, "against torchcodec", "against SPDL")
    for size, count in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = footage.copies([footage.video(source, size, 20) for source in footage.SOURCES], count, Path(folder))
            ds = mk.from_folder(folder).map(mk.Decode(clips=mk.clips.uniform(8), size=SIDE, fit="stretch"))
            clips = [TorchcodecClips(paths, mode) for mode in SEEK_MODES]
            theirs = [DataLoader(each, batch_size=4, num_workers=2, persistent_workers=True) for each in clips]
            with mk.Loader(ds, batch_size=4, workers=2) as ours:
                loaders = [ours, *theirs, SpdlBatches(paths)]
                ms = race({str(n): partial(epoch, each, count) for n, each in enumerate(loaders)}, rounds // 2)
        mine, *others, spdl = (1000 * count / value for value in ms.values())
        rates = (f"{rate:.1f}" for rate in (mine, *others, spdl))
        row(size, *rates, as_ratio(mine / max(others)), as_ratio(mine / spdl))
