"""The page at /, in a real browser."""

import json
import re
import shutil
import subprocess

import pytest
from media_samples import image_bytes, noise
from servers import ODD, PHOTO, SOUND, encoded, generate, metric, paused, serving, wait_until
from support import overfit


@pytest.fixture
def page(tab, client):
    asked, faults = [], []
    tab.on("request", lambda request: asked.append(request.url))
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("console", lambda line: faults.append(line.text) if "Content Security" in line.text else None)
    tab.goto(client.address)
    tab.get_by_role("button", name="Write").wait_for()
    yield tab
    assert faults == []
    assert [url for url in asked if not url.startswith((client.address, "data:"))] == []
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")  # on a phone


def written(page):
    page.get_by_text("Written in").wait_for()
    return page.locator("article .text").all_text_contents()


def write(page):
    page.get_by_role("button", name="Write").click()
    return written(page)


def run_curl(page, folder):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    line = page.locator("#curl").text_content().replace("curl ", "curl --noproxy '*' -s ", 1)
    return json.loads(subprocess.run(["sh", "-c", line], cwd=folder, capture_output=True, check=True).stdout)


def test_it_works_by_keyboard_alone(page):
    for key in ["Tab"] * 4 + ["ArrowDown"] * 2 + ["Tab", "Enter", "Tab", "2", "Control+Enter"]:  # red, and 2 candidates
        page.keyboard.press(key)
    first, second = written(page)
    assert first == "apple" != second
    assert page.locator("article .text span").first.get_attribute("title").endswith("%")
    page.locator("article summary").first.press("Enter")
    assert page.get_by_role("cell").first.text_content() == " apple"


def test_the_form_follows_the_columns_and_curl_gives_the_same(page, client, tmp_path):
    (tmp_path / "it's, a;.png").write_bytes(PHOTO)
    (tmp_path / "a.wav").write_bytes(SOUND)
    page.get_by_label("Model").select_option("shop")
    page.get_by_label("photo").set_input_files(tmp_path / "it's, a;.png")
    dropped = page.evaluate_handle(
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.wav')); return d }",
        list(SOUND),
    )
    page.locator(".drop").nth(1).dispatch_event("drop", {"dataTransfer": dropped})
    page.get_by_label("size").select_option("007")
    page.get_by_label("price").fill("59.90")
    page.get_by_label("note").fill("@it's $HOME")
    page.get_by_label("place").fill("1, 2")
    row = {"photo": encoded(PHOTO), "sound": encoded(SOUND), "size": "007", "price": "59.90", "note": "@it's $HOME"}
    wanted = generate(client, "shop", row | {"place": [1, 2]})
    assert write(page) == [wanted["text"]]
    assert page.locator(".drop img").evaluate("image => image.naturalWidth") == 40
    assert run_curl(page, tmp_path) == wanted


def test_names_and_texts_stay_text_in_two_models_side_by_side(page, client, tmp_path):
    page.get_by_label("Model").select_option("odd")
    page.get_by_label(ODD).select_option(ODD)
    assert run_curl(page, tmp_path) == generate(client, "odd", {ODD: ODD})
    page.get_by_label("Compare with").select_option("signs")
    page.get_by_label("word").select_option("b")
    assert page.get_by_label(ODD).input_value() == ODD
    assert write(page) == [generate(client, "odd", {ODD: ODD})["text"], ODD]
    assert page.locator("b").count() == 0
    page.get_by_label("word").select_option("a")
    assert write(page)[1] == "猫🙂é"
    page.set_viewport_size({"width": 1200, "height": 800})
    left, right = (section.bounding_box() for section in page.locator("#outputs section").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]


def test_text_streams_in_and_stop_cancels_it(page, client):
    page.get_by_label("Model").select_option("signs")
    page.get_by_label("word").select_option("b")
    page.get_by_text("Decoding").click()
    page.get_by_label("Beams").fill("1")
    cancelled = metric(client, "cancelled_total")
    with paused(client) as turns:
        page.get_by_role("button", name="Write").click()
        turns.release(5)
        page.wait_for_function("() => document.querySelector('.text')?.textContent")
        assert ODD.startswith(text := page.locator(".text").text_content()) and text != ODD
        page.get_by_role("button", name="Stop").click()
        page.get_by_text("Stopped.").wait_for()
        wait_until(lambda: client.state.engine._unfinished[0].cancelled)
    wait_until(lambda: metric(client, "cancelled_total") == cancelled + 1)


