"""The results page in a real browser, opened from the disk."""

import json
import os
import shlex
import shutil

import numpy as np
import pytest
from playwright.sync_api import Error, expect, sync_playwright

from wrapper.results.folder import Folder, write_whole
from wrapper.results.page import MOST_SHOWN, PREVIEW, write_page
from wrapper.results.previews import Preview
from wrapper.results.result import Result, encode

HOSTILE = "</h2><script>window.hacked = 1</script> '\" ${title} " + "and a very long tail " * 200


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    if not (program := shutil.which(request.param) or shutil.which(f"{request.param}-esr")):
        pytest.skip(f"There is no {request.param}. `make browser` installs Debian's.")
    with sync_playwright() as playwright:
        if request.param == "chromium":
            yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])
            return
        firefox = playwright.firefox.launch(executable_path=program, channel="moz-firefox")
        try:
            firefox.new_context().close()
        except Error as error:
            pytest.skip(f"This Playwright cannot drive this Firefox: {error}")
        yield firefox


@pytest.fixture
def opened(browser):
    """It fails a test in which a script raises, or anything is asked of the network."""
    context, problems = browser.new_context(permissions=["clipboard-read", "clipboard-write"], offline=True), []

    def open_page(folder, width=1280, is_running=False):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 720})
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto(write_page(Folder(folder), is_running).as_uri())
        return page

    yield open_page
    context.close()
    assert not problems


def run(folder, began_at, results, shape=(24, 32, 3)):
    """Leave what a run would. Each result is its name and its flags."""
    stems = [f"{name}-{began_at:08x}{place:08x}" for place, (name, _) in enumerate(results)]
    for stem, (_, flags) in zip(stems, results, strict=True):
        record = {"flags": {"model": "a/b", **flags}, "contents": {}}
        content, suffix = encode(Result(np.full(shape, 0.5)), record)
        (folder / (stem + suffix)).write_bytes(content)
    timings = {"began_at": began_at, "seconds": dict.fromkeys(stems, (1,))}
    Folder(folder).write_new("timings", json.dumps(timings).encode(), ".json")
    return stems


def test_grouping_captions_the_large_view_and_copying_by_keyboard(opened, tmp_path):
    run(tmp_path, 1, [("z", {"prompt": "old", "seed": 1}), ("y", {"prompt": "fox", "seed": 1, "guidance_scale": 2})])
    seeds = [(name, {"prompt": "fox", "seed": seed, "guidance_scale": 4}) for name, seed in (("a", 10), ("b", 9))]
    run(tmp_path, 2, [("x", {"prompt": HOSTILE, "seed": 5}), *seeds])
    page = opened(tmp_path)
    assert tmp_path.name in page.title() and page.locator("h2").all_text_contents() == [HOSTILE, "fox", "old"]
    captions = [
        "x, seed 5",
        *(f"{name}, seed {seed}, guidance_scale {scale}" for name, seed, scale in ("b94", ("a", 10, 4), "y12")),
        "z, seed 1",
    ]
    assert page.locator("figcaption span").all_text_contents() == captions
    assert page.locator("h2").first.bounding_box()["height"] < 80 and page.evaluate("window.hacked") is None
    assert page.get_by_alt_text("old (z, seed 1)").count() == 1

    for key in ("Tab", "Tab", "Tab", "Enter"):  # The filter, the first picture, and its button.
        page.keyboard.press(key)
    expect(page.get_by_text("Copied")).to_be_visible()
    assert f"--prompt={HOSTILE}" in shlex.split(page.evaluate("navigator.clipboard.readText()"))

    page.locator("main img").nth(1).click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#details")).to_contain_text("seed: 10")
    assert page.locator("#prompt").text_content() == "fox" and page.locator("#large img").bounding_box()["width"] > 500
    page.keyboard.press("Escape")
    expect(page.locator("figure a").nth(2)).to_be_focused()
    page.get_by_role("searchbox").fill("FOX scale")
    expect(page.locator("output")).to_have_text("3 of 5")
    assert page.locator("h2:visible").all_text_contents() == ["fox"]


