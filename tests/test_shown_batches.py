"""Any batch shows, and what it shows is what it holds."""

import copy
import pickle
import random
import re

import numpy as np
import pytest
import torch
import transformers
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from helpers import movie, picture
from matplotlib import font_manager
from PIL import Image
from torch.utils.data import default_collate
from torchvision import tv_tensors

import mediakit as mk
from mediakit.testing.robots import robot_folder
from mediakit.testing.samples import sample_folder
from mediakit.viz import fonts
from mediakit.viz.parts import Group, Photo, Picture, Player, Text
from mediakit.viz.targets import draw_box

RATE = 8000
PHOTO, FILM = min((sample_folder() / "images").glob("*.jpg")), sample_folder() / "videos/red_circle_right.mp4"


def leaves(part, kind):
    if not isinstance(part, Group):
        return [part] if isinstance(part, kind) else []
    return [leaf for each in part.parts for leaf in leaves(each, kind)]


def texts(value, **options):
    return [text.text for text in leaves(mk.show(value, **options).part, Text)]


def says(value, words, **options):
    return any(words in text for text in texts(value, **options))


def photos(value):
    return [np.asarray(photo.image, int) for photo in leaves(mk.show(value).part, Photo) if not photo.crisp]


def batch_of(ds, **options):
    return next(iter(mk.Loader(ds, **{"batch_size": len(ds), "workers": 0, **options})))


def pixels(*shape, dtype=torch.uint8):
    return (torch.arange(int(np.prod(shape))) % 200).reshape(shape).to(dtype)


def clip(levels, side=8):
    frames = torch.tensor(levels, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 3, side, side)
    return mk.Clip(frames=frames, indices=np.arange(len(levels)), times=np.arange(len(levels)) / 10, duration=9, fps=10)


def tone(hertz, length=RATE):
    return mk.Audio(samples=torch.sin(torch.arange(length) * 2 * np.pi * hertz / RATE)[None] / 2, sample_rate=RATE)


def chat(answer, question="Q"):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def boxes(count):
    return tv_tensors.BoundingBoxes(torch.tensor([[1.0, 1, 5, 5]]).repeat(count, 1), format="XYXY", canvas_size=(8, 8))


DTYPES = [torch.bool, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.complex64]
# Each makes a value from a small number, which differs between the samples of a batch or does not.
PICTURES = [
    lambda n: pixels(3, 8, 8 + n),
    lambda n: pixels(1, 8, 8),
    lambda n: pixels(4, 8 + n, 8),
    lambda n: pixels(8, 8 + n, 3).numpy(),
    lambda n: [pixels(3, 8, 8), pixels(3, 6, 4)][: n + 1],
    lambda n: [PHOTO, Image.new("L", (5, 5))][: n + 1],
    lambda n: PHOTO,
    lambda n: str(PHOTO),
    lambda n: picture(50),
    lambda n: Image.new(["RGB", "P", "RGBA"][n], (9, 7)),
]
CLIPS = [lambda n: clip([9] * (1 + 9 * n)), lambda n: clip([9] * n), lambda n: [clip([1, 2])] * n, lambda n: FILM]
CLIPS += [lambda n: pixels(2 + n, 3, 8, 8), lambda n: pixels(2, 8, 8, 3).numpy()]
SOUNDS = [lambda n: tone(500, 99 * n), lambda n: [tone(500, 99)] * n, lambda n: torch.zeros(1, 9 + n)]
ANY = [
    *(lambda n, dtype=dtype: pixels(3, 8, 8, dtype=dtype) for dtype in DTYPES),
    *(
        lambda n, shape=shape: pixels(*shape, dtype=torch.float32)
        for shape in [(), (0,), (3, 0, 4), (5,), (2, 2, 2, 2, 2)]
    ),
    lambda n: pixels(n + 1, 7, dtype=torch.int64),
    lambda n: torch.full((3, 4, 4), [np.nan, np.inf, -1e30][n]),
    lambda n: None,
    lambda n: [],
    lambda n: [[1, 2], [], ["a", None]][n],
    lambda n: {"a": {"b": [torch.zeros(n)], "c": None}},
    lambda n: (n, "猫"),
    lambda n: np.array(["a", "b"]),
    lambda n: [0, -1, 2**70][n],
    lambda n: [0.5, np.nan, True][n],
    lambda n: object(),
]
FIELDS = {"image": PICTURES, "video": CLIPS, "audio": SOUNDS, "other": PICTURES + CLIPS + SOUNDS, "label": ANY}
FIELDS |= dict.fromkeys(("labels", "caption", "label_name", "span", "is_repeat", "times", 7), ANY)
FIELDS["pixel_values"] = PICTURES + ANY[: len(DTYPES)]
COLLATES = [mk.Collate(), mk.Collate(pad_frames="repeat", frame_buckets=(4, 32)), mk.Collate(inputs_only=True), list]
COLLATES += [default_collate, lambda samples: tuple(zip(*(sample.values() for sample in samples), strict=False))]
COLLATES += [lambda samples: mk.Batch({name: [own.get(name) for own in samples] for name in samples[0]})]


