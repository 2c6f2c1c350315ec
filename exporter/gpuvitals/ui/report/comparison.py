"""Two reports side by side, to answer "did my change help?"."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuvitals.ui.figures import PART_LABELS, rate
from gpuvitals.ui.formatters import ABSENT, Json, latency, percent
from gpuvitals.ui.report import content
from gpuvitals.ui.tables import aligned, paragraphs
from gpuvitals.ui.times import span

# Two runs of one job differ by about this much, and the quantiles are no finer.
ALIKE_WITHIN = 0.03
MIN_STEPS = 10
# A job whose ranks lack the signal was not measured for that cause.
_SIGNALS = {
    "gc": "gc_seconds",
    "cpu": "cpu_wait_seconds",
    "allocator": "allocator_retries",
    "compile": "compile_seconds",
}


class Measure(NamedTuple):
    key: str
    label: str
    baseline: float | None
    value: float | None
    spell: Callable[[float | None], str]

    @property
    def change(self) -> str:
        if self.baseline is None or self.value is None:
            return ABSENT
        if self.spell is percent:
            points = round(self.value * 100) - round(self.baseline * 100)  # As the columns read.
            return f"{points:+} point{'s' * (abs(points) != 1)}"
        return f"{round((self.value / self.baseline - 1) * 100):+}%" if self.baseline else ABSENT


def measures(report: Json, baseline: Json) -> list[Measure]:
    causes = dict.fromkeys(loss["cause"] for each in (baseline, report) for loss in each["losses"])
    pairs = zip(_values(baseline, list(causes)), _values(report, list(causes)), strict=True)
    found = (Measure(key, label, old, new[2], spell) for (key, label, old, spell), new in pairs)
    return [measure for measure in found if (measure.baseline, measure.value) != (None, None)]


def _values(
    report: Json, causes: list[str]
) -> Iterator[tuple[str, str, float | None, Callable[[float | None], str]]]:
    yield "step_mean_ms", "step, mean", _mean_step(report), _milliseconds
    for name, label in content.LATENCY_LABELS.items():
        for quantile in ("p50", "p99"):
            value = (report[name] or {}).get(f"{quantile}_ms")
            yield f"{name}_{quantile}_ms", f"{label}, {quantile}", value, _milliseconds
    for part, label in PART_LABELS.items():
        share = (report["breakdown"] or {}).get(part)
        yield f"{part}_ratio", f"step time in {label}", share, percent
    for cause in causes:
        yield f"{cause}_loss_ratio", f"lost to {cause}", _lost_to(cause, report), percent
    yield "goodput_ratio", "goodput", report["goodput_ratio"], percent
    for unit in ("samples", "tokens"):
        yield f"{unit}_per_second", f"{unit} a second", report[f"{unit}_per_second"], rate
    peak = content.peak_tensor_bytes(report["ranks"])
    yield "peak_tensor_bytes", "peak memory in tensors", peak, content.memory
    yield "energy_joules", "energy", content.energy_joules(report), content.energy
    yield "wall_seconds", "wall time", content.wall_seconds(report), span
    yield "steps", "steps", content.steps(report), _number
    yield "world_size", "ranks", report["world_size"], _number


def _lost_to(cause: str, report: Json) -> float | None:
    ratios = [loss["ratio"] or 0.0 for loss in report["losses"] if loss["cause"] == cause]
    signal = _SIGNALS.get(cause)
    was_measured = not signal or any(rank.get(signal) is not None for rank in report["ranks"])
    return float(sum(ratios)) if report["step"] and (ratios or was_measured) else None


def _mean_step(report: Json) -> float | None:
    """The mean decides, because a median hides a step that is slow now and then."""
    mean: float | None = (report["step"] or {}).get("mean_ms")
    return mean


def _milliseconds(value: float | None) -> str:
    return latency(value, precise=True)


def _number(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.0f}"


def conclusion(report: Json, baseline: Json) -> str:
    new, old = _mean_step(report) or 0.0, _mean_step(baseline) or 0.0
    for each in (report, baseline):
        if not _mean_step(each) or (content.steps(each) or 0) < MIN_STEPS:
            return f"{each['job_id']} made too few steps to compare its speed"
    change = new / old - 1
    differs = f"{percent(abs(change))} {'more' if change > 0 else 'less'} time than"
    how = "about as long as" if abs(change) < ALIKE_WITHIN else differs
    ranks = report["world_size"], baseline["world_size"]
    caveat = f", but on {ranks[0]} ranks against {ranks[1]}" * (ranks[0] != ranks[1])
    return (
        f"a step of {report['job_id']} takes {how} one of {baseline['job_id']}:"
        f" {_milliseconds(new)} against {_milliseconds(old)}{caveat}"
    )


def comparison_table(report: Json, baseline: Json) -> content.Table:
    rows: list[tuple[str, ...]] = [
        ("state", baseline["verdict"]["state"], report["verdict"]["state"], ""),
        *(
            (each.label, each.spell(each.baseline), each.spell(each.value), each.change)
            for each in measures(report, baseline)
        ),
    ]
    names = ("SIMULATED " * each["simulated"] + each["job_id"] for each in (baseline, report))
    return content.Table("Comparison", ("", *names, "change"), rows)


def comparison_lines(report: Json, baseline: Json) -> list[str]:
    table = comparison_table(report, baseline)
    return paragraphs([[conclusion(report, baseline)], aligned([table.headings, *table.rows])])


def comparison_json(report: Json, baseline: Json) -> Json:
    return {
        "summary": conclusion(report, baseline),
        "measures": {
            each.key: {"baseline": each.baseline, "job": each.value}
            for each in measures(report, baseline)
        },
        "job": report,
        "baseline": baseline,
    }
