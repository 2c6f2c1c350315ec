"""dcgm-exporter's metric names, labels, counters file and variables. Loaded only on request."""
