"""What users script against stays, and the pages that list it are current."""

import re
from urllib.error import HTTPError

import pytest

from gpuvitals.collectors import collector_classes
from gpuvitals.collectors.scrape import ALWAYS_DECLARED
from tests.support.exporter import Exporter
from tests.support.tools import ROOT
from tests.support.waiting import eventually
from tools import interface, reference

ROUTES = {line.split()[1] for line in interface.promised() if line.startswith("route ")}
# The keys of the replies that the snapshot's schema does not describe.
REPLIES = {
    "/history": "schema_version now_ms times_ms devices",
    "/peer?job=JOB": "version job_id attempt age ranks verdict lateness missing",
    "/jobs/JOB": "simulated",
}
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.fixture(scope="module")
def demo():
    with Exporter("--web.enable-sd", "--sample.interval=200ms", command="demo") as exporter:
        yield exporter


def test_nothing_that_was_promised_has_gone():
    assert sorted(interface.promised() - interface.current()) == []


def test_everything_public_is_promised():
    assert sorted(interface.current() - interface.promised()) == [], "python -m tools.interface"


@pytest.mark.slow
def test_every_promised_route_answers(demo):
    (job,) = eventually(lambda: demo.json()["jobs"])
    for path in ROUTES - {"/ws", "/peer"}:
        eventually(lambda path=path: demo.get(path.replace("JOB", job["job_id"])))
    with pytest.raises(HTTPError, match="426"):
        demo.get("/ws")


@pytest.mark.slow
def test_the_other_replies_keep_their_keys(demo):
    (job,) = eventually(lambda: demo.json()["jobs"])

    for path, keys in REPLIES.items():
        assert demo.json(path.replace("JOB", job["job_id"])).keys() >= set(keys.split())
    assert demo.json(f"/jobs/{job['job_id']}").keys() >= job.keys()
    assert demo.json("/sd")[0]["labels"].keys() >= {"__meta_gpuvitals_job_ids"}


@pytest.mark.slow
def test_every_series_is_declared_as_it_is_exported(demo):
    families = [family for each in collector_classes().values() for family in each.declared]
    declared = {family.name: family for family in (*ALWAYS_DECLARED, *families)}

    for family in demo.metrics().families:
        promise = declared[family.name + "_total" * (family.type == "counter")]
        assert family.type == promise.kind
        for sample in family.samples:
            assert sample.labels.keys() - {"le", "quantile"} == set(promise.labels), sample
    target_labels = {"job", "instance", "pod", "namespace", "container"}
    assert not [family for family in declared.values() if target_labels & set(family.labels)]


def test_the_generated_pages_are_current():
    for path, text in reference.generated().items():
        assert path.read_text() == text, "python -m tools.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
