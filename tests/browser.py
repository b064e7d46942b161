"""Opening the pages in Chromium."""

import shutil

import pytest


@pytest.fixture(scope="module")
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    # Every test loads this module, and a machine that runs only the GPU tests may lack Playwright.
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def browse(chromium):
    """Return a function that opens a file. A script's error, or any request, fails the test."""
    pages, faults = [], []

    def open_page(path, width=1200, **options):
        page = chromium.new_page(viewport={"width": width, "height": 900}, offline=True, **options)
        pages.append(page)
        page.on("pageerror", faults.append)
        page.on("request", lambda x: x.url.startswith(("http", "ws")) and faults.append(x.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults
