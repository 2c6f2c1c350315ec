"""Both views over a real PyTorch job, one of whose ranks has a slow DataLoader."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from tests.support.exporter import GPUVITALS, Exporter
from tests.support.tools import ROOT, unavailable
from tests.support.waiting import eventually
from tests.unit.ui.doubles import Terminal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    if not importlib.util.find_spec("torch"):
        unavailable("torch is not installed")
    env = {"GPUVITALS_PAGE_DIR": str(tmp_path_factory.mktemp("pages")), "OMP_NUM_THREADS": "1"}
    with Exporter("--cuda.memory=off", env=env) as exporter:
        command = [
            *(*GPUVITALS, "run", "--no-serve", f"--web.listen-address={exporter.address}", "--"),
            *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"),
            *(ROOT / "examples/train.py", "--steps=5000", "--slow-rank=1", "--slow-ms=200"),
        ]
        on_the_cpu = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen(command, env=os.environ | env | on_the_cpu) as job:
            try:
                eventually(lambda: exporter.json()["jobs"][0]["verdict"]["ranks"] == [1], 180)
                yield exporter
            finally:
                job.terminate()


def test_the_page_names_the_rank_and_shows_its_loader(exporter, visit):
    page = visit(exporter.url)
    page.wait_for_selector(".summary:has-text('Rank 1 '):has-text('DataLoader')")
    page.wait_for_selector(".rank.culprit:has-text('Rank 1') .dataloader em")
    page.wait_for_selector(".rank:not(.culprit):has-text('Rank 0') .collective em")
    assert "Simulated" not in page.inner_text(".masthead")


def test_top_names_the_rank_and_shows_its_loader(exporter):
    with Terminal(f"--url={exporter.url}") as top:
        verdict = ("STRAGGLER", "Rank 1 ", "DataLoader")
        eventually(lambda: re.search(r"^▶  1 .*▒{8}", top.showing(*verdict), re.MULTILINE))
