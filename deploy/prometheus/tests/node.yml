rule_files: [../rules/node.yml, ../rules/errors.yml]
evaluation_interval: 1m
tests:
  - name: a GPU is dead at boot
    interval: 1m
    input_series:
      - series: gpuvitals_node_fault_info{instance="node-a", component="00000000:3C:00.0", reason="gpu_missing"}
        values: _x5 1x9 stale
      # On node-b, GpuVitalsUnlistedGpuLost tells of it.
      - series: gpuvitals_node_fault_info{instance="node-b", component="00000000:3C:00.0", reason="gpu_missing"}
        values: 1x20
      - series: gpuvitals_xid_stray_errors_total{instance="node-b", pci_bus_id="00000000:3C:00.0", xid="79"}
        values: 1x20
    alert_rule_test:
      - {alertname: GpuVitalsGpuMissing, eval_time: 6m, exp_alerts: []}
      - alertname: GpuVitalsGpuMissing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, component: "00000000:3C:00.0"}
            exp_annotations:
              summary: A node lacks a GPU
              description: The driver on node-a does not list the GPU at 00000000:3C:00.0.
              runbook: docs/alerts.md#gpuvitalsgpumissing
              runbook_url: docs/alerts.md#gpuvitalsgpumissing
      - {alertname: GpuVitalsGpuMissing, eval_time: 16m, exp_alerts: []}

  - name: an NVSwitch has a fatal error
    interval: 1m
    input_series:
      - series: gpuvitals_node_fault_info{instance="node-a", component="00000000:C3:00.0", reason="nvswitch_fatal"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsNvswitchFailed, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsNvswitchFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, component: "00000000:C3:00.0"}
            exp_annotations:
              summary: An NVSwitch had a fatal error
              description: The NVSwitch at 00000000:C3:00.0 on node-a needs a reset.
              runbook: docs/alerts.md#gpuvitalsnvswitchfailed
              runbook_url: docs/alerts.md#gpuvitalsnvswitchfailed
      - {alertname: GpuVitalsNvswitchFailed, eval_time: 16m, exp_alerts: []}

  - name: an adapter's link is narrow
    interval: 1m
    input_series:
      - series: gpuvitals_node_fault_info{instance="node-a", component="mlx5_0", reason="pcie_narrow"}
        values: _x5 1x9 stale
      - series: gpuvitals_node_fault_info{instance="node-a", component="GPU 1", reason="pcie_narrow"}
        values: 1x20
    alert_rule_test:
      - {alertname: GpuVitalsPcieFault, eval_time: 6m, exp_alerts: []}
      - alertname: GpuVitalsPcieFault
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, component: "mlx5_0", reason: pcie_narrow}
            exp_annotations:
              summary: A PCIe link has errors, or runs below what it can do
              description: The PCIe link of mlx5_0 on node-a reports pcie_narrow.
              runbook: docs/alerts.md#gpuvitalspciefault
              runbook_url: docs/alerts.md#gpuvitalspciefault
      - {alertname: GpuVitalsPcieFault, eval_time: 16m, exp_alerts: []}

  - name: a port goes down
    interval: 1m
    input_series:
      - series: gpuvitals_node_fault_info{instance="node-a", component="mlx5_0 port 1", reason="rdma_port_down"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsRdmaPortDown, eval_time: 6m, exp_alerts: []}
      - alertname: GpuVitalsRdmaPortDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, component: "mlx5_0 port 1"}
            exp_annotations:
              summary: An RDMA port is down
              description: mlx5_0 port 1 on node-a has had a cable, and is not active.
              runbook: docs/alerts.md#gpuvitalsrdmaportdown
              runbook_url: docs/alerts.md#gpuvitalsrdmaportdown
      - {alertname: GpuVitalsRdmaPortDown, eval_time: 16m, exp_alerts: []}

  - name: a port flaps
    interval: 1m
    input_series:
      - series: gpuvitals_node_fault_info{instance="node-a", component="mlx5_0 port 1", reason="rdma_port_flapping"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsRdmaPortFlapping, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsRdmaPortFlapping
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, component: "mlx5_0 port 1"}
            exp_annotations:
              summary: An RDMA port keeps going down
              description: mlx5_0 port 1 on node-a went down three times or more in 15 minutes.
              runbook: docs/alerts.md#gpuvitalsrdmaportflapping
              runbook_url: docs/alerts.md#gpuvitalsrdmaportflapping
      - {alertname: GpuVitalsRdmaPortFlapping, eval_time: 16m, exp_alerts: []}

  - name: a port counts errors
    interval: 1m
    input_series:
      - series: gpuvitals_node_fault_info{instance="node-a", component="mlx5_0 port 1", reason="rdma_errors"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsRdmaPortDegraded, eval_time: 6m, exp_alerts: []}
      - alertname: GpuVitalsRdmaPortDegraded
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, component: "mlx5_0 port 1", reason: rdma_errors}
            exp_annotations:
              summary: An RDMA port counts errors, or runs below its rate
              description: mlx5_0 port 1 on node-a reports rdma_errors.
              runbook: docs/alerts.md#gpuvitalsrdmaportdegraded
              runbook_url: docs/alerts.md#gpuvitalsrdmaportdegraded
      - {alertname: GpuVitalsRdmaPortDegraded, eval_time: 16m, exp_alerts: []}

  - name: a GPU's alert names the job that its fault has just ended, and no other
    interval: 1m
    input_series:
      - series: gpuvitals_row_remap_failed{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x4 1x9
      - series: gpuvitals_gpu_job_info{instance="node-a", gpu="1", uuid="GPU-1", workload="job run-7"}
        values: 1x4 stale
      - series: gpuvitals_gpu_job_info{instance="node-a", gpu="2", uuid="GPU-2", workload="job run-8"}
        values: 1x14
    alert_rule_test:
      - alertname: GpuVitalsRowRemapFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU cannot replace bad memory
              description: GPU 1 on node-a failed to remap a row. In use by job run-7.
              runbook: docs/alerts.md#gpuvitalsrowremapfailed
              runbook_url: docs/alerts.md#gpuvitalsrowremapfailed
