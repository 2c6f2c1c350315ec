"""Copies the probe into a folder, so that a job can be probed without installing gpuvitals."""

import argparse
import os
from pathlib import Path

from gpuvitals import probe
from gpuvitals.cli.portable_shell import shell_files
from gpuvitals.util.errors import UsageError

_SOURCE = Path(probe.__file__).parent
_BOOTSTRAP = Path(probe.BOOTSTRAP_DIR).name
_LOADER = Path("shell/loader")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", help="An empty or new folder, such as a volume shared with the job's container."
    )
    parser.add_argument(
        "--with-shell",
        action="store_true",
        help="Also copy a shell that runs in any image, for the chart's admission policy.",
    )


def run(args: argparse.Namespace) -> int:
    if not args.folder or os.pathsep in os.path.abspath(args.folder):
        raise UsageError(f"{args.folder!r} cannot be put on PYTHONPATH")
    folder = Path(os.path.abspath(args.folder))
    files = {
        path.relative_to(_SOURCE): path.read_bytes()
        for path in sorted(_SOURCE.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    if args.with_shell:
        files |= {Path("shell", name): content for name, content in shell_files().items()}
    is_a_copy = (folder / _BOOTSTRAP / "sitecustomize.py").exists()
    try:
        clash = next((file for file in files if (folder / file).exists()), None)
        if clash and not is_a_copy:
            raise UsageError(f"{folder / clash} would be overwritten; use an empty folder")
        _copy(files, folder)
    except OSError as error:
        raise UsageError(f"cannot copy the probe to {folder}: {error.strerror}") from None
    print(f"PYTHONPATH={folder / _BOOTSTRAP}")
    return 0


def _copy(files: dict[Path, bytes], folder: Path) -> None:
    umask = os.umask(0o022)  # The job's container may run as any user.
    try:
        # The bootstrap first: it marks the folder as ours, should this be cut short.
        for file in sorted(files, key=lambda file: file.parts[0] != _BOOTSTRAP):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            temporary = folder / f"{file}.{os.getpid()}"
            temporary.write_bytes(files[file])
            if file == _LOADER:
                temporary.chmod(0o755)
            temporary.replace(folder / file)  # A running job never imports half a file.
    finally:
        os.umask(umask)
