rule_files: [../rules/workloads.yml]
evaluation_interval: 1m
tests:
  - name: a job on a GPU with no SM metrics stops working, and is then cancelled
    interval: 1m
    input_series:
      - series: gpuvitals_workload_watched{instance="node-a", gpu="0", uuid="GPU-0", slurm_job_id="4711", user="ada"}
        values: 0x19 stale
      - series: gpuvitals_utilization_mean_ratio{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 1x19 0x10
      - series: gpuvitals_power_max_watts{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 600x4 130x25
      - series: gpuvitals_power_limit_watts{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 700x30
      - series: gpuvitals_memory_controller_utilization_ratio{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 0.5x4 0x25
    alert_rule_test:
      - {alertname: GpuVitalsUnwatchedWorkloadLooksHung, eval_time: 12m, exp_alerts: []}
      - alertname: GpuVitalsUnwatchedWorkloadLooksHung
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "0", uuid: GPU-0, slurm_job_id: "4711", user: ada}
            exp_annotations:
              summary: A workload that is not watched looks hung
              description: Slurm job 4711 has kept GPU 0 on node-a busy for 8 minutes with next to no work.
              runbook: docs/alerts.md#gpuvitalsunwatchedworkloadlookshung
              runbook_url: docs/alerts.md#gpuvitalsunwatchedworkloadlookshung
      - {alertname: GpuVitalsUnwatchedWorkloadLooksHung, eval_time: 21m, exp_alerts: []}

  - name: few SMs are active, though the power is not low
    interval: 1m
    input_series:
      - series: gpuvitals_workload_watched{instance="node-a", gpu="0", uuid="GPU-0", workload_namespace="ml", workload_pod="train-0"}
        values: 0x30
      - series: gpuvitals_utilization_mean_ratio{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 1x30
      - series: gpuvitals_power_max_watts{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 300x30
      - series: gpuvitals_power_limit_watts{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 700x30
      - series: gpuvitals_memory_controller_utilization_ratio{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 0x30
      - series: gpuvitals_sm_active_ratio{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 0.12x30
      - series: gpuvitals_workload_watched{instance="node-a", gpu="1", uuid="GPU-1", user="ada"}
        values: 0x30
      - series: gpuvitals_utilization_mean_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 1x30
      - series: gpuvitals_power_max_watts{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 300x30
      - series: gpuvitals_power_limit_watts{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 700x30
      - series: gpuvitals_memory_controller_utilization_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x30
      - series: gpuvitals_sm_active_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0.12x30
    alert_rule_test:
      - alertname: GpuVitalsUnwatchedWorkloadLooksHung
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, gpu: "0", uuid: GPU-0, workload_namespace: ml, workload_pod: train-0}
            exp_annotations:
              summary: A workload that is not watched looks hung
              description: Pod ml/train-0 has kept GPU 0 on node-a busy for 8 minutes with next to no work.
              runbook: docs/alerts.md#gpuvitalsunwatchedworkloadlookshung
              runbook_url: docs/alerts.md#gpuvitalsunwatchedworkloadlookshung
          - exp_labels: {severity: warning, instance: node-a, gpu: "1", uuid: GPU-1, user: ada}
            exp_annotations:
              summary: A workload that is not watched looks hung
              description: A process of ada has kept GPU 1 on node-a busy for 8 minutes with next to no work.
              runbook: docs/alerts.md#gpuvitalsunwatchedworkloadlookshung
              runbook_url: docs/alerts.md#gpuvitalsunwatchedworkloadlookshung

  - name: a watched job, an idle one, a small model, a dense kernel and the sharer of a watched GPU
    interval: 1m
    input_series:
      - series: gpuvitals_workload_watched{instance="node-a", gpu="0", uuid="GPU-0", slurm_job_id="4711", user="ada"}
        values: 1x30
      - series: gpuvitals_utilization_mean_ratio{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 1x30
      - series: gpuvitals_power_max_watts{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 130x30
      - series: gpuvitals_power_limit_watts{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 700x30
      - series: gpuvitals_memory_controller_utilization_ratio{instance="node-a", gpu="0", uuid="GPU-0"}
        values: 0x30
      - series: gpuvitals_workload_watched{instance="node-a", gpu="1", uuid="GPU-1", slurm_job_id="4711", user="ada"}
        values: 0x30
      - series: gpuvitals_utilization_mean_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x30
      - series: gpuvitals_power_max_watts{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 70x30
      - series: gpuvitals_power_limit_watts{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 700x30
      - series: gpuvitals_memory_controller_utilization_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x30
      - series: gpuvitals_workload_watched{instance="node-a", gpu="2", uuid="GPU-2", slurm_job_id="4711", user="ada"}
        values: 0x30
      - series: gpuvitals_utilization_mean_ratio{instance="node-a", gpu="2", uuid="GPU-2"}
        values: 1x30
      - series: gpuvitals_power_max_watts{instance="node-a", gpu="2", uuid="GPU-2"}
        values: 200x30
      - series: gpuvitals_power_limit_watts{instance="node-a", gpu="2", uuid="GPU-2"}
        values: 700x30
      - series: gpuvitals_memory_controller_utilization_ratio{instance="node-a", gpu="2", uuid="GPU-2"}
        values: 0.1x30
      - series: gpuvitals_sm_active_ratio{instance="node-a", gpu="2", uuid="GPU-2"}
        values: 0.2x30
      - series: gpuvitals_workload_watched{instance="node-a", gpu="3", uuid="GPU-3", slurm_job_id="4711", user="ada"}
        values: 0x30
      - series: gpuvitals_utilization_mean_ratio{instance="node-a", gpu="3", uuid="GPU-3"}
        values: 1x30
      - series: gpuvitals_power_max_watts{instance="node-a", gpu="3", uuid="GPU-3"}
        values: 600x30
      - series: gpuvitals_power_limit_watts{instance="node-a", gpu="3", uuid="GPU-3"}
        values: 700x30
      - series: gpuvitals_memory_controller_utilization_ratio{instance="node-a", gpu="3", uuid="GPU-3"}
        values: 0x30
      - series: gpuvitals_sm_active_ratio{instance="node-a", gpu="3", uuid="GPU-3"}
        values: 0.9x30
      - series: gpuvitals_workload_watched{instance="node-a", gpu="4", uuid="GPU-4", slurm_job_id="4711", user="ada"}
        values: 0x30
      - series: gpuvitals_utilization_mean_ratio{instance="node-a", gpu="4", uuid="GPU-4"}
        values: 1x30
      - series: gpuvitals_power_max_watts{instance="node-a", gpu="4", uuid="GPU-4"}
        values: 130x30
      - series: gpuvitals_power_limit_watts{instance="node-a", gpu="4", uuid="GPU-4"}
        values: 700x30
      - series: gpuvitals_memory_controller_utilization_ratio{instance="node-a", gpu="4", uuid="GPU-4"}
        values: 0x30
      - series: gpuvitals_workload_watched{instance="node-a", gpu="4", uuid="GPU-4", user="grace"}
        values: 1x30
    alert_rule_test:
      - {alertname: GpuVitalsUnwatchedWorkloadLooksHung, eval_time: 25m, exp_alerts: []}
