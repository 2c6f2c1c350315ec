"""Which dashboards there are, and their JSON."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator import fleet, job, node, waste

FOLDER = Path(__file__).parent.parent / "dashboards"


def rendered() -> dict[str, str]:
    """The text of each dashboard, by file name."""
    boards = {"fleet": fleet, "node": node, "job": job, "waste": waste}
    return {f"{name}.json": _text(module.build()) for name, module in boards.items()}


def _text(board: Dashboard) -> str:
    document = json.loads(JSONEncoder().encode(board))
    for link in document["links"]:
        # The SDK always sets this, and Grafana 12 then hides the link in a menu, or altogether.
        del link["placement"]
    return json.dumps(document, sort_keys=True, indent=2) + "\n"
