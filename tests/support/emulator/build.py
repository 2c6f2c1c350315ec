"""Compiles the emulator against the headers in torch's wheels, once for each version of both."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.standin import layout

ROOT = Path(__file__).parents[3]
SOURCES = Path(__file__).with_name("native")
CACHE = ROOT / "build" / "emulator"
DEFAULT_PYTHON = ROOT / ".tools" / "torch-cuda" / "bin" / "python"
CUDA, CUPTI, CUPTI_REDIRECT = "libcuda.so.1", "libcupti.so", "redirect-cupti.so"

_STANDIN_SOURCES = [layout.SOURCES / "state.c", layout.SOURCES / "cuda_context.c"]
# These stay without a version, so that they answer for libcudart's and libcublas's symbols too.
_CUDA_EXPORTS = "{ global: cu[A-Z]*; cuda*; __cuda*; cublas*; nccl*; emulator*; local: *; };"
# CUDA 13's wheels share one folder, while those of CUDA 12 have one each.
_HEADER_FOLDERS = ("cu13", "cuda_runtime", "cuda_cupti", "nccl")
_PRINT_SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"


class EmulatorUnavailableError(Exception):
    """This machine lacks something that the emulator needs."""


def cuda_python():
    """The Python that has a CUDA build of torch: TEST_CUDA_PYTHON, or the installed one."""
    wanted = os.environ.get("TEST_CUDA_PYTHON") or DEFAULT_PYTHON
    if python := shutil.which(wanted):
        return os.path.abspath(python)
    raise EmulatorUnavailableError(
        f"the emulator needs a Python with torch's CUDA build at {wanted} "
        "(see scripts/install-tools, or set TEST_CUDA_PYTHON)"
    )


@functools.cache
def libraries(python):
    """The folder that holds the emulator's libraries for that Python's torch."""
    packages = Path(
        subprocess.check_output([python, "-I", "-c", _PRINT_SITE_PACKAGES], text=True).strip()
    )
    torch = next(packages.glob("torch-*.dist-info"), None)
    cupti = next(packages.glob("nvidia/*/lib/libcupti.so.*"), None)
    if not (torch and cupti):
        raise EmulatorUnavailableError(f"{python} has no CUDA build of torch")
    target = CACHE / f"{torch.stem}-{_digest(packages)}"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # A concurrent run waits instead of compiling too.
            if not target.exists():
                _compile(packages, cupti.name, target)
    return target


def _digest(packages):
    wheels = sorted(path.name for path in packages.glob("nvidia_*.dist-info"))
    digest = hashlib.sha256(f"{layout.header()}{wheels}".encode())
    sources = [*SOURCES.rglob("*.[ch]*"), *layout.SOURCES.glob("*.h"), *_STANDIN_SOURCES]
    for source in sorted([*sources, Path(__file__)]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compiler(variable, default):
    name = os.environ.get(variable, default)
    if not shutil.which(name):
        raise EmulatorUnavailableError(f"the emulator needs {name} (see scripts/install-tools)")
    return [name, "-fPIC", "-O1", "-Wall", "-I.", f"-I{layout.SOURCES}"]


def _compile(packages, cupti_soname, target):
    cc = _compiler("CC", "cc")
    cxx = [*_compiler("CXX", "g++"), "-std=c++20", "-shared", "-pthread"]
    cxx += [f"-isystem{packages}/nvidia/{folder}/include" for folder in _HEADER_FOLDERS]
    cxx += [f"-idirafter{packages}/triton/backends/nvidia/include"]  # Only Triton has crt/.
    files = {
        "layout.h": layout.header(),
        # One translation unit compiles several times faster than its files would apart.
        "all.cpp": "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob("*.cpp"))),
        "cuda.map": _CUDA_EXPORTS,
        "cupti.map": f"{cupti_soname} {{ global: cupti*; local: *; }};",
    }
    objects = [f"{source.stem}.o" for source in _STANDIN_SOURCES]
    link_cuda = f"-Wl,-soname,{CUDA},--version-script,cuda.map,-Bsymbolic"
    link_cupti = f"-Wl,-soname,{cupti_soname},--version-script,cupti.map,-Bsymbolic"
    commands = [
        [*cc, "-c", *_STANDIN_SOURCES],
        [*cxx, "all.cpp", *objects, link_cuda, "-ldl", "-o", f"out/{CUDA}"],
        [*cxx, *SOURCES.glob("cupti/*.cpp"), f"out/{CUDA}", link_cupti, "-o", f"out/{CUPTI}"],
        [*cc, "-shared", SOURCES / "cupti" / "redirect.c", "-o", f"out/{CUPTI_REDIRECT}"],
    ]
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        Path(scratch, "out").mkdir()
        for name, text in files.items():
            Path(scratch, name).write_text(text)
        for command in commands:
            subprocess.run(command, cwd=scratch, check=True)
        Path(scratch, "out").rename(target)
