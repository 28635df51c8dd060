"""Headless Chromium, for the tests, the benchmark and the screenshot of the html report."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from tests.tool import TIMEOUT_S

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1200,1000"
)


def start_browser():
    """Start Chromium. With explicit browser and driver paths, selenium downloads nothing."""
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    assert all(programs), "install chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in _FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(programs[1]))


def wait_for_script(browser, script):
    return WebDriverWait(browser, TIMEOUT_S, 0.02).until(lambda _: browser.execute_script(f"return {script}"))


def open_page(browser, path):
    """Returns the seconds from the start of loading until the report was drawn."""
    browser.get(path.as_uri())
    assert browser.get_log("browser") == []
    return wait_for_script(browser, "performance.getEntriesByName('drawn')[0]?.startTime") / 1000


def save_screenshot(browser, path, width=1200):
    def resize(height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    resize(1000)
    resize(browser.execute_script("return document.body.offsetHeight"))
    browser.save_screenshot(path)
