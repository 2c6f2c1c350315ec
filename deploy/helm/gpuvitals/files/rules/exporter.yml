# Every alert keeps only the labels that name its subject. The target's `pod` and `namespace` are the
# exporter's own: they would mislead, and would restart `for` at each rolling update.
groups:
  - name: gpuvitals-exporter
    rules:
      # The second half finds exporters whose scrape job has another name.
      - alert: GpuVitalsExporterDown
        expr: |
          max by (instance) (
            up{job=~".*gpuvitals.*"}
            or (up and on (job, instance) last_over_time(gpuvitals_build_info[1d]))
          ) == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape gpuvitals
          description: Nothing is known about the GPUs and jobs on {{ $labels.instance }}.
          runbook: docs/alerts.md#gpuvitalsexporterdown
          runbook_url: docs/alerts.md#gpuvitalsexporterdown

      # Looks for change, not at age, so that a node's wrong clock raises nothing.
      - alert: GpuVitalsDataStale
        expr: |
          max by (instance) (changes(gpuvitals_last_sample_timestamp_seconds[3m])) == 0
          and on (instance) gpuvitals_last_sample_timestamp_seconds
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: gpuvitals answers but has stopped sampling
          description: The readings from {{ $labels.instance }} are minutes old.
          runbook: docs/alerts.md#gpuvitalsdatastale
          runbook_url: docs/alerts.md#gpuvitalsdatastale

      - alert: GpuVitalsDriverDown
        expr: |
          max by (instance) (gpuvitals_driver_up) == 0
          unless on (instance) gpuvitals_driver_unavailable_info{reason=~"paused|hung|stale"}
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: The NVIDIA driver is unavailable
          description: NVML cannot be used on {{ $labels.instance }}. Run `gpuvitals doctor` there.
          runbook: docs/alerts.md#gpuvitalsdriverdown
          runbook_url: docs/alerts.md#gpuvitalsdriverdown

      - alert: GpuVitalsDriverHung
        expr: max by (instance) (gpuvitals_driver_unavailable_info{reason="hung"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The NVIDIA driver does not answer
          description: Calls to the driver on {{ $labels.instance }} do not return.
          runbook: docs/alerts.md#gpuvitalsdriverhung
          runbook_url: docs/alerts.md#gpuvitalsdriverhung

      - alert: GpuVitalsLeftPaused
        expr: max by (instance) (gpuvitals_driver_unavailable_info{reason="paused"})
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: gpuvitals has been paused for an hour
          description: The pause file on {{ $labels.instance }} still exists, so no GPU there is watched.
          runbook: docs/alerts.md#gpuvitalsleftpaused
          runbook_url: docs/alerts.md#gpuvitalsleftpaused

      - alert: GpuVitalsCollectorFailing
        expr: max by (instance, collector) (gpuvitals_collector_success) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A collector fails
          description: The metrics of collector {{ $labels.collector }} are missing from {{ $labels.instance }}.
          runbook: docs/alerts.md#gpuvitalscollectorfailing
          runbook_url: docs/alerts.md#gpuvitalscollectorfailing

      # The collectors then succeed with nothing to show, as if no job or owner were there.
      - alert: GpuVitalsSampleStageFailing
        expr: max by (instance, stage) (gpuvitals_sample_stage_failed_info)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A part of each sample fails
          description: The stage {{ $labels.stage }} fails on {{ $labels.instance }}, so its metrics are missing.
          runbook: docs/alerts.md#gpuvitalssamplestagefailing
          runbook_url: docs/alerts.md#gpuvitalssamplestagefailing

      - alert: GpuVitalsAttributionFailing
        expr: max by (instance, source) (gpuvitals_attribution_up) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The owners of GPUs cannot be found
          description: The source {{ $labels.source }} fails on {{ $labels.instance }}, so GPUs there may show no owner.
          runbook: docs/alerts.md#gpuvitalsattributionfailing
          runbook_url: docs/alerts.md#gpuvitalsattributionfailing

      - alert: GpuVitalsReportsNotKept
        expr: max by (instance) (gpuvitals_reports_up) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The reports of jobs cannot be written
          description: Jobs on {{ $labels.instance }} leave no report, because its state folder is full, read-only or hung.
          runbook: docs/alerts.md#gpuvitalsreportsnotkept
          runbook_url: docs/alerts.md#gpuvitalsreportsnotkept

      - alert: GpuVitalsRanksNotShown
        expr: max by (instance, tenant) (gpuvitals_probe_pages_omitted) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A node has more ranks than its exporter shows
          description: Ranks of {{ $labels.tenant }} on {{ $labels.instance }} are not watched, because the node's budget for jobs is used up.
          runbook: docs/alerts.md#gpuvitalsranksnotshown
          runbook_url: docs/alerts.md#gpuvitalsranksnotshown

      - alert: GpuVitalsSimulatedData
        expr: max by (instance) (gpuvitals_simulated) == 1
        labels:
          severity: info
        annotations:
          summary: An exporter serves simulated data
          description: '{{ $labels.instance }} runs `gpuvitals demo`. Its other alerts are not about real GPUs.'
          runbook: docs/alerts.md#gpuvitalssimulateddata
          runbook_url: docs/alerts.md#gpuvitalssimulateddata
