"""A shell and two scripts that run in any image, even one with no C library.

The chart's admission policy uses them in the job's own image, of which it knows nothing.
"""

import os
import re
import subprocess

from gpuvitals.probe.formats import layout
from gpuvitals.util.errors import UsageError

_SHELL = "/bin/sh"
_PAGES = f"{layout.DEFAULT_PARENT}/{layout.DEFAULT_FOLDER_PREFIX}*"

_SAVE_PYTHONPATH = """\
# Saves the image's PYTHONPATH in the file $1, from which the probe's sitecustomize restores it.
umask 022
printf %s "${PYTHONPATH-}" >"$1"
exit 0
"""
_NOTE_STOP = f"""\
# A preStop hook. The kubelet sends SIGTERM to a container's first process alone, and a shell there
# passes it on to nobody. So this marks the page of each live rank, as the signal would have.
set -- {_PAGES}/*{layout.PAGE_SUFFIX}
[ -z "${{GPUVITALS_PAGE_DIR-}}" ] || set -- "$GPUVITALS_PAGE_DIR"/*{layout.PAGE_SUFFIX}
for page; do
    name=${{page##*/}}
    pid=${{name#*-}}
    for descriptor in /proc/"${{pid%%-*}}"/fd/*; do
        if [ "$descriptor" -ef "$page" ]; then
            printf %s '{layout.SIGTERM_TRAILER.decode()}' >>"$page"
            break
        fi
    done
done
exit 0
"""


def shell_files() -> dict[str, bytes]:
    """By name. In their folder, `./loader --library-path . ./sh` starts the shell."""
    files = {"save-pythonpath": _SAVE_PYTHONPATH.encode(), "note-stop": _NOTE_STOP.encode()}
    for name, path in {"sh": _SHELL, **_libraries()}.items():
        with open(path, "rb") as file:
            files[name] = file.read()
    return files


def _libraries() -> dict[str, str]:
    """With this variable, glibc's loader lists what a program needs instead of running it."""
    trace = {"LD_TRACE_LOADED_OBJECTS": "1"}
    listed = subprocess.run([_SHELL, "-c", ":"], env=trace, capture_output=True, check=False).stdout
    rows = re.findall(r"^\s*(?:(\S+) => )?(/\S+) \(", os.fsdecode(listed), re.MULTILINE)
    paths = {name if name and "/" not in name else "loader": path for name, path in rows}
    if "loader" not in paths:
        raise UsageError(f"--with-shell needs a {_SHELL} that is linked against glibc")
    return paths
