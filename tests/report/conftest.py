import shutil

import pytest

from tests.report.looks import LOOKS, find_faults


@pytest.fixture(scope="module")
def browser():
    """For a module, not the session: Playwright keeps an event loop running while it lasts."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if it logs anything, opens a dialog or requests anything but itself."""
    context, faults = browser.new_context(offline=True), []

    def opened(path, width=1100):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        for event in ("console", "pageerror"):
            page.on(event, lambda fault: faults.append(str(fault)))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert faults == []


@pytest.fixture
def check_looks(visit):
    """Opens a page, and fails the test if it cannot be read in one of the LOOKS. Returns it as on a desktop."""

    def checked(path):
        page = visit(path)
        assert {name: faults for name, look in LOOKS.items() if (faults := find_faults(page, look))} == {}
        LOOKS["desktop"].apply(page)
        return page

    return checked
