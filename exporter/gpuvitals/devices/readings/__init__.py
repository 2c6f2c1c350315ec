"""Every scalar reading of a GPU, declared once.

The worker, the collectors, the JSON, its schema and the reference page all follow from this table.
"""

from gpuvitals.devices.readings import activity, device, health, links
from gpuvitals.devices.readings.declaration import Reading

READINGS = (*device.READINGS, *health.READINGS, *links.READINGS, *activity.READINGS)
# A MIG instance has these readings too.
MIG_READINGS = (*device.MEMORY_READINGS, *activity.GPM_READINGS)

__all__ = ["MIG_READINGS", "READINGS", "Reading"]
