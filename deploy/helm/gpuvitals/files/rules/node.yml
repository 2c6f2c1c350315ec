# What fails or degrades a node beyond its GPUs' own health. The exporter holds the thresholds.
groups:
  - name: gpuvitals-node
    rules:
      - alert: GpuVitalsGpuMissing
        expr: |
          max by (instance, component) (gpuvitals_node_fault_info{reason="gpu_missing"})
          unless on (instance) gpuvitals_xid_stray_errors_total{xid="79"}
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A node lacks a GPU
          description: The driver on {{ $labels.instance }} does not list {{ with $labels.component }}the GPU at {{ . }}{{ else }}every expected GPU{{ end }}.
          runbook: docs/alerts.md#gpuvitalsgpumissing
          runbook_url: docs/alerts.md#gpuvitalsgpumissing

      - alert: GpuVitalsNvswitchFailed
        expr: max by (instance, component) (gpuvitals_node_fault_info{reason="nvswitch_fatal"})
        labels:
          severity: critical
        annotations:
          summary: An NVSwitch had a fatal error
          description: The NVSwitch at {{ $labels.component }} on {{ $labels.instance }} needs a reset.
          runbook: docs/alerts.md#gpuvitalsnvswitchfailed
          runbook_url: docs/alerts.md#gpuvitalsnvswitchfailed

      # A GPU's own narrow or slow link is GpuVitalsPcieLinkDegraded.
      - alert: GpuVitalsPcieFault
        expr: |
          max by (instance, component, reason) (
            gpuvitals_node_fault_info{reason="pcie_errors"}
            or gpuvitals_node_fault_info{reason=~"pcie_narrow|pcie_slow", component!~"GPU .*"}
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A PCIe link has errors, or runs below what it can do
          description: The PCIe link of {{ $labels.component }} on {{ $labels.instance }} reports {{ $labels.reason }}.
          runbook: docs/alerts.md#gpuvitalspciefault
          runbook_url: docs/alerts.md#gpuvitalspciefault

      - alert: GpuVitalsRdmaPortDown
        expr: max by (instance, component) (gpuvitals_node_fault_info{reason="rdma_port_down"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: An RDMA port is down
          description: "{{ $labels.component }} on {{ $labels.instance }} has had a cable, and is not active."
          runbook: docs/alerts.md#gpuvitalsrdmaportdown
          runbook_url: docs/alerts.md#gpuvitalsrdmaportdown

      - alert: GpuVitalsRdmaPortFlapping
        expr: max by (instance, component) (gpuvitals_node_fault_info{reason="rdma_port_flapping"})
        labels:
          severity: critical
        annotations:
          summary: An RDMA port keeps going down
          description: "{{ $labels.component }} on {{ $labels.instance }} went down three times or more in 15 minutes."
          runbook: docs/alerts.md#gpuvitalsrdmaportflapping
          runbook_url: docs/alerts.md#gpuvitalsrdmaportflapping

      - alert: GpuVitalsRdmaPortDegraded
        expr: |
          max by (instance, component, reason) (gpuvitals_node_fault_info{reason=~"rdma_errors|rdma_port_slow"})
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: An RDMA port counts errors, or runs below its rate
          description: "{{ $labels.component }} on {{ $labels.instance }} reports {{ $labels.reason }}."
          runbook: docs/alerts.md#gpuvitalsrdmaportdegraded
          runbook_url: docs/alerts.md#gpuvitalsrdmaportdegraded
