import re
import subprocess
import sys

import pytest

from gpuvitals.doctor.findings import Level
from gpuvitals.doctor.host import check_host
from gpuvitals.doctor.pytorch import check_pytorch
from gpuvitals.probe.formats.layout import SERIES_AT, WORD
from gpuvitals.settings import Settings
from tests.support.host import Host
from tests.support.kubelet import Kubelet, pod
from tests.support.standin import StandIn
from tests.support.tools import require_root, require_tool


def python_with(folder, torch_source=None):
    """A Python with no packages, or with this as its torch."""
    if torch_source is not None:
        (folder / "torch").mkdir()
        (folder / "torch/__init__.py").write_text(torch_source)
        (folder / "torch/distributed.py").write_text("def is_available(): return False")
    program = folder / "python"
    program.write_text(f'#!/bin/sh\nPYTHONPATH={folder} exec {sys.executable} -S "$@"\n')
    program.chmod(0o755)
    return str(program)


def torch_of(version, cuda=None):
    return f"__version__ = {version!r}\nclass version: cuda = {cuda!r}\n"


@pytest.fixture
def doctor(gpuvitals, tmp_path):
    """Gives the exit status, and each finding as one line."""
    python = python_with(tmp_path)

    def run(driver, *args):
        result = gpuvitals(driver, "doctor", f"--python={python}", *args)
        assert result.stderr == ""
        report, _, summary = result.stdout.rpartition("\n\n")
        findings = [" ".join(each.split()) for each in re.split(r"\n(?=\S)", report)]
        problems = [finding for finding in findings if finding.startswith(("FAIL", "warn"))]
        assert all(re.search(r"Remedy: \S", problem) for problem in problems)
        broken = sum(problem.startswith("FAIL") for problem in problems)
        assert summary == f"Broken: {broken}. Warnings: {len(problems) - broken}.\n"
        assert result.returncode == (1 if broken else 0)
        return findings

    return run


def one(findings, start):
    (found,) = (finding for finding in findings if finding.startswith(start))
    return found


def test_a_healthy_node_passes_and_gets_no_cuda_context(doctor, tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=2)
    driver.set(0, name=b"H100\x1b[2J")
    findings = doctor(driver, "--cuda.memory=hold")
    assert not [finding for finding in findings if finding.startswith("FAIL")]
    assert "580.105.08" in one(findings, "ok driver")
    assert one(findings, "ok CUDA")
    assert "\x1b" not in one(findings, "ok GPU 0: H100")
    assert "fan_speed_pct" in one(findings, "note GPU 0: not supported")
    assert one(findings, "note GPU 1: not supported: the same as GPU 0")
    assert "--python" in one(findings, "note torch")
    assert driver.events("cuda_init")
    assert not driver.events("context")


@pytest.mark.parametrize(
    ("code", "remedy"),
    [(9, "modprobe nvidia"), (18, "reboot"), (4, "group that owns /dev/nvidia")],
)
def test_a_driver_that_does_not_start_is_named_with_its_remedy(doctor, tmp_path, code, remedy):
    driver = StandIn(tmp_path / "driver", gpus=1)
    driver.fault("nvmlInitWithFlags", error=code)
    assert remedy in one(doctor(driver, "--cuda.memory=off"), "FAIL driver").partition("Remedy")[2]


def test_no_gpu_points_to_the_demo(doctor, tmp_path):
    findings = doctor(StandIn(tmp_path / "driver", gpus=0), "--cuda.memory=off")
    assert "gpuvitals demo" in one(findings, "FAIL driver")


@pytest.mark.slow
def test_it_ends_when_the_whole_driver_hangs_and_still_checks_the_rest(doctor, tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=1)
    driver.fault("*", hang="forever")
    driver.fault("cu*", hang="forever")
    findings = doctor(driver, "--sample.timeout=1s")
    assert "has not returned" in one(findings, "FAIL driver")
    assert one(findings, "ok page folder")


@pytest.mark.slow
def test_each_sick_gpu_is_named_and_the_well_one_passes(doctor, tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=8)
    driver.set(6, nvlinks_down_mask=1 << 9)
    driver.set(7, sram_threshold_exceeded=1)
    driver.fault("nvmlDeviceGetPowerUsage", gpu=1, hang="forever")
    driver.fault("nvmlDeviceGetMemoryInfo", gpu=2, error=15)
    driver.set(3, row_remap_failed=1)
    driver.set(4, temperature=82505)
    driver.fault("cuInit", error=999)
    kmsg = tmp_path / "kmsg"
    kmsg.write_text(f"NVRM: Xid (PCI:{driver.gpus[5].pci_bus_id[4:-2]}): 119, GSP timeout\n")
    with kmsg.open("a") as log:
        log.write("NVRM: Xid (PCI:0000:ff:00): 79, a GPU that went long ago\n")
    findings = doctor(driver, f"--path.kmsg={kmsg}")
    assert one(findings, "ok GPU 0")
    assert "within --sample.timeout" in one(findings, "FAIL GPU 1")
    assert "fallen off the bus" in one(findings, "FAIL GPU 2")
    assert "vendor" in one(findings, "FAIL GPU 3")
    assert "temperature_celsius" in one(findings, "warn GPU 4: impossible values")
    assert one(findings, "FAIL GPU 5: XID 119")
    assert "17 of 18 NVLinks up" in one(findings, "ok GPU 6")
    assert one(findings, "warn GPU 6: NVLink 9 is down")
    assert "vendor" in one(findings, "FAIL GPU 7: On-chip memory")
    assert one(findings, "FAIL GPU at 00000000:FF:00.0")
    assert "nvidia_uvm" in one(findings, "FAIL CUDA")
    assert one(findings, "ok kernel log").endswith("119")


