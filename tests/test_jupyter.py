"""The widgets in a real JupyterLab, in headless Chromium. SCREENSHOTS=folder keeps a picture of each test's end."""

import io
import os
import re
from pathlib import Path

import pytest
from helpers import picture, write_files, write_tar
from lab import BROWSER, jupyter_lab, wait_until
from PIL import Image, ImageStat
from playwright.sync_api import expect

from mediakit.testing.server import serve

pytestmark = pytest.mark.xdist_group("lab")  # one server and one kernel for all of them
SETUP = """import os, time
import pandas as pd
import mediakit as mk
from mediakit.testing.samples import sample_folder
video_file = sample_folder() / "videos/red_circle_right.mp4"
photo_file = sample_folder() / "images/red_circle.jpg"
greys = mk.from_folder("greys")
scored = greys.join(pd.DataFrame({"score": [n / 40 for n in range(41)]}, [f"{n:02}.jpg" for n in range(41)]))"""
GREYS = [f"{n:02}.jpg" for n in range(41)]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    if not BROWSER:
        pytest.skip("needs Chromium")
    home = tmp_path_factory.mktemp("lab")
    write_files(home / "greys", {name: picture(6 * n, (60, 80)) for n, name in enumerate(GREYS)})
    write_files(home / "greys", {f"{n:02}.txt": f"Grey number {n}." for n in range(41)})
    with jupyter_lab(home) as lab:
        lab.run(SETUP)
        yield lab


@pytest.fixture
def lab(started, request):
    yield started
    if folder := os.environ.get("SCREENSHOTS"):
        started.page.screenshot(path=Path(folder, f"{request.node.name.removeprefix('test_')}.png"))
    (started.home / "mediakit_marks.json").unlink(missing_ok=True)


def explore(lab, arguments, before=""):
    cell = lab.run(f"{before}\nexplorer = mk.explore({arguments})\nexplorer")
    expect(cell.locator(".mk-explorer")).to_be_visible()
    return cell


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def enter(box, text):
    box.select_text()
    box.press_sequentially(text)  # the notebook must not take a key for one of its shortcuts
    box.press("Enter")


def choose(cell, label, option):
    cell.get_by_label(label, exact=True).select_option(option)


def keys_in(place):
    return place.locator(".mk-tile bdi")


def grid(cell):
    return cell.locator(".mk-grid")


def tile(cell, key):
    return grid(cell).locator(".mk-tile").filter(has=cell.page.get_by_text(key, exact=True))


def level(element):
    """How bright it is on the screen."""
    return ImageStat.Stat(Image.open(io.BytesIO(element.screenshot())).convert("L")).median[0]


def drag(page, element, start, end, steps=5, each_step=lambda: None):
    """From one share of its width to another."""
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + box["height"] / 2)
    page.mouse.down()
    for step in range(1, steps + 1):
        page.mouse.move(box["x"] + (start + (end - start) * step / steps) * box["width"], box["y"] + box["height"] / 2)
        each_step()
    page.mouse.up()


def kept(lab):
    return lab.value("[sample['key'] for sample in explorer.dataset]")


def test_a_dragged_range_counts_and_shows_both_sides_of_its_limit(lab):
    cell = explore(lab, "scored")
    drag(lab.page, cell.locator(".mk-track"), 0.01, 0.26)
    expect(cell).to_contain_text("30 of 41 kept")
    expect(keys_in(cell.locator(".mk-section", has_text="dropped: score just below 0.26"))).to_have_text(GREYS[8:11])
    expect(keys_in(cell.locator(".mk-section", has_text="kept: score just above 0.26"))).to_have_text(GREYS[11:14])
    enter(cell.get_by_label("score to"), "0.5")
    expect(cell).to_contain_text("10 of 41 kept")
    assert kept(lab) == GREYS[11:21]

    press(cell, "Copy the code")
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert lab.value(f"exec({copied!r}, s := dict(mk=mk, ds=scored)) or [x['key'] for x in s['clean']]") == GREYS[11:21]
    drag(lab.page, cell.locator(".mk-track"), 0.26, -0.05)
    expect(cell).to_contain_text("21 of 41 kept")


