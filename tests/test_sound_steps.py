"""Crops by seconds, batches by seconds and transforms of sound."""

import json

import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from transformers import ASTFeatureExtractor, Wav2Vec2FeatureExtractor, WhisperFeatureExtractor

import mediakit as mk
from mediakit.core.audio import as_wav
from mediakit.core.limits import Limits
from mediakit.decode.audio.plain import read_plain
from mediakit.decode.audio.track import Track
from mediakit.io.location import locate
from mediakit.testing.samples import sample_folder
from mediakit.testing.speech import write_sound

RATE = 8000
MONO = {"sample_rate": RATE, "channels": 1}


def audio(wave, rate=RATE):
    return mk.Audio(samples=np.atleast_2d(np.asarray(wave, np.float32)), sample_rate=rate)


def ramp(seconds):
    "Each sample tells its own place."
    return audio(np.arange(round(seconds * RATE)) / 32768)


def tone(pitch, seconds=1, rate=RATE):
    return audio(0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate), rate)


def pitch_of(sound):
    return np.abs(np.fft.rfft(sound.samples[0].numpy())).argmax() / sound.duration


def places(wave):
    return (wave.flatten() * 32768).round().long().tolist()


def of(*sounds, **fields):
    return mk.from_items([{"audio": sound, **fields} for sound in sounds])


@pytest.fixture(params=["a.wav", "a.flac", "decoded"])
def four_seconds(request, tmp_path):
    if request.param == "decoded":
        return ramp(4)
    write_sound(tmp_path / request.param, ramp(4))
    return tmp_path / request.param


@pytest.mark.parametrize(("position", "first"), [("start", 0), ("center", 12000), ("end", 24000), (0.25, 6000)])
def test_a_crop_is_exact(four_seconds, position, first):
    for sampler in (mk.clips.seconds(1, position=position), mk.clips.window(4, fps=4, position=position)):
        crop = of(four_seconds).map(mk.Decode(clips=sampler, **MONO))[0]["audio"]
        assert places(crop.samples) == list(range(first, first + RATE)) and not crop.padding


def test_random_crops_are_seeded_and_cover_the_sound(four_seconds):
    def firsts(seed):
        ds = of(four_seconds).repeat(40).map(mk.Decode(clips=mk.clips.seconds(1), **MONO))
        (batch,) = mk.Loader(ds, batch_size=40, seed=seed, workers=0)
        assert batch["audio_mask"].all() and (batch["audio"].diff() * 32768 == 1).all()
        return places(batch["audio"][:, 0, 0])

    assert firsts(0) == firsts(0) != firsts(1)
    assert min(firsts(0)) < 4000 and max(firsts(0)) > 20000


def test_a_short_sound_is_padded_looped_or_refused(four_seconds):
    def crop(short):
        return of(four_seconds).map(mk.Decode(clips=mk.clips.seconds(9, short=short), **MONO))[0]["audio"]

    assert (places(crop("pad").samples), crop("pad").padding) == ([*range(32000), *[0] * 40000], 40000)
    assert (places(crop("loop").samples), crop("loop").padding) == ([*range(32000), *range(32000), *range(8000)], 0)
    with pytest.raises(mk.MediaError, match=r"lasts 4\.00 s"):
        crop("error")


