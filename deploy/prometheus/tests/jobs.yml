rule_files: [../rules/jobs.yml]
evaluation_interval: 1m
tests:
  - name: the wait goes on while the culprit changes, then ends
    interval: 1m
    input_series:
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="straggler"}
        values: 0x4 1x9 0x15
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="2", cause="compute"}
        values: _x5 1 1 1 stale
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="5", cause="dataloader"}
        values: _x8 1x6 stale
    alert_rule_test:
      - {alertname: GpuVitalsJobStraggler, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsJobStraggler, eval_time: 8m, exp_alerts: []}
      - alertname: GpuVitalsJobStraggler
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7}
            exp_annotations:
              summary: A job waits for a slow rank
              description: "Job run-7 has a straggler: rank 5 (dataloader)."
              runbook: docs/alerts.md#gpuvitalsjobstraggler
              runbook_url: docs/alerts.md#gpuvitalsjobstraggler
      - {alertname: GpuVitalsJobStraggler, eval_time: 16m, exp_alerts: []}

  - name: a slow network is not a straggler
    interval: 1m
    input_series:
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="straggler"}
        values: 1x10
      - series: gpuvitals_job_cause_info{instance="node-a", job_id="run-7", cause="network"}
        values: 1x10
    alert_rule_test:
      - {alertname: GpuVitalsJobStraggler, eval_time: 9m, exp_alerts: []}

  - name: collectives slow down with no late rank, then recover
    interval: 1m
    input_series:
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="straggler"}
        values: 0x4 1x9 0x15
      - series: gpuvitals_job_cause_info{instance="node-a", job_id="run-7", cause="network"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsJobSlowNetwork, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsJobSlowNetwork
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7}
            exp_annotations:
              summary: A job's collectives have slowed down
              description: Job run-7 spends longer in collectives, and no rank is late.
              runbook: docs/alerts.md#gpuvitalsjobslownetwork
              runbook_url: docs/alerts.md#gpuvitalsjobslownetwork
      - {alertname: GpuVitalsJobSlowNetwork, eval_time: 16m, exp_alerts: []}

  - name: two ranks are stopped, then continued
    interval: 1m
    input_series:
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="hung"}
        values: 0x4 1x9 0x15
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="1", cause="stopped"}
        values: _x5 1x9 stale
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="3", cause="stopped"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsJobHung, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsJobHung
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7}
            exp_annotations:
              summary: A job makes no progress
              description: "Job run-7 is hung: rank 1 (stopped), rank 3 (stopped)."
              runbook: docs/alerts.md#gpuvitalsjobhung
              runbook_url: docs/alerts.md#gpuvitalsjobhung
      - {alertname: GpuVitalsJobHung, eval_time: 16m, exp_alerts: []}

  - name: a hang with no culprit, while another node takes over the verdict
    interval: 1m
    input_series:
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="hung"}
        values: 1x4 stale
      - series: gpuvitals_job_state{instance="node-b", job_id="run-7", state="hung"}
        values: _x5 1x4
    alert_rule_test:
      - alertname: GpuVitalsJobHung
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7}
            exp_annotations:
              summary: A job makes no progress
              description: Job run-7 is hung.
              runbook: docs/alerts.md#gpuvitalsjobhung
              runbook_url: docs/alerts.md#gpuvitalsjobhung

  - name: a rank exits first, and the job's series go some minutes later
    interval: 1m
    input_series:
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="failed"}
        values: 0x4 1x4 stale
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="0", cause="exited"}
        values: _x5 1x4 stale
    alert_rule_test:
      - {alertname: GpuVitalsJobRankFailed, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsJobRankFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7}
            exp_annotations:
              summary: A rank of a job has failed
              description: "Job run-7 has failed: rank 0 (exited)."
              runbook: docs/alerts.md#gpuvitalsjobrankfailed
              runbook_url: docs/alerts.md#gpuvitalsjobrankfailed
      - {alertname: GpuVitalsJobRankFailed, eval_time: 11m, exp_alerts: []}

  - name: a clean finish is not a failure
    interval: 1m
    input_series:
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="failed"}
        values: 0x9
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="finished"}
        values: 0x4 1x4
    alert_rule_test:
      - {alertname: GpuVitalsJobRankFailed, eval_time: 8m, exp_alerts: []}

  - name: the loader takes half of each step, then catches up
    interval: 1m
    input_series:
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="dataloader"}
        values: 0+3x9 57+30x24 780+3x15
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="compute"}
        values: 0+57x9 543+30x24 1320+57x15
    alert_rule_test:
      - {alertname: GpuVitalsJobStarvedByLoader, eval_time: 9m, exp_alerts: []}
      - {alertname: GpuVitalsJobStarvedByLoader, eval_time: 20m, exp_alerts: []}
      - alertname: GpuVitalsJobStarvedByLoader
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7}
            exp_annotations:
              summary: A job waits for its data
              description: Job run-7 spends 50% of each step in its DataLoader.
              runbook: docs/alerts.md#gpuvitalsjobstarvedbyloader
              runbook_url: docs/alerts.md#gpuvitalsjobstarvedbyloader
      - {alertname: GpuVitalsJobStarvedByLoader, eval_time: 42m, exp_alerts: []}

  - name: an allocation is refused once
    interval: 1m
    input_series:
      - series: gpuvitals_rank_out_of_memory_total{instance="node-a", job_id="run-7", rank="0"}
        values: 0x14 1x20
    alert_rule_test:
      - {alertname: GpuVitalsJobOutOfMemory, eval_time: 14m, exp_alerts: []}
      - alertname: GpuVitalsJobOutOfMemory
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7}
            exp_annotations:
              summary: A job ran out of GPU memory
              description: Job run-7 had an allocation refused in the last ten minutes.
              runbook: docs/alerts.md#gpuvitalsjoboutofmemory
              runbook_url: docs/alerts.md#gpuvitalsjoboutofmemory
      - {alertname: GpuVitalsJobOutOfMemory, eval_time: 27m, exp_alerts: []}

  - name: it is refused before the first scrape
    interval: 1m
    input_series:
      - series: gpuvitals_rank_out_of_memory_total{instance="node-a", job_id="run-7", rank="0"}
        values: _x5 1x20
    alert_rule_test:
      - {alertname: GpuVitalsJobOutOfMemory, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsJobOutOfMemory
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7}
            exp_annotations:
              summary: A job ran out of GPU memory
              description: Job run-7 had an allocation refused in the last ten minutes.
              runbook: docs/alerts.md#gpuvitalsjoboutofmemory
              runbook_url: docs/alerts.md#gpuvitalsjoboutofmemory
      - {alertname: GpuVitalsJobOutOfMemory, eval_time: 17m, exp_alerts: []}