def test_sorting_and_jumping(lab):
    cell = explore(lab, "scored, page_size=4")
    choose(cell, "sort by", "score")
    cell.get_by_label("descending").check()
    expect(keys_in(grid(cell))).to_have_text(GREYS[:36:-1])
    enter(cell.get_by_label("page", exact=True), "3")
    expect(keys_in(grid(cell))).to_have_text(GREYS[32:28:-1])
    enter(cell.get_by_placeholder("go to a key"), "02.jpg")
    expect(keys_in(grid(cell))).to_have_text(GREYS[4:0:-1])
    enter(cell.get_by_placeholder("go to a key"), "nothing")
    expect(cell).to_contain_text("no record has the key 'nothing'")


def test_the_default_filter_looks_in_any_column(lab):
    cell = explore(lab, "scored")
    enter(cell.get_by_placeholder("text, =text or >5"), ">0.96")
    expect(keys_in(grid(cell))).to_have_text(GREYS[39:])
    enter(cell.get_by_placeholder("text, =text or >5"), "number 7")
    expect(keys_in(grid(cell))).to_have_text(["07.jpg"])


def test_a_double_click_on_next_stays_on_the_last_page(lab):
    cell = explore(lab, "greys.take(6), page_size=4")
    cell.get_by_role("button", name="Next").evaluate("button => { button.click(); button.click() }")
    tile(cell, "05.jpg").get_by_role("checkbox").click()  # the kernel answers this after both
    expect(cell).to_contain_text("1 marked")
    expect(cell).to_contain_text("page 2 of 2: 5 to 6 of 6")
    press(cell, "Previous")
    expect(keys_in(grid(cell))).to_have_text(GREYS[:4])


HELD = """def held(sample):
    while sample["key"] == "06.jpg" and not os.path.exists("go_on"):
        open("holding", "w").close()
        time.sleep(0.01)
    return sample"""


def test_after_an_interrupted_load_a_tile_opens_its_own_sample(lab):
    cell = explore(lab, "greys.map(held), page_size=4", HELD)
    press(cell, "Next")
    wait_until((lab.home / "holding").exists)
    try:
        lab.command("notebook:interrupt-kernel")
        expect(cell).to_contain_text("Stopped.")
    finally:
        (lab.home / "go_on").touch()
    tile(cell, "01.jpg").click()
    expect(cell.get_by_role("dialog")).to_contain_text("01.jpg, with seed 0")
    lab.page.keyboard.press("Escape")
    press(cell, "Next")
    expect(keys_in(grid(cell))).to_have_text(GREYS[4:8])


def test_a_search_covers_the_whole_set_and_can_be_stopped(lab):
    many = "mk.from_items({'caption': 'hay' if n < 29_999 else 'a needle'} for n in range(30_000))"
    cell = explore(lab, many)
    enter(cell.get_by_placeholder("search captions"), "needle")
    expect(cell).to_contain_text("searched 30,000 of 30,000")
    expect(keys_in(grid(cell))).to_have_text(["29999"])

    cell = explore(lab, "greys.repeat()")
    enter(cell.get_by_placeholder("search captions"), "needle")
    expect(cell.locator(".progress")).to_be_visible()
    press(cell, "Stop")
    expect(cell).to_contain_text(re.compile(r"read [\d,]+ records of the stream; stopped"))


def plays_with_sound(player):
    """Gives its length, once it does."""
    expect(player).to_be_in_viewport(ratio=1)
    playing = "video => video.currentTime > 0.2 && video.webkitAudioDecodedByteCount > 0 && !video.muted"
    player.page.wait_for_function(playing, arg=player.element_handle())
    return player.evaluate("video => video.duration")


def test_a_span_plays_alone(lab):
    cell = explore(lab, "mk.from_items([{'video': video_file, 'span': mk.Span(1, 2.48)}])")
    tile(cell, "0").click()
    assert plays_with_sound(cell.locator("video")) == pytest.approx(1.48, abs=0.1)
    lab.page.mouse.click(5, 5)
    expect(cell.get_by_role("dialog")).to_be_hidden()


