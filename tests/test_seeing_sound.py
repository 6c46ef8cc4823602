"""Sounds, and what `mk.Speech` makes of them, are drawn where their pitch and their time say."""

import numpy as np
import pytest
import torch
import transformers

import mediakit as mk
from mediakit.viz.parts import Group, Photo, Player, Text

RATE = 16000


def leaves(part, kind):
    inner = part.parts if isinstance(part, Group) else [part.inside] if hasattr(part, "inside") else []
    return [part] if isinstance(part, kind) else [leaf for each in inner for leaf in leaves(each, kind)]


def pictures(value):
    photos = leaves(mk.show(value).part, Photo)
    return [np.asarray(photo.image, float) for photo in photos if photo.says in ("a spectrogram", "the features")]


def two_notes(seconds=1):
    """500 Hz, and then 4 kHz."""
    time = np.arange(RATE * seconds) / RATE
    return (np.sin(2 * np.pi * np.where(time < seconds / 2, 500, 4000) * time) / 2).astype(np.float32)


def sounds(*lengths):
    rows = ({"audio": {"array": two_notes(n), "sampling_rate": RATE}, "caption": f"<b>{n} s</b>"} for n in lengths)
    return mk.from_items(rows)


def batch_of(ds):
    (batch,) = mk.Loader(ds, batch_size=len(ds), workers=0)
    return batch


def heights(picture, *shares):
    """Where it is brightest at these shares of its width, from 0 at the bottom to 1."""
    light = picture.sum(2)
    return [1 - light[:, int(share * light.shape[1])].argmax() / len(light) for share in shares]


NOTES = pytest.approx(np.log1p(np.array([500, 4000]) / 700) / np.log1p(8000 / 700), abs=0.06)


def is_striped(picture, share):
    return (picture[:, int(share * picture.shape[1])] == 125).all(1).any()


def test_a_sound_a_sample_and_a_dataset_have_a_spectrogram_and_a_player():
    ds = sounds(1)
    for value in (ds.map(mk.Decode(sample_rate=RATE))[0]["audio"], ds[0], ds):
        (picture,) = pictures(value)
        assert heights(picture, 0.2, 0.8) == NOTES
        (player,) = leaves(mk.show(value).part, Player)
        assert mk.read_audio(player.data).duration == pytest.approx(1, abs=0.1)
    assert "&lt;b&gt;1 s" in mk.show(ds[0])._repr_html_() and "a spectrogram" in ds._repr_html_()


def test_a_batch_stripes_its_padding_and_has_the_transcripts():
    short, long = pictures(batch := batch_of(sounds(1, 2).map(mk.Decode(sample_rate=RATE))))
    assert heights(short, 0.1, 0.4) == NOTES and heights(long, 0.2, 0.8) == NOTES
    assert is_striped(short, 0.55) and not is_striped(short, 0.45) and not is_striped(long, 0.99)
    assert {"<b>1 s</b>", "<b>2 s</b>"} <= {text.text for text in leaves(mk.show(batch).part, Text)}


@pytest.mark.parametrize("length", [0, 1, 100])
def test_next_to_no_sound_is_drawn(length):
    assert mk.show(mk.Audio(samples=torch.zeros(2, length), sample_rate=8000)).image


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize("model", ["Whisper", "AST", "Wav2Vec2"])
def test_speech_shows_the_models_input(model):
    ds = sounds(2, 1).map(mk.Speech(getattr(transformers, f"{model}FeatureExtractor")()))
    batch = batch_of(ds)
    for value in (ds[0], batch, ds):
        low, high = heights(pictures(value)[0], 0.2, 0.7)
        assert low < 0.3 and high > 0.7
        assert "&lt;b&gt;2 s" in mk.show(value)._repr_html_()
    assert is_striped(pictures(batch)[1], 0.97)
    assert len(leaves(mk.show(batch).part, Player)) == (2 if model == "Wav2Vec2" else 0)
    assert "2 sounds (3 s)" in repr(mk.check(ds, workers=0, progress=False))


def test_what_is_done_to_the_features_is_seen():
    batch = batch_of(sounds(2).map(mk.Speech(transformers.WhisperFeatureExtractor())))
    batch["input_features"][:, :, 50:100] = 0
    (picture,) = pictures(batch)
    is_flat = np.ptp(picture, axis=0).max(1) == 0
    assert np.flatnonzero(is_flat)[[0, -1]] / len(is_flat) == pytest.approx([50 / 221, 100 / 221], abs=0.01)
