"""Cuts beside PySceneDetect, duplicates beside pHash, and a million fingerprints."""

import resource
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import edits
import imagehash
import numpy as np
import pandas as pd
import scenedetect
from lookalikes import KINDS
from PIL import Image
from timing import as_ratio, header, race, row

import mediakit as mk
from mediakit.data.duplicates.fingerprints import SIZE, as_prints
from mediakit.data.duplicates.neighbours import groups

EVERY = ["cuts", "motion", "sharpness", "brightness", "bars", "fingerprint"]
FILMS = {"tuning": 10, "held out": 20}
Truth = list[tuple[str, int, int]]


def _measured(paths: Sequence[Path], measures: list[str], **options: Any) -> pd.DataFrame:
    return mk.measure(mk.from_items(paths), None, measures=measures, progress=False, **options)


def _adaptive(path: Path) -> list[int]:
    return [start.frame_num for start, _ in scenedetect.detect(str(path), scenedetect.AdaptiveDetector())[1:]]


def _score(found: list[list[int]], truths: list[Truth]) -> list[str]:
    """A cut is right within two frames of a transition, and once."""
    hits, every, false = Counter[str](), Counter[str](), 0
    for cuts, truth in zip(found, truths, strict=True):
        matched = [kind for kind, first, last in truth if any(first - 2 <= cut <= last + 2 for cut in cuts)]
        hits.update(matched)
        every.update(kind for kind, _, _ in truth)
        false += len(cuts) - len(matched)

    def f1(right: int, wanted: int) -> str:
        return f"{2 * right / (right + false + wanted):.3f}"

    kinds = [f"{hits[kind]} of {every[kind]}" for kind in ("hard", "fade", "dissolve")]
    return [f1(hits.total(), every.total()), f1(hits["hard"], every["hard"]), *kinds, str(false)]


def cut_accuracy(part: str) -> None:
    films = edits.films(part, FILMS[part])
    ours = [[round(25 * cut) for cut in cuts] for cuts in _measured(list(films), ["cuts"])["cuts"]]
    header(f"cuts, {part}", "F1", "F1 of hard cuts", "hard", "fades", "dissolves", "false")
    row("mediakit", *_score(ours, list(films.values())))
    row("PySceneDetect, adaptive", *_score(list(map(_adaptive, films)), list(films.values())))


