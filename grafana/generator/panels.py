"""One function per kind of panel. Each asks for a title, a description and its queries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    statetimeline,
    timeseries,
)
from grafana_foundation_sdk.builders import stat as stat_panel
from grafana_foundation_sdk.builders import table as table_panel
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = (
    stat_panel.Panel | timeseries.Panel | table_panel.Panel | bargauge.Panel | statetimeline.Panel
)
Words = Mapping[int, tuple[str, str]]
"""The text and colour that stand for each value."""

DATASOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")
UP_OR_DOWN: Words = {0: ("Down", "red"), 1: ("Up", "green")}
STAT_HEIGHT = 4
HEIGHT = 8

NODE_UID = "gpuvitals-node"
JOB_UID = "gpuvitals-job"
# A table cell with one of these labels opens that dashboard, with that variable set.
_DRILL_DOWNS = {"instance": (NODE_UID, "node"), "job_id": (JOB_UID, "job_id")}
_HEADINGS = {
    "instance": "Node",
    "gpu": "GPU",
    "gpu_instance": "MIG instance",
    "uuid": "UUID",
    "pid": "PID",
    "pci_bus_id": "PCI address",
    "xid": "XID",
    "sxid": "SXid",
    "job_id": "Job",
    "scheduler_id": "Scheduler's id",
    "slurm_job_id": "Slurm job",
    "workload_namespace": "Namespace",
    "workload_pod": "Pod",
    "workload_container": "Container",
}


@dataclass(frozen=True)
class Column:
    """A column of values. Rows are joined on the labels that the columns' queries share."""

    title: str
    expr: str
    unit: str = units.NoUnit
    words: Words | None = None


def stat(
    title: str,
    description: str,
    expr: str,
    unit: str = units.NoUnit,
    *,
    red_from: float | None = None,
    words: Words | None = None,
) -> stat_panel.Panel:
    """One current number."""
    panel = _stat(title, description, expr, "__auto").unit(unit)
    if red_from is not None:
        panel.thresholds(_thresholds("green", red_from))
    if words:
        panel.mappings(_mappings(words)).color_mode(style.BigValueColorMode.BACKGROUND)
    return panel


def text_stat(
    title: str, description: str, expr: str, text: str, colours: Mapping[str, str]
) -> stat_panel.Panel:
    """Shows the labels of each series, through the template `text`, in place of its value."""
    panel = _stat(title, description, expr, text).unit(units.NoUnit)
    panel.text_mode(style.BigValueTextMode.NAME)
    return _coloured(panel, colours)


def data_origin(expr: str) -> stat_panel.Panel:
    return stat(
        "Data",
        "Says SIMULATED when any of what is shown comes from `gpuvitals demo`.",
        f"max({expr})",
        words={0: ("Measured", "transparent"), 1: ("SIMULATED", "purple")},
    )


def graph(
    title: str, description: str, unit: str, queries: Mapping[str, str], *, stacked: bool = False
) -> timeseries.Panel:
    """Values over time; `queries` maps legends to expressions. A gap in the data stays a gap."""
    targets = [_query(expr).legend_format(legend).range() for legend, expr in queries.items()]
    panel = (
        _described(timeseries.Panel(), title, description, targets)
        .unit(unit)
        .axis_soft_min(0)
        .span_nulls(False)
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(style.LegendDisplayMode.LIST)
            .placement(style.LegendPlacement.BOTTOM)
        )
        .tooltip(
            common.VizTooltipOptions()
            .mode(style.TooltipDisplayMode.MULTI)
            .sort(style.SortOrder.DESCENDING)
        )
    )
    if unit == units.PercentUnit:
        panel.axis_soft_max(1)
    if stacked:
        panel.fill_opacity(60).stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))
    return panel


def bars(title: str, description: str, unit: str, legend: str, expr: str) -> bargauge.Panel:
    """Current values side by side, the highest first."""
    target = _query(f"sort_desc({expr})").legend_format(legend).instant()
    return (
        _described(bargauge.Panel(), title, description, [target])
        .unit(unit)
        .min(0)
        .thresholds(_thresholds("blue"))
        .display_mode(style.BarGaugeDisplayMode.BASIC)
        .orientation(style.VizOrientation.HORIZONTAL)
        .reduce_options(_last_value())
    )


