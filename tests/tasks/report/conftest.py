import shutil
from urllib.parse import quote

import pytest
from playwright.sync_api import sync_playwright

OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


class Reader:
    """A person at the page, who goes by what is visible."""

    def __init__(self, page):
        self.page = page

    def open(self, report, kind="", *names):
        self.page.goto("about:blank")
        self.page.goto(
            report.as_uri() + f"#{kind}={'&'.join(quote(name, '') for name in names)}" * bool(kind)
        )
        self.page.wait_for_selector("body[aria-busy=false]")
        return self.page

    def arrive(self, title):
        self.page.locator("#view h1").get_by_text(title, exact=True).wait_for()
        self.page.wait_for_selector("body[aria-busy=false]")
        return self.page.inner_text("#view")

    def search(self, text, title):
        self.page.fill("#search", text)
        self.page.press("#search", "Enter")
        return self.arrive(title)

    def table(self, name):
        return self.page.locator(".table:visible").filter(
            has=self.page.get_by_label(f"Save {name} as CSV", exact=True)
        )

    def rows(self, name, text=None):
        table = self.table(name)
        if text is not None:
            table.locator("input").fill(text)
        return [row.split("\t") for row in table.locator("tbody tr").all_inner_texts()]

    def figure(self, title):
        return self.page.locator("figure:visible").filter(
            has=self.page.get_by_role("heading", name=title, exact=True)
        )

    def labels(self, title):
        return self.figure(title).locator("svg text").all_text_contents()

    def save(self, what, kind):
        with self.page.expect_download() as download:
            self.page.get_by_label(f"Save {what} as {kind}", exact=True).locator("visible=true").click()
        return download.value


@pytest.fixture
def reader(browser):
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("dialog", lambda dialog: problems.append(dialog.dismiss()))
    page.on(
        "request", lambda sent: sent.url.startswith(("file:", "data:", "blob:")) or problems.append(sent.url)
    )
    yield Reader(page)
    page.close()
    assert problems == []
