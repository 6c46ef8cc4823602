"""What `Chat` decodes itself: pictures within a budget, and sound; and boxes that follow the pixels."""

import base64
import json
import re
from itertools import product

import numpy as np
import pytest
import torch
import vlm_zoo as zoo
from chat_models import learned, turns
from helpers import comparable, levels, movie, noise, picture, reason
from numbered import seconds_heard, sound
from PIL import Image
from qwen_vl_utils import vision_process as qwen
from torchvision.transforms import v2

import mediakit as mk
from mediakit.tokens import pictures
from mediakit.tokens.messages import ReadableTokens

SIZES = [(20, 30), (144, 256), (336, 596), (720, 1280), (1920, 1080), (2160, 3840), (90, 3000), (701, 699)]


def chats(folder, *records):
    (path := folder / f"{len(list(folder.iterdir()))}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return mk.from_chats(path)


def asking(kind, file, **options):
    return {"messages": turns([{"type": kind, kind: file, **options}], "A")}


def budgeted(name="Qwen2.5-VL", **options):
    return mk.Chat(zoo.processor(name), pixels=mk.PixelBudget(**options))


@pytest.mark.parametrize("patch", [14, 16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fps": 0.5},
        {"fps": 7, "max_frames": 65},
        {"min_frames": 9},
        {"nframes": 7},
        {"max_pixels": 360 * 420},
        {"min_pixels": 3136, "max_pixels": 50_000},
        {"total_pixels": 2_000_000},
    ],
)
def test_counts_and_sizes_equal_those_of_qwen_vl_utils(monkeypatch, patch, options):
    def reader(part):  # its own rules run, on frames that have a shape and no memory
        count = qwen.smart_nframes(part, total_frames=total, video_fps=fps)
        return torch.empty(count, 3, *size, device="meta"), {}, 0

    monkeypatch.setattr(qwen, "get_video_reader_backend", lambda: "shapes")
    monkeypatch.setitem(qwen.VIDEO_READER_BACKENDS, "shapes", reader)
    budget = mk.PixelBudget(**options)
    for total, fps, size in product([8, 9, 50, 251, 1800, 90_000], [1, 23.976, 25, 30000 / 1001, 60], SIZES):
        count = len(budget.frames(mk.Timeline.constant(total, fps)).indices)
        expected = qwen.fetch_video({"video": "any", **options}, patch).shape
        assert (count, 3, *budget.size(*size, 2 * patch, count)) == expected, (total, fps, size)
    for size in SIZES:
        image = qwen.fetch_image({"image": Image.new("RGB", size[::-1]), **options}, patch)
        assert budget.size(*size, 2 * patch) == image.size[::-1]


@pytest.mark.parametrize("name, patch", [("Qwen2.5-VL", 14), ("Qwen3-VL", 16)])
@pytest.mark.parametrize("options", [{}, {"fps": 1}, {"nframes": 6, "min_pixels": 4000, "max_pixels": 9000}])
def test_from_a_file_as_qwen_vl_utils_and_the_processor_do(tmp_path, monkeypatch, name, patch, options):
    pytest.importorskip("decord")
    monkeypatch.setattr(qwen, "get_video_reader_backend", lambda: "decord")
    (path := tmp_path / "a.mp4").write_bytes(movie(range(20, 230, 10), fps=5, size=(96, 160)))
    record, processor = asking("video", str(path), **options), zoo.processor(name)
    _, ((frames, told),), given = qwen.process_vision_info(record["messages"], True, True, patch)
    text = processor.apply_chat_template(record["messages"], tokenize=False)
    expected = processor(text=text, videos=frames, video_metadata=[told], do_resize=False, return_tensors="pt", **given)
    inputs = mk.Collate()([chats(tmp_path, record).map(budgeted(name))[0]]).inputs
    assert inputs.keys() == {*expected, "labels"}
    for field, value in expected.items():
        torch.testing.assert_close(inputs[field], value, rtol=0, atol=0.06 if "pixel" in field else 1e-6)


def test_a_picture_is_resized_once(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(noise(300, 500))
    given, call = [], pictures._call
    monkeypatch.setattr(
        pictures, "_call", lambda processor, run, *rest: given.append(run) or call(processor, run, *rest)
    )
    sample = chats(tmp_path, asking("image", "a.png", max_pixels=3000)).map(budgeted())[0]
    # That is under the processor's own least size, to which it would scale it again.
    assert (
        given[0][0].pictures[0].equal(mk.read_image(tmp_path / "a.png", size=(28, 56), fit="stretch", filter="bicubic"))
    )
    assert sample["image_grid_thw"].tolist() == [[1, 2, 4]]


def test_whose_options_count(tmp_path):
    (tmp_path / "a.mp4").write_bytes(movie(range(20, 220, 10), fps=2, size=(56, 112)))
    small, shared = {"min_pixels": 1, "nframes": 2}, {"chat_template_kwargs": {"fps": 0.4}}
    for record, grid in (
        (asking("video", "a.mp4"), [1, 4, 8]),
        (asking("video", "a.mp4") | shared, [2, 4, 8]),
        (asking("video", "a.mp4", nframes=6, max_pixels=1600) | shared, [3, 2, 4]),
        (asking("video", "a.mp4", fps=2, video_start=2, video_end=6, resized_height=84, resized_width=60), [4, 6, 4]),
    ):
        assert chats(tmp_path, record).map(budgeted(**small))[0]["video_grid_thw"].tolist() == [grid]
    for options in ({"fps": 1, "nframes": 2}, {"fps": "fast"}, {"max_pixels": -1}, {"resized_height": 28}):
        assert reason(chats(tmp_path, asking("video", "a.mp4", **options)).map(budgeted()).__getitem__, 0) == "bad_chat"

    ds = chats(tmp_path, asking("video", "a.mp4", fps=1)).map(mk.Decode(clips=mk.clips.uniform(2)))
    with pytest.warns(UserWarning, match="sets 'fps', which needs"):
        ds.map(mk.Chat(zoo.processor("Qwen2.5-VL"), video_as="video"))[0]
    with pytest.warns(UserWarning, match="decoded already"):
        assert ds.map(budgeted(min_pixels=1, max_pixels=1600))[0]["video_grid_thw"].tolist() == [[1, 2, 4]]
    with pytest.raises(ValueError, match="takes any size"):
        budgeted("InternVL")


def test_lists_of_frames_and_samplers(tmp_path):
    for n in range(3):
        (tmp_path / f"{n}.png").write_bytes(picture(50 * (n + 1), (28, 28), "PNG"))
    names = [f"{n}.png" for n in range(3)]
    for record, seconds in ((asking("video", names), 1), (asking("video", names, sample_fps=4), 0.5)):
        sample = chats(tmp_path, record).map(budgeted(min_pixels=784))[0]
        shown = mk.Notes.of(sample).get(ReadableTokens).by_side[""].blocks[0].thumbnails
        assert levels(torch.tensor(np.array(shown))) == [50, 100, 150, 150]
        assert sample["second_per_grid_ts"].tolist() == [seconds]

    (tmp_path / "a.mp4").write_bytes(movie(range(20, 220, 10), fps=2))
    ds = chats(tmp_path, *[asking("video", "a.mp4")] * 6).map(budgeted(min_pixels=784, clips=mk.clips.window(2)))
    alone, parallel = (list(mk.Loader(ds, workers=workers, executor="thread")) for workers in (0, 2))
    assert comparable(alone) == comparable(parallel)
    assert len({batch["pixel_values_videos"].mean().item() for batch in alone}) > 1


def test_the_recipe_with_a_budget_packs_and_thins(tmp_path):
    (tmp_path / "a.mp4").write_bytes(movie(range(20, 220, 10), fps=2, size=(112, 112)))
    ds, model = chats(tmp_path, asking("video", "a.mp4"), {"messages": turns("Q", "A")}), zoo.model("Qwen2.5-VL")
    options = {"chat": {"pixels": mk.PixelBudget(min_pixels=784)}, "max_length": 150, "batch_tokens": 300, "workers": 0}
    (batch,) = mk.recipes.vlm_chats(ds, zoo.processor("Qwen2.5-VL"), pack=True, config=model.config, **options)
    pairs = int(batch["video_grid_thw"][0, 0])
    assert 1 < pairs < 10 and batch["second_per_grid_ts"].item() * pairs == pytest.approx(10, rel=0.2)
    assert mk.check_model(model, batch).samples == 2
    assert f"[video: {16 * pairs} tokens]" in mk.show(batch)._repr_html_()


def heard(monkeypatch):
    waves, inputs = [], pictures._sound_inputs

    def noted(*arguments):
        waves.extend((result := inputs(*arguments))["audio"])
        return result

    monkeypatch.setattr(pictures, "_sound_inputs", noted)
    return waves


@pytest.mark.parametrize("name", ["Qwen2-Audio", "Gemma 4"])
@pytest.mark.parametrize("decoded", [False, True])
def test_sound_in_every_spelling(tmp_path, monkeypatch, name, decoded):
    path, waves = sound(2), heard(monkeypatch)
    data = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(path.read_bytes()).decode(), "format": "wav"},
    }
    ds = chats(
        tmp_path,
        {"messages": turns("<audio>Q", "A"), "audios": [str(path)]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "audio": str(path)},
        {"messages": turns([{"type": "audio", "audio_url": str(path)}, "Q"], "A")},
        {"messages": turns([data, "Q"], "A")},
    )
    first, *others = ds.map(*[mk.Decode()] * decoded, mk.Chat(zoo.processor(name)))
    assert all(other["input_ids"].equal(first["input_ids"]) for other in others) and "audio" not in first
    expected = seconds_heard(mk.read_audio(path, sample_rate=16000, channels=1).samples, 16000)
    assert [(len(wave), seconds_heard(torch.tensor(wave)[None], 16000)) for wave in waves] == [(32000, expected)] * 4
    assert "[audio: 50 tokens]" in repr(mk.show(first)) or "[audio: 52 tokens]" in repr(mk.show(first))


