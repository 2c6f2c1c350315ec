"""The node and its GPUs on the web UI's page, in headless Chromium."""

import shlex

import pytest

from tests.support.exporter import Exporter
from tests.support.standin import StandIn
from tests.support.sysfs import Machine
from tests.support.waiting import eventually
from tests.unit.ui.doubles import Scripted
from tests.unit.ui.pages import PHONE, fits_the_screen, is_on_the_first_screen, job_like, text

pytestmark = pytest.mark.slow

QUICK = ("--cuda.memory=off", "--sample.interval=200ms", "--sample.timeout=1m")


def test_faults_of_gpus_links_and_ports_raise_an_alarm_at_the_top(tmp_path, visit):
    driver, machine = StandIn(tmp_path, gpus=2), Machine(tmp_path)
    _, ports = machine.like_hgx([gpu.pci_bus_id for gpu in driver.gpus])
    driver.set(0, name="<b>H100</b>")
    with Exporter(*QUICK, env=driver.env | machine.env) as exporter:
        page = visit(exporter.url)
        page.wait_for_selector(".identity:has-text('<b>H100</b>')")
        assert text(page, ".masthead .status.ok") == "Node OK"
        assert "gpuvitals run -- torchrun" in page.inner_text(".empty")

        driver.set(0, nvlinks_down_mask=1 << 9)
        page.wait_for_selector(".node.warning:has-text('NVLink 9')")
        assert "link 9" in text(page, ".health")
        driver.emit_xid(0, 48)
        page.get_by_role("button", name="GPU 0").press("Enter")
        page.wait_for_selector(".more:has-text('XID 48')")
        assert text(page, ".more").count("XID 48") == 1
        assert text(page, ".more tr:has(.status.warning)").startswith("9 down")

        ports[1].down()
        page.get_by_role("button", name="Ports").click()
        page.wait_for_selector(".ports tr:has(.status.critical):has-text('mlx5_1 port 1')")
        assert "1 of 2 ports up" in text(page, ".ports")
        assert text(page, ".ports tbody tr").startswith("mlx5_0 port 1 active 0 none 0 400")

        driver.fault("*", gpu=1, error=15)
        lost = page.wait_for_selector(".gpu:has-text('fallen off the bus'):has(.outage)")
        assert "Failed" in lost.inner_text()
        assert driver.gpus[1].pci_bus_id in lost.inner_text()
        assert {b.inner_text() for b in lost.query_selector_all(".reading b")} == {"\N{EN DASH}"}
        assert lost.query_selector(".temperature .line").get_attribute("d")
        assert page.title().startswith("Node failed")
        assert not page.locator(".masthead .ok").count()
        page.locator(".node button").click()
        page.wait_for_selector(".node.critical:has-text('fallen off the bus')")
        assert is_on_the_first_screen(page, ".node")


def test_a_hung_driver_is_an_alarm_and_the_gpus_keep_their_owners(tmp_path, visit):
    driver = StandIn(tmp_path, gpus=1)
    driver.set_processes(0, {1: 2**30})
    with Exporter(*QUICK, "--sample.timeout=2s", env=driver.env) as exporter:
        page = visit(exporter.url)
        page.wait_for_selector(".owners:text-is('root')")
        driver.fault("*", hang=True)
        page.wait_for_selector(".masthead .critical:has-text('Node failed')")
        assert "root" in text(page, ".gpu:has(.outage) .owners")
        driver.clear_faults()


def test_processes_are_largest_first_and_each_job_and_owner_reads_in_full(demo, snapshot, visit):
    with Scripted(demo, snapshot) as server:
        gpu, job = server.snapshot["devices"][0], snapshot["jobs"][0]
        jobs = [job_like(job, name, "straggler", size=1, culprits=[0]) for name in ("one", "two")]
        for pid, each in enumerate(jobs, 1):
            each["ranks"][0] |= {"uuid": gpu["uuid"], "pid": pid}
        gpu["owners"] = [{"namespace": "research", "pod": "a-long-name-" * 5}]
        gpu["processes"] = [
            {"pid": pid, "memory_bytes": size, "peak_bytes": size, "owner": None}
            for pid, size in ((3, None), (1, 2**30), (2, 2**31))
        ]
        server.snapshot["jobs"] = jobs
        page = visit(server.url, **PHONE)
        page.locator(".identity").first.click()
        page.wait_for_selector(".more")
        cells = page.locator(".more tbody td:nth-child(-n+2)").all_inner_texts()
        assert cells == ["2", "two rank 0", "1", "one rank 0", "3", "\N{EN DASH}"]
        assert "one rank 0, the culprit; two rank 0, the culprit" in text(page, ".identity")
        assert fits_the_screen(page)


def test_a_charts_readout_is_live_and_can_be_had_by_pointer_key_and_tap(demo, visit):
    page = visit(demo.url, has_touch=True)
    chart, readout = page.locator(".power .chart").first, page.locator(".readout")
    chart.hover()
    first = readout.inner_text()
    eventually(lambda: readout.inner_text().split(",")[0] != first.split(",")[0])
    page.mouse.move(0, 0)
    eventually(lambda: readout.count() == 0)

    chart.focus()
    page.wait_for_selector(".readout:has-text('W, now')")
    page.keyboard.press("ArrowLeft")
    page.wait_for_selector(".readout:has-text('s ago')")
    assert chart.get_attribute("aria-valuetext").endswith("s ago")

    page.locator(".temperature .chart").first.tap()
    page.wait_for_selector(".temperature .readout:has-text('s ago')")
    assert (readout.count(), page.locator(".more").count()) == (1, 0)


@pytest.mark.parametrize(
    ("error", "heading"), [(9, "driver is not available"), (0, "driver reports no GPU")]
)
def test_with_no_driver_or_no_gpu_it_gives_commands_that_work(tmp_path, visit, error, heading):
    driver = StandIn(tmp_path, gpus=0)
    driver.fault("nvmlInit", error=error)
    with Exporter(*QUICK, env=driver.env) as exporter:
        page = visit(exporter.url)
        lesson = page.wait_for_selector(f".empty:has-text('{heading}')")
        assert lesson.query_selector("code")
        assert "`" not in lesson.inner_text()
        commands = [shlex.split(pre.inner_text()) for pre in lesson.query_selector_all("pre")]
    assert [words[:2] for words in commands] == [
        [program, command]
        for command in ("doctor", "demo")
        for program in ("gpuvitals", "scripts/start")
    ]
    # The exporter that shows this page has the default port.
    assert commands[-1][2:] == ["--web.listen-address", "127.0.0.1:9478"]
