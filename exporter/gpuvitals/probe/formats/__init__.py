"""The formats that the probe writes and the exporter reads."""
