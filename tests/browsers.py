"""Chromium and Firefox behind one interface, so that a test runs in both. Playwright cannot drive a stock Firefox.

Elements are found as a user finds them, by their visible text or label. Clicks and keys are the browser's own.
"""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

WAIT_SECONDS = 180
READING_SECONDS = 0.45  # The app ignores a press on a text that has only just come into view.
FIND = """([selector, name, within]) => {
  const named = (element) => [element.getAttribute("aria-label"), element.labels?.[0]?.innerText, element.innerText]
    .some((text) => text?.trim().replace(/\\s+/g, " ").startsWith(name));
  return [...document.querySelectorAll(`${within} :is(${selector})`)]
    .find((element) => !element.disabled && element.checkVisibility() && named(element)) ?? null;
}"""
WATCH = """() => {
  window.faults = [];
  for (const name of ["error", "unhandledrejection", "securitypolicyviolation"])
    addEventListener(name, (event) => faults.push(String(event.message ?? event.reason ?? event.blockedURI)));
}"""


class Tab:
    def until(self, condition, what):
        deadline = time.monotonic() + WAIT_SECONDS
        while not (found := condition()):
            assert time.monotonic() < deadline, f"{what} did not appear in:\n{self.text()}"
            time.sleep(0.1)
        return found

    def text(self, within="body"):
        return " ".join(self.run("(css) => document.querySelector(css)?.innerText ?? ''", within).split())

    def see(self, text, within="body"):
        self.until(lambda: text in self.text(within), repr(text))

    def find(self, selector, name, within="body"):
        return self.until(lambda: self._element([selector, name, within]), f"{selector} {name!r}")

    def click(self, name, within="body"):
        self.find("button, a, summary, label", name, within)
        time.sleep(READING_SECONDS)
        self.find("button, a, summary, label", name, within).click()

    def press(self, keys):
        time.sleep(READING_SECONDS)
        self.press_at_once(keys)

    def go(self, screen):
        self.run("(screen) => { location.hash = screen }", screen)

    def assert_sound(self):
        """The page has had no fault, loaded nothing from elsewhere, and is no wider than the window."""
        assert self.run("() => window.faults ?? []") == []
        loaded = self.run("() => performance.getEntriesByType('resource').map(({ name }) => name)")
        assert [url for url in loaded if not url.startswith(self.run("() => location.origin"))] == []
        assert self.run("() => document.documentElement.scrollWidth <= innerWidth")


class ChromiumTab(Tab):
    def __init__(self, page, downloads):
        self.page = page
        page.add_init_script(f"({WATCH})()")
        page.on("download", lambda download: download.save_as(downloads / download.suggested_filename))
        self.goto, self.reload, self.run = page.goto, page.reload, page.evaluate
        self.press_at_once = page.keyboard.press

    def double_click(self, name, within):
        self.find("button", name, within).dblclick(delay=100)

    def _element(self, query):
        return self.page.evaluate_handle(FIND, query).as_element()

    def fill(self, label, text, within="body"):
        self.find("input, textarea", label, within).fill(text)

    def upload(self, label, *paths):
        self.find("input", label).set_input_files(paths)

    def screenshot(self, path):
        self.page.screenshot(path=path, full_page=True)


class FirefoxTab(Tab):
    def __init__(self, driver):
        self.driver = driver

    def goto(self, address):
        self.driver.navigate(address)
        self.run(WATCH)

    def reload(self):
        self.driver.refresh()
        self.run(WATCH)

    def run(self, function, argument=None):
        return self.driver.execute_script(f"return ({function})(arguments[0])", [argument], sandbox=None)

    def _element(self, query):
        return self.run(FIND, query)

    def double_click(self, name, within):
        mouse = self.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.click(self.find("button", name, within)).pause(150).pointer_down().pointer_up().perform()

    def press_at_once(self, keys):
        codes = {"Control": "\ue009", "Enter": "\ue007", "Escape": "\ue00c"}
        sequence, keys = self.driver.actions.sequence("key", "keyboard"), [codes.get(k, k) for k in keys.split("+")]
        for key in keys:
            sequence.key_down(key)
        for key in reversed(keys):
            sequence.key_up(key)
        sequence.perform()

    def fill(self, label, text, within="body"):
        field = self.find("input, textarea", label, within)
        self.run("(field) => (field.focus(), field.select())", field)
        field.send_keys(text)

    def upload(self, label, *paths):
        self.find("input", label).send_keys("\n".join(map(str, paths)))

    def screenshot(self, path):
        path.write_bytes(self.driver.screenshot(format="binary"))


@contextmanager
def firefox(profile, downloads):
    from marionette_driver.marionette import Marionette

    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        (pytest.fail if os.environ.get("GRAFTLM_NEEDS_BROWSER") else pytest.skip)("Firefox is not installed")
    settings = {"marionette.port": 0, "browser.download.folderList": 2, "browser.download.dir": str(downloads)}
    settings |= {"browser.download.alwaysOpenPanel": False, "fission.autostart": False}
    # It then looks up no name, and so reaches nothing but the address that it is given.
    settings |= {"network.dns.disabled": True, "network.proxy.type": 0, "network.manage-offline-status": False}
    profile.mkdir()
    (profile / "user.js").write_text(
        "".join(f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in settings.items())
    )
    words = [program, "--headless", "--marionette", "--no-remote", "--profile", profile, "about:blank"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port, deadline = profile / "MarionetteActivePort", time.monotonic() + WAIT_SECONDS
            while not (port.exists() and port.read_text()):
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.1)
            driver = Marionette(port=int(port.read_text()))
            driver.start_session()
            yield FirefoxTab(driver)
            driver.delete_session()
        finally:
            process.terminate()
