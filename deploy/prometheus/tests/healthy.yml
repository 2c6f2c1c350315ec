# Two hours of a busy, healthy node, with its ordinary blemishes: one missed scrape, a power cap,
# a moment of heat, an application's XID, a fabric that is slow to come up and a brief straggler.
rule_files: [../rules/*.yml]
evaluation_interval: 1m
tests:
  - name: no alert ever fires
    interval: 1m
    input_series:
      - series: up{job="gpuvitals", instance="node-a"}
        values: 1x60 0 1x60
      - series: gpuvitals_build_info{job="gpuvitals", instance="node-a"}
        values: 1x120
      - series: gpuvitals_simulated{instance="node-a"}
        values: 0x120
      - series: gpuvitals_reports_up{instance="node-a"}
        values: 1x120
      - series: gpuvitals_last_sample_timestamp_seconds{instance="node-a"}
        values: 0+60x120
      - series: gpuvitals_driver_up{instance="node-a"}
        values: 1x120
      - series: gpuvitals_collector_success{instance="node-a", collector="device"}
        values: 1x120
      - series: gpuvitals_attribution_up{instance="node-a", source="kubelet"}
        values: 1x120
      - series: gpuvitals_gpu_info{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 1x120
      - series: gpuvitals_source_up{instance="node-a", gpu="1", uuid="GPU-1", source="nvml"}
        values: 1x120
      - series: gpuvitals_source_unavailable_info{instance="node-a", gpu="1", uuid="GPU-1", source="cuda", reason="busy"}
        values: 1x120
      - series: gpuvitals_temperature_celsius{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 78x120
      - series: gpuvitals_slowdown_temperature_celsius{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 89x120
      - series: gpuvitals_memory_used_bytes{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 76e9x120
      - series: gpuvitals_memory_free_bytes{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 8e9x120
      - series: gpuvitals_utilization_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0.98x120
      - series: gpuvitals_utilization_max_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 1x120
      - series: gpuvitals_workload_watched{instance="node-a", gpu="1", uuid="GPU-1", workload_namespace="research", workload_pod="train-0"}
        values: 0x120
      - series: gpuvitals_utilization_mean_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0.99x120
      - series: gpuvitals_sm_active_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0.8x120
      - series: gpuvitals_power_max_watts{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 650x120
      - series: gpuvitals_power_limit_watts{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 700x120
      - series: gpuvitals_memory_controller_utilization_ratio{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0.4x120
      - series: gpuvitals_workload_info{instance="node-a", gpu="1", uuid="GPU-1", workload_namespace="research", workload_pod="train-0"}
        values: 1x120
      - series: gpuvitals_throttle_active{instance="node-a", gpu="1", uuid="GPU-1", reason="power_cap"}
        values: 1x120
      - series: gpuvitals_throttle_active{instance="node-a", gpu="1", uuid="GPU-1", reason="sw_thermal"}
        values: 0x50 1 0x69
      - series: gpuvitals_throttle_active{instance="node-a", gpu="1", uuid="GPU-1", reason="hw_power_brake"}
        values: 0x120
      - series: gpuvitals_xid_info{instance="node-a", gpu="1", uuid="GPU-1", xid="13", severity="application"}
        values: 1x120
      - series: gpuvitals_xid_last_timestamp_seconds{instance="node-a", gpu="1", uuid="GPU-1", xid="13"}
        values: 0x120
      - series: gpuvitals_xid_stray_errors_total{instance="node-a", pci_bus_id="00000000:3C:00.0", xid="31"}
        values: 1x120
      - series: gpuvitals_ecc_errors_total{instance="node-a", gpu="1", uuid="GPU-1", kind="corrected"}
        values: 0+1x120
      - series: gpuvitals_ecc_errors_total{instance="node-a", gpu="1", uuid="GPU-1", kind="uncorrected"}
        values: 0x120
      - series: gpuvitals_row_remap_pending{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x120
      - series: gpuvitals_retired_pages_pending{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x120
      - series: gpuvitals_row_remap_failed{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0x120
      - series: gpuvitals_fabric_healthy{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0 0 1x118
      - series: gpuvitals_temperature_margin_celsius{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 11x120
      - series: gpuvitals_health_reason_info{instance="node-a", gpu="1", uuid="GPU-1", reason="thermal_slowdown"}
        values: _x51 1 stale
      - series: gpuvitals_node_fault_info{instance="node-a", component="mlx5_0 port 1", reason="rdma_port_dropped", state="degraded"}
        values: _x20 1x15 stale
      - series: gpuvitals_pcie_replays_total{instance="node-a", gpu="1", uuid="GPU-1"}
        values: 0+1x120
      - series: gpuvitals_nvlink_errors_total{instance="node-a", gpu="1", uuid="GPU-1", kind="replay"}
        values: 4x120
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="straggler"}
        values: 0x30 1 1 0x88
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="hung"}
        values: 0x120
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="failed"}
        values: 0x120
      - series: gpuvitals_job_state{instance="node-a", job_id="run-7", state="healthy"}
        values: 1x30 0 0 1x88
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="dataloader"}
        values: 0+3x120
      - series: gpuvitals_rank_step_phase_seconds_total{instance="node-a", job_id="run-7", rank="0", phase="compute"}
        values: 0+57x120
      - series: gpuvitals_rank_out_of_memory_total{instance="node-a", job_id="run-7", rank="0"}
        values: 0x120
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[2h])
        eval_time: 2h
        exp_samples: []
