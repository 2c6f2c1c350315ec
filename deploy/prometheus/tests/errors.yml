rule_files: [../rules/errors.yml]
evaluation_interval: 1m
tests:
  - name: the first XID fires, clears, and a repeat of the same code fires again
    interval: 1m
    input_series:
      - series: gpuvitals_xid_info{instance="node-a", gpu="1", uuid="GPU-1", xid="79", severity="critical", meaning="The GPU fell off the bus.", action="Restart the node."}
        values: _x5 1x45
      - series: gpuvitals_xid_last_timestamp_seconds{instance="node-a", gpu="1", uuid="GPU-1", xid="79"}
        values: _x5 290x24 1790x20
    alert_rule_test:
      - {alertname: GpuVitalsCriticalXid, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsCriticalXid
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1, xid: "79", meaning: The GPU fell off the bus., action: Restart the node.}
            exp_annotations:
              summary: A GPU logged a critical XID error
              description: "GPU 1 on node-a logged XID 79: The GPU fell off the bus."
              runbook: docs/alerts.md#gpuvitalscriticalxid
              runbook_url: docs/alerts.md#gpuvitalscriticalxid
      - {alertname: GpuVitalsCriticalXid, eval_time: 21m, exp_alerts: []}
      - alertname: GpuVitalsCriticalXid
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1, xid: "79", meaning: The GPU fell off the bus., action: Restart the node.}
            exp_annotations:
              summary: A GPU logged a critical XID error
              description: "GPU 1 on node-a logged XID 79: The GPU fell off the bus."
              runbook: docs/alerts.md#gpuvitalscriticalxid
              runbook_url: docs/alerts.md#gpuvitalscriticalxid
      - {alertname: GpuVitalsCriticalXid, eval_time: 46m, exp_alerts: []}

  - name: an application's own fault is not a hardware alert
    interval: 1m
    input_series:
      - series: gpuvitals_xid_info{instance="node-a", gpu="1", uuid="GPU-1", xid="31", severity="application"}
        values: 1x5
      - series: gpuvitals_xid_last_timestamp_seconds{instance="node-a", gpu="1", uuid="GPU-1", xid="31"}
        values: 0x5
    alert_rule_test:
      - {alertname: GpuVitalsCriticalXid, eval_time: 2m, exp_alerts: []}

  - name: a GPU was lost before the exporter started, and the node is rebooted
    interval: 1m
    input_series:
      - series: gpuvitals_xid_stray_errors_total{instance="node-a", pci_bus_id="00000000:3C:00.0", xid="79"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsUnlistedGpuLost, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsUnlistedGpuLost
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, pci_bus_id: "00000000:3C:00.0"}
            exp_annotations:
              summary: A GPU that the driver no longer lists fell off the bus
              description: "The GPU at 00000000:3C:00.0 on node-a logged XID 79."
              runbook: docs/alerts.md#gpuvitalsunlistedgpulost
              runbook_url: docs/alerts.md#gpuvitalsunlistedgpulost
      - {alertname: GpuVitalsUnlistedGpuLost, eval_time: 16m, exp_alerts: []}

  - name: an uncorrected error stands until the GPU is reset
    interval: 1m
    input_series:
      - series: gpuvitals_ecc_errors_total{instance="node-a", gpu="1", uuid="GPU-1", kind="uncorrected"}
        values: 0x4 1x29 0x15
      - series: gpuvitals_ecc_errors_total{instance="node-a", gpu="1", uuid="GPU-1", kind="corrected"}
        values: 3x50
    alert_rule_test:
      - {alertname: GpuVitalsUncorrectedEccErrors, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsUncorrectedEccErrors
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU's memory has uncorrected errors
              description: Data in the memory of GPU 1 on node-a was corrupted.
              runbook: docs/alerts.md#gpuvitalsuncorrectedeccerrors
              runbook_url: docs/alerts.md#gpuvitalsuncorrectedeccerrors
      - {alertname: GpuVitalsUncorrectedEccErrors, eval_time: 36m, exp_alerts: []}

  - name: corrected errors surge, then stop
    interval: 1m
    input_series:
      - series: gpuvitals_ecc_errors_total{instance="node-a", gpu="1", uuid="GPU-1", kind="corrected"}
        values: 9000+1x9 9500+500x4 11500x70
    alert_rule_test:
      - {alertname: GpuVitalsManyCorrectedEccErrors, eval_time: 9m, exp_alerts: []}
      - alertname: GpuVitalsManyCorrectedEccErrors
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU's memory needs many corrections
              description: GPU 1 on node-a corrected over 1,000 errors in an hour.
              runbook: docs/alerts.md#gpuvitalsmanycorrectedeccerrors
              runbook_url: docs/alerts.md#gpuvitalsmanycorrectedeccerrors
      - {alertname: GpuVitalsManyCorrectedEccErrors, eval_time: 80m, exp_alerts: []}

  - name: a remap waits for a reset
    interval: 1m
    input_series:
      - series: gpuvitals_row_remap_pending{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x4 1x9 0x15
    alert_rule_test:
      - {alertname: GpuVitalsRowRemapPending, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsRowRemapPending
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU needs a reset to replace bad memory
              description: GPU 1 on node-a still uses memory that it has marked as bad.
              runbook: docs/alerts.md#gpuvitalsrowremappending
              runbook_url: docs/alerts.md#gpuvitalsrowremappending
      - {alertname: GpuVitalsRowRemapPending, eval_time: 16m, exp_alerts: []}

  - name: an older board's page waits to be retired
    interval: 1m
    input_series:
      - series: gpuvitals_retired_pages_pending{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x4 1x9 0x15
    alert_rule_test:
      - {alertname: GpuVitalsRowRemapPending, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsRowRemapPending
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU needs a reset to replace bad memory
              description: GPU 1 on node-a still uses memory that it has marked as bad.
              runbook: docs/alerts.md#gpuvitalsrowremappending
              runbook_url: docs/alerts.md#gpuvitalsrowremappending
      - {alertname: GpuVitalsRowRemapPending, eval_time: 16m, exp_alerts: []}

  - name: a critical XID is not followed by a reset for half an hour
    interval: 1m
    input_series:
      - series: gpuvitals_health_reason_info{instance="node-a", gpu="1", uuid="GPU-1", reason="critical_xid", state="failed"}
        values: 1x30 stale
      - series: gpuvitals_xid_info{instance="node-a", gpu="1", uuid="GPU-1", xid="95", severity="critical"}
        values: 1x40
      - series: gpuvitals_xid_last_timestamp_seconds{instance="node-a", gpu="1", uuid="GPU-1", xid="95"}
        values: 0x40
    alert_rule_test:
      - {alertname: GpuVitalsNotResetAfterXid, eval_time: 14m, exp_alerts: []}
      - alertname: GpuVitalsNotResetAfterXid
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU still waits for its reset
              description: "GPU 1 on node-a has not been reset since its critical XID."
              runbook: docs/alerts.md#gpuvitalsnotresetafterxid
              runbook_url: docs/alerts.md#gpuvitalsnotresetafterxid
      - {alertname: GpuVitalsNotResetAfterXid, eval_time: 32m, exp_alerts: []}

  - name: worn memory is tolerated, and memory beyond repair is not
    interval: 1m
    input_series:
      - series: gpuvitals_health_reason_info{instance="node-a", gpu="1", uuid="GPU-1", reason="memory_worn", state="degraded"}
        values: 1x20
      - series: gpuvitals_health_reason_info{instance="node-a", gpu="1", uuid="GPU-1", reason="sram_threshold_exceeded", state="failed"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsMemoryBeyondRepair, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsMemoryBeyondRepair
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1, reason: sram_threshold_exceeded}
            exp_annotations:
              summary: A GPU's memory is beyond repair
              description: "GPU 1 on node-a must be replaced: sram_threshold_exceeded."
              runbook: docs/alerts.md#gpuvitalsmemorybeyondrepair
              runbook_url: docs/alerts.md#gpuvitalsmemorybeyondrepair
      - {alertname: GpuVitalsMemoryBeyondRepair, eval_time: 16m, exp_alerts: []}

  - name: a repair waits for a reset
    interval: 1m
    input_series:
      - series: gpuvitals_health_reason_info{instance="node-a", gpu="1", uuid="GPU-1", reason="repair_pending", state="degraded"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsRepairPending, eval_time: 7m, exp_alerts: []}
      - alertname: GpuVitalsRepairPending
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU needs a reset to replace a bad part
              description: "GPU 1 on node-a still uses a bad memory channel or compute unit."
              runbook: docs/alerts.md#gpuvitalsrepairpending
              runbook_url: docs/alerts.md#gpuvitalsrepairpending
      - {alertname: GpuVitalsRepairPending, eval_time: 16m, exp_alerts: []}

  - name: a remap fails
    interval: 1m
    input_series:
      - series: gpuvitals_row_remap_failed{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x4 1x9 0x15
    alert_rule_test:
      - {alertname: GpuVitalsRowRemapFailed, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsRowRemapFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU cannot replace bad memory
              description: GPU 1 on node-a failed to remap a row.
              runbook: docs/alerts.md#gpuvitalsrowremapfailed
              runbook_url: docs/alerts.md#gpuvitalsrowremapfailed
      - {alertname: GpuVitalsRowRemapFailed, eval_time: 16m, exp_alerts: []}

  - name: the driver asks for a reset, and gets it
    interval: 1m
    input_series:
      - series: gpuvitals_health_reason_info{instance="node-a", gpu="1", uuid="GPU-1", reason="reset_required"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsResetRequired, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsResetRequired
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: The driver asks for a GPU reset
              description: GPU 1 on node-a needs a reset, or its node a reboot.
              runbook: docs/alerts.md#gpuvitalsresetrequired
              runbook_url: docs/alerts.md#gpuvitalsresetrequired
      - {alertname: GpuVitalsResetRequired, eval_time: 16m, exp_alerts: []}

  - name: a link narrows, then widens
    interval: 1m
    input_series:
      - series: gpuvitals_health_reason_info{instance="node-a", gpu="1", uuid="GPU-1", reason="pcie_narrow"}
        values: _x5 1x14 stale
    alert_rule_test:
      - {alertname: GpuVitalsPcieLinkDegraded, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsPcieLinkDegraded, eval_time: 10m, exp_alerts: []}
      - alertname: GpuVitalsPcieLinkDegraded
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU's PCIe link runs below what it can do
              description: GPU 1 on node-a uses fewer lanes or a lower speed than it could.
              runbook: docs/alerts.md#gpuvitalspcielinkdegraded
              runbook_url: docs/alerts.md#gpuvitalspcielinkdegraded
      - {alertname: GpuVitalsPcieLinkDegraded, eval_time: 21m, exp_alerts: []}

  - name: replays go on for a while
    interval: 1m
    input_series:
      - series: gpuvitals_pcie_replays_total{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0+1x14 100+100x14 1500x15
    alert_rule_test:
      - {alertname: GpuVitalsPcieReplays, eval_time: 14m, exp_alerts: []}
      - alertname: GpuVitalsPcieReplays
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU's PCIe link keeps resending
              description: GPU 1 on node-a replays more than 10 packets a minute.
              runbook: docs/alerts.md#gpuvitalspciereplays
              runbook_url: docs/alerts.md#gpuvitalspciereplays
      - {alertname: GpuVitalsPcieReplays, eval_time: 37m, exp_alerts: []}

  - name: a link goes down and comes back
    interval: 1m
    input_series:
      - series: gpuvitals_health_reason_info{instance="node-a", gpu="1", uuid="GPU-1", reason="nvlink_down"}
        values: _x5 1x9 stale
      - series: gpuvitals_nvlink_link_up{instance="node-a", gpu="1", uuid="GPU-1", link="8"}
        values: 1x20
      - series: gpuvitals_nvlink_link_up{instance="node-a", gpu="1", uuid="GPU-1", link="9"}
        values: 1x4 0x9 1x5
    alert_rule_test:
      - {alertname: GpuVitalsNvlinkDown, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsNvlinkDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU has lost an NVLink
              description: GPU 1 on node-a has fewer links up than it had. Link 9 is down.
              runbook: docs/alerts.md#gpuvitalsnvlinkdown
              runbook_url: docs/alerts.md#gpuvitalsnvlinkdown
      - {alertname: GpuVitalsNvlinkDown, eval_time: 16m, exp_alerts: []}

  - name: the fabric fails, then recovers
    interval: 1m
    input_series:
      - series: gpuvitals_fabric_healthy{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 1x4 0x14 1x15
    alert_rule_test:
      - {alertname: GpuVitalsFabricUnhealthy, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsFabricUnhealthy, eval_time: 10m, exp_alerts: []}
      - alertname: GpuVitalsFabricUnhealthy
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU is not healthy on its NVLink fabric
              description: GPU 1 on node-a has not joined the fabric, or is degraded on it.
              runbook: docs/alerts.md#gpuvitalsfabricunhealthy
              runbook_url: docs/alerts.md#gpuvitalsfabricunhealthy
      - {alertname: GpuVitalsFabricUnhealthy, eval_time: 21m, exp_alerts: []}

  - name: one error is tolerated, and a stream of them is not
    interval: 1m
    input_series:
      - series: gpuvitals_nvlink_errors_total{instance="node-a", gpu="1", uuid="GPU-1", kind="replay"}
        values: 0 1x13 5+5x14 75x15
      - series: gpuvitals_nvlink_link_errors_total{instance="node-a", gpu="1", uuid="GPU-1", link="2", kind="replay"}
        values: _ 1x45
      - series: gpuvitals_nvlink_link_errors_total{instance="node-a", gpu="1", uuid="GPU-1", link="7", kind="replay"}
        values: _x15 4+5x14 74x15
    alert_rule_test:
      - {alertname: GpuVitalsNvlinkErrors, eval_time: 12m, exp_alerts: []}
      - alertname: GpuVitalsNvlinkErrors
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU's NVLinks keep reporting errors
              description: GPU 1 on node-a has had link errors for ten minutes. They rise on link 7.
              runbook: docs/alerts.md#gpuvitalsnvlinkerrors
              runbook_url: docs/alerts.md#gpuvitalsnvlinkerrors
      - {alertname: GpuVitalsNvlinkErrors, eval_time: 37m, exp_alerts: []}
