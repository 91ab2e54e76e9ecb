import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("chromium is not on PATH")
    sync_api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    with sync_api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, timeout=120_000)
        yield chromium
        chromium.close()


@pytest.fixture(scope="session")
def firefox(tmp_path_factory):
    """A Selenium driver, its download directory, and the list to which it appends JavaScript errors."""
    executable, geckodriver = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
    if not (executable and geckodriver):
        pytest.skip("firefox or geckodriver is not on PATH")
    pytest.importorskip("selenium", reason="selenium is not installed")
    from tests.report.firefox import launch_firefox

    download_directory, browser_errors = tmp_path_factory.mktemp("downloads"), []
    with launch_firefox(executable, geckodriver, download_directory) as driver:
        driver.script.add_javascript_error_handler(lambda error: browser_errors.append(error.text))
        yield driver, download_directory, browser_errors


@pytest.fixture
def browser_name():
    """The name of the browser for tests that `in_each_browser` does not parametrize."""
    return "chromium"


@pytest.fixture
def open_page(request, browser_name):
    return request.getfixturevalue(f"open_{browser_name}_page")


@pytest.fixture
def open_firefox_page(firefox):
    """A function that opens a file in a new tab. A JavaScript error fails the test."""
    from tests.report.firefox import FirefoxPage

    (driver, download_directory, browser_errors), pages = firefox, []

    def open_tab(path, width=1200, context=None):
        pages.append(FirefoxPage(driver, path.as_uri(), width, download_directory))
        return pages[-1]

    browser_errors.clear()
    yield open_tab
    for page in pages:
        page.close()
    assert browser_errors == []


@pytest.fixture
def open_chromium_page(browser):
    """A function that opens a file offline. A console error, a dialog or an unexpected request fails the test.

    The page may load files from `asset_directory`. With `allow_missing_files`, those files need not exist.
    With `context`, the page is another tab of that browser context.
    """
    browser_errors, contexts = [], []

    def open_offline_page(
        path, width=1200, asset_directory=None, allow_missing_files=False, context=None, **context_options
    ):
        if context is None:
            contexts.append(
                context := browser.new_context(
                    offline=True, viewport={"width": width, "height": 900}, **context_options
                )
            )
        page = context.new_page()
        page.set_default_timeout(60_000)
        allowed_url_prefixes = (path.as_uri(), "data:", "blob:", (asset_directory or path).as_uri())

        def record_console_error(message):
            if message.type in ("error", "warning") and not (
                allow_missing_files and "ERR_FILE_NOT_FOUND" in message.text
            ):
                browser_errors.append(message.text)

        page.on("console", record_console_error)
        page.on("pageerror", lambda error: browser_errors.append(str(error)))
        page.on("dialog", lambda dialog: (browser_errors.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda request: request.url.startswith(allowed_url_prefixes) or browser_errors.append(request.url),
        )
        page.goto(path.as_uri())
        return page

    yield open_offline_page
    for context in contexts:
        context.close()
    assert browser_errors == []
