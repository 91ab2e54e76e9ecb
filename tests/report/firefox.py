"""The part of Playwright's `Page` interface that the page tests use, implemented with Selenium for Firefox.

Playwright supports only its own build of Firefox, and its BiDi channel sends commands that released versions reject.
"""

import io
import re
import shutil
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import PIL.Image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

TIMEOUT_S = 60


def launch_firefox(firefox_path, geckodriver_path, download_directory):
    firefox_options = webdriver.FirefoxOptions()
    firefox_options.binary_location, firefox_options.enable_bidi = firefox_path, True
    firefox_options.add_argument("-headless")
    firefox_options.set_preference("browser.download.folderList", 2)  # use browser.download.dir
    firefox_options.set_preference("browser.download.dir", str(download_directory))
    firefox_options.set_preference("browser.download.alwaysOpenPanel", False)
    firefox_options.set_preference(
        "security.fileuri.strict_origin_policy", True
    )  # the default, which geckodriver disables
    return webdriver.Firefox(firefox_options, webdriver.FirefoxService(geckodriver_path))


def convert_key(key_name):
    """Convert the Playwright `key_name`, such as "ArrowDown", to a WebDriver key."""
    return key_name if len(key_name) == 1 else getattr(Keys, re.sub(r"(?<=.)(?=[A-Z])", "_", key_name).upper())


class FirefoxPage:
    """A Firefox tab. All tabs share one browser profile, in which each file URL has a separate localStorage."""

    context = None

    def __init__(self, driver, url, width, download_directory):
        driver.switch_to.new_window("tab")
        self._driver, self._handle, self._download_directory = driver, driver.current_window_handle, download_directory
        driver.browsing_context.set_viewport(context=self._handle, viewport={"width": width, "height": 900})
        driver.get(url)
        self.keyboard = SimpleNamespace(
            press=lambda key: self._create_actions().send_keys(convert_key(key)).perform(),
            down=lambda key: self._create_actions().key_down(key).perform(),
            up=lambda key: self._create_actions().key_up(key).perform(),
        )
        self.mouse = SimpleNamespace(
            move=self._move_mouse,
            down=lambda: self._create_actions().click_and_hold().perform(),
            up=lambda: self._create_actions().release().perform(),
            click=lambda x, y: (self._move_mouse(x, y), self._create_actions().click().perform()),
        )

    def locator(self, selector):
        return SimpleNamespace(
            all_text_contents=lambda: self.evaluate(
                "(selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent)", selector
            ),
            bounding_box=lambda: self.eval_on_selector(selector, "(node) => node.getBoundingClientRect().toJSON()"),
            press=partial(self.press, selector),
        )

    def evaluate(self, expression, argument=None):
        script = f"const value = ({expression}); return typeof value === 'function' ? value(arguments[0]) : value"
        return self._activate().execute_script(script, argument)

    def eval_on_selector(self, selector, js_function):
        return self.evaluate(js_function, self._find_element(selector))

    def wait_for_selector(self, selector):
        self._wait_until(lambda: self.is_visible(selector))
        return self._find_element(selector)

    def is_visible(self, selector):
        js_function = "(selector) => !!document.querySelector(selector)?.checkVisibility({ visibilityProperty: true })"
        return self.evaluate(js_function, selector)

    def is_hidden(self, selector):
        return not self.is_visible(selector)

    def text_content(self, selector):
        return self._find_element(selector).get_property("textContent")

    def inner_text(self, selector):
        return self._find_element(selector).get_property("innerText")

    def get_attribute(self, selector, name):
        return self._find_element(selector).get_dom_attribute(name)

    def click(self, selector):
        self._hover(selector).click().perform()

    def dblclick(self, selector):
        self._hover(selector).double_click().perform()

    def press(self, selector, key):
        self.eval_on_selector(selector, "(node) => node.focus()")
        self.keyboard.press(key)

    def fill(self, selector, text):
        self.eval_on_selector(selector, "(node) => node.select()")
        self._find_element(selector).send_keys(text)

    def select_option(self, selector, label):
        Select(self._find_element(selector)).select_by_visible_text(label)

    def reload(self):
        self._activate().refresh()

    def screenshot(self, clip):
        image, buffer = PIL.Image.open(io.BytesIO(self._activate().get_screenshot_as_png())), io.BytesIO()
        image.crop((clip["x"], clip["y"], clip["x"] + clip["width"], clip["y"] + clip["height"])).save(buffer, "PNG")
        return buffer.getvalue()

    @contextmanager
    def expect_download(self):
        yield (download := SimpleNamespace())
        path = self._wait_until(
            lambda: next((path for path in self._download_directory.glob("*.csv") if path.stat().st_size), None)
        )
        download.value = SimpleNamespace(suggested_filename=path.name, save_as=partial(shutil.move, path))

    def close(self):
        self._activate().close()
        self._driver.switch_to.window(self._driver.window_handles[0])

    def _activate(self):
        if self._driver.current_window_handle != self._handle:
            self._driver.switch_to.window(self._handle)
        return self._driver

    def _create_actions(self):
        return ActionChains(self._activate(), duration=0)

    def _find_element(self, selector):
        return self._wait_until(lambda: self._activate().find_element(By.CSS_SELECTOR, selector))

    def _hover(self, selector):
        self.evaluate(
            "(node) => node.scrollIntoView({ block: 'nearest' })", element := self.wait_for_selector(selector)
        )
        return self._create_actions().move_to_element(element)

    def _move_mouse(self, x, y, steps=1):
        actions = self._create_actions()
        actions.w3c_actions.pointer_action.move_to_location(int(x), int(y))
        actions.perform()

    def _wait_until(self, get_value):
        return WebDriverWait(self._driver, TIMEOUT_S, poll_frequency=0.02).until(lambda _: get_value())
