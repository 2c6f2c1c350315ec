"""The JSON Schema of the records, with each object written out where it is used."""

import msgspec

from gpuvitals.json_api.records import Json
from gpuvitals.json_api.snapshot import SnapshotJson


def schema_of(record: type[msgspec.Struct]) -> Json:
    (root,), definitions = msgspec.json.schema_components([record], ref_template="{name}")

    def inlined(schema: Json) -> Json:
        schema = {key: value for key, value in schema.items() if key not in ("title", "default")}
        if "$ref" in schema:
            return inlined(definitions[schema.pop("$ref")] | schema)
        if "anyOf" in schema:  # The union of one type with null becomes a list of the two types.
            choices = [inlined(choice) for choice in schema.pop("anyOf")]
            main = next(choice for choice in reversed(choices) if choice["type"] != "null")
            return main | {"type": [main["type"], "null"]} | schema
        if "items" in schema:
            schema["items"] = inlined(schema["items"])
        if "properties" in schema:
            schema["properties"] = {k: inlined(v) for k, v in schema["properties"].items()}
        return schema

    return inlined(root)


SNAPSHOT_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "gpuvitals snapshot",
    **schema_of(SnapshotJson),
}