def test_a_crop_stays_in_its_span_and_views_are_spread(tmp_path):
    write_sound(tmp_path / "a.flac", ramp(4))
    ds = of(tmp_path / "a.flac", span=mk.Span(1, 3))
    (batch,) = mk.Loader(ds.map(mk.Decode(clips=mk.clips.seconds(1), views=mk.Views(clips=3), **MONO)), workers=0)
    assert batch["audio"].shape == (1, 3, 1, RATE) and places(batch["audio"][..., 0]) == [8000, 12000, 16000]
    long = ds.map(mk.Decode(clips=mk.clips.seconds(3), **MONO))[0]["audio"]
    assert places(long.samples) == [*range(8000, 24000), *[0] * 8000]


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
def test_only_the_crop_is_decoded(tmp_path, name):
    write_sound(tmp_path / name, tone(440, 60))
    small = {"max_bytes": 300_000, **MONO}
    with pytest.raises(mk.MediaError, match="max_bytes"):
        of(tmp_path / name).map(mk.Decode(**small))[0]
    crop = of(tmp_path / name).map(mk.Decode(clips=mk.clips.seconds(1, position="end"), **small))[0]["audio"]
    assert (pitch_of(crop), crop.padding) == (440, 0)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_a_cut_off_sound_fails_wherever_the_crop_falls(tmp_path, name):
    write_sound(tmp_path / name, audio(np.random.default_rng(0).uniform(-0.5, 0.5, 10 * RATE)))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100_000])
    with pytest.raises(mk.MediaError, match="cut off"):
        of(tmp_path / name).map(mk.Decode(clips=mk.clips.seconds(1, position="start")))[0]


@pytest.mark.parametrize("sampler", [mk.clips.window(4), [0, 1], mk.clips.at_times([1]), lambda timeline, rng: [0]])
def test_a_sampler_of_frames_is_refused_on_a_sound(sampler):
    with pytest.raises(TypeError, match=r"a sound has none; crop it with clips=mk\.clips\.seconds"):
        of(ramp(1)).map(mk.Decode(clips=sampler))[0]
    assert of(ramp(1)).map(mk.Decode(clips=sampler, only="video"), mk.Decode())[0]["audio"].duration == 1


def test_a_sampler_over_the_whole_file_leaves_a_sound_whole():
    for sampler in (mk.clips.uniform(2), mk.clips.at_fps(1, max_frames=2), mk.clips.segments(2)):
        assert of(ramp(3)).map(mk.Decode(clips=sampler))[0]["audio"].duration == 3


def test_seconds_of_a_video():
    timeline = mk.Timeline.constant(50, 25)
    assert mk.clips.seconds(1, position="end")(timeline).indices.tolist() == list(range(25, 50))
    assert mk.clips.seconds(3, fps=5, position="start")(timeline).indices.tolist() == list(range(0, 50, 5))
    assert mk.clips.seconds(3, fps=5, short="loop")(timeline).indices.tolist() == [*range(0, 50, 5), *range(0, 25, 5)]


def test_decoded_sound_is_converted_as_its_file_would_be_and_only_when_asked(tmp_path):
    stereo = audio((np.concatenate([tone(440).samples, tone(300).samples]) * 32768).round() / 32768)
    write_sound(tmp_path / "a.wav", stereo)
    for options in ({"sample_rate": 16000, "channels": 1}, {"sample_rate": 44100, "channels": 2}):
        ours, theirs = (sample["audio"] for sample in of(stereo, tmp_path / "a.wav").map(mk.Decode(**options)))
        assert ours.sample_rate == theirs.sample_rate and ours.samples.equal(theirs.samples)
    twice = of(tmp_path / "a.wav").map(mk.Decode(**MONO), mk.Decode(clips=mk.clips.seconds(0.5)))[0]["audio"]
    assert (twice.sample_rate, twice.samples.shape) == (RATE, (1, 4000))


