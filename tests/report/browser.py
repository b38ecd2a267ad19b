"""Opens a page in headless Chromium, and records what it asks for and complains of."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@dataclass
class Visit:
    page: object
    requests: list
    problems: list


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        yield browser
        browser.close()


def visit(browser, path, width=1100, **options):
    # The page's own policy is switched off, so that it cannot hide a script or request that slipped in.
    page = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=True, offline=True, **options)
    seen, address = Visit(page, [], []), path.as_uri()
    page.on("request", lambda request: request.url == address or seen.requests.append(request.url))
    page.on("console", lambda message: seen.problems.append(message.text))
    page.on("pageerror", lambda error: seen.problems.append(str(error)))
    page.goto(address)
    return seen
