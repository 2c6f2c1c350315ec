"""The web UI in headless Chromium: what it shows first, and how it follows its exporter."""

import http.client
import os
import signal
import subprocess
import sys
import time

import pytest

from gpuvitals.demo.job import STRAGGLER
from tests.support.certificates import Authority, password_hash, write_yaml
from tests.support.exporter import GPUVITALS, Exporter, fetch, isolated_env
from tests.support.standin import StandIn
from tests.support.tools import RANK_PROCESS, free_port
from tests.support.waiting import eventually
from tests.unit.ui.doubles import HOSTILE, Proxy, Scripted, stalled, with_hostile_names, with_ranks
from tests.unit.ui.pages import LIVE, PHONE, fits_the_screen, style, text

pytestmark = pytest.mark.slow


def brightness(colour):
    red, green, blue = map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))
    return 0.21 * red + 0.72 * green + 0.07 * blue


def collect_frames(page, frames):
    """Playwright delivers them only during a call, such as `page.title()`."""
    page.on("websocket", lambda socket: socket.on("framereceived", lambda f: frames.append(f)))


def test_the_culprit_is_on_the_first_screen_and_marked_on_its_rank_and_gpu(demo, snapshot, visit):
    page = visit(demo.url)
    assert "decode_image" in page.locator(".answers").first.inner_text()
    assert f"Rank {STRAGGLER} " in page.inner_text(".summary")
    assert "DataLoader" in page.inner_text(".summary")
    assert page.locator(".rank.culprit b").all_inner_texts() == [f"Rank {STRAGGLER}"]
    assert page.locator(".gpu.culprit .index").all_inner_texts() == [str(STRAGGLER)]
    assert page.locator(".rank.culprit").bounding_box()["y"] < page.viewport_size["height"]
    eventually(lambda: page.title().startswith("Straggler"))
    assert "Simulated" in page.inner_text(".masthead")


def test_numbers_are_those_of_the_snapshot_and_a_missing_one_is_a_dash(demo, snapshot, visit):
    with Scripted(demo, snapshot) as server:
        server.snapshot["devices"][0] |= {
            "nvml_used_bytes": 10 * 2**30,
            "cuda_free_bytes": 69 * 2**30,
            "gpu_utilization_pct": 0,
            "power_watts": 312.4,
            "temperature_celsius": None,
        }
        job = server.snapshot["jobs"][0]
        job["all_reduce"] |= {"p50_ms": 12.4, "p90_ms": 0.25, "p99_ms": 3100}
        job["ranks"][0]["breakdown"] = {"dataloader": 0.25, "compute": 0.5, "collective": 0.25}
        page = visit(server.url)
        gpu, rank = page.locator(".gpu").first, page.locator(".rank").first
        values = gpu.locator(".reading b").all_inner_texts()
        assert values == ["10.0", "0%", "312 W", "\N{EN DASH}"]
        assert "CUDA free 69.0 GiB" in gpu.inner_text()
        page.get_by_role("button", name="Time and latencies").click()
        page.wait_for_selector(".latencies")
        assert "All-reduce 12 ms 250 µs 3.1 s" in text(page, ".latencies")
        widths = [part.bounding_box()["width"] for part in rank.locator(".bar > span").all()]
        assert [w / sum(widths) for w in widths] == pytest.approx([0.25, 0.5, 0.25], abs=0.01)


def test_charts_are_filled_from_before_the_page_opened_and_the_demo_started(demo, visit):
    history = demo.json("/history")
    assert history["now_ms"] - history["times_ms"][0] > 280_000
    line = visit(demo.url).locator(".power .line").first.get_attribute("d")
    assert line.count("L") > 100


def test_behind_a_prefix_it_stays_there_shows_an_outage_and_reconnects(demo, visit):
    requests, frames = [], []

    def listen(page):
        page.on("request", lambda request: requests.append(request.url))
        collect_frames(page, frames)

    with Proxy(demo) as proxy:
        page = visit(f"{proxy.url}/gpu/", listen)
        page.locator(".identity").first.click()
        eventually(lambda: page.title() and len(frames) >= 2)

        proxy.up = False
        page.wait_for_selector(".stale .banner:has-text('status 502')")
        assert "s old" in page.inner_text(".banner")
        assert style(page, ".gpus", "filter") == "grayscale(1)"

        frames.clear()
        proxy.up = True
        page.wait_for_selector(LIVE)
        eventually(lambda: page.title() and frames)
        assert page.locator(".more").count() == 1
    assert all(url.startswith(f"{proxy.url}/gpu/") for url in requests)


def test_it_is_live_over_tls_with_a_password(tmp_path, visit):
    settings = {
        "tls_server_config": Authority(tmp_path).issue("server", "127.0.0.1")._asdict(),
        "basic_auth_users": {"alice": password_hash("secret")},
    }
    file = write_yaml(tmp_path / "web.yml", settings)
    login = {"username": "alice", "password": "secret"}
    with Exporter(f"--web.config.file={file}", command="demo", ready=False) as exporter:
        frames = []
        page = visit(
            exporter.url,
            lambda page: collect_frames(page, frames),
            http_credentials=login,
            ignore_https_errors=True,
        )
        eventually(lambda: page.title() and frames)


