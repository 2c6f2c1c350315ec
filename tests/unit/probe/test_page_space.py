"""Pages do not pile up, and leave their file system to the job."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.probe.page_file import PageFile
from gpuvitals.settings import Settings
from gpuvitals.workloads.model import NOBODY
from tests.support.tools import RANK_PROCESS, require_root, require_tool

RANK = (sys.executable, RANK_PROCESS)
KIB = 1024
LONG_AGO = time.time() - 86400
PRELUDE = """
import json, os, sys, time
from gpuvitals.probe.formats import layout
from gpuvitals.probe.page import process_identity
from gpuvitals.probe.page_file import PageFile

def new_page(folder=None, size=128 * 1024, reserved=128 * 1024):
    me = process_identity()
    name = layout.page_name(me["pid_namespace"], me["pid"], me["start_ticks"])
    page = PageFile(folder or layout.page_folder({}), name, size, reserved)
    page.publish()
    return page

def in_child(work):
    if (pid := os.fork()) == 0:
        try:
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return pid

def succeeds(work):
    return os.waitpid(in_child(work), 0)[1] == 0

def free_share():
    space = os.statvfs("/dev/shm")
    return space.f_bavail / space.f_blocks
"""


def with_small_shm(script, size="8m"):
    """What the script prints as JSON, when it has a /dev/shm of its own."""
    require_root()
    mount = f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"'
    words = [require_tool("unshare"), "--mount", "sh", "-c", mount, "sh", sys.executable, "-c"]
    done = subprocess.run([*words, PRELUDE + script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def start_job(folder):
    """What any job's probe does to the folder."""
    subprocess.run([sys.executable, "-c", f"{PRELUDE}new_page(sys.argv[1])", folder], check=True)


def a_day_passes(folder):
    for path in Path(folder).iterdir():
        os.utime(path, (LONG_AGO, LONG_AGO))


def test_a_sweep_of_short_jobs_leaves_the_file_system_free_and_each_gets_a_page():
    failed, free = with_small_shm("""
failed = sum(not succeeds(new_page) for _ in range(100))
print(json.dumps([failed, free_share()]))
""")
    assert failed == 0
    assert free > 0.85


def test_ranks_of_several_users_that_start_at_once_leave_most_of_it_free():
    pages, free = with_small_shm("""
start, go = os.pipe()
end, finish = os.pipe()
answers, answer = os.pipe()
def rank(uid):
    os.close(finish)
    os.setuid(uid)
    os.read(start, 1)
    try:
        page = new_page()
        os.write(answer, b"y")
    except OSError:
        os.write(answer, b"n")
    os.read(end, 1)
pids = [in_child(lambda: rank(61000 + n % 4)) for n in range(64)]
os.write(go, bytes(64))
started = b"".join(os.read(answers, 1) for _ in pids).count(b"y")
print(json.dumps([started, free_share()]))
""")
    assert pages > 0
    assert free >= 0.75


def test_a_growing_page_stops_while_most_is_free_and_first_takes_ended_pages_space():
    before, after, free = with_small_shm("""
for _ in range(3):
    assert succeeds(new_page)
page = new_page(size=8 << 20, reserved=4096)
before = len(os.listdir(layout.page_folder({})))
for start in range(0, 8 << 20, 1 << 16):
    if page.reserve(start, 1 << 16):
        page.memory[start] = 1
print(json.dumps([before, len(os.listdir(layout.page_folder({}))), free_share()]))
""")
    assert (before, after) == (4, 1)
    assert 0.75 <= free < 0.8


@pytest.mark.parametrize(("taken_kib", "gets_a_page"), [(6000, True), (8000, False)])
def test_the_last_of_a_file_system_that_the_job_has_filled_is_the_jobs(taken_kib, gets_a_page):
    assert gets_a_page == with_small_shm(f"""
with open("/dev/shm/batches", "wb") as batches:
    batches.write(bytes({taken_kib * KIB}))
print(json.dumps(succeeds(new_page)))
""")


@pytest.mark.slow
def test_the_ended_pages_of_a_user_are_bounded_on_a_large_file_system_too():
    script = """
os.setuid(61000)
assert all(succeeds(lambda: new_page(reserved=4096)) for _ in range(400))
print(len(os.listdir(layout.page_folder({}))))
"""
    assert with_small_shm(script, size="8g") <= 257


def test_an_ended_page_stays_as_evidence_however_long_its_job_ran_and_goes_later(tmp_path):
    names = {"1-2-3.page", "4-5-6.page"}
    for name in names:
        (tmp_path / name).write_bytes(b"of a version that nobody knows")
    (tmp_path / "notes.page").write_text("Not ours.")
    (tmp_path / "7-8-9.page").symlink_to("notes.page")
    a_day_passes(tmp_path)
    start_job(tmp_path)
    assert names < set(os.listdir(tmp_path))
    a_day_passes(tmp_path)
    start_job(tmp_path)
    assert not names & set(os.listdir(tmp_path))
    assert (tmp_path / "7-8-9.page").read_text() == "Not ours."


def test_an_unpublished_file_goes_once_nobody_can_still_be_making_it(tmp_path):
    (tmp_path / "1-2-3.page.new").touch()
    a_day_passes(tmp_path)
    (tmp_path / "4-5-6.page.new").touch()
    start_job(tmp_path)
    assert [path.name for path in tmp_path.glob("*.new")] == ["4-5-6.page.new"]


