# Joins include `uuid`: when a GPU leaves the driver's list, the next one takes its index.
groups:
  - name: gpuvitals-gpu
    rules:
      - alert: GpuVitalsGpuLost
        expr: |
          max by (instance, gpu, uuid) (gpuvitals_source_up{source="nvml"}) == 0
          unless on (instance, gpu, uuid) gpuvitals_source_unavailable_info{source="nvml", reason=~"paused|hung|reset_required"}
          unless on (instance) gpuvitals_driver_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A GPU is lost
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} has fallen off the bus or returns only errors.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsgpulost
          runbook_url: docs/alerts.md#gpuvitalsgpulost

      # A new exporter does not know a GPU that went before it started, so GpuLost ends then.
      # Counts are compared, not UUIDs, so that a replaced board raises nothing.
      - alert: GpuVitalsFewerGpus
        expr: |
          max_over_time((count by (instance) (max by (instance, gpu) (gpuvitals_gpu_info)))[6h:10m])
          - (
            count by (instance) (max by (instance, gpu, uuid) (gpuvitals_gpu_info))
            or 0 * max by (instance) (gpuvitals_driver_up)
          ) > 0
          and on (instance) gpuvitals_driver_up == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A node has fewer GPUs than it had
          description: The driver on {{ $labels.instance }} lists {{ $value }} fewer than in the last 6 hours.
          runbook: docs/alerts.md#gpuvitalsfewergpus
          runbook_url: docs/alerts.md#gpuvitalsfewergpus

      - alert: GpuVitalsGpuHung
        expr: |
          max by (instance, gpu, uuid) (gpuvitals_source_unavailable_info{source="nvml", reason="hung"})
          unless on (instance) gpuvitals_driver_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A GPU does not answer
          description: >-
            Driver calls for GPU {{ $labels.gpu }} on {{ $labels.instance }} do not return.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsgpuhung
          runbook_url: docs/alerts.md#gpuvitalsgpuhung

      - alert: GpuVitalsCudaFailing
        expr: |
          max by (instance, gpu, uuid) (gpuvitals_source_up{source="cuda"}) == 0
          and on (instance, gpu, uuid) gpuvitals_source_up{source="nvml"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: CUDA fails on a GPU that NVML sees
          description: >-
            CUDA cannot use GPU {{ $labels.gpu }} on {{ $labels.instance }}, so jobs may fail to start there.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalscudafailing
          runbook_url: docs/alerts.md#gpuvitalscudafailing

      # Within 3 °C of slowing down. A board reports its margin, its threshold or neither (88 °C).
      - alert: GpuVitalsGpuTooHot
        expr: |
          max by (instance, gpu, uuid) (gpuvitals_temperature_celsius)
          and on (instance, gpu, uuid) (
            min by (instance, gpu, uuid) (gpuvitals_temperature_margin_celsius)
            or min by (instance, gpu, uuid) (gpuvitals_slowdown_temperature_celsius - gpuvitals_temperature_celsius)
            or min by (instance, gpu, uuid) (88 - gpuvitals_temperature_celsius)
          ) <= 3
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A GPU is too hot
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} is at {{ $value }} °C.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsgputoohot
          runbook_url: docs/alerts.md#gpuvitalsgputoohot

      - alert: GpuVitalsMemoryNearlyFull
        expr: |
          max by (instance, gpu, uuid) (
            gpuvitals_memory_used_bytes / (gpuvitals_memory_used_bytes + gpuvitals_memory_free_bytes)
          ) > 0.97
        for: 15m
        labels:
          severity: info
        annotations:
          summary: A GPU's memory is nearly full
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsmemorynearlyfull
          runbook_url: docs/alerts.md#gpuvitalsmemorynearlyfull

      - alert: GpuVitalsThermalThrottling
        expr: |
          max by (instance, gpu, uuid) (avg_over_time(gpuvitals_throttle_active{reason=~"sw_thermal|hw_thermal"}[5m])) > 0.2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Heat slows a GPU down
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} lowers its clocks to stay cool.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalsthermalthrottling
          runbook_url: docs/alerts.md#gpuvitalsthermalthrottling

      - alert: GpuVitalsPowerBrake
        expr: |
          max by (instance, gpu, uuid) (avg_over_time(gpuvitals_throttle_active{reason="hw_power_brake"}[5m])) > 0.2
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The power supply brakes a GPU
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} runs at half its clocks or less.
            {{- range printf "group by (workload) (last_over_time(gpuvitals_gpu_job_info{instance=%q,uuid=%q}[5m]))" $labels.instance $labels.uuid | query }} In use by {{ .Labels.workload }}.{{ end }}
          runbook: docs/alerts.md#gpuvitalspowerbrake
          runbook_url: docs/alerts.md#gpuvitalspowerbrake

      # A plain user's process, such as a display server, is not an allocation.
      - alert: GpuVitalsAllocatedButIdle
        expr: |
          max by (instance, gpu, uuid, workload_namespace, workload_pod, slurm_job_id) (
            gpuvitals_workload_info{workload_pod!=""} or gpuvitals_workload_info{slurm_job_id!=""}
          )
          and on (instance, gpu, uuid)
          max by (instance, gpu, uuid) (max_over_time(gpuvitals_utilization_max_ratio[5m])) < 0.05
        for: 1h
        labels:
          severity: info
        annotations:
          summary: A GPU is allocated but idle
          description: >-
            {{ if $labels.workload_pod }}Pod {{ $labels.workload_namespace }}/{{ $labels.workload_pod }}
            {{- else }}Slurm job {{ $labels.slurm_job_id }}{{ end }}
            has not used GPU {{ $labels.gpu }} on {{ $labels.instance }} for an hour.
          runbook: docs/alerts.md#gpuvitalsallocatedbutidle
          runbook_url: docs/alerts.md#gpuvitalsallocatedbutidle
