import pytest

from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_the_pause_file_frees_the_driver_for_a_reset_and_an_upgrade(
    make_standin, serve, kmsg, tmp_path
):
    standin, pause = make_standin(gpus=2), tmp_path / "pause"
    exporter = serve(standin, f"--pause-file={pause}", "--cuda.memory=hold")
    eventually(lambda: len(standin.open_contexts()) == 2)
    assert not standin.try_reset()

    pause.touch()
    eventually(standin.try_reset)
    starts = len(standin.events("init")) + len(standin.events("cuda_init"))
    # The kernel log needs no driver handle, so XIDs are still counted.
    kmsg.write_text("NVRM: Xid (PCI:0000:53:00): 45, pid=7\n")
    eventually(lambda: exporter.metrics().value("gpuvitals_xid_errors_total", gpu=0, xid=45))
    scrape = exporter.metrics()
    assert len(scrape.select("gpuvitals_gpu_info")) == 2
    assert scrape.value("gpuvitals_driver_unavailable_info", reason="paused") == 1
    for absent in ("source_up", "health_state", "power_watts", "power_max_watts"):
        assert not scrape.select(f"gpuvitals_{absent}")
    assert len(standin.events("init")) + len(standin.events("cuda_init")) == starts

    standin.set_driver_version("595.71.05")
    standin.install()
    pause.unlink()
    eventually(lambda: exporter.metrics().value("gpuvitals_health_state", gpu=1, state="ok"))
    assert exporter.json()["driver"]["version"] == "595.71.05"
    standin.emit_xid(1, 43)
    eventually(lambda: exporter.metrics().value("gpuvitals_xid_errors_total", gpu=1, xid=43))


def test_an_exporter_started_while_paused_never_touches_the_driver(standin, serve, tmp_path):
    (tmp_path / "pause").touch()
    exporter = serve(standin, f"--pause-file={tmp_path}/pause", "--cuda.memory=auto")
    assert exporter.json()["driver"]["reason_code"] == "paused"
    assert standin.events() == []
