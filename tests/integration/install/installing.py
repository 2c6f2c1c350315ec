"""Installs the product into a new virtual environment."""

import subprocess
import sys


def run(*command, cwd=None):
    subprocess.run([str(word) for word in command], cwd=cwd, check=True)


def install(python, folder, *requirements):
    run(python, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", *requirements)
    return folder / "bin/gpuvitals"


def from_a_wheel(source, folder):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, source)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    return install(sys.executable, folder / "venv", wheel)
