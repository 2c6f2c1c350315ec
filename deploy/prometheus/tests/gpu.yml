rule_files: [../rules/gpu.yml]
evaluation_interval: 1m
tests:
  - name: one GPU is lost, and returns
    interval: 1m
    input_series:
      - series: gpuvitals_driver_up{instance="node-a"}
        values: 1x30
      - series: gpuvitals_source_up{instance="node-a", gpu="1", uuid="GPU-1", source="nvml"}
        values: 1x4 0x9 1x15
      - series: gpuvitals_source_up{instance="node-a", gpu="0", uuid="GPU-0", source="nvml"}
        values: 1x30
      - series: gpuvitals_source_unavailable_info{instance="node-a", gpu="1", uuid="GPU-1", source="nvml", reason="lost"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsGpuLost, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsGpuLost
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU is lost
              description: GPU 1 on node-a has fallen off the bus or returns only errors.
              runbook: docs/alerts.md#gpuvitalsgpulost
              runbook_url: docs/alerts.md#gpuvitalsgpulost
      - {alertname: GpuVitalsGpuLost, eval_time: 16m, exp_alerts: []}

  - name: the alert goes on through a rolling update of the exporter
    interval: 1m
    input_series:
      - series: gpuvitals_source_up{namespace="monitoring", pod="gpuvitals-old", container="exporter", instance="node-a", gpu="1", uuid="GPU-1", source="nvml"}
        values: 0x5 stale
      - series: gpuvitals_source_up{namespace="monitoring", pod="gpuvitals-new", container="exporter", instance="node-a", gpu="1", uuid="GPU-1", source="nvml"}
        values: _x5 0x5
    alert_rule_test:
      - alertname: GpuVitalsGpuLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU is lost
              description: GPU 1 on node-a has fallen off the bus or returns only errors.
              runbook: docs/alerts.md#gpuvitalsgpulost
              runbook_url: docs/alerts.md#gpuvitalsgpulost

  - name: a driver that is down does not also alert for each GPU
    interval: 1m
    input_series:
      - series: gpuvitals_driver_up{instance="node-a"}
        values: 0x10
      - series: gpuvitals_source_up{instance="node-a", gpu="1", uuid="GPU-1", source="nvml"}
        values: 0x10
    alert_rule_test:
      - {alertname: GpuVitalsGpuLost, eval_time: 8m, exp_alerts: []}

  - name: a hung GPU is not called lost
    interval: 1m
    input_series:
      - series: gpuvitals_driver_up{instance="node-a"}
        values: 1x10
      - series: gpuvitals_source_up{instance="node-a", gpu="1", uuid="GPU-1", source="nvml"}
        values: 0x10
      - series: gpuvitals_source_unavailable_info{instance="node-a", gpu="1", uuid="GPU-1", source="nvml", reason="hung"}
        values: 1x10
    alert_rule_test:
      - {alertname: GpuVitalsGpuLost, eval_time: 8m, exp_alerts: []}

  - name: one GPU hangs, then answers
    interval: 1m
    input_series:
      - series: gpuvitals_driver_up{instance="node-a"}
        values: 1x30
      - series: gpuvitals_source_unavailable_info{instance="node-a", gpu="1", uuid="GPU-1", source="nvml", reason="hung"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsGpuHung, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsGpuHung
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU does not answer
              description: Driver calls for GPU 1 on node-a do not return.
              runbook: docs/alerts.md#gpuvitalsgpuhung
              runbook_url: docs/alerts.md#gpuvitalsgpuhung
      - {alertname: GpuVitalsGpuHung, eval_time: 16m, exp_alerts: []}

  - name: CUDA fails while NVML works
    interval: 1m
    input_series:
      - series: gpuvitals_source_up{instance="node-a", gpu="1", uuid="GPU-1", source="nvml"}
        values: 1x40
      - series: gpuvitals_source_up{instance="node-a", gpu="1", uuid="GPU-1", source="cuda"}
        values: 1x4 0x14 1x15
    alert_rule_test:
      - {alertname: GpuVitalsCudaFailing, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsCudaFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: CUDA fails on a GPU that NVML sees
              description: CUDA cannot use GPU 1 on node-a, so jobs may fail to start there.
              runbook: docs/alerts.md#gpuvitalscudafailing
              runbook_url: docs/alerts.md#gpuvitalscudafailing
      - {alertname: GpuVitalsCudaFailing, eval_time: 21m, exp_alerts: []}

  - name: a GPU nears its own slowdown point, then cools
    interval: 1m
    input_series:
      - series: gpuvitals_temperature_celsius{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 87x9 90x9 70x9
      - series: gpuvitals_slowdown_temperature_celsius{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 92x30
    alert_rule_test:
      - {alertname: GpuVitalsGpuTooHot, eval_time: 9m, exp_alerts: []}
      - alertname: GpuVitalsGpuTooHot
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU is too hot
              description: GPU 1 on node-a is at 90 °C.
              runbook: docs/alerts.md#gpuvitalsgputoohot
              runbook_url: docs/alerts.md#gpuvitalsgputoohot
      - {alertname: GpuVitalsGpuTooHot, eval_time: 21m, exp_alerts: []}

  - name: a board that reports its margin
    interval: 1m
    input_series:
      - series: gpuvitals_temperature_celsius{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 86x9 89x9 70x9
      - series: gpuvitals_temperature_margin_celsius{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 5x9 2x9 21x9
    alert_rule_test:
      - {alertname: GpuVitalsGpuTooHot, eval_time: 9m, exp_alerts: []}
      - alertname: GpuVitalsGpuTooHot
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU is too hot
              description: GPU 1 on node-a is at 89 °C.
              runbook: docs/alerts.md#gpuvitalsgputoohot
              runbook_url: docs/alerts.md#gpuvitalsgputoohot
      - {alertname: GpuVitalsGpuTooHot, eval_time: 21m, exp_alerts: []}

  - name: a board that reports neither
    interval: 1m
    input_series:
      - series: gpuvitals_temperature_celsius{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 84x9 86x9 70x9
    alert_rule_test:
      - {alertname: GpuVitalsGpuTooHot, eval_time: 9m, exp_alerts: []}
      - alertname: GpuVitalsGpuTooHot
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU is too hot
              description: GPU 1 on node-a is at 86 °C.
              runbook: docs/alerts.md#gpuvitalsgputoohot
              runbook_url: docs/alerts.md#gpuvitalsgputoohot
      - {alertname: GpuVitalsGpuTooHot, eval_time: 21m, exp_alerts: []}

  - name: memory fills up, then is freed
    interval: 1m
    input_series:
      - series: gpuvitals_memory_used_bytes{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 90x4 99x19 10x9
      - series: gpuvitals_memory_free_bytes{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 10x4 1x19 90x9
    alert_rule_test:
      - {alertname: GpuVitalsMemoryNearlyFull, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsMemoryNearlyFull, eval_time: 15m, exp_alerts: []}
      - alertname: GpuVitalsMemoryNearlyFull
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: info, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU's memory is nearly full
              description: GPU 1 on node-a uses 99% of its memory.
              runbook: docs/alerts.md#gpuvitalsmemorynearlyfull
              runbook_url: docs/alerts.md#gpuvitalsmemorynearlyfull
      - {alertname: GpuVitalsMemoryNearlyFull, eval_time: 26m, exp_alerts: []}

  - name: heat throttles a GPU that is always at its power cap
    interval: 1m
    input_series:
      - series: gpuvitals_throttle_active{instance="node-a", gpu="1", uuid="GPU-1", reason="power_cap"}
        values: 1x40
      - series: gpuvitals_throttle_active{instance="node-a", gpu="1", uuid="GPU-1", reason="sw_thermal"}
        values: 0x14 1x9 0x15
    alert_rule_test:
      - {alertname: GpuVitalsThermalThrottling, eval_time: 14m, exp_alerts: []}
      - alertname: GpuVitalsThermalThrottling
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: Heat slows a GPU down
              description: GPU 1 on node-a lowers its clocks to stay cool.
              runbook: docs/alerts.md#gpuvitalsthermalthrottling
              runbook_url: docs/alerts.md#gpuvitalsthermalthrottling
      - {alertname: GpuVitalsThermalThrottling, eval_time: 31m, exp_alerts: []}

  - name: the power brake engages, then lets go
    interval: 1m
    input_series:
      - series: gpuvitals_throttle_active{instance="node-a", gpu="1", uuid="GPU-1", reason="hw_power_brake"}
        values: 0x4 1x9 0x15
    alert_rule_test:
      - {alertname: GpuVitalsPowerBrake, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsPowerBrake
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: The power supply brakes a GPU
              description: GPU 1 on node-a runs at half its clocks or less.
              runbook: docs/alerts.md#gpuvitalspowerbrake
              runbook_url: docs/alerts.md#gpuvitalspowerbrake
      - {alertname: GpuVitalsPowerBrake, eval_time: 21m, exp_alerts: []}

  - name: an idle pod is named, and not the exporter's own
    interval: 1m
    input_series:
      - series: gpuvitals_workload_info{namespace="monitoring", pod="gpuvitals-x7k2p", container="exporter", instance="node-a", gpu="1", uuid="GPU-1", workload_namespace="research", workload_pod="notebook-0"}
        values: 1x90
      - series: gpuvitals_utilization_max_ratio{namespace="monitoring", pod="gpuvitals-x7k2p", container="exporter", instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0.9x4 0x74 0.9x9
    alert_rule_test:
      - {alertname: GpuVitalsAllocatedButIdle, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsAllocatedButIdle, eval_time: 60m, exp_alerts: []}
      - alertname: GpuVitalsAllocatedButIdle
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: info, instance: node-a, gpu: "1", uuid: GPU-1, workload_namespace: research, workload_pod: notebook-0}
            exp_annotations:
              summary: A GPU is allocated but idle
              description: Pod research/notebook-0 has not used GPU 1 on node-a for an hour.
              runbook: docs/alerts.md#gpuvitalsallocatedbutidle
              runbook_url: docs/alerts.md#gpuvitalsallocatedbutidle
      - {alertname: GpuVitalsAllocatedButIdle, eval_time: 81m, exp_alerts: []}

  - name: an idle Slurm job is named, and a display server is not
    interval: 1m
    input_series:
      - series: gpuvitals_workload_info{instance="node-a", gpu="1", uuid="GPU-1", slurm_job_id="4711", user="ml"}
        values: 1x70
      - series: gpuvitals_workload_info{instance="node-a", gpu="1", uuid="GPU-1", user="root"}
        values: 1x70
      - series: gpuvitals_utilization_max_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x70
    alert_rule_test:
      - alertname: GpuVitalsAllocatedButIdle
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, instance: node-a, gpu: "1", uuid: GPU-1, slurm_job_id: "4711"}
            exp_annotations:
              summary: A GPU is allocated but idle
              description: Slurm job 4711 has not used GPU 1 on node-a for an hour.
              runbook: docs/alerts.md#gpuvitalsallocatedbutidle
              runbook_url: docs/alerts.md#gpuvitalsallocatedbutidle

  - name: one burst in the hour is not idleness
    interval: 1m
    input_series:
      - series: gpuvitals_workload_info{instance="node-a", gpu="1", uuid="GPU-1", slurm_job_id="4711"}
        values: 1x70
      - series: gpuvitals_utilization_max_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x30 0.8 0x39
    alert_rule_test:
      - {alertname: GpuVitalsAllocatedButIdle, eval_time: 70m, exp_alerts: []}

  - name: a lost GPU is not confused with the one that took its index
    interval: 1m
    input_series:
      - series: gpuvitals_source_up{instance="node-a", gpu="1", uuid="GPU-1", source="nvml"}
        values: 0x20
      - series: gpuvitals_source_up{instance="node-a", gpu="1", uuid="GPU-1", source="cuda"}
        values: 0x20
      - series: gpuvitals_source_up{instance="node-a", gpu="1", uuid="GPU-2", source="nvml"}
        values: 1x14 0x5
      - series: gpuvitals_source_unavailable_info{instance="node-a", gpu="1", uuid="GPU-2", source="nvml", reason="hung"}
        values: _x15 1x5
    alert_rule_test:
      - {alertname: GpuVitalsCudaFailing, eval_time: 14m, exp_alerts: []}
      - alertname: GpuVitalsGpuLost
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a, gpu: "1", uuid: GPU-1}
            exp_annotations:
              summary: A GPU is lost
              description: GPU 1 on node-a has fallen off the bus or returns only errors.
              runbook: docs/alerts.md#gpuvitalsgpulost
              runbook_url: docs/alerts.md#gpuvitalsgpulost

  - name: one node comes back without its GPU until that is replaced, and one has no driver
    interval: 1m
    input_series:
      - series: gpuvitals_driver_up{instance="node-a"}
        values: 1x40
      - series: gpuvitals_gpu_info{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 1x14 stale
      - series: gpuvitals_gpu_info{instance="node-a", gpu="0", uuid="GPU-new"}
        values: _x30 1x10
      - series: gpuvitals_driver_up{instance="node-b"}
        values: 1x14 0x25
      - series: gpuvitals_gpu_info{instance="node-b", gpu="0", uuid="GPU-1"}
        values: 1x14 stale
    alert_rule_test:
      - {alertname: GpuVitalsFewerGpus, eval_time: 14m, exp_alerts: []}
      - alertname: GpuVitalsFewerGpus
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a}
            exp_annotations:
              summary: A node has fewer GPUs than it had
              description: The driver on node-a lists 1 fewer than in the last 6 hours.
              runbook: docs/alerts.md#gpuvitalsfewergpus
              runbook_url: docs/alerts.md#gpuvitalsfewergpus
      - {alertname: GpuVitalsFewerGpus, eval_time: 31m, exp_alerts: []}