def test_a_stalled_exporter_looks_old_at_once(demo, snapshot, visit):
    with Scripted(demo, snapshot) as server:
        server.sampling = False
        server.snapshot = stalled(snapshot, 3 * 3600)
        page = visit(server.url)
        assert "3 h old" in page.inner_text(".banner")
        assert "The exporter answers, but" in page.inner_text(".banner")
        assert "No training job" not in page.inner_text("main")


def test_a_frozen_exporter_is_not_said_to_answer(visit):
    with Exporter("--sample.interval=200ms", command="demo") as exporter:
        frames = []
        page = visit(exporter.url, lambda page: collect_frames(page, frames))
        eventually(lambda: page.title() and frames)
        exporter.process.send_signal(signal.SIGSTOP)
        try:
            assert "fallen silent" in page.inner_text(".banner")
            assert text(page, ".job .about .status").startswith("Last seen: ")
            assert page.get_by_role("status").text_content().startswith("Not live")
        finally:
            exporter.process.send_signal(signal.SIGCONT)
        page.wait_for_selector(LIVE)


def test_when_run_ends_its_last_verdict_stays_readable_under_no_alarm(tmp_path, visit):
    address = f"127.0.0.1:{free_port()}"
    env = os.environ | isolated_env(tmp_path) | StandIn(tmp_path, gpus=0).env
    command = [*GPUVITALS, "run", f"--web.listen-address={address}", "--", sys.executable]
    with subprocess.Popen([*command, RANK_PROCESS, "job"], env=env, stdin=subprocess.PIPE) as run:
        eventually(lambda: fetch(f"http://{address}/ready"))
        frames = []
        page = visit(f"http://{address}", lambda page: collect_frames(page, frames))
        page.wait_for_selector(".job")
        eventually(lambda: page.title() and frames)
    assert run.returncode == 0
    assert "gpuvitals report" in page.inner_text(".banner")
    assert page.title().startswith("Finished")
    assert not page.locator(".critical").count()
    for selector in ("main", ".job"):
        assert (style(page, selector, "opacity"), style(page, selector, "filter")) == ("1", "none")


def test_a_wrong_clock_in_the_browser_does_not_make_data_old(demo, visit):
    page = visit(demo.url, lambda page: page.clock.set_system_time(time.time() + 86400))
    page.wait_for_selector(LIVE)


def test_without_a_websocket_it_polls_and_a_big_job_still_shows_its_culprit(demo, snapshot, visit):
    with Scripted(demo, snapshot) as server:
        page = visit(server.url)
        hung = with_ranks(snapshot, 72, culprit=70)
        hung["jobs"][0]["ranks"][0]["phase"] = "compute"
        server.snapshot = hung
        page.wait_for_selector(".rank.culprit:has-text('Rank 70'):has-text('stuck')")
        assert page.locator(".rank").count() == 8
        assert page.locator(".rank").first.inner_text().endswith("waiting")
        page.get_by_role("button", name="Show all 72 ranks").click()
        eventually(lambda: page.locator(".rank").count() == 72)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_reads_on_a_phone_and_without_colour(demo, snapshot, visit, scheme):
    page = visit(demo.url, color_scheme=scheme, **PHONE)
    page.locator(".identity").first.click()
    assert fits_the_screen(page)
    assert (brightness(style(page, "body", "backgroundColor")) < 128) == (scheme == "dark")
    compute, collective = (style(page, c, "backgroundColor") for c in (".compute", ".collective"))
    assert abs(brightness(compute) - brightness(collective)) > 60
    assert "gradient" in style(page, ".dataloader", "backgroundImage")
    assert page.locator(".rank .icon").count() == page.locator(".rank.culprit .icon").count() == 1


def test_hostile_names_stay_text(demo, snapshot, visit):
    with Scripted(demo, with_hostile_names(snapshot)) as server:
        page = visit(server.url, **PHONE)  # Served with no policy, so only the code protects it.
        page.locator(".identity").first.click()
        page.wait_for_selector(".more")
        for selector in (
            ".host",
            ".job .about",
            ".summary",
            "aside li",
            ".stack",
            ".identity",
            ".more",
        ):
            assert HOSTILE in page.locator(selector).first.text_content()
        assert page.locator("img").count() == 1
        assert fits_the_screen(page)


def test_only_its_own_files_are_served_and_under_a_strict_policy(demo):
    def get(path, **headers):
        connection = http.client.HTTPConnection(demo.address, timeout=30)
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as response:
            connection.close()
            return response

    page = get("/")
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "unsafe" not in page.headers["Content-Security-Policy"]
    assert get("/", **{"If-None-Match": page.headers["ETag"]}).status == 304
    for path in ("/static/../page.py", "/static/%2e%2e%2fpage.py", "/static/", "/static/a.js"):
        assert get(path).status == 404
