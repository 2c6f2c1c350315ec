"""The part of the job dashboard that accounts for time: losses, goodput and a step's parts."""

from grafana_foundation_sdk.models import units

from grafana.generator.board import Line
from grafana.generator.job_queries import job, m, or_last, rank_graph
from grafana.generator.panels import bars, graph, stat
from grafana.generator.promql import latest, rate


def losses() -> list[Line]:
    lost = job("job_loss_seconds_total")

    def pauses(title: str, description: str, name: str):
        share = f"max by (rank) ({rate(m(name))})"
        return rank_graph(title, description, units.PercentUnit, share).axis_soft_max(0.01)

    return [
        [
            bars(
                "Time lost by cause",
                "Wall time since the job began that its steps would not have taken without each "
                "cause. Hangs, checkpoints and start-up count against goodput instead.",
                units.Seconds,
                "{{cause}}",
                f"max by (cause) ({latest(lost)})",
            ),
            graph(
                "Losses over time",
                "The share of the job's time that each cause takes.",
                units.PercentUnit,
                {"{{cause}}": f"max by (cause) ({rate(lost)})"},
                stacked=True,
            ).axis_soft_max(0.2),
        ],
        [
            pauses(
                "Garbage collection",
                "The share of time for which Python's garbage collector pauses the rank.",
                "rank_gc_seconds_total",
            ),
            pauses(
                "Waiting for a CPU",
                "The share of time for which the training thread is ready to run and has no CPU.",
                "rank_cpu_wait_seconds_total",
            ),
            pauses(
                "Held back by a CPU quota",
                "CPUs' worth of time withheld from the rank's cgroup, which ranks may share.",
                "rank_cpu_throttled_seconds_total",
            ).no_value("No quota"),
        ],
    ]


def efficiency() -> list[Line]:
    spent = job("job_time_seconds_total")
    goodput = "The share of the job's wall time so far that went to training, slow steps included."
    tensor = (
        "The share of time in which the tensor cores of the job's GPUs work. Needs Hopper or later."
    )
    figures = (
        ("Samples a second", "Over all ranks.", "job_samples_per_second", units.NoUnit),
        (
            "Tokens a second",
            "Over all ranks, padding included. Needs `input_ids` or `gpuvitals.step()`.",
            "job_tokens_per_second",
            units.NoUnit,
        ),
        ("Tensor-core use", tensor, "job_tensor_active_ratio", units.PercentUnit),
    )
    return [
        [
            stat(
                "Goodput", goodput, f"min({or_last(job('job_goodput_ratio'))})", units.PercentUnit
            ).height(8),
            bars(
                "Time by activity",
                "The job's wall time since it imported torch.",
                units.Seconds,
                "{{activity}}",
                f"max by (activity) ({latest(spent)})",
            ),
            graph(
                "Activity over time",
                "The share of the time that each activity takes. A pause is counted as a hang only "
                "once it is known to be one, so that share can pass 100% for a moment.",
                units.PercentUnit,
                {"{{activity}}": f"max by (activity) ({rate(spent)})"},
                stacked=True,
            ),
        ],
        [
            graph(title, description, unit, {"job": f"max({job(name)})"}).no_value("Not measured")
            for title, description, name, unit in figures
        ],
    ]


def step_parts() -> list[Line]:
    steps = f"(sum by (rank) ({rate(m('rank_step_seconds_count'))}) > 0)"

    def per_step(part: str) -> str:
        return f"sum by (rank) ({rate(m(f'rank_{part}_seconds_total'))}) / {steps}"

    return [
        [
            graph(
                "Forward, backward and optimizer",
                "The mean step of the chosen ranks, less the loader. Each part includes the "
                "collectives that it waits for.",
                units.Seconds,
                {part: f"avg({per_step(part)})" for part in ("forward", "backward", "optimizer")},
                stacked=True,
            ).no_value("Not measured")
        ]
    ]
