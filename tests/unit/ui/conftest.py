import pytest

from tests.support.browser import chromium
from tests.support.exporter import Exporter
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def demo():
    with Exporter(command="demo") as exporter:
        yield exporter


@pytest.fixture(scope="module")
def snapshot(demo):
    def with_a_straggler():
        snapshot = demo.json()
        return snapshot["jobs"][0]["verdict"]["state"] == "straggler" and snapshot

    return eventually(with_a_straggler)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails on a script error, a dialog or a breach of the policy."""
    pages, complaints = [], []

    def open_page(url, prepare=lambda page: None, **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.set_default_timeout(60_000)
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        page.on("console", lambda m: "Security Policy" in m.text and complaints.append(m.text))
        prepare(page)
        page.goto(url)
        page.wait_for_selector(".host")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not complaints