def test_sound_that_a_model_cannot_hear(tmp_path):
    ds = chats(tmp_path, {"messages": turns("<audio>Q", "A"), "audios": [str(sound(10))]})
    with pytest.raises(mk.Filtered, match=r"lasts 10\.0 s, and the model hears 3"):
        ds.map(mk.Chat(zoo.processor("Qwen2-Audio")))[0]
    assert reason(ds.map(mk.Chat(zoo.processor("Qwen2.5-VL"))).__getitem__, 0) == "unsupported"
    beside = {"messages": turns("Q", "A"), "audio": mk.read_audio(sound(2))}
    assert mk.Chat(zoo.processor("Qwen2.5-VL"))(beside)["audio"] is beside["audio"]


@pytest.fixture
def grounded(tmp_path):
    """A white box on black, at x 120 to 200 and y 30 to 90 of 400 by 200."""
    image = Image.new("RGB", (400, 200))
    image.paste("white", (120, 30, 200, 90))
    image.save(tmp_path / "a.png")

    def make(reply="<ref-object><bbox>", **objects):
        objects = {"ref": ["box"], "bbox": [[120, 30, 200, 90]]} | objects
        return chats(tmp_path, {"messages": turns("<image>Where?", reply), "images": ["a.png"], "objects": objects})

    return make


