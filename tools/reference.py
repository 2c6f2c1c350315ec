"""Writes the reference pages and the JSON Schema from the code: python -m tools.reference"""

import json
from pathlib import Path

from gpuvitals.cli.flags import FLAGS, collector_flags
from gpuvitals.cli.main import COMMANDS, parser_for
from gpuvitals.collectors import collector_classes
from gpuvitals.collectors.scrape import ALWAYS_DECLARED
from gpuvitals.json_api.schema import SNAPSHOT_SCHEMA
from tools import series

DOCS = Path(__file__).resolve().parents[1] / "docs"
NOTICE = "<!-- Made by scripts/generate. Edit the code, not this page. -->"

METRICS_INTRODUCTION = """\
Units are base units. `gpu` is NVML's index, which can change; `uuid` is the identity. A value that
was not measured has no series, and an `_unavailable_info` series gives the reason. Each section is
one collector, which `--no-collector.NAME` switches off."""

FLAGS_INTRODUCTION = """\
`demo` takes the same flags. Each flag also reads a variable: `--web.listen-address` is
`GPUVITALS_WEB_LISTEN_ADDRESS`, and `--no-collector.process` is `GPUVITALS_COLLECTOR_PROCESS=false`.
The flag wins. Commas separate the values of a repeatable flag. Every switch has a `--no-` form.
Durations are spelled as in Prometheus: `500ms`, `1s`, `2m`. Bad usage exits 2 with one line that
names the cause."""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def page(title, *parts):
    return "\n\n".join([f"# {title}", NOTICE, *filter(None, parts)]) + "\n"


def families_table(families):
    rows = [
        (f"`{each.name}`", each.kind, ", ".join(f"`{label}`" for label in each.labels), each.help)
        for each in families
    ]
    return table(("Metric", "Type", "Labels", "Meaning"), rows) if rows else ""


def metrics_page():
    parts = [METRICS_INTRODUCTION, "## How many series", series.INTRODUCTION]
    parts += [table(("Series for", "`full`", "`lean`"), series.rows()), series.about_lean()]
    parts += ["## Always on", families_table(ALWAYS_DECLARED)]
    for flag, collector in zip(collector_flags(), collector_classes().values(), strict=True):
        about = f"{flag.help} Class `{collector.__name__}`, {flag.default} by default."
        parts += [f"## {collector.name}", about, families_table(collector.declared)]
    return page("Metrics", *parts)


def flags_table(flags):
    rows = [
        (
            f"`--{flag.name}{' ' * bool(flag.value)}{flag.value}`",
            flag.default,
            flag.help + " Repeatable." * flag.repeatable,
        )
        for flag in flags
    ]
    return table(("Flag", "Default", "Meaning"), rows)


def own_arguments(command):
    """The arguments that `serve` lacks, and the names of the flags shared with it."""
    of_serve = {f"--{flag.name}" for flag in (*FLAGS, *collector_flags())}
    own, shared = [], []
    for action in parser_for(command)._actions:
        if of_serve & set(action.option_strings):
            shared.append(f"`{action.option_strings[0]}`")
        elif "--help" not in action.option_strings:
            value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
            names = "`, `".join(action.option_strings)
            spelled = f"{names} {value}".strip() if action.nargs != 0 else names
            own.append((f"`{spelled}`", (action.help or "") % vars(action)))
    return own, shared


def commands_page():
    parts = ["## serve", COMMANDS["serve"], FLAGS_INTRODUCTION]
    parts += [flags_table(FLAGS), flags_table(collector_flags())]
    for command in list(COMMANDS)[1:]:
        own, shared = own_arguments(command)
        parts += [f"## {command}", COMMANDS[command]]
        parts.append(table(("Argument", "Meaning"), own) if own else "")
        if shared and command != "demo":
            parts.append(f"It also takes these flags of `serve`: {', '.join(shared)}.")
    return page("Commands and flags", *parts)


def generated():
    return {
        DOCS / "metrics.md": metrics_page(),
        DOCS / "commands.md": commands_page(),
        DOCS / "snapshot.schema.json": json.dumps(SNAPSHOT_SCHEMA, indent=2) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
