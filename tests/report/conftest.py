import functools
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.report import scenes
from tests.report.support import report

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


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    """scene(name) is the report of that function of scenes.py, whose dumps lie in the folder above it."""

    @functools.cache
    def scene(name):
        folder = tmp_path_factory.mktemp(name)
        return report(folder, *getattr(scenes, name)(folder))

    return scene


@pytest.fixture
def visit(browser):
    """visit(file, address) opens a report offline. The test fails if the page has an error, or asks for more."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 720})
    context.set_default_timeout(20_000)
    problems = []

    def visit(file, address="", before=None):
        page = context.new_page()
        if before:
            before(page)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type != "error" or problems.append(message.text))
        page.on(
            "request",
            lambda request: (
                (request.is_navigation_request() and request.url[:5] == "file:") or problems.append(request.url)
            ),
        )
        page.goto(file.as_uri() + address)
        page.wait_for_selector("body[data-ready]")
        return page

    yield visit
    context.close()
    assert not problems