def test_a_video_opens_in_view_and_plays_with_sound(lab):
    steps = "mk.Bucket(resolution=160, multiple=32, square=True, crop='random'), mk.Decode(audio=True)"
    cell = explore(lab, f"mk.from_folder(sample_folder()).map({steps}, mk.Tokenize(mk.byte_tokenizer()))")
    expect(cell).to_contain_text("failed in Bucket: not_media")
    enter(cell.get_by_placeholder("search captions"), "red circle")
    expect(keys_in(grid(cell))).to_have_count(2)
    tile(cell, "videos/red_circle_right.mp4").click()
    viewer = cell.get_by_role("dialog")
    assert plays_with_sound(viewer.locator("video")) == pytest.approx(4, abs=0.2)
    press(viewer, "Re-roll")
    expect(viewer).to_contain_text("with seed 1")
    expect(viewer).to_contain_text("supervised")
    expect(viewer.locator("img[src^='data:image/webp']")).to_have_js_property("naturalWidth", 160)
    press(viewer, "Close")
    expect(cell.locator("video")).to_have_count(0)


COPIES = """from PIL import Image, ImageOps
os.makedirs("copies", exist_ok=True)
for name, source in (("a", "red_circle.jpg"), ("b", "yellow_square.jpg"), ("c", "green_square.jpg")):
    Image.open(sample_folder() / "images" / source).save(f"copies/{name}_large.png")
for name in "ab":
    Image.open(f"copies/{name}_large.png").reduce(2).save(f"copies/{name}_half.jpg")
copies = mk.from_folder("copies")
copies = copies.join(mk.measure(copies, "facts", measures=["fingerprint"], workers=0, progress=False))"""


def test_duplicates_lie_side_by_side(lab):
    cell = explore(lab, "copies", COPIES)
    choose(cell, "show", "duplicates")
    groups = grid(cell).locator(".mk-section", has_text="2 alike")
    expect(keys_in(groups.first)).to_have_text(["a_half.jpg", "a_large.png"])
    expect(keys_in(groups.last)).to_have_text(["b_half.jpg", "b_large.png"])
    assert tile(cell, "a_half.jpg").bounding_box()["y"] == tile(cell, "a_large.png").bounding_box()["y"]
    cell.get_by_label("one of each group").check()
    expect(tile(cell, "a_half.jpg")).to_contain_text("a copy")
    tile(cell, "b_large.png").get_by_role("checkbox").click()
    expect(cell).to_contain_text("3 of 5 kept · 1 copy · 1 marked")
    assert kept(lab) == ["a_large.png", "b_half.jpg", "c_large.png"]


@pytest.mark.parametrize("source", ["shards", "streamed_shards", "links"])
def test_shards_and_urls(lab, source):
    members = [(f"{n:02}.{end}", v) for n in range(6) for end, v in (("jpg", picture(40 * n)), ("txt", f"cat {n}"))]
    write_tar(lab.home / "web/a.tar", members)
    with serve(write_files(lab.home / "web", dict(members))) as server:
        links = [{"key": f"a.tar/{n:02}", "url": f"{server.url}/{n:02}.jpg", "caption": f"cat {n}"} for n in range(6)]
        ds = {
            "shards": "mk.from_shards('web/a.tar')",
            "streamed_shards": f"mk.from_shards('{server.url}/a.tar', stream=True)",
            "links": f"mk.from_items({links}).map(mk.Fetch(allow_private=True))",
        }[source]
        cell = explore(lab, f"{ds}.map(mk.Decode(size=140)), page_size=4")
        press(cell, "Next")
        expect(keys_in(grid(cell))).to_have_text(["a.tar/04", "a.tar/05"])
        assert level(tile(cell, "a.tar/04").locator("img")) == pytest.approx(160, abs=3)
        tile(cell, "a.tar/05").click()
        enter(cell.get_by_label("Caption"), "a dog")
        lab.page.keyboard.press("ArrowLeft")
        expect(cell.get_by_role("dialog")).to_contain_text("a.tar/04, with seed 0")
        lab.page.keyboard.press("x")
        lab.page.keyboard.press("Escape")
        expect(cell).to_contain_text("1 marked · 1 corrected")
        assert lab.value("[s['caption'] for s in explorer.dataset]") == ["cat 0", "cat 1", "cat 2", "cat 3", "a dog"]


CHATS = """def chat(file, answer):
    question = [{"type": "image", "image": str(file), "text": None}, {"type": "text", "text": "What is it?"}]
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
items = [chat("greys/10.jpg", "Dark."), chat("greys/30.jpg", "Light.")]
items += [{"image": "greys/20.jpg", "caption": ["A grey.", "A tone."]}]
items += [{"key": "a/long/" * 30 + "the_end.jpg", "image": "greys/35.jpg", "caption": "spam"}]
mixed = mk.from_items(items).filter(lambda sample: sample.get("caption") != "spam", reason="spam")"""


