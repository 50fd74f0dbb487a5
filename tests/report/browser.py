"""Open a generated page in Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

requires_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


@contextlib.contextmanager
def open_page(path):
    """Yield the page, after checking that it is self-contained, script-free and responsive."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("dialog", lambda dialog: (events.append("dialog"), dialog.dismiss()))
        page.goto(path.as_uri())
        assert page.locator("script").count() == 0
        assert page.eval_on_selector_all("img", "all => all.every(node => node.naturalWidth > 0)")
        for width in (320, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert events == [path.as_uri()]
        yield page
