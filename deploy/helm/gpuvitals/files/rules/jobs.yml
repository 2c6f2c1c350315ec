# Each alert takes its labels from one of the recorded series, which come first in the group so that
# they are up to date. Where that series is missing, the alert fires with the job's id alone.
groups:
  - name: gpuvitals-jobs
    rules:
      # topk leaves one series for each job, also where its nodes disagree.
      - record: job_id:gpuvitals_owner:info
        expr: |
          topk by (cluster, job_id) (1,
            count by (cluster, job_id, workload_namespace, user) (gpuvitals_rank_info)
            * on (cluster, job_id) group_left (scheduler_id, name, account)
            topk by (cluster, job_id) (1, count by (cluster, job_id, scheduler_id, name, account) (gpuvitals_job_info))
            or on (cluster, job_id) count by (cluster, job_id, scheduler_id, name, account, user) (gpuvitals_job_info)
            or on (cluster, job_id) count by (cluster, job_id, workload_namespace, user) (gpuvitals_rank_info)
          ) > bool 0

      # This adds the node of a job that has only one. Missing ranks may be on another.
      - record: job_id:gpuvitals_owner_and_node:info
        expr: |
          group by (cluster, job_id, node) (label_replace(gpuvitals_rank_info, "node", "$1", "instance", "(.*)"))
          * on (cluster, job_id) group_left (scheduler_id, name, account, workload_namespace, user)
          topk by (cluster, job_id) (1, job_id:gpuvitals_owner:info)
          and on (cluster, job_id) count by (cluster, job_id) (group by (cluster, job_id, instance) (gpuvitals_rank_info)) == 1
          unless on (cluster, job_id) gpuvitals_job_missing_ranks > 0
          or on (cluster, job_id) job_id:gpuvitals_owner:info

      # A node goes by its `instance`, as in the other alerts. If Prometheus does not see the rank,
      # the verdict's name for its node stands in.
      - record: job_id_node:gpuvitals_culprit:info
        expr: |
          group by (cluster, job_id, node) (
            label_replace(gpuvitals_rank_info, "node", "$1", "instance", "(.*)")
            and on (cluster, job_id, rank) gpuvitals_job_culprit_info
            or on (cluster, job_id, rank) gpuvitals_job_culprit_info
          )

      # Culprits on several nodes make one alert, with no node.
      - record: job_id:gpuvitals_owner_and_culprit:info
        expr: |
          (
            job_id_node:gpuvitals_culprit:info
            * on (cluster, job_id) group_left (scheduler_id, name, account, workload_namespace, user)
            topk by (cluster, job_id) (1, job_id:gpuvitals_owner:info)
            or on (cluster, job_id) job_id_node:gpuvitals_culprit:info
          )
          and on (cluster, job_id) count by (cluster, job_id) (job_id_node:gpuvitals_culprit:info) == 1
          unless on (cluster, job_id) gpuvitals_job_culprits_omitted > 0
          or on (cluster, job_id) job_id:gpuvitals_owner_and_node:info

      # The wait is in the expression, because `for` would start again whenever `node` changed.
      - alert: GpuVitalsJobStraggler
        expr: |
          (job_id:gpuvitals_owner_and_culprit:info or on (cluster, job_id) group by (cluster, job_id) (gpuvitals_job_state))
          and on (cluster, job_id) gpuvitals_job_state{state="straggler"} == 1
          and on (cluster, job_id) gpuvitals_job_state{state="straggler"} offset 5m == 1
          unless on (cluster, job_id) min_over_time(gpuvitals_job_state{state="straggler"}[5m]) == 0
          unless on (cluster, job_id) max_over_time(gpuvitals_job_cause_info{cause="network"}[5m])
        labels:
          severity: warning
        annotations:
          summary: A job waits for a slow rank
          description: >-
            Job {{ $labels.job_id }} has a straggler
            {{- range $i, $c := printf "topk(4, max by (rank, cause, node) (gpuvitals_job_culprit_info{cluster=%q, job_id=%q}))" $labels.cluster $labels.job_id | query | sortByLabel "rank" }}
            {{- if $i }},{{ else }}:{{ end }} rank {{ $c.Labels.rank }} ({{ $c.Labels.cause }}){{ with $c.Labels.node }} on {{ . }}{{ end }}{{ end }}.
          runbook: docs/alerts.md#gpuvitalsjobstraggler
          runbook_url: docs/alerts.md#gpuvitalsjobstraggler

      - alert: GpuVitalsJobSlowNetwork
        expr: |
          (job_id:gpuvitals_owner_and_node:info or on (cluster, job_id) group by (cluster, job_id) (gpuvitals_job_state))
          and on (cluster, job_id) gpuvitals_job_state{state="straggler"} == 1
          and on (cluster, job_id) gpuvitals_job_cause_info{cause="network"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A job's collectives have slowed down
          description: Job {{ $labels.job_id }} spends longer in collectives, and no rank is late.
          runbook: docs/alerts.md#gpuvitalsjobslownetwork
          runbook_url: docs/alerts.md#gpuvitalsjobslownetwork

      - alert: GpuVitalsJobSlow
        expr: |
          (job_id:gpuvitals_owner_and_node:info or on (cluster, job_id) group by (cluster, job_id) (gpuvitals_job_state))
          and on (cluster, job_id) gpuvitals_job_state{state="slow"} == 1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: A job loses time, and no one rank is to blame
          description: >-
            Job {{ $labels.job_id }} is slow
            {{- with printf "gpuvitals_job_cause_info{cluster=%q, job_id=%q}" $labels.cluster $labels.job_id | query }} ({{ . | first | label "cause" }}){{ end }}
            {{- with printf "gpuvitals_job_lost_ratio{cluster=%q, job_id=%q}" $labels.cluster $labels.job_id | query }} and loses {{ . | first | value | humanizePercentage }} of its time{{ end }}.
          runbook: docs/alerts.md#gpuvitalsjobslow
          runbook_url: docs/alerts.md#gpuvitalsjobslow

      # The wait is in the expression, as for a straggler.
      - alert: GpuVitalsJobHung
        expr: |
          (job_id:gpuvitals_owner_and_culprit:info or on (cluster, job_id) group by (cluster, job_id) (gpuvitals_job_state))
          and on (cluster, job_id) gpuvitals_job_state{state="hung"} == 1
          and on (cluster, job_id) gpuvitals_job_state{state="hung"} offset 1m == 1
          unless on (cluster, job_id) min_over_time(gpuvitals_job_state{state="hung"}[1m]) == 0
        labels:
          severity: critical
        annotations:
          summary: A job makes no progress
          description: >-
            Job {{ $labels.job_id }} is hung
            {{- range $i, $c := printf "topk(4, max by (rank, cause, node) (gpuvitals_job_culprit_info{cluster=%q, job_id=%q}))" $labels.cluster $labels.job_id | query | sortByLabel "rank" }}
            {{- if $i }},{{ else }}:{{ end }} rank {{ $c.Labels.rank }} ({{ $c.Labels.cause }}){{ with $c.Labels.node }} on {{ . }}{{ end }}{{ end }}.
          runbook: docs/alerts.md#gpuvitalsjobhung
          runbook_url: docs/alerts.md#gpuvitalsjobhung

      # No `for`: a job that has ended is exported for only a few minutes.
      - alert: GpuVitalsJobRankFailed
        expr: |
          (job_id:gpuvitals_owner_and_culprit:info or on (cluster, job_id) group by (cluster, job_id) (gpuvitals_job_state))
          and on (cluster, job_id) gpuvitals_job_state{state="failed"} == 1
        labels:
          severity: critical
        annotations:
          summary: A rank of a job has failed
          description: >-
            Job {{ $labels.job_id }} has failed
            {{- range $i, $c := printf "topk(4, max by (rank, cause, node) (gpuvitals_job_culprit_info{cluster=%q, job_id=%q}))" $labels.cluster $labels.job_id | query | sortByLabel "rank" }}
            {{- if $i }},{{ else }}:{{ end }} rank {{ $c.Labels.rank }} ({{ $c.Labels.cause }}){{ with $c.Labels.node }} on {{ . }}{{ end }}{{ end }}.
          runbook: docs/alerts.md#gpuvitalsjobrankfailed
          runbook_url: docs/alerts.md#gpuvitalsjobrankfailed

      - alert: GpuVitalsJobStarvedByLoader
        expr: |
          (
            sum by (cluster, job_id) (rate(gpuvitals_rank_step_phase_seconds_total{phase="dataloader"}[5m]))
            / sum by (cluster, job_id) (rate(gpuvitals_rank_step_phase_seconds_total[5m])) > 0.3
          )
          * on (cluster, job_id) group_left (node, scheduler_id, name, account, workload_namespace, user) (
            topk by (cluster, job_id) (1, job_id:gpuvitals_owner_and_node:info)
            or on (cluster, job_id) group by (cluster, job_id) (gpuvitals_rank_step_phase_seconds_total)
          )
          unless on (cluster, job_id) gpuvitals_job_state{state=~"cancelled|suspended"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A job waits for its data
          description: Job {{ $labels.job_id }} spends {{ $value | humanizePercentage }} of each step in its DataLoader.
          runbook: docs/alerts.md#gpuvitalsjobstarvedbyloader
          runbook_url: docs/alerts.md#gpuvitalsjobstarvedbyloader

      # The second half catches an event before the first scrape, which increase() misses. The
      # owner is looked up as far back as the event, since the job may have gone.
      - alert: GpuVitalsJobOutOfMemory
        expr: |
          (
            topk by (cluster, job_id) (1, count_over_time(job_id:gpuvitals_owner_and_node:info[10m]))
            or on (cluster, job_id) group by (cluster, job_id) (last_over_time(gpuvitals_rank_out_of_memory_total[10m]))
          )
          and on (cluster, job_id) (
            increase(gpuvitals_rank_out_of_memory_total[10m]) > 0
            or (
              gpuvitals_rank_out_of_memory_total > 0
              unless on (cluster, job_id, rank) gpuvitals_rank_out_of_memory_total offset 10m
            )
          )
        labels:
          severity: warning
        annotations:
          summary: A job ran out of GPU memory
          description: Job {{ $labels.job_id }} had an allocation refused in the last ten minutes.
          runbook: docs/alerts.md#gpuvitalsjoboutofmemory
          runbook_url: docs/alerts.md#gpuvitalsjoboutofmemory
