# Swaps the demo for this machine's GPUs. Needs the NVIDIA Container Toolkit.
services:
  gpuvitals:
    command: [serve]
    environment:
      NVIDIA_VISIBLE_DEVICES: all
      GPUVITALS_PATH_SYSFS: /host/sys
      GPUVITALS_STATE_DIR: /var/lib/gpuvitals
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}
    # The rest shows processes, their owners and training jobs. GPU readings need none of it.
    pid: host
    user: "0:0"
    cap_add: [SYS_PTRACE]
    security_opt: ["apparmor:unconfined"]
    volumes:
      - /etc/passwd:/etc/passwd:ro
      # A container's own sysfs lacks the counters of RDMA ports.
      - /sys/bus:/host/sys/bus:ro
      - /sys/class:/host/sys/class:ro
      - /sys/devices:/host/sys/devices:ro
      - state:/var/lib/gpuvitals

volumes:
  state:
