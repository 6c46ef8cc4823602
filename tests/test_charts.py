import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from helpers import picture
from matplotlib.figure import Figure
from PIL import Image

import mediakit as mk
from mediakit.testing.samples import sample_folder


def axes():
    return Figure().subplots()


COLUMNS = {
    "even": np.linspace(0, 1, 500),
    "whole": np.arange(500) % 7,
    "heavy": np.random.default_rng(0).lognormal(0, 4, 500),
    "one far": np.append(np.zeros(499), -1e12),
    "constant": np.full(500, 0.3),
    "huge": np.full(500, 2**62),
    "tiny": np.linspace(1e-300, 2e-300, 500),
    "gaps": np.append(np.linspace(-1, 1, 497), [np.nan, np.inf, -np.inf]),
    "flags": np.arange(500) % 3 == 0,
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_histogram_holds_every_finite_value_in_its_own_bin(name):
    values = np.asarray(COLUMNS[name], float)
    (stairs,) = mk.chart(pd.DataFrame(COLUMNS), name, ax=(ax := axes())).patches
    counts, edges, _ = stairs.get_data()
    assert counts.sum() == np.isfinite(values).sum()
    assert np.abs(counts - np.histogram(values[np.isfinite(values)], edges)[0]).max() <= 1  # one may lie on an edge
    assert ax.get_xlabel() == ("3 without a finite value" if name == "gaps" else "")
    assert mk.chart(pd.DataFrame(COLUMNS), name)._repr_png_().startswith(b"\x89PNG")


def test_which_columns_are_drawn():
    table = pd.DataFrame({"n": range(4), "kind": list("aaab"), "caption": list("wxyz"), "cuts": [[1], [], [], [1, 2]]})
    ds = mk.from_items([{}] * 4).join(table.assign(fingerprint=b"x"))
    for value in (table, ds):
        assert [ax.get_title() for ax in mk.chart(value).axes] == ["n", "kind"]
    words, lists = mk.chart(ds, ["kind", "cuts"], ax=Figure().subplots(1, 2))
    assert [bar.get_width() for bar in words.patches] == [3, 1]
    assert lists.patches[0].get_data().values.tolist() == [2, 1, 1]


def test_a_videos_cut_and_motion():
    moving = mk.Video(sample_folder() / "videos/red_circle_right.mp4").read(slice(50), size=96, fit="stretch").frames
    still = Image.open(sample_folder() / "images/blue_triangle.webp").convert("RGB").resize((96, 96))
    frames = np.concatenate([moving.permute(0, 2, 3, 1), [255 - np.asarray(still)] * 50])
    ax = mk.chart(mk.Video(frames, fps=25), ax=axes())
    times, motion = ax.lines[0].get_data()
    assert [line[0, 0] for line in ax.collections[0].get_segments()] == [2] and ax.get_xlim() == (0, 4)
    assert np.nanmean(motion[times < 1.9]) > 0 == np.nanmax(motion[times > 2.5])


def test_a_reports_reasons():
    report = mk.check(mk.from_items({"image": x} for x in (picture(0), b"junk", b"junk")), workers=0, progress=False)
    ax = mk.chart(report, "dropped, by reason", ax=axes())
    assert [ax.get_yticklabels()[0].get_text(), ax.patches[0].get_width()] == ["not_media", 2]


def test_names_are_no_mathematics():
    text = r"$\nosuch{$ Ж"
    figure = mk.chart(pd.DataFrame({text: [text] * 4}))
    assert figure._repr_png_() and figure.axes[0].get_title() == figure.axes[0].get_yticklabels()[0].get_text() == text


def test_matplotlib_is_left_as_it_was():
    code = """
import sys, matplotlib, pandas as pd, mediakit as mk
settings = lambda: dict(dict.items(matplotlib.rcParams))  # reading the backend in the usual way would choose one
before = settings()
ds = mk.from_items([{}] * 3).join(pd.DataFrame({"a": [1, 2, 3]}))
mk.chart(ds)._repr_png_(), mk.explore(ds), mk.show(ds).image
assert settings() == before and "matplotlib.pyplot" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_users_style_holds_in_a_chart_and_leaves_a_view_whole():
    plain = mk.show(mk.from_items([{"caption": "a"}])).image
    with matplotlib.rc_context({"axes.facecolor": "black", "font.size": 30, "figure.dpi": 200, "text.color": "white"}):
        assert mk.chart(pd.Series([1, 2], name="a")).axes[0].get_facecolor() == (0, 0, 0, 1)
        assert mk.show(mk.from_items([{"caption": "a"}])).image.getextrema() == plain.getextrema()


@pytest.mark.parametrize(
    ("use", "kind", "message"),
    [
        (lambda table: mk.chart(table, "c"), ValueError, "no 'c' to chart; there are 'a', 'b'"),
        (lambda table: mk.chart(table, ax=axes()), ValueError, "1 axes for 2 charts"),
        (lambda table: mk.chart(table, ax=Figure()), TypeError, "ax is a matplotlib Axes"),
        (lambda table: mk.chart(table[["a", "a"]]), ValueError, "several columns named 'a'"),
        (lambda table: mk.chart(mk.from_items([{}])), ValueError, "nothing to chart"),
        (lambda table: mk.chart(mk.from_items([{}]).repeat()), TypeError, "a stream"),
        (lambda table: mk.chart("facts/"), TypeError, "not a str"),
    ],
)
def test_mistakes_are_named(use, kind, message):
    with pytest.raises(kind, match=message):
        use(pd.DataFrame({"a": [1], "b": [2]}))
