"""Everything that a user can configure. `cli.flags` documents each field. Times are seconds."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network

from gpuvitals.util.addresses import Address

DEFAULT_PORT = 9477


def default_state_dir() -> str:
    """Follows the XDG base directory specification, which says to ignore a relative path."""
    home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(home):
        home = os.path.join("/", os.path.expanduser("~/.local/state"))
    return os.path.join(home, "gpuvitals")


@dataclass(frozen=True)
class Settings:
    listen_addresses: tuple[Address, ...] = (Address("127.0.0.1", DEFAULT_PORT),)
    advertise_address: Address | None = None
    enable_sd: bool = False
    allowed_origins: tuple[str, ...] = ()
    web_config_file: str | None = None
    client_config_file: str | None = None
    peers_allow: tuple[IPv4Network | IPv6Network, ...] = ()

    sample_interval: float = 1.0
    sample_timeout: float = 5.0
    latency_window: float = 60.0
    recent_window: float = 60.0
    gpm: bool = True
    cuda_memory: str = "auto"
    embedded: bool = False  # It is true inside `run`, where no CUDA context is ever opened.
    pause_file: str | None = None
    expect_gpus: int | None = None  # None is what the kernel lists.
    rdma_exclude: tuple[str, ...] = ()
    collector_set: str = "full"
    # This holds only the collectors that a flag names; the others follow their own default.
    collectors: Mapping[str, bool] = field(default_factory=dict)

    procfs: str = "/proc"
    sysfs: str = "/sys"
    kmsg: str = "/dev/kmsg"
    pod_logs: str = "/var/log/pods"
    pod_resources: str = "/var/lib/kubelet/pod-resources/kubelet.sock"

    kubernetes_api: bool = False
    pod_labels: tuple[str, ...] = ()  # Any of these switches `kubernetes_api` on.
    exit_for_restart: bool = False

    dcgm_compat: str = "off"
    dcgm_counters: str | None = None
    dcgm_hpc_job_mapping_dir: str | None = None

    job_hang_after: float | None = None  # None follows the job's own step times.
    job_retention: float = 300.0
    page_dir: str | None = None  # None is the default folder, here and in every container.

    state_dir: str = field(default_factory=default_state_dir)
    # Only the exporters of `serve` and `run` write or delete what lasts. The rest only look.
    keeps_state: bool = False

    log_level: str = "info"
    log_format: str = "logfmt"
