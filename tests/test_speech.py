"""`mk.Speech` against transformers' own processors and models."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoProcessor

import mediakit as mk
from mediakit.engine.workers.channel import pack
from mediakit.testing.speech import speech_folder

RATE = 16000


@pytest.fixture(scope="module")
def whisper():
    return AutoProcessor.from_pretrained("openai/whisper-tiny")


@pytest.fixture(scope="module")
def wav2vec2():
    return AutoProcessor.from_pretrained("facebook/wav2vec2-base-960h")


@pytest.fixture(scope="module")
def english(whisper):
    return mk.Speech(whisper, language="en")


def noise(length, seed=0, level=0.3):
    return np.random.default_rng(seed).uniform(-level, level, length).astype(np.float32)


def sound(wave, **fields):
    return {"audio": {"array": wave, "sampling_rate": RATE}, **fields}


def one_batch(rows, *steps, **options):
    (batch,) = mk.Loader(mk.from_items(rows).map(*steps), batch_size=len(rows), workers=0, **options)
    return batch


def drops(ds):
    loader = mk.Loader(ds, workers=0, max_failure_rate=1)
    list(loader._even_if_empty())
    return [drop.reason for drop in loader.report()._drops]


def capitals(sample):
    return sample | {"caption": re.sub(r"[^A-Z' ]", "", sample["caption"].upper())}


def sentences():
    return mk.from_folder(speech_folder() / "sentences")


@pytest.mark.parametrize("bands", [80, 128])
def test_whispers_features_and_masks_are_its_extractors(bands):
    extractor = transformers.WhisperFeatureExtractor(feature_size=bands)
    waves = [noise(length, length) for length in (400, 15_999, 16_000, 16_001, 479_599, 479_850, 480_000)]
    waves += [
        np.zeros(8000, np.float32),
        noise(8000, level=1e-5),
        mk.read_audio(sentences()[0]["audio"]).samples[0].numpy(),
    ]
    step = mk.Speech(extractor)
    batch = one_batch(list(map(sound, waves)), step)
    theirs = extractor(waves, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt")
    assert step._features.is_quick and batch.inputs.keys() == theirs.keys()
    torch.testing.assert_close(batch["input_features"], theirs["input_features"], atol=1e-5, rtol=0)
    assert batch["attention_mask"].equal(theirs["attention_mask"])


def test_a_subclass_that_computes_otherwise_is_followed():
    class Doubled(transformers.WhisperFeatureExtractor):
        def _torch_extract_fbank_features(self, *args):
            return 2 * super()._torch_extract_fbank_features(*args)

    wave = noise(8000)
    expected = Doubled()(wave, sampling_rate=RATE)["input_features"]
    assert np.array_equal(one_batch([sound(wave)], mk.Speech(Doubled()))["input_features"], expected)


def test_whispers_labels_shift_into_its_tokenizers_ids(whisper):
    from transformers.models.whisper.modeling_whisper import shift_tokens_right

    cases = [("Good morning.", "en", "transcribe"), ("こんにちは", "ja", "transcribe"), ("Hi", "french", "translate")]
    rows = [sound(noise(800), caption=text, language=language, task=task) for text, language, task in cases]
    batch = one_batch(rows, pickle.loads(pickle.dumps(mk.Speech(whisper))))
    tokenizer = pickle.loads(pickle.dumps(whisper.tokenizer))
    decoder_inputs = shift_tokens_right(batch["labels"], tokenizer.pad_token_id, 50258)
    for (text, language, task), labels, shifted in zip(cases, batch["labels"], decoder_inputs, strict=True):
        tokenizer.set_prefix_tokens(language=language, task=task)
        ids = tokenizer(text).input_ids
        assert labels.tolist() == ids[1:] + [-100] * (len(labels) - len(ids) + 1)
        assert shifted[: len(ids) - 1].tolist() == ids[:-1] and ids[-1] == tokenizer.eos_token_id
    assert "labels_mask" not in batch


def test_a_samples_own_language_wins_and_any_column_can_hold_it(whisper):
    def prompts(rows, **options):
        batch = one_batch([sound(noise(800), caption="a", **row) for row in rows], mk.Speech(whisper, **options))
        return [whisper.decode(labels[:2]) for labels in batch["labels"]]

    rows = [{"locale": "sv-SE"}, {"locale": ""}, {"locale": float("nan")}]
    assert prompts(rows, language="de") == ["<|sv|><|transcribe|>", *["<|de|><|transcribe|>"] * 2]
    named = prompts([{"sprache": "es", "job": "translate"}], language_column="sprache", task_column="job")
    assert named == ["<|es|><|translate|>"]
    with pytest.raises(ValueError, match="must be told each sound's language"):
        prompts([{}])
    with pytest.raises(ValueError, match="no column 'lang'"):
        prompts([{}], language="en", language_column="lang")
    with pytest.raises(ValueError, match="no language 'klingon'"):
        mk.Speech(whisper, language="klingon")


def test_a_typed_control_token_stays_text(english, whisper):
    text = "say <|endoftext|> and <|de|>"
    labels = one_batch([sound(noise(800), caption=text)], pickle.loads(pickle.dumps(english)))["labels"][0]
    assert labels[3:-1].max() < whisper.tokenizer.eos_token_id and whisper.decode(labels[3:-1]) == text


def test_what_whisper_cannot_learn_is_dropped_by_name(english):
    rows = [
        sound(noise(30 * RATE + 1), caption="long sound"),
        sound(noise(800), caption="word " * 450),
        sound(noise(800), caption=" "),
        sound(noise(800), caption="a", language="xx"),
        sound(noise(800), caption="a", task="sing"),
        sound(noise(800), caption="<|0.00|>a<|1.00|>"),
        sound(noise(100), caption="a"),
        {"caption": "no sound"},
        sound(noise(30 * RATE), caption="just fits"),
    ]
    expected = ["too_long", "too_long", "no_text", *["bad_prompt"] * 3, "too_short", "media_count"]
    assert drops(mk.from_items(rows).map(english)) == expected


def test_a_sound_is_never_cut_under_its_transcript(english, tmp_path):
    ds = mk.from_items([sound(noise(3 * RATE), caption="All of it."), sound(noise(RATE), caption="Short.")])
    crop = mk.Decode(clips=mk.clips.seconds(2), sample_rate=RATE, channels=1)
    centre = mk.Decode(clips=mk.clips.seconds(2, position="center"), sample_rate=RATE, channels=1)
    assert drops(ds.map(crop, capitals, english)) == ["cut_transcript"]
    assert drops(mk.cache(ds.map(centre), tmp_path, workers=0, progress=False).map(english)) == ["cut_transcript"]
    assert drops(ds.map(mk.Decode(clips=mk.clips.seconds(3, short="loop")), english)) == ["cut_transcript"]
    assert drops(ds.flat_map(mk.Chunks(seconds=2, tail="keep")).map(english)) == ["cut_transcript"] * 2
    assert drops(ds.map(mk.Decode(clips=mk.clips.seconds(3)), mk.Augment([mk.Speed(0.8)]), english)) == [
        "cut_transcript"
    ]
    assert drops(ds.map(crop, lambda sample: sample | {"caption": "Heard anew."}, english)) == []


def test_a_users_own_step_may_not_slice_a_sound_under_its_transcript(english):
    wave = np.concatenate([noise(2 * RATE), np.zeros(RATE, np.float32)])
    ds = mk.from_items([sound(wave, caption="All of it.")]).map(mk.Decode(sample_rate=RATE, channels=1))

    def cut(seconds, **fields):
        def step(sample):
            audio = mk.Audio(samples=sample["audio"].samples[:, : seconds * RATE], sample_rate=RATE)
            return sample | {"audio": audio, **fields}

        return step

    assert drops(ds.map(cut(1), english)) == ["cut_transcript"]
    assert drops(ds.map(cut(1, caption="All"), english)) == []
    assert drops(ds.map(cut(2), english)) == []  # only the silence is gone


def test_a_videos_sound_is_read_whole_and_a_clips_is_refused(english):
    from mediakit.testing.samples import sample_folder

    video = mk.from_items([{"video": sample_folder() / "videos/red_circle_right.mp4", "caption": "A tone."}])
    assert abs(int(video.map(english)[0]["attention_mask"].sum()) - 400) <= 7
    clip = mk.Decode(clips=mk.clips.window(8), size=8, audio=True)
    assert drops(video.map(clip, english)) == ["cut_transcript"]


def test_subtitles_cut_a_recording_to_the_window_with_every_word_once(english):
    talk = mk.from_folder(speech_folder() / "talk")
    assert drops(talk.map(lambda sample: sample | {"caption": "a"}, english)) == ["too_long"]
    parts, cues = list(talk.flat_map(mk.Subtitles(max_seconds=30)).map(english)), talk.flat_map(mk.Subtitles())
    assert " ".join(part["caption"] for part in parts) == " ".join(cue["caption"] for cue in cues)
    lengths = [part["span"].end - part["span"].start for part in parts]
    assert max(lengths) <= 30 and min(lengths[:-1]) > 24
    assert [int(part["attention_mask"].sum()) for part in parts] == [round(100 * length) for length in lengths]


def test_ctc_inputs_and_labels_are_the_processors(wav2vec2):
    waves, texts = [noise(9000) + 0.1, noise(16000, 1)], ["IT'S ALL", "GOOD  MORNING\n"]
    batch = one_batch([sound(wave, caption=text) for wave, text in zip(waves, texts, strict=True)], mk.Speech(wav2vec2))
    assert batch.inputs.keys() == {"input_values", "labels"}
    for row, wave, text in zip(range(2), waves, ["IT'S ALL", "GOOD MORNING"], strict=True):
        theirs = wav2vec2(audio=wave, text=text, sampling_rate=RATE)
        assert np.array_equal(batch["input_values"][row], np.pad(theirs["input_values"][0], (0, 16000 - len(wave))))
        assert batch["labels"][row].tolist() == theirs["labels"] + [-100] * (12 - len(text))


@pytest.mark.parametrize(
    "extractor",
    [
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True),
        transformers.SeamlessM4TFeatureExtractor(padding_value=1.0),
        transformers.ASTFeatureExtractor(max_length=100),
    ],
    ids=lambda extractor: type(extractor).__name__,
)
def test_a_padded_batch_is_the_extractors(extractor):
    waves = [noise(length, length) for length in (4000, 9170, 16_239)]
    batch = one_batch([sound(wave, label=1) for wave in waves], mk.Speech(extractor))
    theirs = extractor(waves, sampling_rate=RATE, padding=True, return_tensors="pt")
    assert batch.inputs.keys() == {*theirs, "labels"}
    for name, expected in theirs.items():
        torch.testing.assert_close(batch.inputs[name], expected, atol=1e-5, rtol=0)


def test_a_classifiers_window_cuts_nothing_in_silence():
    step = mk.Speech(transformers.ASTFeatureExtractor(max_length=100))
    assert drops(mk.from_items([sound(noise(16_239)), sound(noise(16_400))]).map(step)) == ["too_long"]
    with pytest.raises(ValueError, match="would have no labels"):
        one_batch([sound(noise(800), label="dog")], step).inputs  # noqa: B018
    with pytest.raises(TypeError, match="Speech cannot batch the results of EncodecFeatureExtractor"):
        mk.Speech(transformers.EncodecFeatureExtractor())


def test_a_crops_padding_is_added_after_the_scaling():
    extractor, wave = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True), noise(8000) + 0.2
    crop = mk.Decode(clips=mk.clips.seconds(1), sample_rate=RATE, channels=1)
    batch = one_batch([sound(wave)], crop, mk.Speech(extractor))
    theirs = extractor(wave, sampling_rate=RATE, padding="max_length", max_length=RATE, return_tensors="pt")
    torch.testing.assert_close(batch.inputs, dict(theirs))


@pytest.mark.parametrize("options", [{}, {"add_adapter": True, "num_adapter_layers": 1}])
def test_a_ctc_label_is_refused_exactly_where_its_loss_is_infinite(wav2vec2, options):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Wav2Vec2Config(conv_dim=(8,) * 7, **small, **options)
    model, wave = transformers.Wav2Vec2ForCTC(config).eval(), noise(3000)
    step, outcomes = mk.Speech(wav2vec2, config=config if options else None), set()
    for text in ("ABC", "ABCDE", "ABBCD", "ABCDEF", "ABCDEFGHI", "ABCDEFGHH", "ABCDEFGHIJ"):
        loss = model(torch.tensor(wave)[None], labels=torch.tensor([wav2vec2.tokenizer(text).input_ids])).loss
        found = drops(mk.from_items([sound(wave, caption=text)]).map(step))
        assert found == ([] if loss.isfinite() else ["long_transcript"]), text
        outcomes.add(bool(found))
    assert outcomes == {True, False}


@pytest.mark.parametrize(("text", "named"), [("HELLO, É", "',', 'É'"), ("Hi", "'i'"), ("A <pad> B", "'<pad>'")])
def test_letters_outside_the_vocabulary_are_named(wav2vec2, text, named):
    with pytest.raises(mk.MediaError, match=f"has {named}, which") as caught:
        mk.Speech(wav2vec2)(sound(noise(RATE), caption=text))
    assert caught.value.reason == "unknown_letters"


def test_the_real_wav2vec2_reads_a_batch_and_agrees_with_its_labels(wav2vec2):
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    ds = sentences().filter(lambda sample: sample["caption"] in ("Good morning.", "Thank you very much."))
    (batch,) = mk.recipes.speech(ds.map(capitals), wav2vec2, train=False, workers=0)
    with torch.no_grad():
        outputs = model(**batch.inputs)
        text = wav2vec2.tokenizer(batch["caption"], padding=True, return_tensors="pt")
        expected = model(batch["input_values"], labels=text["input_ids"].masked_fill(text["attention_mask"] == 0, -100))
    assert wav2vec2.batch_decode(outputs.logits.argmax(-1)) == batch["caption"]
    assert outputs.loss == pytest.approx(expected.loss)


def test_workers_resuming_and_a_cache_give_the_same_batches(english, whisper, tmp_path):
    def loader(workers):
        augment = [mk.Speed(), mk.AddNoise(mk.from_folder(speech_folder() / "talk")), mk.SpecAugment()]
        return mk.recipes.speech(sentences(), whisper, language="en", augment=augment, batch_seconds=9, workers=workers)

    whole, first = list(loader(0)), loader(0)
    next(batches := iter(first))
    with loader(1) as resumed:
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        batches.close()
        for batch, expected in zip(resumed, whole[1:], strict=True):
            torch.testing.assert_close(batch.inputs, expected.inputs, atol=1e-5, rtol=0)
    ds = sentences().take(6).map(english)
    kept = mk.cache(ds, tmp_path, workers=0, progress=False)
    for batch, expected in zip(*(mk.Loader(own, batch_seconds=7, workers=0) for own in (kept, ds)), strict=True):
        torch.testing.assert_close(batch.inputs, expected.inputs)


def test_workers_last_from_one_epoch_to_the_next():
    ds = sentences().take(2).map(mk.Speech(transformers.Wav2Vec2FeatureExtractor()))
    sent = pack(ds.steps[-1])[0].tobytes()
    loader = mk.Loader(ds, workers=0)
    assert len(list(loader)) == 2 and loader.state_dict()
    assert pack(ds.steps[-1])[0].tobytes() == sent  # a step that has changed is sent to new workers


def test_a_state_is_refused_for_another_extractor():
    def loader(**options):
        return mk.Loader(sentences().map(mk.Speech(transformers.Wav2Vec2FeatureExtractor(**options))), workers=0)

    with pytest.raises(ValueError, match="processor"):
        loader(do_normalize=False).load_state_dict(loader().state_dict())


def prompt_of(whisper, row, **options):
    labels = mk.Speech(whisper, **options)(sound(noise(800), **{"caption": "a"} | row))["labels"]
    return whisper.decode(labels[:2])


@pytest.mark.parametrize(
    ("row", "code"),
    [
        *(({name: "de"}, "de") for name in ("lang", "Language", "language_code", "sourceLang", "lang_id")),
        ({"source_lang": "de", "target_lang": "de-AT", "lang": "German"}, "de"),
        ({"lang_id": 19, "language_score": "0.9", "language_family": "Romance", "slang": "no"}, "fr"),
        ({"language": "Mandarin Chinese", "locale": "cmn_hans_cn"}, "zh"),
        *(({"locale": own}, code) for own, code in {"nb-NO": "no", "jv": "jw", "fil": "tl"}.items()),
    ],
)
def test_any_column_that_says_language_gives_it(whisper, row, code):
    assert prompt_of(whisper, row, language="fr") == f"<|{code}|><|transcribe|>"


def test_a_language_in_doubt_is_refused_and_can_be_settled(whisper):
    pair = {"source_lang": "de", "target_lang": "en"}
    for row in (pair, {"native_language": "Spanish"}, {"locale": "kab"}):
        with pytest.raises(mk.MediaError, match="language_column=False"):
            prompt_of(whisper, row, language="fr")
        ds = mk.from_items([sound(noise(800), caption="a", **row)])
        (batch,) = mk.recipes.speech(ds, whisper, language="fr", language_column=False, workers=0)
        assert whisper.decode(batch["labels"][0, :1]) == "<|fr|>"
    assert prompt_of(whisper, pair, language_column="source_lang") == "<|de|><|transcribe|>"
    assert prompt_of(whisper, pair, task="translate") == "<|de|><|translate|>"
    with pytest.raises(mk.MediaError, match="only into English"):
        prompt_of(whisper, {"source_lang": "en", "target_lang": "de"}, task="translate")


def test_translating_needs_the_translation_as_the_caption(whisper):
    row = {"caption": "Hallo", "translation": "Hello", "locale": "de"}
    with pytest.raises(ValueError, match="caption='translation'"):
        prompt_of(whisper, row, task="translate")
    assert prompt_of(whisper, row | {"caption": "hello."}, task="translate") == "<|de|><|translate|>"
    assert prompt_of(whisper, row) == "<|de|><|transcribe|>"


@pytest.mark.parametrize(("write", "read"), [(mk.write_shards, mk.from_shards), (mk.write_folder, mk.from_folder)])
def test_a_cut_is_still_known_after_writing(english, tmp_path, write, read):
    from mediakit.testing.samples import sample_folder

    def written(ds):
        write(ds, folder := tmp_path / str(len(list(tmp_path.iterdir()))), workers=0, progress=False)
        return read(folder)

    ds = mk.from_items([sound(noise(3 * RATE), caption="All of it."), sound(noise(RATE), caption="Short.")])
    chunks = written(ds.flat_map(mk.Chunks(seconds=2, tail="keep")))
    assert drops(chunks.map(english)) == drops(written(chunks).map(english)) == ["cut_transcript"] * 2
    assert drops(chunks.map(lambda sample: sample | {"caption": "Heard anew."}, english)) == []
    crop = mk.Decode(clips=mk.clips.seconds(2, position="center"), sample_rate=RATE, channels=1)
    assert drops(written(ds.map(crop)).map(english)) == ["cut_transcript"]
    video = mk.from_items([{"video": sample_folder() / "videos/red_circle_right.mp4", "caption": "A tone."}])
    pieces = video.flat_map(mk.Bucket(resolution=64, frames=8, extract="head"))
    clip = video.map(mk.Decode(clips=mk.clips.window(8, position="center"), size=16, audio=True))
    for ds in (pieces, written(pieces), written(clip), written(video.map(mk.Bucket(resolution=64, frames=8)))):
        assert drops(ds.map(english)) == ["cut_transcript"]
    assert drops(written(video).map(english)) == []


def test_a_stored_cut_is_read(english):
    stored = Path(__file__).with_name("stored") / "cut_text_v1"
    for ds in (mk.from_shards(stored / "shard.tar"), mk.from_folder(stored / "folder")):
        assert (len(list(ds)), drops(ds.map(english))) == (3, ["cut_transcript"] * 2)


def test_a_function_that_crops_is_noticed(english):
    ds = mk.from_items([sound(np.pad(noise(2 * RATE), RATE), caption="All of it.")])

    def after(function):
        return drops(ds.map(mk.Decode(sample_rate=RATE, channels=1), mk.Augment([function, mk.Gain()]), english))

    assert after(lambda x: x[:, : 2 * RATE]) == after(lambda x: x[:, 20_001:] / 2) == ["cut_transcript"]
    assert after(lambda x: x[:, RATE:-RATE]) == after(lambda x: x[:, ::2]) == []


def test_the_recipe_loses_no_sample_in_silence():
    extractor = transformers.ASTFeatureExtractor(max_length=100)
    ds = mk.from_items([sound(noise(RATE), label=0), sound(noise(RATE // 2), label=0), sound(noise(2 * RATE), label=0)])
    for slow in (mk.Speed(0.5), lambda wave: wave.repeat_interleave(2, 1)):
        (batch,) = mk.recipes.speech(ds.take(2), extractor, augment=[slow], workers=0)
        assert len(batch["key"]) == 2 and batch["input_values"][0, 90].std() > 0 < batch["input_values"][1, 90].std()
    loader = mk.recipes.speech(ds, extractor, train=False, workers=0, max_failure_rate=1)
    with pytest.warns(UserWarning, match="longer than the model's window"):
        list(loader)
    assert (loader.report().delivered, loader.report().failed) == (2, 1)


def test_speech_that_is_over_budget_is_not_to_be_cropped(english):
    ds = mk.from_items([sound(noise(2 * RATE), caption="a"), sound(noise(800), caption="b")]).map(english)
    with pytest.warns(UserWarning, match="mk.Subtitles"):
        list(mk.Loader(ds, batch_seconds=1, workers=0, max_failure_rate=1))