def test_an_error_is_shown_and_a_check_runs(page):
    page.get_by_label("colour", exact=True).select_option("blue")
    page.get_by_text("Decoding").click()
    page.get_by_label("Most tokens").fill("5000")
    page.get_by_role("button", name="Write").click()
    page.get_by_text("at most 1024 tokens").wait_for()
    page.get_by_label("Most tokens").fill("")
    page.get_by_label("Check the facts").check()
    assert write(page) == ["sky"]
    assert "Not checked" in page.locator(".problems").inner_text()


def test_a_number_goes_as_typed_and_the_form_outlives_a_reload(page, client):
    page.get_by_label("Model").select_option("shop")
    page.get_by_label("price").fill("abc")
    page.get_by_role("button", name="Write").click()
    page.locator("#outputs .error", has_text="'abc'").wait_for()
    page.get_by_label("price").fill("12,50")
    page.get_by_label("size").select_option("007")
    page.reload()
    write(page)
    wanted = generate(client, "shop", {"price": "12.50", "size": "007"}, logprobs=True)
    confidence = f"{len(wanted['tokens'])} tokens"
    assert written(page) == [wanted["text"]] and confidence in page.locator("article summary").inner_text()
    assert '"price":"12,50"' in page.locator("#curl").text_content()
    page.get_by_label("price").fill("13")
    page.get_by_text("The form has changed since").wait_for()


def test_an_empty_form_warns_before_it_writes(page):
    for model, warning in (("shop", "Fill in at least one input"), ("colours", "Fill in colour. Every training row")):
        page.get_by_label("Model").select_option(model)
        page.get_by_role("button", name="Write", exact=True).click()
        page.get_by_text(warning).wait_for()
        assert page.locator("article").count() == 0
    page.get_by_role("button", name="Write anyway").click()
    assert len(written(page)) == 1


def test_a_photo_near_the_limit_goes_through_and_a_stopped_server_is_named(tab, folders):
    photo = image_bytes(noise(1, (256, 256)))
    with serving(folders["shop"], max_body_mb=1.2 * len(photo) / 2**20) as client:
        tab.goto(client.address)
        tab.get_by_label("photo").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": photo})
        assert len(write(tab)) == 1
    tab.get_by_role("button", name="Write").click()
    tab.get_by_text("The server does not answer").wait_for()


def test_another_label_outlives_a_reload_and_a_file_can_be_removed(page):
    page.get_by_label("Model").select_option("shop")
    page.get_by_label("photo").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": PHOTO})
    page.get_by_label("size").select_option("Another value…")
    page.get_by_label("Another value", exact=True).fill("XL")
    page.reload()
    page.get_by_text("Choose a.png again.").wait_for()
    page.get_by_label("photo").set_input_files({"name": "b.png", "mimeType": "image/png", "buffer": PHOTO})
    page.get_by_role("button", name="Remove").click()
    write(page)
    assert "never saw the label 'XL'" in page.locator("article .warning").first.inner_text()
    assert ".png" not in page.locator("#work").inner_text() and page.get_by_label("photo").input_value() == ""


def test_several_targets_are_shown_by_name(tab, lm, tmp_path):
    rows = [{"colour": "red", "kind": "fruit", "text": "apple"}, {"colour": "blue", "kind": "place", "text": "sky"}]
    overfit(rows * 4, lm, target=["kind:label", "text:text"], out=tmp_path / "model")
    with serving(tmp_path / "model") as client:
        tab.goto(client.address)
        tab.get_by_label("colour", exact=True).select_option("red")
        assert re.fullmatch(r"kind: fruit \(\d+%\)\ntext: apple", *write(tab))


def test_it_asks_for_the_key(tab, folders):
    with serving(folders["colours"], api_key="secret") as client:
        tab.goto(client.address)
        tab.get_by_label("API key").fill("wrong")
        tab.keyboard.press("Enter")
        tab.get_by_text("That is not the key.").wait_for()
        tab.get_by_label("API key").fill("secret")
        tab.keyboard.press("Enter")
        tab.get_by_label("colour", exact=True).select_option("blue")
        assert write(tab) == ["sky"]
        assert "secret" not in tab.locator("#curl").text_content()


def test_the_api_page_sends_a_request_under_the_security_headers(tab, client):
    tab.goto(f"{client.address}/docs")
    tab.get_by_text("/health", exact=True).click()
    tab.get_by_role("button", name="Try it out").click()
    with tab.expect_response("**/health") as answer:
        tab.get_by_role("button", name="Execute").click()
    assert answer.value.json() == {"status": "ok"}
