"""Training job: the verdict, who is late, and where the step goes."""

from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator.board import Line, board, choice_variable, label_variable
from grafana.generator.job_list import (
    JOB,
    NAMES,
    STATE_WORDS,
    STATES,
    identities,
    job_list,
    jobs_in,
    state_number,
)
from grafana.generator.job_queries import (
    LAST_LATENESS,
    LATENESS,
    RANK,
    THE_JOB,
    at_the_end,
    job,
    last_seen,
    m,
    or_last,
    rank_graph,
)
from grafana.generator.job_ranks import progress, resources
from grafana.generator.job_time import efficiency, losses, step_parts
from grafana.generator.panels import (
    JOB_UID,
    Column,
    Panel,
    bars,
    data_origin,
    graph,
    stat,
    table,
    text_stat,
    timeline,
)
from grafana.generator.promql import anywhere, increase, latest, rate


def build() -> Dashboard:
    return board(
        JOB_UID,
        "Training job",
        "One PyTorch job on all its nodes: which rank is slow or stuck, and where the step goes.",
        [
            label_variable("job_id", "Job", anywhere("rank_info"), "job_id"),
            label_variable("rank", "Rank", job("rank_info"), "rank", multi=True),
            choice_variable("top", "Ranks per panel", ["16", "8", "64", "256"]),
            choice_variable("quantile", "Quantile", ["0.5", "0.9", "0.99"]),
        ],
        {
            "Verdict": _verdict(),
            "Lost time": losses(),
            "Goodput and throughput": efficiency(),
            "Where the step goes": [*_step(), *step_parts()],
            "Latency": _latency(),
            "Progress": progress(),
            "Memory and GPUs": resources(),
            "Other jobs": [[job_list("Jobs", "All jobs", jobs_in(anywhere))]],
        },
    )


def _culprits() -> str:
    """Up to four series whose label `text` names a rank and a cause, or says that none is named."""
    ranks = at_the_end(f"max by (rank, cause) ({job('job_culprit_info')})")
    joined = f'label_join({ranks}, "text", ": ", "rank", "cause")'
    choices = (
        (joined, "rank $1", "text"),
        (at_the_end(f"max by (cause) ({job('job_cause_info')})"), "no rank: $1", "cause"),
        (at_the_end(f"max({job('job_state')})"), "none", "text"),
    )
    first_that_exists = " or on () ".join(
        f'label_replace({series}, "text", "{text}", "{source}", "(.*)")'
        for series, text, source in choices
    )
    return f"topk(4, {first_that_exists})"


def _verdict() -> list[Line]:
    return [
        [
            text_stat(
                "Verdict",
                "The job's state now, or when it was last seen. `gpuvitals why` gives the "
                "evidence.",
                at_the_end(f"max by (state) ({job('job_state')} == 1)"),
                "{{state}}",
                STATES,
            ),
            text_stat(
                "Culprit",
                "The ranks that the evidence names, up to four, with the cause.",
                _culprits(),
                "{{text}}",
                {},
            ),
            stat(
                "Step time",
                "The median step, averaged over the ranks.",
                "avg(" + or_last(job("rank_step_seconds", 'quantile="0.5"')) + ")",
                units.Seconds,
            ),
            stat(
                "GPU time lost",
                "GPU time lost to the faults that verdicts named, in the time range.",
                f"sum({increase(job('job_lost_gpu_seconds_total'))})",
                units.Seconds,
            ),
            stat(
                "Ranks missing",
                "Ranks that the verdict could not see. `gpuvitals why` says how to reach them.",
                f"max({or_last(job('job_missing_ranks'))})",
                red_from=1,
            ),
            data_origin(
                f"{latest(anywhere('simulated'))} and on (instance) {latest(job('rank_info'))}"
            ),
        ],
        [_identity()],
        [
            bars(
                "Lateness by rank",
                "How long the others wait for each rank in every step. Step time names nobody, "
                "since all ranks wait for the slowest.",
                units.Seconds,
                RANK,
                f"topk($top, {LAST_LATENESS})",
            ),
            rank_graph(
                "Lateness over time", "When a rank began to fall behind.", units.Seconds, LATENESS
            ),
        ],
        [
            timeline(
                "Verdict over time",
                "The job's state through the time range.",
                "state",
                f"max({state_number(THE_JOB)})",
                STATE_WORDS,
            ).height(4)
        ],
    ]


