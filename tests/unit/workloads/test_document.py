import jsonschema

from gpuvitals.json_api.owners import AttributionJson, attribution_record
from gpuvitals.json_api.records import as_dict
from gpuvitals.json_api.schema import schema_of
from gpuvitals.workloads.model import UP, Ownership, SourceState


def test_json_tells_a_gpu_without_an_owner_from_a_source_that_fails():
    sources = {"kubelet": SourceState(up=False, reason="permission_denied"), "processes": UP}
    found = as_dict(attribution_record(Ownership(sources=sources, unresolved={"dra_claim": 2})))
    jsonschema.validate(found, schema_of(AttributionJson))
    kubelet, processes = found["sources"]
    assert (kubelet["up"], kubelet["reason_code"]) == (False, "permission_denied")
    assert "uid 0" in kubelet["reason"]
    assert processes == {"name": "processes", "up": True, "reason_code": None, "reason": None}
    assert found["unresolved"] == {"dra_claim": 2}