def timeline(title: str, description: str, legend: str, expr: str, words: Words) -> Panel:
    """A band per series, coloured by the state that its value stands for."""
    target = _query(expr).legend_format(legend).range()
    return (
        _described(statetimeline.Panel(), title, description, [target])
        .unit(units.NoUnit)
        .mappings(_mappings(words))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .merge_values(True)
        .show_value(style.VisibilityMode.AUTO)
    )


def table(
    title: str,
    description: str,
    labels: str,
    columns: Sequence[Column],
    *,
    empty: str = "None",
    ascending: bool = False,
    sorted_by: int = 1,
) -> table_panel.Panel:
    """Current values, with `labels` as the first columns. Sorted by the first of `columns`.

    With a higher `sorted_by`, the next columns break ties.
    """
    targets = [_query(c.expr).instant().format(PromQueryFormat.TABLE) for c in columns]
    panel = (
        _described(table_panel.Panel(), title, description, targets)
        .unit(units.NoUnit)
        .no_value(empty)
        .filterable(True)
        .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(_named_columns(labels.split(", "), columns))
        .sort_by(
            [
                common.TableSortByFieldState().display_name(column.title).desc(not ascending)
                for column in columns[:sorted_by]
            ]
        )
    )
    # The panel's text for "no rows" would otherwise fill each empty cell too.
    panel.override_by_regexp(".*", [model.DynamicConfigValue("noValue", "-")])
    for column in columns:
        panel.override_by_name(column.title, _column_style(column))
    for label in labels.split(", "):
        if label in _DRILL_DOWNS:
            panel.override_by_name(_heading(label), [_drill_down(*_DRILL_DOWNS[label])])
    return panel


def _described(panel, title: str, description: str, targets: Sequence[prometheus.Dataquery]):
    panel.title(title).description(description).datasource(DATASOURCE).height(HEIGHT)
    for letter, target in zip(ascii_uppercase, targets, strict=False):
        panel.with_target(target.ref_id(letter))
    return panel


def _query(expr: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).expr(expr)


def _stat(title: str, description: str, expr: str, legend: str) -> stat_panel.Panel:
    # An instant query, because the last point of a range would show an old value as current.
    target = _query(expr).legend_format(legend).instant()
    return (
        _described(stat_panel.Panel(), title, description, [target])
        .height(STAT_HEIGHT)
        .thresholds(_thresholds("text"))
        .graph_mode(style.BigValueGraphMode.NONE)
        .reduce_options(_last_value())
    )


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _thresholds(base: str, red_from: float | None = None) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(None, base)]
    if red_from is not None:
        steps.append(model.Threshold(red_from, "red"))
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _mappings(words: Words) -> list[model.ValueMapping]:
    options = {str(value): model.ValueMappingResult(*look) for value, look in words.items()}
    return [model.ValueMap(options)]


def _coloured(panel: stat_panel.Panel, colours: Mapping[str, str]) -> stat_panel.Panel:
    for name, colour in colours.items():
        fixed = model.FieldColor(mode=model.FieldColorModeId.FIXED, fixed_color=colour)
        panel.override_by_name(name, [model.DynamicConfigValue("color", fixed)])
    return panel


def _heading(label: str) -> str:
    return _HEADINGS.get(label, label.replace("_", " ").capitalize())


def _named_columns(labels: Sequence[str], columns: Sequence[Column]) -> model.DataTransformerConfig:
    # Grafana adds the query's letter to the name of its values only when there are several.
    fields = ["Value"] if len(columns) == 1 else [f"Value #{letter}" for letter in ascii_uppercase]
    names = {label: _heading(label) for label in labels}
    names |= {field: column.title for field, column in zip(fields, columns, strict=False)}
    options = {
        "excludeByName": {"Time": True},
        "indexByName": {field: position for position, field in enumerate(names)},
        "renameByName": names,
    }
    return model.DataTransformerConfig(id_val="organize", options=options)


def _column_style(column: Column) -> list[model.DynamicConfigValue]:
    properties: dict[str, object] = {"unit": column.unit}
    if column.words:
        properties["mappings"] = _mappings(column.words)
        properties["custom.cellOptions"] = {"type": "color-text"}
    return [model.DynamicConfigValue(*setting) for setting in properties.items()]


def _drill_down(uid: str, variable: str) -> model.DynamicConfigValue:
    url = (
        f"/d/{uid}?var-{variable}=${{__value.raw:percentencode}}"
        "&${datasource:queryparam}&${cluster:queryparam}&${__url_time_range}"
    )
    return model.DynamicConfigValue("links", [{"title": "Open its dashboard", "url": url}])