def test_chats_lists_of_captions_and_filtered_samples_show_themselves(lab):
    cell = explore(lab, "mixed", CHATS)
    tiles = grid(cell).locator(".mk-tile")
    expect(tiles).to_contain_text(["Dark.", "Light.", "A grey.\nA tone.", "filtered in filter: spam"])
    assert [level(each.locator("img")) for each in tiles.all()] == pytest.approx([60, 180, 120, 210], abs=3)
    key, frame = tiles.last.locator("bdi").bounding_box(), tiles.last.bounding_box()
    assert key["x"] < frame["x"] and key["x"] + key["width"] == pytest.approx(frame["x"] + frame["width"], abs=2)
    enter(cell.get_by_placeholder("search captions"), "30.jpg")
    expect(keys_in(grid(cell))).to_have_text(["1"])


def test_a_saved_chat_has_all_its_lines(lab):
    turns = [{"role": role, "content": f"{role} says {n}"} for n in range(6) for role in ("user", "assistant")]
    lab.run(f"for end in ('html', 'png'): mk.show(mk.encode_chat({turns}, mk.byte_tokenizer())).save('chat.' + end)")
    cell = lab.run("import IPython.display as shown\ndisplay(shown.HTML('chat.html'), shown.Image('chat.png'))")
    expect(cell).to_contain_text(re.compile("user says 0.*assistant says 5", re.DOTALL))
    lab.page.wait_for_function("image => image.naturalHeight > 12 * 12", arg=cell.locator("img").element_handle())


ODD = r"""captions = ["from $5 to $9, \\(x\\)", "<img src=x onerror='window.ran=1'>", "</textarea><b id=ran>"]
captions += ["قطة على السطح.", "屋根の上の猫 🐈", "on " * 900]
odd = mk.from_items({"image": photo_file, "caption": text} for text in captions)
odd = odd.join(pd.DataFrame({"<i id=ran>$a$": range(6)}))
from IPython.display import Latex
display(odd, mk.explore(odd), Latex("$x^2$"))"""


def test_text_stays_text(lab):
    cell = lab.run(ODD)
    expect(cell.get_by_text("from $5 to $9, \\(x\\)")).to_have_count(3)  # on two tiles, and in the schema
    assert cell.get_by_text("قطة على السطح.").first.evaluate("e => getComputedStyle(e).direction") == "rtl"
    assert cell.get_by_text("on on on").first.bounding_box()["height"] < 40
    enter(cell.get_by_label("<i id=ran>$a$ from"), "1")
    expect(cell).to_contain_text("5 of 6 kept")
    tile(cell, "2").click()
    expect(cell.get_by_label("Caption")).to_have_value("</textarea><b id=ran>")
    expect(cell.locator(".jp-RenderedLatex mjx-container")).to_be_visible()  # so MathJax has had its turn
    assert cell.locator("mjx-container").count() == 1 and lab.page.evaluate("window.ran") is None
    lab.page.keyboard.press("Escape")


def test_views_follow_the_dark_theme(lab):
    cell = lab.run("display(greys, mk.explore(scored, page_size=4), mk.check(greys, workers=0, progress=False))")
    views = [cell.locator(".mediakit").first, grid(cell), cell.locator(".mk-range"), cell.locator(".mediakit").last]
    assert min(map(level, views)) > 100
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    try:
        expect(grid(cell).get_by_text("Grey number 0.")).to_have_css("color", "rgb(255, 255, 255)")
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
        assert max(map(level, [views[0], views[1], views[3], cell.locator("pre")])) < 50
    finally:
        lab.command("apputils:change-theme", theme="JupyterLab Light")
        expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-light", "true")
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)


WATCH = """cell => {
    window.heights = new Set([cell.offsetHeight]);
    new MutationObserver(() => heights.add(cell.offsetHeight)).observe(cell, { childList: true, subtree: true });
}"""


