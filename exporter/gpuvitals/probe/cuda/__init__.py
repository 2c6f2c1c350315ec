"""Launch latency and memory, read in the job's own CUDA context. Nothing here creates one."""

LAUNCH_METHODS = ("auto", "canary", "cupti", "off")