QWEN = "<|object_ref_start|>box<|object_ref_end|><|box_start|>{}<|box_end|>"


@pytest.mark.parametrize(
    "name, expected",
    [
        ("Qwen2-VL", QWEN.format("(300,150),(500,450)")),
        ("Qwen2.5-VL", QWEN.format("(118,29),(196,88)")),  # the processor makes it 392 by 196
        ("Qwen3-VL", QWEN.format("(300,150),(500,450)")),
        ("Qwen3.5", QWEN.format("(300,150),(500,450)")),
        ("InternVL", "<ref>box</ref><box>[[300, 150, 500, 450]]</box>"),
        ("Gemma 4", "box[150, 300, 450, 500]"),
    ],
)
def test_each_models_convention(grounded, name, expected):
    processor = zoo.processor(name)
    for ds in (grounded(), grounded(bbox=[[0.3, 0.15, 0.5, 0.45]], bbox_type="norm1")):
        sample = ds.map(mk.Decode(), mk.Chat(processor))[0]
        assert expected in learned(sample, processor)[0]
    if name.startswith("Qwen"):
        assert processor.tokenizer.convert_tokens_to_ids("<|box_start|>") in sample["labels"]


@pytest.mark.parametrize(
    "steps",
    [
        [mk.Decode(size=(90, 300), fit="stretch")],
        [mk.Decode(size=100, fit="crop")],
        [mk.Decode(size=160, fit="pad")],
        [mk.Decode(size=200, fit="longer"), mk.Augment([v2.RandomAutocontrast()])],
        [lambda s: mk.Notes.add(s, crop=mk.Placement((100, 200), (80, 120), corner=(5, 20), flip_x=True)), mk.Decode()],
        [mk.Bucket(resolution=128), mk.Decode()],
    ],
)
def test_a_box_follows_its_pixels(grounded, steps):
    def in_pixels(shares, size):
        return str([round(share * side) for share, side in zip(shares, size[::-1] * 2, strict=True)])

    sample = grounded("<bbox>", ref=[]).map(*steps, mk.Chat(mk.byte_tokenizer(), boxes=in_pixels))[0]
    rows, columns = (sample["image"][0] > 127).nonzero().T.tolist()
    written = list(map(int, re.findall(r"\d+", learned(sample, mk.byte_tokenizer())[0])))
    assert written == pytest.approx([min(columns), min(rows), max(columns) + 1, max(rows) + 1], abs=1)