def shown_whole(value):
    view = mk.show(value)
    assert view._repr_html_() and repr(view)
    return [text.text for text in leaves(view.part, Text) if "cannot be drawn" in text.text]


@pytest.mark.parametrize("seed", range(4))
def test_any_values_show_under_any_collate(seed):
    rng, shown = random.Random(seed), 0
    for _ in range(100):
        names, is_odd = rng.sample(list(FIELDS), rng.randint(1, 3)), rng.random() < 0.3
        makers = {name: rng.choice(ANY if is_odd else FIELDS[name]) for name in names}
        samples = [
            {"key": str(n)} | {name: make(rng.randrange(3)) for name, make in makers.items() if rng.random() < 0.9}
            for n in range(rng.randint(1, 3))
        ]
        try:
            batch = rng.choice(COLLATES)(samples)
        except (ValueError, TypeError, KeyError, RuntimeError, OverflowError):  # there is no batch to show
            continue
        problems, shown = shown_whole(batch), shown + 1
        # Only media that are no media may go undrawn.
        assert not [
            text for text in problems if not (is_odd and re.match("image|video|audio|pixel_values|media", text))
        ], samples
        assert not isinstance(batch, mk.Batch) or batch._repr_html_()
    assert shown > 60


def workloads():
    films, tokenizer = mk.from_items([{"video": FILM, "caption": "a", "label": 1}] * 2), mk.byte_tokenizer()
    images = mk.from_items(
        {"image": pixels(3, 8, 8), "boxes": boxes(n), "class_labels": torch.arange(n)} for n in (0, 2)
    )
    maps = mk.from_items(
        [{"image": pixels(3, 8, 8), "c": mk.ClassMap(pixels(8, 8)), "d": mk.Depth(pixels(1, 8, 8))}] * 2
    )
    sounds = mk.from_items({"audio": tone(500, n), "caption": "a"} for n in (900, 2000))
    robot = mk.from_lerobot(robot_folder(), windows={"observation.images.top": [-1, 0], "action": range(4)}).take(2)
    few = mk.clips.uniform(2)
    return {
        "boxes": (images.map(mk.Decode()), {"normalize": "imagenet"}),
        "maps": (maps.map(mk.Decode()), {}),
        "inputs": (
            films.map(mk.Decode(size=8, clips=few)),
            {"collate": mk.Collate(inputs_only=True), "normalize": "clip"},
        ),
        "views": (films.map(mk.Decode(size=8, clips=mk.clips.window(2), audio=True, views=mk.Views(clips=2))), {}),
        "patches": (films.map(mk.Decode(size=16, clips=few), mk.MaskPatches("tube", patch=8)), {"normalize": "signed"}),
        "robot": (robot.map(mk.Decode(size=16), mk.Normalize({"action": {"mean": [1], "std": [2]}})), {}),
        "speech": (sounds.map(mk.Speech(transformers.Wav2Vec2FeatureExtractor())), {}),
        "packed": (sounds.map(mk.Decode(), mk.Tokenize(tokenizer)), {"collate": mk.Collate(pack=True)}),
        "pairs": (
            mk.from_items([{"prompt": "Q", "chosen": "a", "rejected": "bc"}] * 2).map(mk.Preference(tokenizer)),
            {},
        ),
        "encoded": (
            images.map(mk.Decode()),
            {"after": [mk.Encoder(lambda: lambda given: given["image"].float().mean(1), name="z", inputs=["image"])]},
        ),
    }


