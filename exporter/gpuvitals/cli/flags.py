"""The flags behind `Settings`. Each also reads GPUVITALS_<NAME> from the environment."""

import argparse
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuvitals.cli import values
from gpuvitals.util.addresses import parse_address
from gpuvitals.util.booleans import parse_boolean
from gpuvitals.util.errors import UsageError

if TYPE_CHECKING:  # `run` starts its command before it needs dataclasses, which are slow to load.
    from gpuvitals.settings import Settings


class Flag(NamedTuple):
    name: str
    field: str
    parse: Callable[[str], object]
    value: str  # What --help calls the value. Empty for a switch, which also has a --no- form.
    default: str  # This is only the text of --help. The default itself is in `Settings`.
    help: str
    repeatable: bool = False  # Commas separate values too.

    @property
    def variable(self) -> str:
        return "GPUVITALS_" + self.name.upper().replace(".", "_").replace("-", "_")


# fmt: off
FLAGS = (
    Flag("web.listen-address", "listen_addresses", parse_address, "ADDRESS", "127.0.0.1:9477",
         "Where to listen. `:9477` is every interface.", repeatable=True),
    Flag("web.advertise-address", "advertise_address", parse_address, "ADDRESS", "derived",
         "Where other nodes reach this exporter."),
    Flag("web.enable-sd", "enable_sd", parse_boolean, "", "off",
         "Serve /sd, which lets jobs name scrape targets."),
    Flag("web.allow-origin", "allowed_origins", values.origin, "ORIGIN", "none",
         "Another web origin whose pages may open the WebSocket.", repeatable=True),
    Flag("web.config.file", "web_config_file", values.readable_file, "FILE", "none",
         "TLS, client certificates and basic auth, in the exporter-toolkit format."),
    Flag("client.config.file", "client_config_file", values.readable_file, "FILE", "none",
         "CA and credentials for reading other exporters."),
    Flag("peers.allow", "peers_allow", values.network, "CIDR", "none",
         "Networks whose peers may be sent credentials.", repeatable=True),
    Flag("sample.interval", "sample_interval", values.duration("10ms", "1h"), "DURATION", "1s",
         "Time between samples."),
    Flag("sample.timeout", "sample_timeout", values.duration("10ms", "1h"), "DURATION", "5s",
         "A driver call that takes longer counts as hung."),
    Flag("sample.window", "recent_window", values.duration("1s", "1h"), "DURATION", "60s",
         "The window of the highest and mean utilisation, power and memory."),
    Flag("latency.window", "latency_window", values.duration("1s", "1d"), "DURATION", "60s",
         "The sliding window of the quantiles."),
    Flag("cuda.memory", "cuda_memory", values.one_of("auto", "hold", "off"), "auto|hold|off",
         "auto", "When to read CUDA's free bytes, which needs a context on the GPU."),
    Flag("gpm.activity", "gpm", parse_boolean, "", "on",
         "Read SM, tensor, DRAM and link activity, on Hopper and later."),
    Flag("collector-set", "collector_set", values.one_of("full", "lean"), "full|lean", "full",
         "`lean` serves fewer series, for large fleets. A collector's own flag still wins."),
    Flag("pause-file", "pause_file", values.path, "FILE", "none",
         "While this file exists, every driver handle is released."),
    Flag("expect-gpus", "expect_gpus", values.auto_or_count, "N", "auto",
         "With fewer GPUs, the node is failed. `auto` is as many as the kernel lists."),
    Flag("rdma.exclude", "rdma_exclude", values.rdma_ports, "DEVICE[:PORT]", "none",
         "RDMA ports to leave out, such as `mlx5_3:1` or `mlx5_bond_*`.", repeatable=True),
    Flag("path.procfs", "procfs", values.folder, "FOLDER", "/proc",
         "The host's procfs."),
    Flag("path.sysfs", "sysfs", values.folder, "FOLDER", "/sys",
         "The host's sysfs, for PCI devices and RDMA ports."),
    Flag("path.kmsg", "kmsg", values.path, "FILE", "/dev/kmsg",
         "The kernel log, for dead GPUs, NVSwitch errors and the XIDs that NVML misses."),
    Flag("path.pod-logs", "pod_logs", values.path, "FOLDER", "/var/log/pods",
         "The kubelet's log folder, whose entries name the pods."),
    Flag("path.pod-resources", "pod_resources", values.path, "SOCKET",
         "/var/lib/kubelet/pod-resources/kubelet.sock", "The kubelet's pod-resources socket."),
    Flag("kubernetes.api", "kubernetes_api", parse_boolean, "", "off",
         "Ask the API server which job each pod belongs to. It needs the right to get pods."),
    Flag("kubernetes.pod-label", "pod_labels", values.label_key, "KEY", "none",
         "A label of pods to export. It switches --kubernetes.api on.", repeatable=True),
    Flag("driver.exit-for-restart", "exit_for_restart", parse_boolean, "", "off",
         "Have `serve` exit with status 75 when only a new container can get the driver."),
    Flag("dcgm.compat", "dcgm_compat", values.one_of("off", "classic", "4.8.3", "4.9"),
         "off|classic|4.8.3|4.9", "off", "Also export dcgm-exporter's names and labels."),
    Flag("dcgm.counters", "dcgm_counters", values.readable_file, "FILE", "its default fields",
         "A counters file of dcgm-exporter."),
    Flag("dcgm.hpc-job-mapping-dir", "dcgm_hpc_job_mapping_dir", values.path, "FOLDER", "none",
         "Where a scheduler's prolog lists the jobs of each GPU."),
    Flag("job.hang-after", "job_hang_after", values.auto_or_duration, "DURATION", "auto",
         "No progress for this long is a hang. `auto` follows the job's own step times."),
    Flag("job.retention", "job_retention", values.duration("1s", "1d"), "DURATION", "5m",
         "How long a job stays visible after it has ended."),
    Flag("page-dir", "page_dir", values.present_or_future_folder, "FOLDER", "under /dev/shm",
         "Where probes write. When set, the exporter looks nowhere else."),
    Flag("state-dir", "state_dir", values.path, "FOLDER", "$XDG_STATE_HOME/gpuvitals",
         "Where the reports of jobs and lasting faults are kept."),
    Flag("log.level", "log_level", values.one_of("debug", "info", "warn", "error"),
         "debug|info|warn|error", "info", "The least severe messages to log."),
    Flag("log.format", "log_format", values.one_of("logfmt", "json"), "logfmt|json", "logfmt",
         "The format of log lines."),
)
# fmt: on