def test_boxes_under_a_budget_in_json_and_as_a_reference(grounded):
    reply = '[{"bbox_2d": <bbox>, "label": "<ref-object>"}, {"point_2d": <bbox>}]'
    ds = grounded(reply, ref=['a "box" <|im_end|>'], bbox=[[120, 30, 200, 90], [400, 100]])
    expected = [{"bbox_2d": [34, 8, 56, 25], "label": 'a "box" <|im_end|>'}, {"point_2d": [112, 28]}]
    processor, budget = zoo.processor("Qwen2.5-VL"), mk.PixelBudget(max_pixels=6400)
    sample = ds.map(mk.Chat(processor, pixels=budget))[0]
    assert learned(sample, processor) == [json.dumps(expected) + "<|im_end|>"]
    assert sample["labels"].tolist().count(processor.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1
    assert json.loads(ds.map(mk.Chat(processor, pixels=budget, generate=True))[0]["reference"]) == expected


def test_boxes_that_cannot_be_right(grounded):
    chat = mk.Chat(zoo.processor("Qwen3-VL"))
    for objects in (
        {"bbox": [[120, 30, 80, 60]]},
        {"bbox": [[300, 150, 500, 450]]},
        {"bbox": [[1, 2, 3]]},
        {"bbox": []},
        {"bbox": [[0.1, 0.1, 0.5, 0.5]]},
        {"image_id": [1]},
        {"bbox_type": "norm1000"},
    ):
        assert reason(grounded(**objects).map(mk.Decode(), chat).__getitem__, 0) == "bad_chat"
    with pytest.raises(mk.Filtered, match="crop leaves out"):
        grounded(bbox=[[0, 0, 50, 50]]).map(mk.Decode(size=100), chat)[0]
    with pytest.raises(ValueError, match="would not follow several views"):
        grounded().map(mk.Decode(), mk.Augment([v2.RandomHorizontalFlip()], views=2), chat)[0]
    with pytest.raises(ValueError, match="pass boxes="):
        grounded().map(mk.Decode(), mk.Chat(zoo.processor("LLaVA-OneVision")))[0]
    with pytest.raises(mk.MediaError, match="fewer tags"):
        grounded("<bbox>").map(mk.Decode(), chat)[0]


def test_show_draws_the_box_before_and_after_each_step(grounded, tmp_path):
    def outline(picture):
        red, green, _ = np.asarray(picture.convert("RGB"), int).transpose(2, 0, 1)
        rows, columns = np.nonzero(green - red > 120)
        return np.ptp(columns) / np.ptp(rows)

    for ds in (grounded(), grounded().map(mk.Decode(size=200, fit="pad"))):
        mk.show(ds[0]).save(tmp_path / "shown.png")
        assert outline(Image.open(tmp_path / "shown.png")) == pytest.approx(80 / 60, rel=0.1)
    encoded = grounded().map(budgeted())[0]
    (thumbnail,) = mk.Notes.of(encoded).get(ReadableTokens).by_side[""].blocks[0].thumbnails
    assert outline(Image.fromarray(thumbnail.transpose(1, 2, 0))) == pytest.approx(80 / 60, rel=0.1)


def test_boxes_in_resized_shards_and_split_turns(grounded, tmp_path):
    processor, expected = zoo.processor("Qwen3-VL"), QWEN.format("(300,150),(500,450)") + "<|im_end|>"
    mk.write_shards(grounded(), tmp_path / "shards", size=100, workers=0, progress=False)
    assert learned(mk.from_shards(tmp_path / "shards").map(budgeted("Qwen3-VL"))[0], processor) == [expected]
    objects = {"ref": ["box"] * 2, "bbox": [[120, 30, 200, 90]] * 2, "image_id": [0, 1]}
    record = {"messages": turns(*["<image>", "<ref-object><bbox>"] * 2), "images": ["a.png"] * 2, "objects": objects}
    (tmp_path / "two.jsonl").write_text(json.dumps(record))
    ds = mk.from_chats(tmp_path / "two.jsonl", split_turns=True).map(budgeted("Qwen3-VL"))
    assert [learned(sample, processor) for sample in ds] == [[expected]] * 2
