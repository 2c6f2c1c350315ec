rule_files: [../rules/waste.yml]
evaluation_interval: 1m
tests:
  - name: a labelled pod, a Slurm job, and a GPU that a pod shares with a plain process
    interval: 1m
    input_series:
      - series: gpuvitals_workload_info{instance="node-a", uuid="GPU-0", workload_namespace="research", workload_pod="train-0", workload_container="trainer"}
        values: 1x20
      - series: gpuvitals_workload_info{instance="node-a", uuid="GPU-0", workload_namespace="research", workload_pod="train-0", workload_container="sidecar"}
        values: 1x20
      - series: gpuvitals_workload_label_info{instance="node-a", uuid="GPU-0", workload_namespace="research", workload_pod="train-0", label="team", value="speech"}
        values: 1x20
      - series: gpuvitals_workload_label_info{instance="node-a", uuid="GPU-0", workload_namespace="research", workload_pod="train-0", label="app", value="other"}
        values: 1x20
      - series: gpuvitals_workload_name_info{instance="node-a", uuid="GPU-0", workload_namespace="research", workload_pod="train-0", account="research"}
        values: 1x20
      - series: gpuvitals_workload_watched{instance="node-a", uuid="GPU-0", workload_namespace="research", workload_pod="train-0"}
        values: 1x20
      - series: gpuvitals_utilization_max_ratio{instance="node-a", uuid="GPU-0"}
        values: 1x4 0x15
      - series: gpuvitals_workload_info{instance="node-a", uuid="GPU-1", slurm_job_id="4711", user="ada"}
        values: 1x20
      - series: gpuvitals_workload_name_info{instance="node-a", uuid="GPU-1", slurm_job_id="4711", user="ada", account="physics"}
        values: 1x20
      - series: gpuvitals_workload_watched{instance="node-a", uuid="GPU-1", slurm_job_id="4711", user="ada"}
        values: 0x20
      - series: gpuvitals_utilization_max_ratio{instance="node-a", uuid="GPU-1"}
        values: 0x9 stale
      - series: gpuvitals_workload_info{instance="node-a", uuid="GPU-2", workload_namespace="research", workload_pod="notebook"}
        values: 1x20
      - series: gpuvitals_workload_info{instance="node-a", uuid="GPU-2", user="bob"}
        values: 1x20
      - series: gpuvitals_workload_watched{instance="node-a", uuid="GPU-2", workload_namespace="research", workload_pod="notebook"}
        values: 0x20
      - series: gpuvitals_utilization_max_ratio{instance="node-a", uuid="GPU-2"}
        values: 0.01x20
      - series: gpuvitals_utilization_max_ratio{instance="node-a", uuid="GPU-3"}
        values: 0x20
    promql_expr_test:
      - expr: count by (team) (pod:gpuvitals_team:info)
        eval_time: 6m
        exp_samples:
          - {labels: '{team="speech"}', value: 1}
      - expr: count(gpu_owner:gpuvitals_team:info)
        eval_time: 6m
        exp_samples:
          - {labels: '{}', value: 4}
      - expr: sum(gpu_owner:gpuvitals_share:ratio)
        eval_time: 6m
        exp_samples:
          - {labels: '{}', value: 3}
      - expr: sum(gpu_owner:gpuvitals_idle_share:ratio)
        eval_time: 6m
        exp_samples:
          - {labels: '{}', value: 2}
      - expr: sum by (team, user) (team_user:gpuvitals_held_gpus:sum)
        eval_time: 6m
        exp_samples:
          - {labels: '{team="speech"}', value: 1}
          - {labels: '{team="physics", user="ada"}', value: 1}
          - {labels: '{team="research"}', value: 0.5}
          - {labels: '{team="none", user="bob"}', value: 0.5}
      - expr: sum by (team) (team_user:gpuvitals_idle_gpus:sum)
        eval_time: 6m
        exp_samples:
          - {labels: '{team="speech"}', value: 0}
          - {labels: '{team="physics"}', value: 1}
          - {labels: '{team="research"}', value: 0.5}
          - {labels: '{team="none"}', value: 0.5}
      - expr: sum by (team) (team_user:gpuvitals_idle_gpus:sum)
        eval_time: 11m
        exp_samples:
          - {labels: '{team="speech"}', value: 1}
          - {labels: '{team="research"}', value: 0.5}
          - {labels: '{team="none"}', value: 0.5}
      - expr: sum by (team) (team_user:gpuvitals_unwatched_gpus:sum)
        eval_time: 6m
        exp_samples:
          - {labels: '{team="speech"}', value: 0}
          - {labels: '{team="physics"}', value: 1}
          - {labels: '{team="research"}', value: 0.5}

  - name: a job on two GPUs loses 10 minutes to its loader and hangs for 6, and then it goes
    interval: 1m
    input_series:
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", rank="0", uuid="GPU-0", user="ada"}
        values: 1x45 stale
      - series: gpuvitals_rank_info{instance="node-b", job_id="run-7", rank="1", uuid="GPU-1", user="ada"}
        values: 1x45 stale
      - series: gpuvitals_job_info{instance="node-a", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x45 stale
      - series: gpuvitals_job_info{instance="node-b", job_id="run-7", scheduler_id="4715_7", name="llama", account="physics", user="ada"}
        values: 1x45 stale
      - series: gpuvitals_job_loss_seconds_total{instance="node-a", job_id="run-7", cause="dataloader"}
        values: 0x9 30+30x19 600x15 stale
      - series: gpuvitals_job_time_seconds_total{instance="node-a", job_id="run-7", activity="hung"}
        values: 0x29 60+60x5 360x9 stale
      - series: gpuvitals_job_time_seconds_total{instance="node-a", job_id="run-7", activity="training"}
        values: 0+60x45 stale
    promql_expr_test:
      - expr: count by (team, user) (job_id:gpuvitals_team:info)
        eval_time: 20m
        exp_samples:
          - {labels: '{team="physics", user="ada"}', value: 1}
      - expr: round(sum_over_time(team_user_cause:gpuvitals_lost_gpus:rate5m[1h:1m]))
        eval_time: 1h
        exp_samples:
          - {labels: '{team="physics", user="ada", cause="dataloader"}', value: 20}
          - {labels: '{team="physics", user="ada", cause="hung"}', value: 12}

  - name: a job has its pod's team, and one in another cluster has its namespace
    interval: 1m
    input_series:
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", cluster="east", rank="0", uuid="GPU-0", workload_namespace="research", workload_pod="train-0"}
        values: 1x9
      - series: gpuvitals_rank_info{instance="node-a", job_id="run-7", cluster="west", rank="0", uuid="GPU-0", workload_namespace="research", workload_pod="train-0"}
        values: 1x9
      - series: gpuvitals_job_loss_seconds_total{instance="node-a", job_id="run-7", cluster="east", cause="gc"}
        values: 0+15x9
      - series: gpuvitals_job_loss_seconds_total{instance="node-a", job_id="run-7", cluster="west", cause="gc"}
        values: 0+30x9
      - series: gpuvitals_workload_label_info{instance="node-a", uuid="GPU-0", cluster="east", workload_namespace="research", workload_pod="train-0", label="team", value="speech"}
        values: 1x4 stale
    promql_expr_test:
      - expr: sum by (cluster, team) (team_user_cause:gpuvitals_lost_gpus:rate5m)
        eval_time: 8m
        exp_samples:
          - {labels: '{cluster="east", team="speech"}', value: 0.25}
          - {labels: '{cluster="west", team="research"}', value: 0.5}
