"""A browser, a loopback Hub and the server between them."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from served import Served

# Without these, Chromium calls home at every start.
QUIET_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def browser():
    names = (
        [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else ["chromium", "chromium-browser", "google-chrome"]
    )
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        pytest.fail(f"Found none of {names}. Install Chromium, or set CHROMIUM to its path.", pytrace=False)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET_FLAGS)


@pytest.fixture
def page(browser):
    """A script error or a breach of the page's content policy fails the test."""
    faults = []
    with browser.new_context(viewport={"width": 1120, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield page
    assert faults == []


@pytest.fixture
def serve(binary, hub, tmp_path):
    """Starts a server on a free loopback port, with the test's Hub as its only Hub."""
    started = []

    def start(*arguments, **variables):
        started.append(Served(binary, arguments, hub.environment(tmp_path / "home", **variables)))
        return started[-1]

    yield start
    for served in started:
        served.stop()
