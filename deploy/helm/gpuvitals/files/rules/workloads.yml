groups:
  - name: gpuvitals-workloads
    rules:
      # A kernel that waits for a peer counts as full utilisation, but occupies few SMs, draws little
      # power and leaves the memory alone. That last sign keeps a small, busy model from firing this.
      - alert: GpuVitalsUnwatchedWorkloadLooksHung
        expr: |
          max by (instance, gpu, uuid, workload_namespace, workload_pod, slurm_job_id, user) (gpuvitals_workload_watched) == 0
          and on (instance, gpu, uuid) gpuvitals_utilization_mean_ratio >= 0.98
          and on (instance, gpu, uuid) (
            gpuvitals_sm_active_ratio < 0.3
            or on (instance, gpu, uuid)
            max by (instance, gpu, uuid) (gpuvitals_power_max_watts) / max by (instance, gpu, uuid) (gpuvitals_power_limit_watts) < 0.35
          )
          unless on (instance, gpu, uuid) gpuvitals_memory_controller_utilization_ratio > 0.02
          unless on (instance, gpu, uuid) gpuvitals_workload_watched == 1
        for: 8m
        labels:
          severity: warning
        annotations:
          summary: A workload that is not watched looks hung
          description: >-
            {{ if $labels.workload_pod }}Pod {{ $labels.workload_namespace }}/{{ $labels.workload_pod }}
            {{- else if $labels.slurm_job_id }}Slurm job {{ $labels.slurm_job_id }}
            {{- else }}A process of {{ $labels.user }}{{ end }}
            has kept GPU {{ $labels.gpu }} on {{ $labels.instance }} busy for 8 minutes with next to no work.
          runbook: docs/alerts.md#gpuvitalsunwatchedworkloadlookshung
          runbook_url: docs/alerts.md#gpuvitalsunwatchedworkloadlookshung
