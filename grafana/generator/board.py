"""What every dashboard has: data source and cluster variables, links and a grid of panels."""

from collections.abc import Mapping, Sequence
from itertools import count

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model

from grafana.generator.panels import DATASOURCE, Panel

TAG = "gpuvitals"
GRID_WIDTH = 24

Line = Sequence[Panel]


def board(
    uid: str,
    title: str,
    description: str,
    variables: Sequence[dashboard.QueryVariable | dashboard.CustomVariable],
    sections: Mapping[str, Sequence[Line]],
) -> model.Dashboard:
    """Builds a dashboard from titled sections. The panels of a line share its width equally."""
    builder = (
        dashboard.Dashboard(f"gpuvitals / {title}")
        .uid(uid)
        .description(description)
        .tags([TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(_links_to_the_others())
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
    )
    clusters = label_variable("cluster", "Cluster", "gpuvitals_build_info", "cluster", multi=True)
    for variable in (clusters, *variables):
        builder.with_variable(variable)
    ids = count(1)
    for heading, lines in sections.items():
        builder.with_row(dashboard.Row(heading).id(next(ids)))
        for line in lines:
            width, spare = divmod(GRID_WIDTH, len(line))
            for position, panel in enumerate(line):
                builder.with_panel(panel.id(next(ids)).span(width + (position < spare)))
    return builder.build()


def label_variable(
    name: str, title: str, series: str, label: str, *, multi: bool = False
) -> dashboard.QueryVariable:
    """A drop-down of the values that `label` has in `series`."""
    query = f"label_values({series}, {label})"
    variable = (
        dashboard.QueryVariable(name)
        .label(title)
        .datasource(DATASOURCE)
        .query(query)
        .definition(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )
    if multi:
        # Without its own value, "All" expands to a regular expression that lists every option.
        everything = model.VariableOption(text="All", value="$__all")
        variable.multi(True).include_all(True).all_value(".*").current(everything)
    return variable


def choice_variable(name: str, title: str, choices: Sequence[str]) -> dashboard.CustomVariable:
    """A drop-down of fixed values, of which the first is the default."""
    options = [model.VariableOption(value == choices[0], value, value) for value in choices]
    return (
        dashboard.CustomVariable(name)
        .label(title)
        .values(",".join(choices))
        .options(options)
        .current(options[0])
    )


def _links_to_the_others() -> dashboard.DashboardLink:
    return (
        dashboard.DashboardLink("gpuvitals dashboards")
        .type(model.DashboardLinkType.DASHBOARDS)
        .tags([TAG])
        .keep_time(True)
        .include_vars(True)  # The data source and the cluster are among them.
    )
