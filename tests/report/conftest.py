import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("NPU_PROBE_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("needs Chromium on PATH, or in NPU_PROBE_TEST_BROWSER")
    with sync_playwright() as playwright:
        # As root, Chromium starts only without its sandbox.
        yield playwright.chromium.launch(executable_path=program, args=QUIET, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def visit(browser):
    """visit(file) opens a report offline. The test fails if the page has an error, or asks for anything else."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 1000})
    problems = []

    def visit(file):
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type != "error" or problems.append(message.text))
        page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield visit
    context.close()
    assert not problems
