"""Compiles the stand-in libraries, once for each version of their sources."""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.standin import layout

SONAMES = {"nvml": "libnvidia-ml.so.1", "cuda": "libcuda.so.1"}
CACHE = Path(__file__).parents[3] / "build" / "standin"


@functools.cache
def library(kind, missing=()):
    """The path of the `nvml` or `cuda` library, built without the symbols in `missing`."""
    exported = [name for name in (*layout.CALLS, "nvmlErrorString") if name not in missing]
    hidden = [name for name in missing if name.startswith("nvml") == (kind == "nvml")]
    digest = hashlib.sha256(f"{layout.header()}{hidden}".encode())
    for source in sorted(layout.SOURCES.iterdir()):
        digest.update(source.read_bytes())
    target = CACHE / f"{kind}-{digest.hexdigest()[:16]}.so"
    if not target.exists():
        _compile(kind, exported, target)
    return target


def _compile(kind, exported, target):
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        Path(scratch, "layout.h").write_text(layout.header())
        Path(scratch, "exports").write_text(f"{{ global: {'; '.join(exported)}; local: *; }};")
        sources = [layout.SOURCES / "state.c", *sorted(layout.SOURCES.glob(f"{kind}*.c"))]
        compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-O1", "-Wall", "-I."]
        linking = f"-Wl,-soname,{SONAMES[kind]},--version-script,exports,-Bsymbolic"
        command = [*compiler, *sources, linking, "-ldl", "-o", "library.so"]
        subprocess.run(command, cwd=scratch, check=True)
        # The rename keeps a concurrent test run from loading half a file.
        Path(scratch, "library.so").replace(target)