EDITS = [
    lambda value: value[:1],
    lambda value: value[..., :1],
    lambda value: value.flatten(),
    lambda value: value.transpose(1, -1),
    lambda value: value.bfloat16() * 3 - 1,
    lambda value: value.to("meta"),
    lambda value: value.tolist(),
    lambda value: None,
]


def test_every_workload_shows_whatever_an_after_step_does():
    rng = random.Random(0)
    for name, (ds, options) in workloads().items():
        batch = batch_of(ds, **options)
        assert not shown_whole(batch) and mk.show(batch).image.width, name
        assert not shown_whole({**batch}) and not shown_whole(batch.numpy()), name
        assert mk.show(pickle.loads(pickle.dumps(batch)))._repr_html_() == batch._repr_html_(), name
        tensors = [field for field, value in batch.items() if isinstance(value, torch.Tensor) and value.ndim > 1]
        for _ in range(6):
            field = rng.choice(tensors)
            shown_whole(batch | {field: rng.choice(EDITS)(batch[field])})


@pytest.mark.parametrize("image", [PHOTO, Image.open(PHOTO), [PHOTO, PHOTO], [mk.read_image(PHOTO, size=20)] * 3])
def test_each_image_of_a_sample_is_drawn(image):
    batch = mk.Collate()([{"key": "a", "image": image}, {"key": "b", "image": image}])
    assert len(photos(batch)) == 2 * (len(image) if isinstance(image, list) else 1)


def test_a_missing_file_is_named_and_the_rest_is_drawn(tmp_path):
    batch = mk.Collate()([{"key": "a", "image": tmp_path / "gone.jpg"}, {"key": "b", "image": PHOTO}])
    assert says(batch, "image cannot be drawn") and len(photos(batch)) == 1


def tokens(value):
    return re.findall(r"tokens, .*?\n(.*?)\n?(?:\n\n|$)", repr(mk.show(value)), re.S)


def chats(*answers, **options):
    return mk.Collate(**options)(list(mk.from_items(map(chat, answers)).map(mk.Chat(mk.byte_tokenizer()))))


@pytest.mark.parametrize("options", [{}, {"side": "left"}, {"pack": True}, {"inputs_only": True}])
def test_tokens_are_the_batchs_own(options):
    batch, other = chats("cat", "a 猫", **options), chats("cot", "a 犬", **options)
    assert [text.split(":")[-1] for text in tokens(batch)] == ["⟦ cat<eos>⟧", "⟦ a 猫<eos>⟧"]
    (o,), ids = mk.byte_tokenizer().encode("o", add_special_tokens=False), other["input_ids"]
    first, second = tokens(batch | {"input_ids": ids, "labels": other["labels"]})
    assert first.endswith(f"⟦ c⟨{o}⟩t<eos>⟧") and re.search(r"⟦ a (⟨\d+⟩){3}<eos>⟧", second)
    assert tokens(batch | {"input_ids": ids})[0].endswith(f"⟦ c[⟨{o}⟩→a]t<eos>⟧")
    assert tokens(batch | {"labels": other["labels"]})[0].endswith(f"⟦ c[a→⟨{o}⟩]t<eos>⟧")