def test_root_leaves_another_users_pages_in_a_shared_folder(tmp_path):
    require_root()
    for name, uid in (("1-2-3.page", 61000), ("4-5-6.page", 0)):
        (tmp_path / name).touch()
        os.chown(tmp_path / name, uid, uid)
    for _ in range(2):
        start_job(tmp_path)
        a_day_passes(tmp_path)
    assert [path.name for path in tmp_path.glob("?-?-?.page")] == ["1-2-3.page"]


# A probe of the first release holds only the POSIX lock.
OLD_PROBE = "import fcntl; fcntl.flock = lambda *_: None; page = new_page(sys.argv[1])"
READS_ITS_PAGE = "; open(page.path).close()"


@pytest.mark.parametrize(
    ("in_container", "behaviour"),
    [
        (True, OLD_PROBE),
        (False, OLD_PROBE + READS_ITS_PAGE),
        (True, "page = new_page(sys.argv[1])" + READS_ITS_PAGE),
        (True, "page = new_page(sys.argv[1]); os.closerange(3, 100)"),
    ],
    ids=["old", "old-unlocked", "unlocked", "closed"],
)
def test_a_live_page_is_never_cleared(spawn, tmp_path, in_container, behaviour):
    require_root()
    container = (require_tool("unshare"), "--pid", "--fork", "--mount-proc", "--kill-child")
    script = f"{PRELUDE}{behaviour}; print(page.path, flush=True); sys.stdin.read()"
    folder = tmp_path / "pages"
    process = spawn(*(container if in_container else ()), sys.executable, "-c", script, folder)
    page = Path(process.stdout.readline().strip())
    for is_alive in (True, False):
        for _ in range(2):
            start_job(folder)
            a_day_passes(folder)
        assert page.exists() == is_alive
        process.stdin.close()
        process.wait(60)


def test_a_second_page_of_a_process_leaves_the_lock_on_its_first(tmp_path):
    pages = []
    for name in ("1-2-3.page", "1-2-4.page"):
        pages.append(PageFile(str(tmp_path), name, 4096, 4096))
        pages[-1].publish()
    lock = "import fcntl, sys; fcntl.lockf(open(sys.argv[1]), fcntl.LOCK_SH | fcntl.LOCK_NB)"
    taking = subprocess.run([sys.executable, "-c", lock, pages[0].path], capture_output=True)
    for page in pages:
        page.close()
    assert b"BlockingIOError" in taking.stderr


def test_a_file_that_took_the_pages_descriptor_is_neither_grown_nor_closed(tmp_path):
    script = """
page = new_page(sys.argv[1], size=1 << 20, reserved=4096)
os.closerange(3, 100)
checkpoint = os.open(sys.argv[1] + "/checkpoint", os.O_RDWR | os.O_CREAT)
assert not page.reserve(4096, 4096)
page.close()
assert os.fstat(checkpoint).st_size == 0
"""
    subprocess.run([sys.executable, "-c", PRELUDE + script, tmp_path], check=True)


@pytest.mark.slow
def test_a_new_exporter_shows_a_running_job_at_once_among_thousands_of_ended_pages(spawn, env):
    folder = Path(env["GPUVITALS_PAGE_DIR"])
    subprocess.run([*RANK, "ended"], env=env, input=b"", capture_output=True, check=True)
    (ended,) = folder.iterdir()
    contents = ended.read_bytes()
    running = [spawn(*RANK, f"running-{number}") for number in range(4)]
    for process in running:
        process.stdout.readline()
    blocks = {at: contents[at : at + 4096] for at in range(0, len(contents), 4096)}
    written = {at: block for at, block in blocks.items() if any(block)}
    for start_ticks in range(10**12, 10**12 + 2500):  # All are newer than the running ones.
        with (folder / f"1-1-{start_ticks}.page").open("wb") as copy:
            copy.truncate(len(contents))
            for at, block in written.items():
                os.pwrite(copy.fileno(), block, at)
    monitor = JobMonitor(Settings(page_dir=str(folder)), lambda _: NOBODY)
    with contextlib.closing(monitor):
        for _ in range(7):
            training = monitor.sample(())
            assert sum(job.job_id.startswith("running") for job in training.jobs) == 4
    assert training.pages_skipped["limit"] == 0
    shutil.rmtree(folder)


def test_an_exporter_says_that_it_may_not_delete_another_users_pages():
    skipped, log = with_small_shm("""
import io, logging
from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.jobs.peers import coordinator
from gpuvitals.settings import Settings
from gpuvitals.workloads.model import NOBODY
def job():
    os.setuid(61000)
    from gpuvitals.probe.page import PageWriter
    PageWriter(layout.page_folder({}), {}, time.monotonic_ns())
assert succeeds(job) and succeeds(job)
logging.basicConfig(stream=(log := io.StringIO()))
settings = Settings(page_dir="/dev/shm/gpuvitals-61000", job_retention=0, keeps_state=True)
monitor = JobMonitor(settings, lambda _: NOBODY)
os.setuid(61001)
skipped = [monitor.sample(()).pages_skipped for _ in range(4)][-1]
print(json.dumps([skipped, log.getvalue()]))
""")
    assert {reason: count for reason, count in skipped.items() if count} == {"undeletable": 2}
    (line,) = log.splitlines()
    assert "Permission denied" in line