def test_the_video_slider_stays_under_the_pointer(lab):
    cell, places = explore(lab, "mk.Video(video_file)"), []
    expect(cell).to_contain_text("#0  0.000 s")
    handle = cell.locator(".noUi-handle")
    cell.evaluate(WATCH)
    drag(lab.page, cell.locator(".noUi-base"), 0, 1, 20, lambda: places.append(handle.bounding_box()))
    expect(cell).to_contain_text("#99  3.960 s")
    across = [place["x"] for place in places]
    assert across == sorted(set(across)) and len({place["y"] for place in places}) == 1
    assert lab.page.evaluate("heights.size") == 1


def test_the_copied_code_keeps_the_backend(lab):
    pytest.importorskip("decord")
    cell = explore(lab, "mk.Video(video_file, backend='decord')")
    choose(cell, "sampler", "window")
    choose(cell, "fit", "pad")
    expect(cell.locator("pre")).to_contain_text("mk.clips.window(6, fps=4.0), size=224, fit='pad', rng=0")
    press(cell, "Copy the code")
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert "backend='decord'" in copied and copied.strip() == cell.locator("pre").inner_text()


def test_a_loaders_epoch_ends_with_its_own_report(lab):
    ds = "mk.from_items([{'image': photo_file}] * 43 + [{'image': b'junk'}] * 2).map(mk.Decode(size=16))"
    cell = explore(lab, f"mk.Loader({ds}, batch_size=30, workers=0)")
    press(cell, "Next")
    expect(cell).to_contain_text("epoch 0, batch 2")
    press(cell, "Next")
    expect(cell).to_contain_text(re.compile("The epoch ends here.*Epoch 0: 45 read.* 2 failed"))
    press(cell, "Previous")
    expect(cell).to_contain_text("epoch 0, batch 2")


def test_a_steps_error_is_not_the_end_of_the_epoch(lab):
    ds = "greys.map(mk.Decode(), lambda s: s if s['key'] < '04' else s['nothing'])"
    cell = explore(lab, f"mk.Loader({ds}, batch_size=4, workers=0)")
    cell.get_by_role("button", name="Next").evaluate("button => { button.click(); button.click() }")
    expect(cell.get_by_role("button", name="Next")).to_be_disabled()
    expect(cell).to_contain_text(re.compile("A loop would stop here.*KeyError"))
    expect(cell).not_to_contain_text("epoch ends")


def test_after_a_break_a_loader_shows_what_the_next_loop_gives(lab):
    loop = "loader = mk.Loader(greys.map(mk.Decode()), batch_size=4, shuffle=True, workers=0)\nfor _ in loader: break"
    cell = explore(lab, "loader", loop)
    expect(cell.locator("bdi")).to_have_text(lab.value("next(iter(loader))['key']"))


def test_a_reports_failures_are_grouped(lab):
    cell = explore(lab, "mk.check(mk.from_folder(sample_folder() / 'broken'), workers=0, progress=False)")
    choose(cell, "group by", "stage")
    choose(cell, "show", "decode (3)")
    expect(cell).to_contain_text("the download was probably cut off")


def test_sound(lab):
    player = lab.run("mk.read_audio(video_file)").locator("audio")
    expect(player).to_have_js_property("readyState", 4)
    assert player.evaluate("e => e.duration") == pytest.approx(4, abs=0.2)


def test_sounds_are_played_chosen_marked_and_transcribed(lab):
    before = """from mediakit.testing.speech import speech_folder
spoken = mk.from_folder(speech_folder() / "sentences/john").take(6)
facts = mk.measure(spoken, None, measures=["loudness", "silence", "fingerprint"], workers=0, progress=False)"""
    cell, keyboard = explore(lab, "spoken.join(facts)", before), lab.page.keyboard
    first, second = (tile(cell, key).locator("audio") for key in ("01.flac", "03.flac"))
    expect(first).to_have_js_property("readyState", 4)
    first.click(position={"x": 22, "y": 15})
    expect(first).to_have_js_property("paused", False)
    tile(cell, "03.flac").get_by_role("checkbox").click()
    keyboard.press("l")
    expect(second).to_have_js_property("paused", False)
    expect(first).to_have_js_property("paused", True)
    expect(cell.get_by_role("dialog")).to_be_hidden()

    enter(cell.get_by_label("characters_per_second from"), "3")
    tile(cell, "05.flac").get_by_role("img").click()
    expect(cell.get_by_role("dialog").locator("audio")).not_to_have_js_property("currentTime", 0)
    enter(cell.get_by_label("Caption", exact=True), "No.")
    keyboard.press("Escape")
    expect(cell).to_contain_text("4 of 6 kept · 1 out of range · 1 marked · 1 corrected")
    assert kept(lab) == ["01.flac", "07.flac", "09.flac", "11.flac"]


