rule_files: [../rules/jobs.yml]
evaluation_interval: 1m
tests:
  - name: the culprit moves to another node, and the wait goes on
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_job_info{instance="node-b", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-b", job_id="run-7", rank="1", user="ada"}
        values: 1x30
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="straggler"}
        values: 0x4 1x20
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="0", cause="gc", node="a.internal"}
        values: _x5 1 1 1 stale
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="1", cause="gc", node="b.internal"}
        values: _x8 1x15
    alert_rule_test:
      - {alertname: GpuVitalsJobStraggler, eval_time: 9m, exp_alerts: []}
      - alertname: GpuVitalsJobStraggler
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7, node: node-b, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A job waits for a slow rank
              description: "Job run-7 has a straggler: rank 1 (gc) on b.internal."
              runbook: docs/alerts.md#gpuvitalsjobstraggler
              runbook_url: docs/alerts.md#gpuvitalsjobstraggler
    promql_expr_test:
      - expr: job_id:gpuvitals_owner:info
        eval_time: 10m
        exp_samples:
          - labels: 'job_id:gpuvitals_owner:info{job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}'
            value: 1
      - expr: job_id:gpuvitals_owner_and_node:info
        eval_time: 10m
        exp_samples:
          - labels: 'job_id:gpuvitals_owner_and_node:info{job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}'
            value: 1
      - expr: job_id_node:gpuvitals_culprit:info
        eval_time: 10m
        exp_samples:
          - labels: 'job_id_node:gpuvitals_culprit:info{job_id="run-7", node="node-b"}'
            value: 1
      - expr: job_id:gpuvitals_owner_and_culprit:info
        eval_time: 10m
        exp_samples:
          - labels: 'job_id:gpuvitals_owner_and_culprit:info{job_id="run-7", node="node-b", scheduler_id="4715_7", name="llama", account="physics", user="ada"}'
            value: 1

  - name: a break starts the wait again
    interval: 1m
    input_series:
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="straggler"}
        values: 1x3 0 1x10
    alert_rule_test:
      - {alertname: GpuVitalsJobStraggler, eval_time: 2m, exp_alerts: []}
      - {alertname: GpuVitalsJobStraggler, eval_time: 7m, exp_alerts: []}
      - alertname: GpuVitalsJobStraggler
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7}
            exp_annotations:
              summary: A job waits for a slow rank
              description: "Job run-7 has a straggler."
              runbook: docs/alerts.md#gpuvitalsjobstraggler
              runbook_url: docs/alerts.md#gpuvitalsjobstraggler

  - name: culprits on two nodes page once
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_job_info{instance="node-b", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-b", job_id="run-7", rank="1", user="ada"}
        values: 1x30
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="hung"}
        values: 1x9
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="0", cause="stopped"}
        values: 1x9
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="1", cause="stopped"}
        values: 1x9
    alert_rule_test:
      - {alertname: GpuVitalsJobHung, eval_time: 0m, exp_alerts: []}
      - alertname: GpuVitalsJobHung
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A job makes no progress
              description: "Job run-7 is hung: rank 0 (stopped), rank 1 (stopped)."
              runbook: docs/alerts.md#gpuvitalsjobhung
              runbook_url: docs/alerts.md#gpuvitalsjobhung

  - name: the culprit's exporter is not scraped
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x30
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="failed"}
        values: 1x9
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", rank="1", cause="exited", node="b.internal"}
        values: 1x9
    alert_rule_test:
      - alertname: GpuVitalsJobRankFailed
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7, node: b.internal, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A rank of a job has failed
              description: "Job run-7 has failed: rank 1 (exited) on b.internal."
              runbook: docs/alerts.md#gpuvitalsjobrankfailed
              runbook_url: docs/alerts.md#gpuvitalsjobrankfailed

  - name: the only node in sight is not named while ranks are missing
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x30
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="hung"}
        values: 1x9
      - series: gpuvitals_job_missing_ranks{instance="node-a", job_id="run-7"}
        values: 1x9
    alert_rule_test:
      - alertname: GpuVitalsJobHung
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A job makes no progress
              description: "Job run-7 is hung."
              runbook: docs/alerts.md#gpuvitalsjobhung
              runbook_url: docs/alerts.md#gpuvitalsjobhung

  - name: a pod with no scheduler's name, scraped twice in a rolling update
    interval: 1m
    input_series:
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", workload_namespace="research", pod="old"}
        values: 1x9
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", workload_namespace="research", pod="new"}
        values: 1x9
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="hung", pod="old"}
        values: 1x9
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="hung", pod="new"}
        values: 1x9
    alert_rule_test:
      - alertname: GpuVitalsJobHung
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7, node: node-a, workload_namespace: research}
            exp_annotations:
              summary: A job makes no progress
              description: "Job run-7 is hung."
              runbook: docs/alerts.md#gpuvitalsjobhung
              runbook_url: docs/alerts.md#gpuvitalsjobhung

  - name: nodes disagree about the owner
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_job_info{instance="node-c", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_job_info{instance="node-b", job_id="run-7", scheduler_id="4715"}
        values: 1x9
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-c", job_id="run-7", rank="2", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-b", job_id="run-7", rank="1", user="1001"}
        values: 1x9
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="hung"}
        values: 1x9
    alert_rule_test:
      - alertname: GpuVitalsJobHung
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A job makes no progress
              description: "Job run-7 is hung."
              runbook: docs/alerts.md#gpuvitalsjobhung
              runbook_url: docs/alerts.md#gpuvitalsjobhung

  - name: the rank collector is off
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="hung"}
        values: 1x9
    alert_rule_test:
      - alertname: GpuVitalsJobHung
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A job makes no progress
              description: "Job run-7 is hung."
              runbook: docs/alerts.md#gpuvitalsjobhung
              runbook_url: docs/alerts.md#gpuvitalsjobhung

  - name: two clusters have a job with the same id
    interval: 1m
    input_series:
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", cluster="east", state="hung"}
        values: 1x9
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", cluster="west", state="hung"}
        values: 0x9
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", cluster="east", rank="0", user="ada"}
        values: 1x9
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", cluster="west", rank="0", user="bob"}
        values: 1x9
      - series: gpuvitals_job_culprit_info{instance="node-a", job_id="run-7", cluster="west", rank="0", cause="gc"}
        values: 1x9
    alert_rule_test:
      - alertname: GpuVitalsJobHung
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: run-7, cluster: east, node: node-a, user: ada}
            exp_annotations:
              summary: A job makes no progress
              description: "Job run-7 is hung."
              runbook: docs/alerts.md#gpuvitalsjobhung
              runbook_url: docs/alerts.md#gpuvitalsjobhung

  - name: a slow job informs its owner, and pages nobody
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x30
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="slow"}
        values: 0x4 1x19 0x5
      - series: gpuvitals_job_cause_info{instance="node-a", job_id="run-7", cause="gc"}
        values: 1x30
      - series: gpuvitals_job_lost_ratio{instance="node-a", job_id="run-7"}
        values: 0.25x30
    alert_rule_test:
      - {alertname: GpuVitalsJobSlow, eval_time: 19m, exp_alerts: []}
      - alertname: GpuVitalsJobSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, job_id: run-7, node: node-a, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A job loses time, and no one rank is to blame
              description: "Job run-7 is slow (gc) and loses 25% of its time."
              runbook: docs/alerts.md#gpuvitalsjobslow
              runbook_url: docs/alerts.md#gpuvitalsjobslow
      - {alertname: GpuVitalsJobSlow, eval_time: 26m, exp_alerts: []}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{severity!="info"}[30m])', eval_time: 30m, exp_samples: []}

  - name: alerts that blame no rank have the owner too
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="dataloader"}
        values: 0+30x30
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="compute"}
        values: 0+30x30
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="straggler"}
        values: 1x30
      - series: gpuvitals_job_cause_info{instance="node-a", job_id="run-7", cause="network"}
        values: 1x30
    alert_rule_test:
      - alertname: GpuVitalsJobSlowNetwork
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7, node: node-a, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A job's collectives have slowed down
              description: "Job run-7 spends longer in collectives, and no rank is late."
              runbook: docs/alerts.md#gpuvitalsjobslownetwork
              runbook_url: docs/alerts.md#gpuvitalsjobslownetwork
      - alertname: GpuVitalsJobStarvedByLoader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7, node: node-a, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A job waits for its data
              description: "Job run-7 spends 50% of each step in its DataLoader."
              runbook: docs/alerts.md#gpuvitalsjobstarvedbyloader
              runbook_url: docs/alerts.md#gpuvitalsjobstarvedbyloader

  - name: a job that ran out of memory keeps its owner once it has gone
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x6 stale
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x6 stale
      - series: gpuvitals_rank_out_of_memory_total{instance="node-a", job_id="run-7", rank="0"}
        values: 0x4 1 1 stale
    alert_rule_test:
      - alertname: GpuVitalsJobOutOfMemory
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: run-7, node: node-a, scheduler_id: "4715_7", name: llama, account: physics, user: ada}
            exp_annotations:
              summary: A job ran out of GPU memory
              description: "Job run-7 had an allocation refused in the last ten minutes."
              runbook: docs/alerts.md#gpuvitalsjoboutofmemory
              runbook_url: docs/alerts.md#gpuvitalsjoboutofmemory

  - name: a job is cancelled just before its loader would have raised an alert
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="dataloader"}
        values: 0+30x14 420x15
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="compute"}
        values: 0+30x14 420x15
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="cancelled"}
        values: 0x14 1x15
    alert_rule_test:
      - {alertname: GpuVitalsJobStarvedByLoader, eval_time: 17m, exp_alerts: []}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: a job is suspended just before its loader would have raised an alert
    interval: 1m
    input_series:
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", user="ada"}
        values: 1x30
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="dataloader"}
        values: 0+30x14 420x15
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="compute"}
        values: 0+30x14 420x15
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="suspended"}
        values: 0x14 1x15
    alert_rule_test:
      - {alertname: GpuVitalsJobStarvedByLoader, eval_time: 17m, exp_alerts: []}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}