def test_tokens_that_were_cut_shifted_or_reordered():
    batch = chats("cat", "dog")
    whole = tokens(batch)
    fields = {name: batch[name] for name in ("input_ids", "labels", "attention_mask")}
    assert tokens(batch | {name: own[:, -5:-2] for name, own in fields.items()}) == ["⟦cat⟧", "⟦dog⟧"]
    assert tokens(batch | {name: own.flip(0) for name, own in fields.items()} | {"key": ["1", "0"]}) == whole[::-1]
    shifted = batch | {"labels": batch["labels"].roll(-1, 1)}
    assert tokens(shifted) == whole and "each label is the next token" in repr(mk.show(shifted))
    padded = chats("a", "abc")
    assert "⟦" in tokens(padded | {"labels": padded["input_ids"]})[0][:1] and "padding" in repr(mk.show(padded))
    assert "padding" not in repr(mk.show(padded | {"labels": padded["input_ids"]}))


def test_a_samples_tokens_changed_in_place():
    sample = mk.Chat(mk.byte_tokenizer())(chat("cat") | {"key": "a"})
    sample["input_ids"][-4] = sample["labels"][-4] = 5
    assert tokens(sample)[0].endswith("⟦ c⟨5⟩t<eos>⟧")


def masked(length):
    """Each frame and its mask tell their number."""
    mask = (torch.arange(64) == torch.arange(length)[:, None]).float()[:, None, None].repeat(1, 1, 64, 1)
    sample = {"key": str(length), "video": clip([100 + 2 * n for n in range(length)], 64), "mask": mask}
    return mk.Notes.add(sample, aligned=("mask",))


