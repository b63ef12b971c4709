import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from server.harness import PATIENCE

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Under this name a test's server is not a secure context, like one on a LAN.
    "--host-resolver-rules=MAP lan.test 127.0.0.1",
]


# Not for the session: while Playwright runs, this thread can start no other event loop.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("REQUIRE_CHROMIUM") else pytest.skip)("There is no chromium on PATH.")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a server's page in a new tab. A script's error, a broken policy or a request elsewhere fails."""
    context, faults = browser.new_context(viewport={"width": 1200, "height": 800}), []

    def visit(served, host="127.0.0.1"):
        page, url = context.new_page(), served.url.replace("127.0.0.1", host)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        page.goto(url)
        expect(page.locator("#serving:not(:empty), #problem:not(:empty)")).to_have_count(1)
        return page

    yield visit
    context.close()
    assert not faults
