groups:
  - name: gpuvitals-errors
    rules:
      # Uses the time of the last event, since increase() misses a counter's first one.
      - alert: GpuVitalsCriticalXid
        expr: |
          max by (instance, gpu, uuid, xid, meaning, action) (gpuvitals_xid_info{severity="critical"})
          and on (instance, gpu, uuid, xid) time() - gpuvitals_xid_last_timestamp_seconds < 900
        labels:
          severity: critical
        annotations:
          summary: A GPU logged a critical XID error
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} logged XID {{ $labels.xid }}: {{ $labels.meaning }}
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalscriticalxid
          runbook_url: docs/alerts.md#gpuvitalscriticalxid

      # This takes over when GpuVitalsCriticalXid ends.
      - alert: GpuVitalsNotResetAfterXid
        expr: |
          max by (instance, gpu, uuid) (gpuvitals_health_reason_info{reason="critical_xid"})
          unless on (instance, gpu, uuid) (
            gpuvitals_xid_info{severity="critical"}
            and on (instance, gpu, uuid, xid) time() - gpuvitals_xid_last_timestamp_seconds < 900
          )
        labels:
          severity: critical
        annotations:
          summary: A GPU still waits for its reset
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} has not been reset since its critical XID.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsnotresetafterxid
          runbook_url: docs/alerts.md#gpuvitalsnotresetafterxid

      # A GPU that went before the exporter started is known only from the kernel log.
      - alert: GpuVitalsUnlistedGpuLost
        expr: max by (instance, pci_bus_id) (gpuvitals_xid_stray_errors_total{xid="79"}) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A GPU that the driver no longer lists fell off the bus
          description: The GPU at {{ $labels.pci_bus_id }} on {{ $labels.instance }} logged XID 79.
          runbook: docs/alerts.md#gpuvitalsunlistedgpulost
          runbook_url: docs/alerts.md#gpuvitalsunlistedgpulost

      # The count restarts at a GPU reset, which is also the remedy.
      - alert: GpuVitalsUncorrectedEccErrors
        expr: max by (instance, gpu, uuid) (gpuvitals_ecc_errors_total{kind="uncorrected"}) > 0
        labels:
          severity: critical
        annotations:
          summary: A GPU's memory has uncorrected errors
          description: >-
            Data in the memory of GPU {{ $labels.gpu }} on {{ $labels.instance }} was corrupted.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsuncorrectedeccerrors
          runbook_url: docs/alerts.md#gpuvitalsuncorrectedeccerrors

      - alert: GpuVitalsManyCorrectedEccErrors
        expr: |
          sum by (instance, gpu, uuid) (increase(gpuvitals_ecc_errors_total{kind="corrected"}[1h])) > 1000
        labels:
          severity: warning
        annotations:
          summary: A GPU's memory needs many corrections
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} corrected over 1,000 errors in an hour.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsmanycorrectedeccerrors
          runbook_url: docs/alerts.md#gpuvitalsmanycorrectedeccerrors

      - alert: GpuVitalsRowRemapPending
        expr: |
          max by (instance, gpu, uuid) (gpuvitals_row_remap_pending or gpuvitals_retired_pages_pending) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A GPU needs a reset to replace bad memory
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} still uses memory that it has marked as bad.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsrowremappending
          runbook_url: docs/alerts.md#gpuvitalsrowremappending

      - alert: GpuVitalsRowRemapFailed
        expr: max by (instance, gpu, uuid) (gpuvitals_row_remap_failed) == 1
        labels:
          severity: critical
        annotations:
          summary: A GPU cannot replace bad memory
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} failed to remap a row.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsrowremapfailed
          runbook_url: docs/alerts.md#gpuvitalsrowremapfailed

      - alert: GpuVitalsMemoryBeyondRepair
        expr: |
          max by (instance, gpu, uuid, reason) (
            gpuvitals_health_reason_info{reason=~"memory_unrepairable|sram_threshold_exceeded|memory_worn", state="failed"}
          )
        labels:
          severity: critical
        annotations:
          summary: A GPU's memory is beyond repair
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} must be replaced: {{ $labels.reason }}.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsmemorybeyondrepair
          runbook_url: docs/alerts.md#gpuvitalsmemorybeyondrepair

      - alert: GpuVitalsRepairPending
        expr: max by (instance, gpu, uuid) (gpuvitals_health_reason_info{reason="repair_pending"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A GPU needs a reset to replace a bad part
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} still uses a bad memory channel or compute unit.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsrepairpending
          runbook_url: docs/alerts.md#gpuvitalsrepairpending

      - alert: GpuVitalsResetRequired
        expr: max by (instance, gpu, uuid) (gpuvitals_health_reason_info{reason="reset_required"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The driver asks for a GPU reset
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} needs a reset, or its node a reboot.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsresetrequired
          runbook_url: docs/alerts.md#gpuvitalsresetrequired

      # Not width against the maximum: some healthy boards sit in narrower slots.
      - alert: GpuVitalsPcieLinkDegraded
        expr: max by (instance, gpu, uuid) (gpuvitals_health_reason_info{reason=~"pcie_narrow|pcie_slow"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A GPU's PCIe link runs below what it can do
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} uses fewer lanes or a lower speed than it could.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalspcielinkdegraded
          runbook_url: docs/alerts.md#gpuvitalspcielinkdegraded

      - alert: GpuVitalsPcieReplays
        expr: sum by (instance, gpu, uuid) (increase(gpuvitals_pcie_replays_total[5m])) > 50
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A GPU's PCIe link keeps resending
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} replays more than 10 packets a minute.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalspciereplays
          runbook_url: docs/alerts.md#gpuvitalspciereplays

      # Not the number of links down: many boards have links that are never connected.
      - alert: GpuVitalsNvlinkDown
        expr: max by (instance, gpu, uuid) (gpuvitals_health_reason_info{reason="nvlink_down"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A GPU has lost an NVLink
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} has fewer links up than it had.
            {{- range printf "min by (link) (gpuvitals_nvlink_link_up{instance=%q,uuid=%q}) == 0" $labels.instance $labels.uuid | query | sortByLabel "link" }} Link {{ .Labels.link }} is down.{{ end }}
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsnvlinkdown
          runbook_url: docs/alerts.md#gpuvitalsnvlinkdown

      - alert: GpuVitalsFabricUnhealthy
        expr: max by (instance, gpu, uuid) (gpuvitals_fabric_healthy) == 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: A GPU is not healthy on its NVLink fabric
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} has not joined the fabric, or is degraded on it.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsfabricunhealthy
          runbook_url: docs/alerts.md#gpuvitalsfabricunhealthy

      - alert: GpuVitalsNvlinkErrors
        expr: sum by (instance, gpu, uuid) (increase(gpuvitals_nvlink_errors_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A GPU's NVLinks keep reporting errors
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} has had link errors for ten minutes.
            {{- range printf "sum by (link) (increase(gpuvitals_nvlink_link_errors_total{instance=%q,uuid=%q}[5m])) > 0" $labels.instance $labels.uuid | query | sortByLabel "link" }} They rise on link {{ .Labels.link }}.{{ end }}
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsnvlinkerrors
          runbook_url: docs/alerts.md#gpuvitalsnvlinkerrors
