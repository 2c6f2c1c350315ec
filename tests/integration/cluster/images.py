"""Builds the Dockerfile, and the other images that a node needs, with no registry."""

import shutil
import ssl

from tests.integration.cluster.sandbox import SYSTEM_PATH, run
from tests.support.tools import ROOT, require_tool, unavailable

BASE = "localhost/base:test"
EXPORTER = "localhost/gpuvitals:test"
PAUSE = "localhost/pause:test"
TRAINING = "localhost/training:test"  # The base, with a PYTHONPATH of its own.
TRAINING_PATH = "/job/lib:/opt/more code"
ALL = (PAUSE, BASE, TRAINING, EXPORTER)
BASE_FILESYSTEM = ROOT / ".tools/base-image/rootfs.tar"


class Images:
    def __init__(self, folder):
        self.folder = folder
        self.storage = [f"--root={folder}/store", "--storage-driver=overlay"]

    def __enter__(self):
        require_tool("buildah")
        if not BASE_FILESYSTEM.exists():
            unavailable("there is no base file system (see scripts/install-tools)")
        self._build_base()
        self._build_pause()
        self._build_exporter()
        for image in ALL:
            self._buildah("push", image, f"docker-archive:{self.archive(image)}:{image}")
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.folder)

    def archive(self, image):
        """The image as an uncompressed tar file."""
        return self.folder / f"{image.partition('/')[2].partition(':')[0]}.tar"

    def archives(self):
        return [self.archive(image) for image in ALL]

    def _buildah(self, *arguments):
        # Its mounts, and the cache that it keeps in /var/lib, end with the command.
        private = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs tmpfs /var/lib; exec "$@"']
        buildah = ["buildah", *self.storage, f"--runroot={self.folder}/run"]
        return run(*private, "sh", *buildah, *arguments).strip()

    def _build_base(self):
        container = self._buildah("from", "scratch")
        self._buildah("add", container, BASE_FILESYSTEM, "/")
        # Training pods mount the tests' own Python, which may be installed under /root.
        self._buildah("run", "--isolation=chroot", container, "/bin/chmod", "755", "/root")
        self._buildah("config", f"--env=PATH={SYSTEM_PATH}", container)
        self._buildah("commit", "--rm", container, BASE)
        container = self._buildah("from", "--pull-never", BASE)
        self._buildah("config", f"--env=PYTHONPATH={TRAINING_PATH}", container)
        self._buildah("commit", "--rm", container, TRAINING)

    def _build_pause(self):
        container = self._buildah("from", "scratch")
        self._buildah("add", container, require_tool("catatonit"), "/pause")
        self._buildah("config", "--user=65535:65535", '--entrypoint=["/pause", "-P"]', container)
        self._buildah("commit", "--rm", container, PAUSE)

    def _build_exporter(self):
        authorities = ssl.get_default_verify_paths().cafile
        self._buildah(
            "build",
            "--isolation=chroot",
            "--pull-never",
            "--format=docker",  # The OCI format has no health check.
            f"--build-arg=BASE_IMAGE={BASE}",
            *([f"--secret=id=ca,src={authorities}"] if authorities else []),
            f"--tag={EXPORTER}",
            ROOT,
        )