def _identity() -> Panel:
    ranks = job("rank_info")
    seen = f"max by ({JOB}) (timestamp({ranks})) or max by ({JOB}) ({last_seen(ranks)})"
    started = f"min by ({JOB}) ({latest(job('job_start_timestamp_seconds'))})"
    return table(
        "Job",
        "Whose job this is. Once it has gone, the figures on this page are its last ones.",
        f"{JOB}, {NAMES}, workload_namespace, user",
        [
            Column(
                "Last seen",
                f"{identities(THE_JOB)} * on ({JOB}) group_left () (1000 * ({seen}))",
                units.DateTimeFromNow,
            ),
            Column("Started", f"1000 * {started}", units.DateTimeFromNow),
        ],
    ).height(4)


def _step() -> list[Line]:
    steps = rate(m("rank_step_seconds_count"))

    def per_step(phase: str) -> str:
        spent = rate(m("rank_step_phase_seconds_total", f'phase="{phase}"'))
        return f"sum by (rank) ({spent}) / (sum by (rank) ({steps}) > 0)"

    # A straggler is the rank that spends least in collectives.
    least_waiting = f"bottomk($top, {per_step('collective')})"
    return [
        [
            graph(
                "Mean step",
                "The mean step of the chosen ranks, split into its parts. On NCCL the host runs "
                "ahead of the GPU, so a loader wait can overlap GPU work.",
                units.Seconds,
                {
                    "{{phase}}": f"sum by (phase) ({rate(m('rank_step_phase_seconds_total'))})"
                    f" / on () group_left () (sum({steps}) > 0)"
                },
                stacked=True,
            ),
            table(
                "Step by rank",
                "The mean step of the ranks that wait least in collectives. A straggler comes "
                "first, and its loader or compute time is the cause.",
                "rank",
                [
                    Column(title, f"{per_step(phase)} and on (rank) {least_waiting}", units.Seconds)
                    for title, phase in (
                        ("Collectives", "collective"),
                        ("Loader", "dataloader"),
                        ("Compute", "compute"),
                    )
                ],
                empty="No step ended lately",
                ascending=True,
            ),
        ]
    ]


def _latency() -> list[Line]:
    quantities = (
        (
            "Launch latency",
            "Host time inside a kernel launch. Absent without CUDA.",
            "cuda_launch",
            (),
        ),
        (
            "All-reduce",
            "Duration of an all-reduce, which includes the wait for late ranks.",
            "collective",
            ('op="all_reduce"',),
        ),
        ("Loader wait", "Time blocked on the next batch.", "dataloader_wait", ()),
        ("Step time", "From one step's end to the next.", "step", ()),
    )

    def by_rank(title: str, description: str, name: str, matchers: tuple[str, ...]):
        series = m(f"rank_{name}_seconds", 'quantile="$quantile"', *matchers)
        title = f"{title} by rank, quantile $quantile"
        return rank_graph(title, description, units.Seconds, f"max by (rank) ({series})")

    def merged(title: str, description: str, name: str, matchers: tuple[str, ...]):
        buckets = f"sum by (le) ({rate(job(f'job_{name}_seconds_bucket', *matchers))})"
        return graph(
            f"{title}, whole job",
            f"{description} Estimated from coarse buckets, merged over all nodes.",
            units.Seconds,
            {f"p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 99)},
        )

    return [[by_rank(*quantity), merged(*quantity)] for quantity in quantities]