def test_a_pause_file_keeps_it_off_the_driver(doctor, tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=1)
    (tmp_path / "pause").touch()
    assert one(doctor(driver, f"--pause-file={tmp_path}/pause"), "warn driver")
    assert driver.events() == []


def test_a_python_that_does_not_exist_is_bad_usage(gpuvitals, tmp_path):
    result = gpuvitals(StandIn(tmp_path / "driver"), "doctor", "--python=no-such-python")
    assert result.returncode == 2
    assert result.stderr == "gpuvitals: --python: 'no-such-python' is not a program\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The findings about a host, by subject."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    apart = {
        "procfs": str(Host(tmp_path / "host").procfs),
        "page_dir": str(tmp_path / "new/pages"),
        "kmsg": str(tmp_path / "no-kmsg"),
        "pod_resources": str(tmp_path / "no-kubelet.sock"),
    }
    return lambda **changes: {f.subject: f for f in check_host(Settings(**apart | changes))}


def test_a_container_with_its_own_pids_is_told_about_host_pid(host, tmp_path):
    assert host()["pid namespace"].level is Level.OK
    assert "hostPID" in host(procfs=str(tmp_path))["pid namespace"].remedy


def test_the_page_folder_is_tried_and_not_created(host, tmp_path):
    assert host()["page folder"].level is Level.OK
    assert not (tmp_path / "new").exists()
    (tmp_path / "new").write_text("a file in the way")
    assert host()["page folder"].level is Level.BROKEN


@pytest.mark.parametrize(
    ("options", "cause"),
    # The second would hold the pages, but not within the share that a probe allows itself.
    [("size=4k", "No space"), (f"size={24 * SERIES_AT * WORD}", "No space"), ("ro", "Read-only")],
)
def test_a_full_or_read_only_page_folder_is_broken(tmp_path, options, cause):
    require_root()
    check = "from gpuvitals.doctor.host import _page_folder as f; import sys; print(f(sys.argv[1]))"
    script = f'mount -t tmpfs -o {options} none "$1" && exec "$2" -c "$3" "$1"'
    command = [require_tool("unshare"), "-m", "sh", "-c", script, "sh", tmp_path, sys.executable]
    output = " ".join(subprocess.check_output([*command, check], text=True).split())
    assert output.startswith("FAIL page folder")
    assert cause in output


def test_a_missing_kubelet_socket_matters_only_in_a_pod(host, monkeypatch):
    assert host()["kubelet"].level is Level.NOTE
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert host()["kubelet"].level is Level.WARNING


def test_the_kubelet_is_really_asked(host):
    with Kubelet() as kubelet:
        kubelet.answer(pod("trainer", "GPU-a", "GPU-b"))
        assert host(pod_resources=kubelet.socket)["kubelet"].text.endswith("allocated: 2")
        kubelet.stop()
        finding = host(pod_resources=kubelet.socket)["kubelet"]
        kubelet.start()
    assert finding.level is Level.BROKEN
    assert "Nothing answers" in finding.remedy


@pytest.mark.parametrize(
    ("source", "levels", "words"),
    [
        (torch_of("2.13.0+cpu"), [Level.OK, Level.NOTE], "no launch latency"),
        (torch_of("2.1.2"), [Level.WARNING, Level.NOTE], "2.4 or later"),
        (torch_of("2.9.0", "12.8"), [Level.OK, Level.WARNING], "does not load it"),
        ("import absent_library", [Level.BROKEN], "absent_library"),
        ("import os; os._exit(7)", [Level.BROKEN], "status 7"),
    ],
    ids=["cpu", "old", "no cupti", "import fails", "dies"],
)
def test_a_jobs_torch_is_judged(tmp_path, source, levels, words):
    findings = list(check_pytorch(python_with(tmp_path, source)))
    assert [finding.level for finding in findings] == levels
    assert words in " ".join(f"{finding.text} {finding.remedy}" for finding in findings)


def test_an_import_of_torch_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuvitals.doctor.pytorch._SECONDS_TO_IMPORT", 0.2)
    (finding,) = check_pytorch(python_with(tmp_path, "import time; time.sleep(600)"))
    assert (finding.level, "took over" in finding.text) == (Level.BROKEN, True)


def test_cupti_needs_a_compiler(tmp_path, monkeypatch):
    require_tool("cc")
    (tmp_path / "libcupti.so.12").write_bytes(b"x")
    maps_it = f"import mmap; f = open('{tmp_path}/libcupti.so.12', 'r+b')\n"
    maps_it += "kept = mmap.mmap(f.fileno(), 0)\n"
    python = python_with(tmp_path, torch_of("2.9.0", "12.8") + maps_it)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "needs a C compiler" in list(check_pytorch(python))[1].text
    monkeypatch.delenv("CC")
    assert list(check_pytorch(python))[1].level is Level.OK


@pytest.mark.slow
def test_the_real_torch_is_described():
    torch, *_ = check_pytorch(sys.executable)
    if torch.level is Level.NOTE:
        pytest.skip("torch is not installed")
    assert torch.level is Level.OK
    assert "gloo" in torch.text