@pytest.mark.parametrize("suffix", ["flac", "mp3", "wav"])
def test_the_quick_read_is_a_tracks_or_leaves_the_file_to_one(tmp_path, suffix):
    rng, limits, taken = np.random.default_rng(0), Limits(), 0
    for number in range(24):
        rate, count = int(rng.choice([8000, 22050, 48000])), int(rng.integers(1, 3))
        write_sound(
            path := tmp_path / f"a.{suffix}", audio(rng.uniform(-0.5, 0.5, (count, rng.integers(15000, 40000))), rate)
        )
        content, at = path.read_bytes(), int(rng.uniform(0.4, 1) * path.stat().st_size)
        damaged = [content[:at], content[:at] + content[at + 300 :], content + content]
        file = locate(content if number % 2 else damaged[number // 2 % 3], limits)
        wanted = [None, 16000][number // 4 % 2], [None, 1, 2][number % 3]
        if (quick := read_plain(file, limits, *wanted, None)) is not None:
            assert np.array_equal(quick.samples, Track(file, limits).read(0, None, *wanted)), number
            taken += number % 2
    assert taken == 12


def test_inputs_with_no_sound_are_refused():
    (batch,) = mk.Loader(of(ramp(1), label=1), workers=0)
    with pytest.raises(ValueError, match=r"would have no sound.*mk\.Speech"):
        batch.inputs  # noqa: B018


@pytest.fixture(scope="module")
def utterances(tmp_path_factory):
    "Rows with lengths spread as in Common Voice, at a low rate."
    folder, lengths = tmp_path_factory.mktemp("utterances"), np.random.default_rng(0).lognormal(1.6, 0.35, 400).round(1)
    for length in set(lengths):
        write_sound(folder / f"{length}.wav", audio(np.full(round(length * 1000), 0.5), 1000))
    return [{"audio": folder / f"{length}.wav", "length": length} for length in lengths]


DECODE = mk.Decode(sample_rate=None, channels=None)


@pytest.mark.parametrize("steps", [(), (mk.Augment([mk.Speed((0.8, 1.2))]),)], ids=["planned", "retimed"])
def test_batches_by_seconds_are_full_with_little_padding(utterances, steps):
    loader = mk.Loader(mk.from_items(utterances).map(DECODE, *steps), batch_seconds=50, shuffle=True, workers=0)
    count, masks = loader.count(), [batch["audio_mask"] for batch in loader]
    real, whole = sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)
    assert len(masks) == count and loader.report().delivered == 400 and max(map(torch.numel, masks)) <= 50_000
    assert loader.report().padding_waste["sound"] == pytest.approx(1 - real / whole) and real > 0.9 * whole
    assert whole > 0.8 * 50_000 * count


@pytest.mark.parametrize("scale", [1, 1000, 0.3, float("nan")])
def test_a_duration_column_plans_and_a_wrong_one_breaks_no_limit(utterances, scale):
    def batches(rows):
        return list(mk.Loader(mk.from_items(rows).map(DECODE), batch_seconds=30, workers=0))

    found = batches([row | {"duration": row["length"] * scale} for row in utterances[:60]])
    assert sum(len(batch["key"]) for batch in found) == 60 and max(batch["audio"].numel() for batch in found) <= 30_000
    assert scale == 0.3 or [batch["key"] for batch in found] == [batch["key"] for batch in batches(utterances[:60])]


def test_a_duration_column_spares_opening_the_files(tmp_path):
    ds = mk.from_items([{"audio": tmp_path / "absent.wav", "duration": 2}] * 10).map(DECODE)
    assert mk.Loader(ds, batch_seconds=4.5, workers=0).count() == 5


def test_batches_by_seconds_resume_and_replay(utterances):
    def loader(seconds=40):
        ds = mk.from_items(utterances[:80]).map(DECODE)
        return mk.Loader(ds, batch_seconds=seconds, shuffle=True, group_window=30, fill_batches=True, workers=0)

    whole, first, resumed = list(loader()), loader(), loader()
    batches = iter(first)
    next(batches), next(batches)
    resumed.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
    assert [batch["key"] for batch in resumed] == [batch["key"] for batch in whole[2:]]
    assert loader().replay(whole[-1].ticket)["audio"].equal(whole[-1]["audio"])
    with pytest.raises(ValueError, match="batch_seconds"):
        loader(20).load_state_dict(state)


def test_only_a_finished_sound_is_over_the_budget(tmp_path):
    ds = of(ramp(1), ramp(4)).map(DECODE)
    list(loader := mk.Loader(ds, batch_seconds=2, workers=0))
    assert [drop.reason for drop in loader.report()._drops] == ["over_budget"]
    kept = mk.cache(ds, tmp_path, workers=0, progress=False).map(mk.Decode(clips=mk.clips.seconds(1)))
    assert [batch["audio"].shape for batch in mk.Loader(kept, batch_seconds=2, workers=0)] == [(2, 1, RATE)]


def test_videos_are_batched_by_the_seconds_that_they_play():
    ds = mk.from_folder(sample_folder() / "videos").map(mk.Decode(clips=mk.clips.at_fps(2), size=8))
    batches = list(mk.Loader(ds, batch_seconds=8, workers=0))
    expected = list(mk.Loader(ds, batch_frames=16, workers=0))
    assert [batch["key"] for batch in batches] == [batch["key"] for batch in expected] and len(batches) < 10


def test_a_budget_in_the_wrong_unit_is_refused():
    with pytest.raises(ValueError, match="use batch_seconds="):
        list(mk.Loader(of(ramp(1)).map(DECODE), batch_frames=100, workers=0))
    with pytest.raises(ValueError, match="needs a decoded sound"):
        list(mk.Loader(mk.from_folder(sample_folder() / "images").map(DECODE), batch_seconds=9, workers=0))
    with pytest.raises(ValueError, match="cannot go with batch_frames"):
        mk.Loader(of(ramp(1)), batch_seconds=1, batch_frames=1)


def varied(sound, *transforms, **options):
    return of(sound).map(mk.Augment(list(transforms), **options))[0]["audio"]


def test_gain_and_speed():
    assert varied(tone(400), mk.Gain(-20)).samples.allclose(tone(400).samples / 10)
    assert varied(tone(400), mk.Gain(-20, p=0)).samples.equal(tone(400).samples)
    faster, kept = (varied(tone(400), mk.Speed(1.25, keep_pitch=keeps)) for keeps in (False, True))
    assert (faster.duration, pitch_of(faster), kept.duration, pitch_of(kept)) == (0.8, 500, 0.8, 400)


def test_noise_has_its_ratio_is_resampled_and_leaves_the_padding_alone(tmp_path):
    write_sound(tmp_path / "hum.wav", tone(1000, 0.25, 44100))
    write_sound(tmp_path / "silent.wav", audio(np.zeros(RATE)))
    (tmp_path / "broken.wav").write_bytes(b"no sound")
    steps = mk.Decode(clips=mk.clips.seconds(2)), mk.Augment([mk.AddNoise(mk.from_folder(tmp_path), snr=10)])
    with pytest.warns(UserWarning, match="passes over noises"):
        (batch,) = mk.Loader(of(tone(400)).repeat(6).map(*steps), batch_size=6, workers=0)
    assert len(batch["key"]) == 6 and not batch["audio"][..., RATE:].any() and batch["audio_mask"].sum() == 6 * RATE
    for row in batch["audio"]:
        added = row[:, :RATE] - tone(400).samples
        assert pitch_of(audio(added)) == 1000 and added.square().mean() == pytest.approx(0.125 / 10, rel=1e-3)


def test_a_cropped_sound_keeps_its_length():
    for factor, padding in ((2, 4000), (0.5, 0)):
        sound = of(ramp(4)).map(mk.Decode(clips=mk.clips.seconds(1)), mk.Augment([mk.Speed(factor)]))[0]["audio"]
        assert (sound.duration, sound.padding) == (1, padding)


def test_draws_differ_by_sample_epoch_and_view_and_repeat_with_the_seed():
    def shake(wave):
        return wave.mul_(torch.rand(()) * np.random.rand())

    source = tone(400, 0.1)
    ds = of(source, source).map(mk.Augment([mk.Gain(), shake], views=2))
    loader = mk.Loader(ds, batch_size=2, workers=0)
    first, second, again = (
        next(iter(own))["audio"] for own in (loader, loader, mk.Loader(ds, batch_size=2, workers=0))
    )
    assert first.shape == (2, 2, 1, 800) and first.equal(again) and source.samples.equal(tone(400, 0.1).samples)
    assert len(torch.cat([first, second]).amax(-1).unique()) == 8


@pytest.mark.parametrize("extractor", [WhisperFeatureExtractor(), ASTFeatureExtractor(max_length=200)], ids=type)
def test_specaugment_hides_whole_bands_and_frames_of_the_sound_alone(extractor):
    ds = of(audio(np.random.default_rng(0).normal(0, 0.1, RATE))).repeat(8).map(mk.Speech(extractor))
    name, hidden = extractor.model_input_names[0], []
    for plain, masked in zip(ds, ds.map(mk.Augment([mk.SpecAugment(max_bands=10)])), strict=True):
        changed = plain[name] != masked[name]
        changed, frames = (changed, 100) if name == "input_features" else (changed.T, 98)
        real = changed[:, :frames]
        bands, times = real.all(1), real.all(0)
        assert not changed[:, frames:].any() and real.equal(bands[:, None] | times)
        hidden.append((int(bands.sum()), int(times.sum())))
    assert len(set(hidden)) > 4 and np.max(hidden, 0).min() > 0 and np.max(hidden) <= 20


def test_each_transform_goes_to_its_own_media():
    video = mk.from_items([{"video": sample_folder() / "videos/red_circle_right.mp4"}])
    ds = video.map(mk.Decode(clips=mk.clips.window(4, position="center"), size=16, audio=True, **MONO))
    both = ds.map(mk.Augment([v2.RandomHorizontalFlip(1), mk.Gain(-20), lambda wave, sample_rate: -wave]))[0]
    assert both["video"].frames.equal(ds[0]["video"].frames.flip(-1))
    assert both["audio"].samples.allclose(-ds[0]["audio"].samples / 10)
    heard = ds.map(mk.Augment([torch.neg], only="audio"))[0]
    assert heard["video"].frames.equal(ds[0]["video"].frames) and heard["audio"].samples.equal(-ds[0]["audio"].samples)
    assert varied(ramp(1), torch.neg, only="pictures").samples.equal(ramp(1).samples)
    with pytest.raises(ValueError, match="frames would not follow"):
        ds.map(mk.Augment([mk.Speed(2)]))[0]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([mk.Augment([v2.RandomHorizontalFlip()])], "is for pictures"),
        ([mk.Augment([mk.SpecAugment()])], r"goes after mk\.Speech"),
        ([mk.Speech(WhisperFeatureExtractor()), mk.Augment([mk.Gain()])], r"goes before mk\.Speech"),
        ([mk.Speech(Wav2Vec2FeatureExtractor()), mk.Augment([mk.SpecAugment()])], "mask_time_prob"),
        ([mk.Augment([lambda wave: wave[0]])], r"must return floats as \[channels, samples\]"),
        ([mk.Augment([lambda wave: wave.T])], r"must return floats as \[channels, samples\]"),
        ([mk.Gain()], r"give Gain to mk\.Augment"),
        ([lambda sample: {"audio": "a.wav"}, mk.Augment([mk.Gain()])], r"goes after mk\.Decode"),
        ([lambda sample: {"caption": "a"}, mk.Augment([mk.Gain()])], "the sample has none"),
    ],
)
def test_a_transform_that_would_do_nothing_or_harm_is_refused(steps, message):
    with pytest.raises(TypeError, match=message):
        of(ramp(1)).map(*steps)[0]


def test_a_span_cuts_a_given_sound_once():
    for span in (mk.Span(1, 3), mk.Span(2)):
        ds = of(ramp(4), span=span).map(mk.Decode(**MONO))
        first = round(span.start * RATE)
        for own in (ds, ds.map(mk.Decode(**MONO)), mk.from_items(list(ds)).map(mk.Decode(**MONO))):
            assert places(own[0]["audio"].samples) == list(range(first, first + 2 * RATE))
    assert of(ramp(4), span=mk.Span(1, 3)).map(mk.Speech(Wav2Vec2FeatureExtractor()))[0]["input_values"].shape == (
        32000,
    )
    assert of(ramp(2), span=mk.Span(5, 7)).map(mk.Decode())[0]["audio"].duration == 2


@pytest.mark.parametrize("count", [4, 6, 8])
def test_a_wav_that_names_no_speakers_is_mixed_equally(count):
    file = as_wav(audio(np.eye(count).repeat(100, 1) / 2))
    for part in ({}, {"start": 0.001}):
        mixed = mk.read_audio(file, sample_rate=RATE, channels=1, **part).samples
        torch.testing.assert_close(mixed, torch.full_like(mixed, 0.5 / count))