def collector_flags() -> Iterator[Flag]:
    from gpuvitals.collectors import collector_classes
    from gpuvitals.settings import Settings

    for name, collector in collector_classes().items():
        default = "on" if collector.on_by_default(Settings()) else "off"
        summary = " ".join((collector.__doc__ or "").split("\n\n")[0].split())
        yield Flag(f"collector.{name}", "collectors", parse_boolean, "", default, summary)


def add_flags(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    """Adds the flags with these names (without dashes in front), or else all of them."""
    if names is None:
        flags = [*FLAGS, *collector_flags()]
    else:
        by_name = {flag.name: flag for flag in FLAGS}
        flags = [by_name[name.removeprefix("--")] for name in names]
    for flag in flags:
        more = " Repeatable." if flag.repeatable else ""
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if flag.value:
            options = {"action": "append" if flag.repeatable else "store", "metavar": flag.value}
        text = f"{flag.help}{more} Default: {flag.default}.".replace("%", "%%")
        parser.add_argument(f"--{flag.name}", dest=flag.name, help=text, **options)
    parser.set_defaults(flags=flags)


def settings_from(args: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> "Settings":
    from gpuvitals.settings import Settings

    return Settings(**fields_from(args, environ))


def fields_from(
    args: argparse.Namespace, environ: Mapping[str, str] = os.environ
) -> dict[str, Any]:
    """A flag wins over its variable, and that over dcgm-exporter's variable in compat mode."""
    flags = {flag.name: flag for flag in (*FLAGS, *args.flags)}
    given = {name: _given(flag, args, environ) for name, flag in flags.items()}
    if (given["dcgm.compat"] or ("", "off"))[1] != "off":
        from gpuvitals.collectors.dcgm.environment import flag_defaults

        for name, text in flag_defaults(environ).items():
            given[name] = given[name] or (f"dcgm-exporter's variable for --{name}", text)

    fields: dict[str, Any] = {"collectors": {}}
    for name, found in given.items():
        if found and flags[name].field == "collectors":
            fields["collectors"][name.removeprefix("collector.")] = _parse(flags[name], *found)
        elif found:
            fields[flags[name].field] = _parse(flags[name], *found)
    return fields


def _given(
    flag: Flag, args: argparse.Namespace, environ: Mapping[str, str]
) -> tuple[str, str] | None:
    """Where the user set this flag, and to what."""
    value = getattr(args, flag.name, None)
    if value is not None:
        return f"--{flag.name}", ",".join(value) if flag.repeatable else str(value)
    text = environ.get(flag.variable, "").strip()
    return (flag.variable, text) if text else None


def _parse(flag: Flag, origin: str, text: str) -> object:
    try:
        if flag.repeatable:
            return tuple(flag.parse(part.strip()) for part in text.split(","))
        return flag.parse(text)
    except ValueError as error:
        raise UsageError(f"{origin}: {error}") from None
