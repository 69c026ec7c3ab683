"""The results page in a real browser, opened from the disk."""

import json
import os
import shlex
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from wrapper.results.folder import Folder
from wrapper.results.page import MOST_SHOWN, write_page
from wrapper.results.result import Result, encode

HOSTILE = "</h2><script>window.hacked = 1</script> '\" ${title} " + "and a very long tail " * 200


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed. `make browser` installs Debian's.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def opened(browser):
    """It fails a test in which a script raises, or anything is asked of the network."""
    context, problems = browser.new_context(permissions=["clipboard-read", "clipboard-write"], offline=True), []

    def open_page(folder):
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto(write_page(Folder(folder)).as_uri())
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
        "seed 5",
        *(f"seed {seed}, guidance_scale {scale}" for seed, scale in ((9, 4), (10, 4), (1, 2))),
        "seed 1",
    ]
    assert page.locator("figcaption span").all_text_contents() == captions
    assert page.locator("h2").first.bounding_box()["height"] < 80 and page.evaluate("window.hacked") is None
    assert page.get_by_alt_text("old (seed 1)").count() == 1

    for key in ("Tab", "Tab", "Tab", "Enter"):  # The filter, the first picture, and its button.
        page.keyboard.press(key)
    expect(page.get_by_text("Copied")).to_be_visible()
    assert f"--prompt={HOSTILE}" in shlex.split(page.evaluate("navigator.clipboard.readText()"))

    page.locator("main img").nth(1).click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#details")).to_contain_text("seed 10")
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
