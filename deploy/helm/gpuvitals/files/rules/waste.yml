# Who holds GPUs, leaves them idle and loses time on them. The "Who wastes what" dashboard reads these.
# A team is the pod's label, else the account, else the namespace, else "none".
groups:
  - name: gpuvitals-waste-recording
    rules:
      # Name your own pod label here. The chart's value for it is prometheusRule.teamLabel.
      - record: pod:gpuvitals_team:info
        expr: |
          topk by (cluster, workload_namespace, workload_pod) (1,
            group by (cluster, workload_namespace, workload_pod, team) (
              label_replace(gpuvitals_workload_label_info{label="team", value!=""}, "team", "$1", "value", "(.*)")
            )
          )
      - record: gpu_owner:gpuvitals_team:info
        expr: |
          topk by (cluster, instance, uuid, workload_namespace, workload_pod, slurm_job_id, user) (1,
            group by (cluster, instance, uuid, workload_namespace, workload_pod, slurm_job_id, user, team) (
              gpuvitals_workload_info * on (cluster, workload_namespace, workload_pod) group_left (team)
              topk by (cluster, workload_namespace, workload_pod) (1, pod:gpuvitals_team:info)
              or on (cluster, instance, uuid, workload_namespace, workload_pod, slurm_job_id, user)
              label_replace(gpuvitals_workload_name_info{account!=""}, "team", "$1", "account", "(.*)")
              or on (cluster, instance, uuid, workload_namespace, workload_pod, slurm_job_id, user)
              label_replace(label_replace(gpuvitals_workload_info, "team", "none", "", ""), "team", "$1", "workload_namespace", "(.+)")
            )
          )
      # The owners of a shared GPU have equal parts of it, so that the teams add up to the fleet.
      - record: gpu_owner:gpuvitals_share:ratio
        expr: |
          gpu_owner:gpuvitals_team:info
          / on (cluster, instance, uuid) group_left ()
          count by (cluster, instance, uuid) (gpu_owner:gpuvitals_team:info)
      # This is 0 for a busy GPU, and absent for one whose utilisation is not measured now.
      - record: gpu_owner:gpuvitals_idle_share:ratio
        expr: |
          gpu_owner:gpuvitals_share:ratio
          * on (cluster, instance, uuid) group_left ()
          (max by (cluster, instance, uuid) (max_over_time(gpuvitals_utilization_max_ratio[5m])) < bool 0.05)
          and on (cluster, instance, uuid) gpuvitals_utilization_max_ratio
      - record: team_user:gpuvitals_held_gpus:sum
        expr: sum by (cluster, team, user) (gpu_owner:gpuvitals_share:ratio)
      - record: team_user:gpuvitals_idle_gpus:sum
        expr: sum by (cluster, team, user) (gpu_owner:gpuvitals_idle_share:ratio)
      - record: team_user:gpuvitals_unwatched_gpus:sum
        expr: |
          sum by (cluster, team, user) (
            gpu_owner:gpuvitals_share:ratio
            * on (cluster, instance, uuid, workload_namespace, workload_pod, slurm_job_id, user)
            group_left () (1 - max by (cluster, instance, uuid, workload_namespace, workload_pod, slurm_job_id, user) (gpuvitals_workload_watched))
          )

      # A job's rates outlast it by their window, so its team and its GPUs are looked up as far back.
      - record: job_id:gpuvitals_team:info
        expr: |
          topk by (cluster, job_id) (1,
            count by (cluster, job_id, team, user) (
              last_over_time(gpuvitals_rank_info[5m]) * on (cluster, workload_namespace, workload_pod) group_left (team)
              topk by (cluster, workload_namespace, workload_pod) (1, count_over_time(pod:gpuvitals_team:info[15m]))
              or on (cluster, job_id)
              last_over_time(gpuvitals_rank_info[5m]) * on (cluster, job_id) group_left (team)
              topk by (cluster, job_id) (1, label_replace(last_over_time(gpuvitals_job_info{account!=""}[5m]), "team", "$1", "account", "(.*)"))
              or on (cluster, job_id)
              label_replace(label_replace(last_over_time(gpuvitals_rank_info[5m]), "team", "none", "", ""), "team", "$1", "workload_namespace", "(.+)")
            )
          ) > bool 0
      # Each of a job's GPUs loses the wall time that the job loses. A hang is a cause of its own.
      - record: team_user_cause:gpuvitals_lost_gpus:rate5m
        expr: |
          sum by (cluster, team, user, cause) (
            max by (cluster, job_id, cause) (
              rate(gpuvitals_job_loss_seconds_total[5m])
              or label_replace(rate(gpuvitals_job_time_seconds_total{activity="hung"}[5m]), "cause", "hung", "", "")
            )
            * on (cluster, job_id) group_left ()
            count by (cluster, job_id) (group by (cluster, job_id, uuid) (last_over_time(gpuvitals_rank_info{uuid!=""}[5m])))
            * on (cluster, job_id) group_left (team, user)
            topk by (cluster, job_id) (1, job_id:gpuvitals_team:info)
          )
