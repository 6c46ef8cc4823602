"""From FLAC and MP3 files to Whisper's batches, beside Hugging Face `datasets` with the processor in a `DataLoader`."""

import subprocess
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from timing import as_ratio, header, race, row
from transformers import AutoProcessor

import mediakit as mk
from mediakit.testing.speech import speech_folder, write_sound

BATCH, DISTINCT = 16, 96
ENCODING = {"flac": ["-frame_size", "4096"], "mp3": ["-b:a", "64k"]}  # As in the two sets


def _lengths(kind: str, count: int) -> np.ndarray:
    """LibriSpeech's training sounds are mostly 12 to 16 s with a tail of short ones; Common Voice's are about 5 s."""
    rng = np.random.default_rng(0)
    if kind == "mp3":
        return rng.lognormal(1.6, 0.35, count).clip(1.5, 15)
    return np.where(rng.random(count) < 0.72, rng.normal(14.5, 1.3, count), rng.uniform(2, 12, count))


def _rows(folder: Path, kind: str, count: int) -> list[dict[str, Any]]:
    talk = mk.read_audio(speech_folder() / "talk/talk.ogg", sample_rate=48000 if kind == "mp3" else 16000)
    words = " ".join(sample["caption"] for sample in mk.from_folder(speech_folder() / "sentences"))
    rows = []
    for number, length in enumerate(_lengths(kind, min(count, DISTINCT))):
        first, rate = number * talk.sample_rate // 2, talk.sample_rate
        part = mk.Audio(samples=talk.samples[:, first : first + int(length * rate)], sample_rate=rate)
        write_sound(plain := folder / "plain.wav", part)
        path = folder / f"{number}.{kind}"
        subprocess.run(["ffmpeg", "-v", "error", "-y", "-i", plain, *ENCODING[kind], path], check=True)
        rows.append({"audio": str(path), "caption": words[number : number + int(14 * length)].strip()})
    return [rows[number % len(rows)] for number in range(count)]


def _peer_batch(processor: Any, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    waves = [own["audio"].get_all_samples().data[0].numpy() for own in rows]
    # One by one is quicker on a CPU than a whole batch at once.
    each = [processor.feature_extractor(w, sampling_rate=16000, return_attention_mask=True) for w in waves]
    batch = {name: torch.from_numpy(np.concatenate([own[name] for own in each])) for name in each[0]}
    text = processor.tokenizer([own["caption"] for own in rows], padding=True, return_tensors="pt")
    return batch | {"labels": text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)[:, 1:]}


def _epoch(batches: Iterable[Any], count: int) -> None:
    assert sum(len(batch["input_features"]) for batch in batches) == count


def _race(name: str, rows: list[dict[str, Any]], processor: Any, rounds: int) -> None:
    table = datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio(sampling_rate=16000))
    collate, ds = partial(_peer_batch, processor), mk.from_items(rows).map(mk.Speech(processor))
    first, expected = next(iter(mk.Loader(ds, batch_size=BATCH, workers=0))), collate([table[n] for n in range(BATCH)])
    assert first["labels"].equal(expected["labels"])
    difference = float((first["input_features"] - expected["input_features"]).abs().max())
    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": collate}
    peer = torch.utils.data.DataLoader(table, BATCH, shuffle=True, **options)
    with mk.Loader(ds, batch_size=BATCH, shuffle=True, workers=2) as ours:
        runners = {own: partial(_epoch, batches, len(rows)) for own, batches in {"ours": ours, "peer": peer}.items()}
        mine, theirs = (1000 * len(rows) / spent for spent in race(runners, rounds).values())
    row(name, f"{mine:.0f}", f"{theirs:.0f}", as_ratio(mine / theirs), f"{difference:.0e}")


def _padding(kind: str) -> list[str]:
    """The lengths alone matter, so the sounds are silence at a low rate."""
    sounds = (np.zeros((1, round(100 * length)), np.float32) for length in _lengths(kind, 4000))
    ds = mk.from_items([{"audio": mk.Audio(samples=sound, sample_rate=100)} for sound in sounds])
    shares = []
    for limit in ({"batch_size": 16}, {"batch_seconds": 200}):
        list(loader := mk.Loader(ds, shuffle=True, workers=0, **limit))
        shares.append(f"{loader.report().padding_waste['sound']:.1%}")
    return shares


def speech(rounds: int, count: int = 1280) -> None:
    processor = AutoProcessor.from_pretrained("openai/whisper-tiny", language="en", task="transcribe")
    sets = {"flac": "FLAC at 16 kHz, as in LibriSpeech", "mp3": "MP3 at 48 kHz, as in Common Voice"}
    header("to Whisper's batches, two workers", "mediakit, per s", "datasets", "speed-up", "largest difference")
    with tempfile.TemporaryDirectory() as folder:
        for kind, name in sets.items():
            _race(name, _rows(Path(folder), kind, count), processor, rounds)
    header("padding", "batch_size=16", "batch_seconds=200")
    for kind, name in sets.items():
        row(name, *_padding(kind))