def test_videos_and_files_that_are_deleted_damaged_or_edited(opened, tmp_path):
    (video,) = run(tmp_path, 2, [("v", {"prompt": "it runs", "seed": 1})], shape=(4, 48, 32, 3))
    deleted, damaged, edited = run(tmp_path, 1, [(name, {"prompt": name, "seed": 1}) for name in "abc"])
    (tmp_path / f"{damaged}.png").write_bytes(b"\x89PNG and no more")
    (tmp_path / f"{edited}.png").write_bytes(encode(Result(np.zeros((8, 8, 3))), {"flags": [1]})[0])
    page = opened(tmp_path)
    assert f"damaged: {damaged}.png" in page.inner_text("body")
    (tmp_path / f"{deleted}.png").unlink()
    page = page.context.new_page()
    page.goto((tmp_path / "index.html").as_uri())
    expect(page.locator("output")).to_have_text("2 of 2")
    assert page.locator("h2:visible").all_text_contents() == ["it runs", "No record"]
    page.locator("main video").click()
    page.wait_for_function("document.querySelector('#large video').videoHeight === 48")
    assert video in page.inner_text("#details")


def test_a_long_page_stays_put(opened, tmp_path):
    stems = run(tmp_path, 1, [("a", {"prompt": f"prompt {place // 8}", "seed": place}) for place in range(200)])
    for copy in range(MOST_SHOWN):
        os.link(tmp_path / f"{stems[copy % 200]}.png", tmp_path / f"b-{copy:016x}.png")
    page, place = opened(tmp_path), "[Math.round(scrollY), document.documentElement.scrollHeight]"
    assert "the newest 5,000 of 5,200" in page.inner_text("body > p")
    _, height = page.evaluate(place)
    page.keyboard.press("End")
    page.wait_for_function("[...document.querySelectorAll('main img')].at(-1).naturalWidth > 0")
    expect(page.locator("figure").last).to_be_in_viewport()
    page.evaluate("scrollTo(0, 30000)")
    page.wait_for_function("scrollY === 30000")
    page.goto((tmp_path / f"{stems[0]}.png").as_uri())
    page.go_back()
    page.wait_for_function("scrollY === 30000")
    assert page.evaluate(place) == [30000, height]


WIDTHS = pytest.mark.parametrize("width", [1280, 390], ids=["a desktop", "a phone"])


def grid(folder, prompts=3, **more):
    results = [
        {"prompt": f"fox {place // 4}", "seed": (1, 2, 10, 11)[place % 4], **more} for place in range(4 * prompts)
    ]
    return run(folder, 1, [(f"{place:06}", flags) for place, flags in enumerate(results)])


@WIDTHS
def test_the_filter_knows_numbers_and_typing_leaves_the_page_still(opened, width, tmp_path):
    grid(tmp_path, 30, num_inference_steps=1, guidance_scale=2.0)
    page = opened(tmp_path, width)
    page.mouse.wheel(0, 2000), page.wait_for_function("scrollY === 2000")
    box = page.get_by_role("searchbox").bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9), page.keyboard.type("fox")
    assert page.evaluate("scrollY") == 2000
    for text, count in {"seed 1": 30, "seed 1 fox 12": 1, "scale=2": 120, "steps 2": 0, "29": 4}.items():
        page.keyboard.press("Control+a"), page.keyboard.type(text)
        expect(page.locator("output")).to_have_text(f"{count} of 120")


def test_a_file_that_is_deleted_far_down_is_gone_after_a_reload(opened, tmp_path):
    stems, page = grid(tmp_path, 60), opened(tmp_path, 390)
    (tmp_path / f"{stems[-2]}.png").unlink()
    page.reload()
    expect(page.locator("output")).to_have_text("239 of 239", timeout=30_000)


