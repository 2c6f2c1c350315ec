"""What the admission policy runs in a job's image. tests/integration/cluster runs it in pods."""

import os
import subprocess
import sys

import pytest

from gpuvitals.cli.main import main
from gpuvitals.probe.formats import layout

SHOW_PATHS = "import os, sys; print(os.environ['PYTHONPATH']); print(*sys.path[1:6], sep=':')"


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    folder = tmp_path_factory.mktemp("volume")
    assert main(["install-probe", "--with-shell", str(folder)]) == 0
    return folder


def run_script(volume, name, *arguments, **env):
    shell = volume / "shell"
    command = [shell / "loader", "--library-path", shell, shell / "sh", shell / name, *arguments]
    subprocess.run(command, env=env, check=True)


def python(cwd, path, code):
    options = {"capture_output": True, "text": True, "check": True, "cwd": cwd}
    return subprocess.run([sys.executable, "-c", code], env={"PYTHONPATH": path}, **options)


@pytest.mark.parametrize("hidden", ["/a:/b c/$(d)'e", "lib::/b", None])
def test_the_images_pythonpath_returns_in_its_place(volume, tmp_path, hidden):
    saved, ours = volume / "pythonpath.0", f"/before:{volume}/bootstrap"
    run_script(volume, "save-pythonpath", saved, **({"PYTHONPATH": hidden} if hidden else {}))

    restored = python(tmp_path, f"{ours}:{saved}:/after", SHOW_PATHS)

    spelt_out = python(tmp_path, ":".join(filter(None, (ours, hidden, "/after"))), SHOW_PATHS)
    assert (restored.stdout, restored.stderr) == (spelt_out.stdout, "")


def test_the_images_sitecustomize_still_runs(volume, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    run_script(volume, "save-pythonpath", volume / "pythonpath.1", PYTHONPATH=str(tmp_path))
    assert python("/", f"{volume}/bootstrap:{volume}/pythonpath.1", "").stdout == "theirs\n"


def test_python_runs_and_says_so_if_nothing_was_saved(volume):
    result = python("/", f"{volume}/bootstrap:{volume}/pythonpath.9", "print('ran')")
    assert result.stdout == "ran\n"
    assert "PYTHONPATH is lost" in result.stderr


def test_a_stop_is_noted_only_in_pages_that_a_process_here_has_open(volume, tmp_path):
    # Another container's process can have the same pid, and write to the same folder.
    ours, theirs = (tmp_path / layout.page_name(n, os.getpid(), 5) for n in (1, 2))
    theirs.write_bytes(b"page")
    with ours.open("wb", buffering=0) as page:
        page.write(b"page")
        run_script(volume, "note-stop", GPUVITALS_PAGE_DIR=str(tmp_path))
    assert ours.read_bytes() == b"page" + layout.SIGTERM_TRAILER
    assert theirs.read_bytes() == b"page"
