"""Embeddings, likeness, doubtful labels, the map and losses. The mouse is in test_jupyter.py."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from exploring import kept, tiles
from helpers import noise, write_files
from PIL import Image

import mediakit as mk
from mediakit.meaning import vectors

QUIET = {"workers": 0, "progress": False}
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    """The real classes, small and with random weights."""
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("siglip"), mk.byte_tokenizer()
    text = SMALL | {"vocab_size": len(tokenizer), "max_position_embeddings": 16}
    config = transformers.SiglipConfig(text_config=text, vision_config=SMALL | {"image_size": 32, "patch_size": 8})
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in (model := transformers.SiglipModel(config).eval(), tokenizer, processor):
        part.save_pretrained(folder)

    def reference(files, texts):
        tokens = tokenizer(texts, padding="max_length", max_length=16, return_tensors="pt")
        with torch.no_grad():
            output = model(**tokens, **processor([Image.open(file) for file in files], return_tensors="pt"))
        return output.image_embeds.numpy(), output.text_embeds.numpy()

    return folder, reference


@pytest.mark.parametrize("normalize", ["signed", None])
def test_embeddings_agreement_and_phrases_are_the_models_own(siglip, normalize):
    folder, reference = siglip
    files = [Path(f"{n}.png") for n in range(4)]
    for n, file in enumerate(files):
        Image.fromarray(np.random.default_rng(n).integers(0, 60 * n + 60, (32, 32, 3), np.uint8)).save(file)
    captions = ["a cat", ["a dog", "an owl"], "", "a dog"]
    ds = mk.from_items({"image": file, "caption": text} for file, text in zip(files, captions, strict=True))
    facts = mk.measure(ds, "facts", measures=mk.meaning.embedding(folder), size=32, normalize=normalize, **QUIET)
    pictures, texts = reference(files, ["a cat", "a dog", "an owl"])
    cosines = pictures @ texts.T
    assert np.allclose(np.stack(facts["embedding"]), pictures, atol=1e-5)
    agreement = [cosines[0, 0], cosines[1, 1:].min(), np.nan, cosines[3, 1]]
    assert np.allclose(facts["embedding_agreement"], agreement, atol=1e-5, equal_nan=True)
    assert np.allclose(mk.meaning.likeness(ds.join("facts"), "An owl"), cosines[:, 2], atol=1e-5)

    explorer, order = mk.explore(ds.join(facts)), np.argsort(-cosines[:, 2])
    explorer.meaning.phrase.value = "an owl"
    assert tiles(explorer) == list(map(str, order))
    explorer.keep("likeness", float(cosines[order[1:3], 2].mean()))
    assert kept(explorer) == sorted(map(str, order[:2])) == kept(mk.explore(ds.join(facts)))
    explorer.meaning.captions.click()
    assert tiles(explorer) == list(map(str, np.argsort(agreement)))


def test_a_model_of_pictures_refuses_a_phrase():
    ds = mk.from_folder(write_files(Path("p"), {"a.png": noise(32, 32)}))
    ds = ds.join(mk.measure(ds, None, measures=mk.meaning.embedding("facebook/dinov2-small"), **QUIET))
    with pytest.raises(ValueError, match="knows pictures alone"):
        mk.meaning.likeness(ds, "a cat")


def clusters(count, classes=3, swapped=()):
    own = np.arange(count) % classes
    points = np.random.default_rng(0).normal(size=(count, 16)) + 7 * np.eye(16)[own]
    labels = [f"class {(own[n] + (n in swapped)) % classes}" for n in range(count)]
    table = pd.DataFrame({"embedding": list(points.astype(np.float32))})
    return mk.from_table(pd.DataFrame({"label": labels, "caption": "x"}), labels=True).join(table), own


def test_likeness_to_a_tile_chooses_a_dataset_and_a_new_search_drops_its_range():
    ds, own = clusters(30)
    explorer = mk.explore(ds)
    explorer.like(1)
    assert tiles(explorer)[0] == "1" and {own[int(key)] for key in tiles(explorer)} == {1}
    explorer.keep("likeness", 0.5)
    explorer.mark(0)
    assert kept(explorer) == list(map(str, range(4, 30, 3)))
    explorer.like(1)
    assert len(kept(explorer)) == 29 == len(kept(mk.explore(ds)))


def test_clips_are_compared_and_chosen():
    ds = mk.from_items([{}] * 2).flat_map(lambda sample: [sample] * 2)
    vectors = [np.float32(each) for each in ([1, 0], [0, 1], [0.1, 1], [1, 0.1])]
    explorer = mk.explore(ds.join(pd.DataFrame({"embedding": vectors}, ["0@0", "0@1", "1@0", "1@1"])))
    explorer.like(1)
    explorer.keep("likeness", 0.9)
    assert kept(explorer) == ["0@1", "1@0"]


@pytest.mark.parametrize("most", [30_000, 100])
def test_swapped_labels_come_first(monkeypatch, most):
    monkeypatch.setattr(vectors, "_MOST_NEIGHBOURS_TO_SEARCH", most)
    ds, own = clusters(200, 5, swapped := set(range(3, 200, 21)))
    doubts = mk.meaning.label_doubts(ds)
    assert set(map(int, doubts["label_doubt"].nlargest(len(swapped)).index)) == swapped
    assert doubts["likely_label"].tolist() == [f"class {n}" for n in own]
    explorer = mk.explore(ds)
    explorer.meaning.labels.click()
    assert set(map(int, tiles(explorer))) == swapped and "likely_label class" in explorer.grid.value
    explorer.keep("label_doubt", high=0.6)
    assert set(map(int, kept(explorer))) == set(range(200)) - swapped


def test_a_small_class_and_a_missing_label_or_vector_raise_no_doubt():
    points = np.random.default_rng(0).normal(size=(44, 8)) + 9 * np.eye(8)[[0] * 20 + [1] * 20 + [2] * 4]
    rows = [{"embedding": point, "kind": "abc"[min(n // 20, 2)]} for n, point in enumerate(points)]
    rows[0]["kind"] = rows[1]["embedding"] = None
    doubts = mk.meaning.label_doubts(mk.from_items(rows), "kind")["label_doubt"]
    assert doubts.iloc[:2].isna().all() and (doubts.iloc[2:] < 1e-6).all()


def test_the_map_keeps_groups_apart_and_its_selection_is_marked(monkeypatch):
    monkeypatch.setattr(vectors, "_LANDMARKS", 90)
    ds, own = clusters(300)
    points = mk.meaning.layout(ds).to_numpy()
    centres = np.stack([points[own == n].mean(0) for n in range(3)])
    assert np.linalg.norm(points[:, None] - centres, axis=2).argmin(1).tolist() == own.tolist()

    explorer = mk.explore(ds)
    explorer.meaning.map_button.click()
    assert "class 2" in explorer.meaning.legend.value
    explorer.meaning.map.scatter.selection([5, 7, 250])
    assert tiles(explorer) == ["5", "7", "250"]
    explorer.meaning.selection_row.children[2].click()
    assert kept(explorer) == ["5", "7", "250"]


def test_mistakes_are_named():
    ds, _ = clusters(6)
    two_models = ds.join(pd.DataFrame({"embedding_model": list("aaabbb")}))
    for use, kind, message in (
        (lambda: mk.meaning.likeness(ds), TypeError, "either a phrase or key="),
        (lambda: mk.meaning.likeness(ds, key="9"), ValueError, "no sample has the key '9'"),
        (lambda: mk.meaning.likeness(ds, "a cat"), ValueError, "needs vectors from mk.meaning.embedding"),
        (lambda: mk.meaning.likeness(two_models, key="0"), ValueError, "cannot be compared"),
        (lambda: mk.meaning.layout(ds, column="label_name"), ValueError, "vectors of one length"),
        (lambda: mk.meaning.layout(mk.from_items([{}])), ValueError, "no column 'embedding'"),
        (lambda: mk.meaning.layout(ds.repeat()), TypeError, "a stream"),
        (lambda: mk.explore(mk.from_items([{}])).like(0), ValueError, "no embeddings"),
        (lambda: mk.meaning.Losses("log", ds).add(["0", "1"], torch.tensor(0.5)), ValueError, "reduction='none'"),
        (lambda: mk.meaning.Losses("log", ds).table, FileNotFoundError, "no losses"),
    ):
        with pytest.raises(kind, match=message):
            use()


@pytest.mark.parametrize("way", ["as it is", "repeat", "balance", "mix", "clips"])
def test_losses_join_the_samples_that_they_are_of(way):
    base = mk.from_items({"n": n, "label": n // 4} for n in range(6))
    ds = {
        "as it is": lambda: base,
        "repeat": lambda: base.repeat(2),
        "balance": base.balance,
        "mix": lambda: mk.mix([base, base.take(2).map(lambda s: s | {"n": s["n"] + 10})], weights=[1, 1]),
        "clips": lambda: base.repeat(2).flat_map(lambda s: [s, s | {"n": s["n"] + 10}]),
    }[way]()
    seen = 0
    for epoch in range(3):
        for rank in range(2):
            log, loader = mk.meaning.Losses("log", ds), mk.Loader(ds, batch_size=2, rank=rank, world_size=2, workers=0)
            loader.set_epoch(epoch)
            for batch in loader:
                log.add(batch, batch["n"] * (3.0 - epoch))
                seen += len(batch["key"])
    with open(next(Path("log").iterdir()), "a") as file:
        file.write('{"version": 1, "time"')  # a run that was killed
    table = log.table
    assert table["times_seen"].sum() == seen
    assert all(sample["loss"] == sample["n"] for sample in ds.join(table))


def test_losses_are_refused_once_their_keys_mean_other_samples():
    def rows(texts):
        Path("t.csv").write_text("caption,n\n" + "".join(f"{text},1\n" for text in texts))
        return mk.from_table("t.csv")

    mk.meaning.Losses("log", rows("abc")).add(["0"], [1.0])
    assert len(mk.meaning.Losses("log", rows("abc").map(mk.Decode())).table) == 1
    for other in (lambda: rows("cba"), lambda: rows("bc"), lambda: rows("abc").flat_map(mk.Chunks(seconds=1))):
        with pytest.raises(ValueError, match="other data"):
            mk.meaning.Losses("log", other()).table  # noqa: B018


def test_labels_are_mended_by_joining_their_names():
    ds, own = clusters(30, swapped={4})
    doubts = mk.meaning.label_doubts(ds)
    mended = ds.join(doubts.query("label_doubt > 0.8")["likely_label"].rename("label"), partial=True)
    assert next(iter(mk.Loader(mended, batch_size=30, workers=0)))["label"].tolist() == own.tolist()
    with pytest.raises(ValueError, match="'cow' is none of the dataset's classes"):
        ds.join(pd.Series({"4": "cow"}, name="label"), partial=True)


def test_version_1_of_losses():
    table = mk.meaning.Losses(Path(__file__).with_name("stored") / "losses_v1", mk.from_items([{}] * 2)).table
    assert table.to_numpy().tolist() == [[1, 2, 2], [np.inf, np.inf, 1]]