def test_a_short_clip_beside_a_long_one_and_their_masks():
    batch = mk.Collate()([masked(4), masked(64)])
    shown = photos(batch)
    short, short_masks, long, long_masks = shown[:4], shown[5:9], shown[9:17], shown[17:]
    assert [photo[0, 0, 0] for photo in short] == [100, 102, 104, 106] and "padding: 60 frames" in texts(batch)
    assert [text for text in texts(batch) if "shown" in text] == ["8 of 64 frames shown"]
    alone = photos(masked(64))
    for frames, masks in [(short, short_masks), (long, long_masks), (alone[:6], alone[6:])]:
        assert [(photo[0, 0, 0] - 100) // 2 for photo in frames] == [photo[0, :, 1].argmax() for photo in masks]


def test_every_view_says_what_it_leaves_out():
    long = clip([9] * 40)
    window = mk.from_lerobot(robot_folder(), windows={"observation.images.top": range(9)})[0]
    for value, words in [(long, "24 of 40"), (long.frames, "24 of 40"), (masked(40), "6 of 40"), (window, "6 of 9")]:
        assert says(value, f"{words} frames shown")
    assert says(mk.Video(movie([0] * 30)), "24 of 30 chosen frames", frames=slice(None))
    crops = mk.from_items([{"image": pixels(3, 8, 80)}]).map(mk.Decode(size=8, views=mk.Views(crops=20)))
    assert says(crops[0], "16 of 20 views shown") and says(batch_of(crops), "16 of 20 views shown")


RAMP = torch.arange(256, dtype=torch.uint8).expand(3, 2, 256)[..., ::5]


@pytest.mark.parametrize(
    ("convert", "remark"),
    [
        (lambda own: own / 255, None),
        (lambda own: (own / 255).bfloat16(), None),
        (lambda own: own / 127.5 - 1, "-1 as black and 1 as white"),
        (lambda own: own.float(), "0 as black and 255 as white"),
        (lambda own: own.long(), "0 as black and 255 as white"),
        (lambda own: own / 51 - 2, "-2 as black and 3 as white"),
    ],
)
def test_floats_are_not_clipped(convert, remark):
    image = convert(RAMP)
    for value in (image, image[None], {"key": "a", "image": image}, mk.Collate()([{"key": "a", "image": image}])):
        assert abs(photos(value)[0] - RAMP.permute(1, 2, 0).numpy()).max() <= 1
        assert says(value, remark) if remark else not says(value, "as black")


def test_a_batch_has_one_scale_and_marks_what_is_not_finite():
    images = torch.tensor([-1, 0.5, np.nan]).view(3, 1, 1, 1).expand(3, 3, 4, 4)
    batch = mk.Batch(key=list("abc"), image=images)
    assert [photo[0, 0].tolist() for photo in photos(batch)] == [[0] * 3, [191] * 3, [255, 0, 255]]
    assert says(batch, "magenta")


@pytest.mark.parametrize("length", [2, 4, 5])
def test_a_normalised_clip_with_its_channels_first(length):
    batch = batch_of(mk.from_items([{"video": clip(range(0, 10 * length, 10))}]), normalize="imagenet")
    turned = batch | {"video": batch["video"].transpose(1, 2)}
    assert [photo[0, 0].tolist() for photo in photos(turned)] == [[10 * n] * 3 for n in range(length)]


def pitches(value):
    sounds = [mk.read_audio(player.data, sample_rate=RATE).samples[0] for player in leaves(mk.show(value).part, Player)]
    return [round(float(torch.fft.rfft(own).abs().argmax()) * RATE / len(own), -2) for own in sounds]


def test_each_view_and_each_packed_sample_has_its_own_sound(tmp_path):
    sound = mk.Audio(samples=torch.cat([tone(500).samples, tone(1500).samples], 1), sample_rate=RATE)
    clip([9] * 20, 16).save(tmp_path / "a.mp4", audio=sound)
    decode = mk.Decode(clips=mk.clips.window(8), audio=True, sample_rate=RATE, views=mk.Views(clips=2))
    ds = mk.from_items([{"video": tmp_path / "a.mp4"}] * 2).map(decode)
    assert pitches(ds[0]) == [500, 1500] and pitches(batch_of(ds)) == [500, 1500] * 2
    spoken = mk.from_items({"audio": tone(hertz), "caption": f"{hertz} Hz"} for hertz in (500, 1500))
    packed = batch_of(spoken.map(mk.Tokenize(mk.byte_tokenizer())), collate=mk.Collate(pack=True))
    assert pitches(packed) == [500, 1500] and says(packed, "1500 Hz")


@pytest.fixture
def pets(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jpg").write_bytes(picture(99))
    return tmp_path


def labels(batch, **options):
    return [text.partition(": ")[2] for text in texts(batch, **options) if re.match("labels?: ", text)]


def test_labels_have_their_names_and_ids(pets):
    ds = mk.from_folder(pets, labels=True).map(mk.Decode())
    batch = batch_of(ds)
    assert labels(batch) == ["cat (0)", "dog (1)"] and "dog (1)" in texts(ds[1], classes=ds.classes)
    named = mk.Collate()([{"label": 0, "label_name": "cat"}])
    assert labels(named) == ["cat (0)"] and labels(named, classes=["hen"]) == ["hen (0); label_name: cat"]
    assert labels(batch_of(ds, collate=mk.Collate(inputs_only=True))) == ["cat (0)", "dog (1)"]
    assert labels(batch | {"label": torch.tensor([1, -100])}) == ["dog (1)", "-100"]
    assert labels(mk.Batch(label=torch.tensor([0.25, 3]))) == ["0.25", "3"]
    assert labels(mk.Batch(label=torch.tensor([2]))) == ["class 2"]
    assert labels(mk.Batch(label=torch.tensor([0])), classes=["hen"]) == ["hen (0)"]


def test_several_labels_and_soft_labels(pets):
    (pets / "t.jsonl").write_text(
        '{"image": "cat/a.jpg", "labels": ["hen", "cat"]}\n{"image": "dog/a.jpg", "labels": []}'
    )
    ds = mk.from_table(pets / "t.jsonl", labels=True).map(mk.Decode())
    assert labels(batch_of(ds)) == ["cat (0), hen (1)", "no class"]
    (batch,) = mk.recipes.image_classes(pets, size=8, mixup=8, workers=0)
    for text, weights in zip(labels(batch), batch["label"].tolist(), strict=True):
        assert f"cat (0) {weights[0]:.2g}" in text and f"dog (1) {weights[1]:.2g}" in text


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """The machine has the fonts that a test puts in `tmp_path`, and no others."""

    def install(letters):
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0)), pen.lineTo((0, 800)), pen.lineTo((1000, 800)), pen.lineTo((1000, 0)), pen.closePath()
        font = FontBuilder(1000)
        font.setupGlyphOrder([".notdef", "block"])
        font.setupCharacterMap(dict.fromkeys(map(ord, letters), "block"))
        font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "block": pen.glyph()})
        font.setupHorizontalMetrics({".notdef": (1000, 0), "block": (1000, 0)})
        font.setupHorizontalHeader(ascent=800, descent=-200)
        font.setupNameTable({"familyName": "Blocks", "styleName": "Regular"})
        font.setupOS2(), font.setupPost(), font.save(tmp_path / "blocks.ttf")
        forget()

    def forget():
        fonts._installed.cache_clear(), fonts._font_of.cache_clear()

    (tmp_path / "damaged.ttf").write_bytes(b"junk")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(map(str, tmp_path.glob("*.ttf"))))
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    forget()
    yield install
    forget()


