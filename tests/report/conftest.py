import pytest


@pytest.fixture(scope="session", params=["chromium", "firefox"])
def started_browser(request, tmp_path_factory):
    from browsers import Browser  # only these tests need Selenium

    browser = Browser(request.param, tmp_path_factory.mktemp("downloads"))
    yield browser
    browser.driver.quit()


@pytest.fixture
def browser(started_browser):
    """A script error, a request, or a user's text that ran as code fails the test."""
    started_browser.faults.clear()
    yield started_browser
    assert not started_browser.faults
    assert started_browser.run("return window.ran") is None
    fetched = started_browser.run(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert not [name for name in fetched if not name.startswith(("data:", "blob:"))]
