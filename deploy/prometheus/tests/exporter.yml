rule_files: [../rules/exporter.yml]
evaluation_interval: 1m
tests:
  - name: a target that stops answering, and comes back
    interval: 1m
    input_series:
      - series: up{job="monitoring/gpuvitals", instance="node-a"}
        values: 1x4 0x9 1x15
      - series: up{job="node", instance="node-b"}
        values: 0x30
    alert_rule_test:
      - {alertname: GpuVitalsExporterDown, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsExporterDown, eval_time: 7m, exp_alerts: []}
      - alertname: GpuVitalsExporterDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a}
            exp_annotations:
              summary: Prometheus cannot scrape gpuvitals
              description: Nothing is known about the GPUs and jobs on node-a.
              runbook: docs/alerts.md#gpuvitalsexporterdown
              runbook_url: docs/alerts.md#gpuvitalsexporterdown
      - {alertname: GpuVitalsExporterDown, eval_time: 16m, exp_alerts: []}

  - name: an exporter whose scrape job has another name
    interval: 1m
    input_series:
      - series: up{job="gpus", instance="node-a"}
        values: 1x4 0x9 1x15
      - series: gpuvitals_build_info{job="gpus", instance="node-a"}
        values: 1x4 stale
    alert_rule_test:
      - {alertname: GpuVitalsExporterDown, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsExporterDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a}
            exp_annotations:
              summary: Prometheus cannot scrape gpuvitals
              description: Nothing is known about the GPUs and jobs on node-a.
              runbook: docs/alerts.md#gpuvitalsexporterdown
              runbook_url: docs/alerts.md#gpuvitalsexporterdown
      - {alertname: GpuVitalsExporterDown, eval_time: 16m, exp_alerts: []}

  - name: samples stop and resume on a node whose clock is a day behind
    interval: 1m
    input_series:
      - series: gpuvitals_last_sample_timestamp_seconds{instance="node-a"}
        values: -86400+60x4 -86160x9 -85500+60x9
    alert_rule_test:
      - {alertname: GpuVitalsDataStale, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsDataStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a}
            exp_annotations:
              summary: gpuvitals answers but has stopped sampling
              description: The readings from node-a are minutes old.
              runbook: docs/alerts.md#gpuvitalsdatastale
              runbook_url: docs/alerts.md#gpuvitalsdatastale
      - {alertname: GpuVitalsDataStale, eval_time: 16m, exp_alerts: []}

  - name: an exporter that is gone is not also stale
    interval: 1m
    input_series:
      - series: gpuvitals_last_sample_timestamp_seconds{instance="node-a"}
        values: 0+60x4 stale
    alert_rule_test:
      - {alertname: GpuVitalsDataStale, eval_time: 7m, exp_alerts: []}
      - {alertname: GpuVitalsDataStale, eval_time: 8m, exp_alerts: []}
      - {alertname: GpuVitalsDataStale, eval_time: 9m, exp_alerts: []}
      - {alertname: GpuVitalsDataStale, eval_time: 10m, exp_alerts: []}

  - name: the driver fails for changing reasons, then works
    interval: 1m
    input_series:
      - series: gpuvitals_driver_up{instance="node-a"}
        values: 1x4 0x9 1x15
      - series: gpuvitals_driver_unavailable_info{instance="node-a", reason="crashed"}
        values: _x5 1 1 stale
      - series: gpuvitals_driver_unavailable_info{instance="node-a", reason="version_mismatch"}
        values: _x7 1x7 stale
    alert_rule_test:
      - {alertname: GpuVitalsDriverDown, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsDriverDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a}
            exp_annotations:
              summary: The NVIDIA driver is unavailable
              description: NVML cannot be used on node-a. Run `gpuvitals doctor` there.
              runbook: docs/alerts.md#gpuvitalsdriverdown
              runbook_url: docs/alerts.md#gpuvitalsdriverdown
      - {alertname: GpuVitalsDriverDown, eval_time: 16m, exp_alerts: []}

  - name: a pause is not a fault
    interval: 1m
    input_series:
      - series: gpuvitals_driver_up{instance="node-a"}
        values: 0x20
      - series: gpuvitals_driver_unavailable_info{instance="node-a", reason="paused"}
        values: 1x20
    alert_rule_test:
      - {alertname: GpuVitalsDriverDown, eval_time: 15m, exp_alerts: []}

  - name: the driver hangs, then answers
    interval: 1m
    input_series:
      - series: gpuvitals_driver_unavailable_info{instance="node-a", reason="hung"}
        values: _x5 1x9 stale
    alert_rule_test:
      - {alertname: GpuVitalsDriverHung, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsDriverHung, eval_time: 6m, exp_alerts: []}
      - alertname: GpuVitalsDriverHung
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: node-a}
            exp_annotations:
              summary: The NVIDIA driver does not answer
              description: Calls to the driver on node-a do not return.
              runbook: docs/alerts.md#gpuvitalsdriverhung
              runbook_url: docs/alerts.md#gpuvitalsdriverhung
      - {alertname: GpuVitalsDriverHung, eval_time: 16m, exp_alerts: []}

  - name: a pause file is forgotten, then removed
    interval: 1m
    input_series:
      - series: gpuvitals_driver_unavailable_info{instance="node-a", reason="paused"}
        values: _x5 1x70 stale
    alert_rule_test:
      - {alertname: GpuVitalsLeftPaused, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsLeftPaused, eval_time: 30m, exp_alerts: []}
      - alertname: GpuVitalsLeftPaused
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a}
            exp_annotations:
              summary: gpuvitals has been paused for an hour
              description: The pause file on node-a still exists, so no GPU there is watched.
              runbook: docs/alerts.md#gpuvitalsleftpaused
              runbook_url: docs/alerts.md#gpuvitalsleftpaused
      - {alertname: GpuVitalsLeftPaused, eval_time: 77m, exp_alerts: []}

  - name: a collector fails, then works
    interval: 1m
    input_series:
      - series: gpuvitals_collector_success{instance="node-a", collector="rank"}
        values: 1x4 0x14 1x15
    alert_rule_test:
      - {alertname: GpuVitalsCollectorFailing, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsCollectorFailing, eval_time: 10m, exp_alerts: []}
      - alertname: GpuVitalsCollectorFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, collector: rank}
            exp_annotations:
              summary: A collector fails
              description: The metrics of collector rank are missing from node-a.
              runbook: docs/alerts.md#gpuvitalscollectorfailing
              runbook_url: docs/alerts.md#gpuvitalscollectorfailing
      - {alertname: GpuVitalsCollectorFailing, eval_time: 21m, exp_alerts: []}

  - name: the kubelet cannot be asked, then can
    interval: 1m
    input_series:
      - series: gpuvitals_attribution_up{instance="node-a", source="kubelet"}
        values: 1x4 0x19 1x15
    alert_rule_test:
      - {alertname: GpuVitalsAttributionFailing, eval_time: 4m, exp_alerts: []}
      - {alertname: GpuVitalsAttributionFailing, eval_time: 15m, exp_alerts: []}
      - alertname: GpuVitalsAttributionFailing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, source: kubelet}
            exp_annotations:
              summary: The owners of GPUs cannot be found
              description: The source kubelet fails on node-a, so GPUs there may show no owner.
              runbook: docs/alerts.md#gpuvitalsattributionfailing
              runbook_url: docs/alerts.md#gpuvitalsattributionfailing
      - {alertname: GpuVitalsAttributionFailing, eval_time: 26m, exp_alerts: []}

  - name: the demo takes a real exporter's place for a while
    interval: 1m
    input_series:
      - series: gpuvitals_simulated{instance="node-a"}
        values: 0x4 1x4 0x15
    alert_rule_test:
      - {alertname: GpuVitalsSimulatedData, eval_time: 4m, exp_alerts: []}
      - alertname: GpuVitalsSimulatedData
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: info, instance: node-a}
            exp_annotations:
              summary: An exporter serves simulated data
              description: node-a runs `gpuvitals demo`. Its other alerts are not about real GPUs.
              runbook: docs/alerts.md#gpuvitalssimulateddata
              runbook_url: docs/alerts.md#gpuvitalssimulateddata
      - {alertname: GpuVitalsSimulatedData, eval_time: 11m, exp_alerts: []}

  - name: jobs cannot be read for a while
    interval: 1m
    input_series:
      - series: gpuvitals_sample_stage_failed_info{instance="node-a", stage="jobs"}
        values: _x5 1x14 stale
    alert_rule_test:
      - {alertname: GpuVitalsSampleStageFailing, eval_time: 10m, exp_alerts: []}
      - alertname: GpuVitalsSampleStageFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, stage: jobs}
            exp_annotations:
              summary: A part of each sample fails
              description: The stage jobs fails on node-a, so its metrics are missing.
              runbook: docs/alerts.md#gpuvitalssamplestagefailing
              runbook_url: docs/alerts.md#gpuvitalssamplestagefailing
      - {alertname: GpuVitalsSampleStageFailing, eval_time: 21m, exp_alerts: []}

  - name: the state folder is full for a while
    interval: 1m
    input_series:
      - series: gpuvitals_reports_up{instance="node-a"}
        values: 1x4 0x19 1x5
    alert_rule_test:
      - {alertname: GpuVitalsReportsNotKept, eval_time: 15m, exp_alerts: []}
      - alertname: GpuVitalsReportsNotKept
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a}
            exp_annotations:
              summary: The reports of jobs cannot be written
              description: Jobs on node-a leave no report, because its state folder is full, read-only or hung.
              runbook: docs/alerts.md#gpuvitalsreportsnotkept
              runbook_url: docs/alerts.md#gpuvitalsreportsnotkept
      - {alertname: GpuVitalsReportsNotKept, eval_time: 27m, exp_alerts: []}

  - name: one namespace starts more ranks than the node shows, and then ends them
    interval: 1m
    input_series:
      - series: gpuvitals_probe_pages_omitted{instance="node-a", tenant="research"}
        values: _x5 40x14 stale
    alert_rule_test:
      - {alertname: GpuVitalsRanksNotShown, eval_time: 14m, exp_alerts: []}
      - alertname: GpuVitalsRanksNotShown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: node-a, tenant: research}
            exp_annotations:
              summary: A node has more ranks than its exporter shows
              description: Ranks of research on node-a are not watched, because the node's budget for jobs is used up.
              runbook: docs/alerts.md#gpuvitalsranksnotshown
              runbook_url: docs/alerts.md#gpuvitalsranksnotshown
      - {alertname: GpuVitalsRanksNotShown, eval_time: 21m, exp_alerts: []}