def test_escape_cancels_a_correction_and_one_can_be_undone(lab):
    cell, keyboard = (
        explore(lab, "mk.from_items([{'image': photo_file, 'caption': ['A dgo.', 'A pet.']}])"),
        lab.page.keyboard,
    )
    tile(cell, "0").dblclick(delay=300)
    boxes = cell.get_by_label("Caption")
    expect(boxes).to_have_count(2)
    keyboard.press("c")
    keyboard.type("never mind")
    keyboard.press("Escape")
    expect(boxes.first).to_have_value("A dgo.")
    enter(boxes.last, "An animal.")
    expect(cell).to_contain_text("1 corrected")
    keyboard.press("Escape")
    assert lab.value("explorer.dataset[0]['caption']") == ["A dgo.", "An animal."]


def test_a_restored_caption_is_the_stored_one(lab):
    cell = explore(lab, "greys.take(1).map(mk.Captions(trigger='ohwx'))")
    tile(cell, "00.jpg").click()
    enter(cell.get_by_label("Caption"), "Black.")
    expect(cell.get_by_role("dialog")).to_contain_text("ohwx Black.")
    press(cell, "Restore caption")
    expect(cell.get_by_label("Caption")).to_have_value("Grey number 0.")
    lab.page.keyboard.press("Escape")
    assert lab.value("explorer.dataset[0]['caption']") == "ohwx Grey number 0."


SLOW = """def slow(sample):
    while os.path.exists("wait"):
        time.sleep(0.01)
    return sample"""


def test_keys_that_are_pressed_while_a_sample_loads_are_for_the_next(lab):
    cell, keyboard = explore(lab, "greys.take(4).map(slow)", SLOW), lab.page.keyboard
    (lab.home / "wait").touch()
    try:
        tile(cell, "00.jpg").click()
        expect(cell.get_by_role("dialog")).to_contain_text("loading")
        for key in ("ArrowRight", "x", "ArrowRight", "c", *"ox!", "Backspace", "Enter", *["ArrowRight"] * 2, "x"):
            keyboard.press(key)
    finally:
        (lab.home / "wait").unlink()
    expect(cell).to_contain_text("2 marked · 1 corrected")
    keyboard.press("Escape")
    assert lab.value("[sample['caption'] for sample in explorer.dataset]") == ["Grey number 0.", "ox"]


def test_after_a_click_on_a_button_x_cuts_no_cell(lab):
    cell, keyboard = explore(lab, "greys.take(6), page_size=4"), lab.page.keyboard
    press(cell, "Re-roll")
    keyboard.press("x")
    press(cell, "Next")
    expect(keys_in(grid(cell))).to_have_text(GREYS[4:6])
    keyboard.press("x")
    expect(cell).to_contain_text("1 marked")
    press(cell, "Mark page")
    expect(cell).to_contain_text("2 marked")
    press(cell, "Undo")
    expect(grid(cell).locator("[data-marked=true] bdi")).to_have_text(["04.jpg"])


def test_many_histograms_leave_the_tiles_in_view_and_handles_hide_no_bar(lab):
    columns = "{f'column {n}': [0] + [10 + row % 3 for row in range(39)] + [40] for n in range(14)}"
    cell = explore(lab, f"greys.join(pd.DataFrame({columns}, {GREYS}))")
    assert grid(cell).bounding_box()["y"] - cell.locator(".mk-explorer").bounding_box()["y"] < 300
    chart = Image.open(io.BytesIO(cell.locator(".mk-track").first.screenshot())).convert("RGB")
    for x in (2, chart.width - 3):
        red, _, blue = chart.getpixel((x, chart.height - 4))
        assert blue > red + 30  # a bar, and neither a handle nor the ground


def test_a_clip_is_a_tile_that_plays_alone(lab):
    clips = "mk.from_items([{'video': video_file, 'cuts': [0.4, 2.4]}]).flat_map(mk.Shots(min_seconds=1))"
    cell = explore(lab, clips)
    expect(cell).to_contain_text("2 of 3 kept")
    tile(cell, "0@2").click()
    assert plays_with_sound(cell.locator("video")) == pytest.approx(1.6, abs=0.1)
    for key in ("x", "Escape"):
        lab.page.keyboard.press(key)
    expect(cell).to_contain_text("1 of 3 kept")
    assert kept(lab) == ["0@1"]


