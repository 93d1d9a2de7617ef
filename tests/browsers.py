"""Headless Chromium and Firefox, through Selenium. They open only local files."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

DESKTOP, PHONE = (1280, 800), (390, 844)
CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
)
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "dom.w3c_touch_events.enabled": 1,
    "general.smoothScroll": False,
}


def program(*names):
    """Selenium is always told where its programs are, so that it never tries to download one."""
    for name in names:
        if path := shutil.which(name):
            return path
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    return stop(f"{names[0]} is not on PATH")


def chromium(downloads):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", "chromium-browser", "google-chrome")
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # as root it does not start otherwise
    preferences = {
        "download.default_directory": str(downloads),
        "profile.default_content_setting_values.automatic_downloads": 1,
    }
    options.add_experimental_option("prefs", preferences)
    options.enable_bidi = True
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


def firefox(downloads):
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr", "firefox")
    options.add_argument("--headless")
    for name, value in FIREFOX_PREFERENCES.items():
        options.set_preference(name, value)
    options.set_preference("browser.download.dir", str(downloads))
    options.enable_bidi = True
    return webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver")))


BROWSERS = {"chromium": chromium, "firefox": firefox}


class Browser:
    """What a reader does with a page. `faults` collects the errors of its scripts."""

    def __init__(self, name, downloads):
        self.name, self.downloads, self.faults = name, downloads, []
        self.driver = BROWSERS[name](downloads)
        self.driver.script.add_javascript_error_handler(
            lambda error: self.faults.append(error.text)
        )

    def open(self, path, address="", size=DESKTOP):
        self.driver.get("about:blank")  # or a new address in the same file would not reload it
        viewport = dict(zip(("width", "height"), size, strict=True))
        self.driver.browsing_context.set_viewport(self.driver.current_window_handle, viewport)
        self.driver.get(path.as_uri() + address)
        self.settle()

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def settle(self):
        """Wait until the page has been painted."""
        self.run(
            "return new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def text(self, selector):
        return self.run("return arguments[0].innerText", self.find(selector))

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
        return self.run(script, selector)

    def reach(self, selector, text=""):
        """Scroll to the first such element whose text starts with `text`."""
        index = [each.startswith(text) for each in self.texts(selector)].index(True)
        found = self.all(selector)[index]
        self.run("arguments[0].scrollIntoView({block: 'center'})", found)
        return found

    def click(self, selector, text=""):
        self.reach(selector, text).click()
        self.settle()

    def type(self, selector, *keys):
        self.reach(selector).send_keys(*keys)
        self.settle()

    def choose(self, selector, text):
        Select(self.reach(selector)).select_by_visible_text(text)
        self.settle()

    def until(self, condition):
        return WebDriverWait(self.driver, 30, poll_frequency=0.05).until(lambda _: condition())

    def download(self, selector, text=""):
        """Click, and return the bytes of the file that arrives."""

        def arrived():
            files = list(self.downloads.iterdir())
            is_whole = len(files) == 1 and files[0].suffix in (".svg", ".png", ".csv")
            return is_whole and files[0].stat().st_size > 0 and files[0]

        self.click(selector, text)
        file = self.until(arrived)
        content, self.saved = file.read_bytes(), file.name
        file.unlink()
        return content