def drawings(text):
    """As a caption, as the name of a box, and in a chart."""
    draw_box(box := Image.new("RGB", (200, 40), "white"), (0, 20, 1, 21), (255, 255, 255), text, (255, 255, 255))
    chart = mk.chart(mk.from_items([{"kind": text}] * 4), ["kind"]).pixels()
    return [np.asarray(image.convert("L")) for image in (Picture(Text(text)).image, box, chart)]


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
def test_letters_of_any_script_are_drawn_or_written_as_codes(installed):
    cat, dog, code = map(drawings, ("猫", "犬", "\\u732b"))
    assert not any(np.array_equal(one, other) for one, other in zip(cat, dog, strict=True))
    assert np.array_equal(cat[1], code[1]) and len(cat[0]) > 2 * len(code[0])  # which says why

    def have_blocks(text):
        windows = (np.lib.stride_tricks.sliding_window_view(image < 60, (6, 10)) for image in drawings(text))
        return [bool(own.all((2, 3)).any()) for own in windows]

    assert have_blocks("猫猫猫") == [False] * 3
    installed("猫क")
    assert have_blocks("猫猫猫") == have_blocks("a कक") == [True] * 3
    assert len(drawings("猫")[0]) < 20


COPIES = [
    lambda batch: batch | {"weight": 1},
    lambda batch: {"weight": torch.ones(5)} | batch,
    lambda batch: batch.__ior__({"weight": 1}),
    lambda batch: batch | mk.Batch(weight=1),
    lambda batch: batch | transformers.BatchEncoding({"weight": 1}),
    lambda batch: batch.copy(),
    mk.Batch,
    copy.copy,
    copy.deepcopy,
    lambda batch: pickle.loads(pickle.dumps(batch)),
]


@pytest.mark.parametrize("made", COPIES)
def test_a_copy_of_a_batch_keeps_its_ticket_and_its_view(pets, made):
    batch = batch_of(mk.from_folder(pets, labels=True).map(mk.Decode()), normalize="imagenet")
    other = made(batch)
    assert type(other) is mk.Batch and other.ticket == batch.ticket is not None and len(other.rows()) == 2
    assert np.array_equal(photos(other), photos(batch)) and texts(other)[1:] == texts(batch)[1:]


def test_a_batch_merges_as_a_dict_does():
    class Own(mk.Batch):
        pass

    batch = Own(a=1, b=2)
    left, right = {"b": 0, "c": 3} | batch, batch | {"b": 0, "c": 3}
    assert list(left.items()) == [("b", 2), ("c", 3), ("a", 1)] and right == {"a": 1, "b": 0, "c": 3}
    assert type(left) is type(right) is type(batch.copy()) is Own and batch == {"a": 1, "b": 2}
    with pytest.raises(TypeError):
        batch | [("c", 3)]