@WIDTHS
def test_captions_show_what_differs_and_a_tall_picture_is_no_giant(opened, width, tmp_path):
    negatives = [f"{'dull and ' * 30}{word}{' and worse' * 30}" for word in ("blurred", "grainy")]
    run(
        tmp_path,
        1,
        [(f"00000{place}", {"prompt": "a", "negative_prompt": text}) for place, text in enumerate(negatives)],
    )
    run(tmp_path, 2, [("tall", {"prompt": "b"})], shape=(800, 16, 3))
    page = opened(tmp_path, width)
    for caption, word in zip(page.locator("figcaption span").all()[1:], ("blurred", "grainy"), strict=True):
        assert word in caption.inner_text() and caption.evaluate("own => own.scrollHeight <= own.clientHeight")
    tall, usual = (picture.bounding_box()["height"] for picture in page.locator("main img").all()[:2])
    assert tall < 2 * usual


def test_a_command_has_whole_paths_though_its_run_is_forgotten(tmp_path):
    (tmp_path / "out").mkdir(), (tmp_path / "style.safetensors").touch()
    run(tmp_path / "out", 1, [("a", {"prompt": "a", "lora": ["style.safetensors"]})])
    (tmp_path / "out/timings.json").unlink()
    assert f"--lora={tmp_path}/style.safetensors" in write_page(Folder(tmp_path / "out")).read_text()


@WIDTHS
def test_back_and_a_click_beside_close_the_large_view_and_a_reload_keeps_it(opened, width, tmp_path):
    run(tmp_path, 1, [(name, {"prompt": "a", "seed": seed}) for seed, name in enumerate("abc")], shape=(64, 8, 3))
    page = opened(tmp_path, width)
    viewer = page.locator("dialog")
    page.locator("main img").first.click(), page.keyboard.press("ArrowRight"), page.reload()
    expect(page.locator("#details")).to_contain_text("seed: 1")
    page.go_back()
    expect(viewer).to_be_hidden()
    for place in ({"x": 5, "y": 100}, None):  # within the picture's box, and outside the dialog
        page.locator("main img").first.click(), page.locator("#large img").click()
        expect(viewer).to_be_visible()
        page.locator("#large img").click(position=place) if place else page.mouse.click(2, 2)
        expect(viewer).to_be_hidden()
        page.wait_for_function("location.hash === ''")


@WIDTHS
def test_two_clips_play_side_by_side_in_step_and_one_plays_on_focus(opened, width, tmp_path):
    run(tmp_path, 1, [(name, {"prompt": "a", "seed": seed}) for seed, name in enumerate("abc")], shape=(80, 32, 32, 3))
    page, clips = opened(tmp_path, width), "[...document.querySelectorAll('#large video')]"
    page.keyboard.press("Tab"), page.keyboard.press("Tab")
    page.wait_for_function("document.querySelector('main video').currentTime > 0")
    page.keyboard.press("Enter"), page.get_by_text("Compare").click(), page.keyboard.press("ArrowRight")
    assert [clip.get_attribute("src")[0] for clip in page.locator("#large video").all()] == ["a", "c"]
    left, right = (clip.bounding_box() for clip in page.locator("#large video").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    page.wait_for_function(f"{clips}.every(clip => clip.currentTime > 0)")
    page.evaluate(f"{clips}[1].pause(); {clips}[1].currentTime = 3")
    page.wait_for_function(f"{clips}[0].paused && {clips}[0].currentTime === 3")


@WIDTHS
def test_the_running_results_preview_follows_its_file_and_moves_nothing(opened, width, tmp_path):
    def show(side):
        write_whole(tmp_path / PREVIEW, Preview(np.zeros((1, 2, side, side, 3), np.uint8), 8, 4).as_webp())

    grid(tmp_path), show(10)
    page = opened(tmp_path, width, is_running=True)
    preview, place = page.get_by_alt_text("A rough preview"), page.locator("figure").first.bounding_box()
    expect(preview).to_be_in_viewport(), show(12)
    expect(preview).to_have_js_property("naturalWidth", 12, timeout=20_000)
    (tmp_path / PREVIEW).unlink()
    expect(preview).to_be_hidden(timeout=20_000)
    assert page.locator("figure").first.bounding_box() == place