EMBEDDED = """import numpy as np
vectors = np.random.default_rng(0).normal(size=(41, 8)) + 9 * np.eye(8)[np.arange(41) // 21]
table = pd.DataFrame({"embedding": list(vectors), "shade": ["<b id=ran>dark"] * 21 + ["light"] * 20}, %r)"""


def test_likeness_to_a_tile_and_a_lasso_on_the_map(lab):
    cell, mouse = explore(lab, "greys.join(table), page_size=30", EMBEDDED % GREYS), lab.page.mouse
    tile(cell, "25.jpg").focus()
    lab.page.keyboard.press("s")
    expect(grid(cell).locator(".mk-tile").first).to_contain_text(re.compile("25.jpg.*likeness 1", re.DOTALL))
    press(cell, "Map")
    choose(cell, "colour by", "shade")
    expect(cell.get_by_text("<b id=ran>dark")).to_be_visible()
    canvas = cell.locator("canvas").first
    # The two groups lie on opposite sides of the centre, so a loop round one half holds one of them.
    x, y = lab.value("explorer.meaning.map.table.iloc[:21].mean().tolist()")
    corners = [(0.5, 0.01), (0.5, 0.99), (0.99 if x > 0 else 0.01, 0.99), (0.99 if x > 0 else 0.01, 0.01)]
    if abs(y) > abs(x):
        corners = [(0.01, 0.5), (0.99, 0.5), (0.99, 0.01 if y > 0 else 0.99), (0.01, 0.01 if y > 0 else 0.99)]
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    path = [(box["x"] + across * box["width"], box["y"] + down * box["height"]) for across, down in corners]
    mouse.move(*path[0])
    mouse.down()
    for point in [*path[1:], path[0]]:
        mouse.move(*point, steps=3)
        lab.page.wait_for_timeout(60)  # the lasso takes a point only now and then
        mouse.move(point[0] + 1, point[1])
    mouse.up()
    expect(cell).to_contain_text("21 selected")
    expect(keys_in(grid(cell))).to_have_count(21)
    press(cell, "Mark these")
    expect(cell).to_contain_text("21 marked")
    assert kept(lab) == GREYS[21:]


def test_marks_by_mouse_and_keyboard_and_captions_survive_a_restart(lab):
    sources = {path: path.read_bytes() for path in (lab.home / "greys").iterdir()}
    cell, keyboard = explore(lab, "greys.take(16)"), lab.page.keyboard
    tile(cell, "00.jpg").get_by_role("checkbox").click()
    tile(cell, "02.jpg").click(modifiers=["Shift"])
    for key in ("ArrowLeft", "x", "ArrowDown", "Space", "n"):  # six tiles make a line
        keyboard.press(key)
    expect(keys_in(grid(cell))).to_have_text(GREYS[10:16])
    for key in ("ArrowRight", "Enter"):
        keyboard.press(key)
    expect(cell.get_by_label("Caption")).to_have_value("Grey number 11.")
    keyboard.press("c")
    keyboard.type("x, n and p are letters here")
    keyboard.press("Enter")
    expect(cell.get_by_role("dialog")).to_contain_text("caption corrected and saved")
    keyboard.press("Escape")
    expect(cell).to_contain_text("13 of 16 kept · 3 marked · 1 corrected")

    enter(explore(lab, "scored").get_by_label("score to"), "0.5")
    wait_until(lambda: "range score" in (lab.home / "mediakit_marks.json").read_text())

    lab.restart()
    lab.run(SETUP)
    expect(explore(lab, "scored").get_by_label("score to")).to_have_value("0.5")
    cell = explore(lab, "greys.take(16)")
    expect(grid(cell).locator("[data-marked=true] bdi")).to_have_text(["00.jpg", "02.jpg", "07.jpg"])
    captions = {GREYS[n]: f"Grey number {n}." for n in range(16) if n not in (0, 2, 7)}
    captions["11.jpg"] = "x, n and p are letters here"
    assert lab.value("{sample['key']: sample['caption'] for sample in explorer.dataset}") == captions
    assert {path: path.read_bytes() for path in (lab.home / "greys").iterdir()} == sources