def cut_speed(rounds: int) -> None:
    header("films", "PySceneDetect's cuts, s", "all measures, s", "ratio", "in one process, s", "ratio", "CPU time")
    for count, size in ((8, (640, 360)), (4, (1280, 720))):
        paths = list(edits.films("held out", count, size))
        runners = {
            "peer": lambda paths=paths: list(map(_adaptive, paths)),
            "ours": lambda paths=paths: _measured(paths, EVERY),
            "alone": lambda paths=paths: _measured(paths, EVERY, workers=0),
        }
        (peer, ours, alone), cpu = (ms / 1000 for ms in race(runners, rounds // 2).values()), []
        for name in ("peer", "alone"):
            began = process_time()
            runners[name]()
            cpu.append(process_time() - began)
        cells = f"{peer:.2f}", f"{ours:.2f}", as_ratio(peer / ours), f"{alone:.2f}", as_ratio(peer / alone)
        row(f"{count} at {size[1]}p", *cells, as_ratio(cpu[0] / cpu[1]))


def _phash(path: Path) -> np.ndarray[Any, Any]:
    """Of a video, that of its middle frame."""
    if path.suffix == ".jpg":
        return imagehash.phash(Image.open(path)).hash.ravel()
    frame = mk.Video(path).read(mk.clips.segments(1)).frames[0]
    return imagehash.phash(Image.fromarray(frame.permute(1, 2, 0).numpy())).hash.ravel()


def _pair_scores(found: np.ndarray[Any, Any], paths: list[Path]) -> list[str]:
    """Over all pairs of files; and for each change, the share that is grouped with its original."""
    originals, changes = np.array([path.stem.split("-") for path in paths]).T
    said, true = (np.triu(labels[:, None] == labels, 1) for labels in (found, originals))
    home = dict(zip(originals[changes == "none"], found[changes == "none"], strict=True))
    with_original = found == [home[original] for original in originals]
    shares = [(said & true).sum() / true.sum(), (said & true).sum() / said.sum()]
    return [f"{share:.3f}" for share in [*shares, *(with_original[changes == own].mean() for own in edits.CHANGES)]]


def copy_accuracy(part: str, kind: str | None = None) -> pd.DataFrame:
    paths = sorted(edits.copies(part, kind).iterdir())
    facts = _measured(paths, ["fingerprint"])
    header(f"{len(paths):,} {kind or 'files'}, {part}", "recall", "precision", *edits.CHANGES)
    row("mediakit", *_pair_scores(mk.duplicates(facts).to_numpy(), paths))
    hashes, kinds = np.array(list(map(_phash, paths))), np.array([path.suffix for path in paths])
    apart = (hashes[:, None] != hashes).sum(2) + 64 * (kinds[:, None] != kinds)
    for bits in (4, 10, 14):
        found = groups(len(paths), iter([np.nonzero(apart <= bits)]), lambda a, _: np.ones(len(a), bool))
        row(f"pHash, within {bits} bits", *_pair_scores(found, paths))
    return facts.set_axis([path.stem for path in paths])


def _group_many(real: pd.DataFrame, count: int) -> tuple[float, float, float, float]:
    """Random fingerprints with the spread and correlations of the real ones; a tenth are altered as real copies are.

    Each has the detail of a real original, or of one of its copies.
    """
    prints, rng = as_prints(real["fingerprint"].tolist()).astype(np.float32), np.random.default_rng(0)
    originals = prints[real.index.get_indexer([f"{key.split('-')[0]}-none" for key in real.index])]
    altered = real.index[is_altered := ~real.index.str.contains("none|mirrored|all")]
    errors, stored = (prints - originals)[is_altered, :248], real["fingerprint"]
    details = [(stored[f"{key.split('-')[0]}-none"][SIZE:], stored[key][SIZE:]) for key in altered]
    spread = np.linalg.cholesky(np.cov(prints[:, :248].T) + np.eye(248)).astype(np.float32)
    made, copies = np.tile(np.int8([*[0] * 248, 40, 0, 18, -128, 0, 0, 0, 2]), (count, 1)), count // 10
    for start in range(0, count, 10_000):
        terms = rng.standard_normal((10_000, 248), np.float32) @ spread.T + prints[:, :248].mean(0)
        made[start : start + 10_000, :248] = terms.clip(-127, 127)
    models = rng.integers(len(errors), size=count - copies)
    made[-copies:, :248] = (made[:copies, :248] + errors[models[:copies]]).clip(-127, 127)
    ends = [details[model][0] for model in models] + [details[model][1] for model in models[:copies]]
    column = [bytes(start) + end for start, end in zip(made, ends, strict=True)]
    table = pd.DataFrame({"fingerprint": column}, pd.Index(map(str, range(count)), dtype=str))
    del made, column
    began, found = perf_counter(), mk.duplicates(table).to_numpy()
    seconds, linked = perf_counter() - began, (found[:copies] == found[-copies:]).sum()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return seconds, peak, linked / copies, count - found.max() - 1 - linked


def many_copies(real: pd.DataFrame) -> None:
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        seconds, peak, recall, false = pool.submit(_group_many, pd.DataFrame(real), 10**6).result()
    header("fingerprints", "seconds", "the process's peak, GB", "copies found", "false links")
    row("1,000,000", f"{seconds:.0f}", f"{peak:.2f}", f"{recall:.3f}", false)


def _accuracy(part: str) -> pd.DataFrame:
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    cut_accuracy(part)
    for kind in KINDS:
        copy_accuracy(part, kind)
    return copy_accuracy(part)


def curation(rounds: int) -> None:
    many_copies(_accuracy("held out"))


def curation_tuning(rounds: int) -> None:
    """On the files that thresholds may be chosen with."""
    _accuracy("tuning")
