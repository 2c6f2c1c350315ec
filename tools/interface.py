"""Adds new public names to the committed list, and removes none: python -m tools.interface"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import gpuvitals
from gpuvitals.cli.flags import FLAGS, collector_flags
from gpuvitals.cli.main import COMMANDS, parser_for
from gpuvitals.collectors import collector_classes
from gpuvitals.collectors.dcgm.fields import FIELDS
from gpuvitals.collectors.scrape import ALWAYS_DECLARED
from gpuvitals.json_api.schema import SNAPSHOT_SCHEMA

ROOT = Path(__file__).resolve().parents[1]
LIST = ROOT / "tests/integration/interface/promised.txt"
_VARIABLE = re.compile(r'"((?:GPUVITALS|DCGM|KUBERNETES)_[A-Z_]+)"')
_INTERNAL_VARIABLES = {"GPUVITALS_RUN_ID"}


def commands():
    for command in COMMANDS:
        yield f"command {command}"
        for action in parser_for(command)._actions:
            yield from (f"flag {command} {option}" for option in action.option_strings)


def variables():
    """Those of the flags, and those that the probe and the dcgm-exporter mode read themselves."""
    package = Path(gpuvitals.__file__).parent
    sources = [*package.glob("probe/**/*.py"), package / "collectors/dcgm/environment.py"]
    names = {name for source in sources for name in _VARIABLE.findall(source.read_text())}
    names |= {flag.variable for flag in (*FLAGS, *collector_flags())}
    return (f"variable {name}" for name in names - _INTERNAL_VARIABLES)


def routes():
    """As documented. A test asks each of them."""
    table = (ROOT / "docs/http.md").read_text().partition("## The snapshot")[0]
    for cell in re.findall(r"^\| (`/.*?) \|", table, re.MULTILINE):
        for path in re.findall("`(.*?)`", cell):
            yield f"route {path.replace('<job_id>', 'JOB')}"


def metrics():
    declared = [family for each in collector_classes().values() for family in each.declared]
    for family in (*ALWAYS_DECLARED, *declared):
        yield f"metric {family.name} {family.kind}"
        yield from (f"label {family.name} {label}" for label in family.labels)
    yield from (f"dcgm {name}" for name in FIELDS)


def json_keys(schema=SNAPSHOT_SCHEMA, path=""):
    for key, inner in schema.get("properties", {}).items():
        yield f"json {path}.{key}"
        yield from json_keys(inner, f"{path}.{key}")
    if "items" in schema:
        yield from json_keys(schema["items"], f"{path}[]")
    for alternative in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from json_keys(alternative, path)
    yield from (f"json {path} = {word}" for word in schema.get("enum", ()) if word)


def python():
    for name in gpuvitals.__all__:
        member = getattr(gpuvitals, name)
        yield f"python gpuvitals.{name}"
        if dataclasses.is_dataclass(member):
            yield from (f"python gpuvitals.{name}.{f.name}" for f in dataclasses.fields(member))
        elif isinstance(member, enum.EnumMeta):
            yield from (f"python gpuvitals.{name}.{each.name} = {each.value}" for each in member)
        elif inspect.isfunction(member):
            for position, argument in enumerate(inspect.signature(member).parameters.values()):
                place = "keyword" if argument.kind is argument.KEYWORD_ONLY else position
                yield f"python gpuvitals.{name}({argument.name}) {place}"
    for collector in collector_classes().values():
        yield f"python gpuvitals.collectors.{collector.__name__}"


def current():
    return {*commands(), *variables(), *routes(), *metrics(), *json_keys(), *python()}


def promised():
    return set(LIST.read_text().splitlines())


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(promised() | current())))
