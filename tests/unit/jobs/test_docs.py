import re

import pytest

from gpuvitals.jobs.verdicts.model import CAUSES, STATES
from tests.support.exporter import Exporter
from tests.support.prometheus import Prometheus
from tests.support.tools import ROOT
from tests.support.waiting import eventually


@pytest.mark.slow
def test_every_query_in_the_training_page_has_an_answer_on_the_demo(tmp_path):
    (block,) = re.findall(r"```promql\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
    loader_share, *others = block.split("\n\n")
    with Exporter(command="demo") as demo, Prometheus(tmp_path, [demo.address]) as prometheus:
        for query in others:
            eventually(lambda query=query: any(value > 0 for _, value in prometheus.query(query)))
        shares = {labels["rank"]: share for labels, share in prometheus.query(loader_share)}
    assert shares.pop("4") == pytest.approx(0.22, abs=0.08)
    assert max(shares.values()) < 0.02


def test_the_readme_links_to_every_document():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {path.name for path in ROOT.glob("docs/*.md")}


def test_the_table_of_verdicts_has_every_state_and_cause():
    table = (ROOT / "docs/verdicts.md").read_text().partition("## Stragglers")[0]
    assert {*STATES, *CAUSES} <= set(re.findall(r"`(\w+)`", table))
