image:
  # Required. Build the Dockerfile and push it to a registry that your nodes can pull from.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  # Such as sha256:4f0c… It decides which image runs, whatever the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# full:        every feature, with no privileged container. Needs a namespace at the Pod Security
#              level "privileged", because of hostPID and the host mounts.
# device-only: GPU readings alone. Passes Pod Security "restricted".
profile: full

nameOverride: ""
fullnameOverride: ""

## Scheduling

# The runtime that mounts the driver. Use "" where NVIDIA's is the default runtime.
runtimeClassName: nvidia
dra:
  # Gets the GPUs through an admin claim on this DeviceClass, where there is no runtime class.
  deviceClass: ""
# The exporter runs on nodes that have any of these labels. [] means every node.
gpuNodeLabels:
  - nvidia.com/gpu.present
  - feature.node.kubernetes.io/pci-10de.present
  - feature.node.kubernetes.io/pci-0300_10de.present
  - feature.node.kubernetes.io/pci-0302_10de.present
# Replaces gpuNodeLabels when set, and also the rule that takes the pod off a node while the GPU
# Operator upgrades its driver. To narrow the nodes and keep both, use nodeSelector.
affinity: {}
nodeSelector: {}
# A node that was tainted for a bad GPU is the one most worth watching.
tolerations:
  - operator: Exists
priorityClassName: ""
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%

# The memory limit leaves room for a CUDA context. There is no CPU limit, because throttling would
# make healthy driver calls look slow.
resources:
  requests:
    cpu: 20m
    memory: 64Mi
  limits:
    memory: 1Gi

## The exporter. An empty value leaves the flag at its default.

port: 9477
sampleInterval: ""   # --sample.interval
sampleTimeout: ""    # --sample.timeout
sampleWindow: ""     # --sample.window
latencyWindow: ""    # --latency.window
jobHangAfter: ""     # --job.hang-after
jobRetention: ""     # --job.retention
# --cuda.memory: auto, hold or off. The device-only profile defaults to off, because it cannot
# tell whether an idle GPU is allocated to a pod.
cudaMemory: ""
logLevel: ""         # --log.level
logFormat: ""        # --log.format
enableSd: false      # --web.enable-sd
allowOrigins: []     # --web.allow-origin
gpmActivity: true    # --gpm.activity
expectGpus: ""       # --expect-gpus
rdmaExclude: []      # --rdma.exclude
collectorSet: ""     # --collector-set: full, or lean for large fleets
# Collectors to switch on or off by name, such as {process: false}.
collectors: {}

dcgm:
  # Also export dcgm-exporter's names: classic, "4.8.3" or "4.9".
  compat: ""
  # The text of its counters file: --set-file dcgm.counters=FILE
  counters: ""
  # Has the ServiceMonitor copy pod, namespace and container to exported_pod and so on.
  exportedLabels: false

# Ends the container when only a new one can get the driver, as after a boot on which the pod came
# up first (--driver.exit-for-restart).
restartForDriver: true

## Training jobs (full profile only)

# Adds the probe to new pods that ask for GPUs, through a MutatingAdmissionPolicy. That needs
# Kubernetes 1.36, or 1.34 with the beta switched on. The label gpuvitals/watch, on a pod or a
# namespace, opts in with "true" and out with "false".
injection:
  enabled: false
  # These are watched with no label. ["*"] means all.
  namespaces: []
  # These are never watched, and nor is the release's own.
  excludeNamespaces: [kube-system]
  # Leaves pods alone until an exporter has run from this image, so that a wrong image holds no job
  # up. Switch it off if your GPU nodes scale down to none.
  waitForExporter: true

# Lets the exporter get pods from the API server. It then names unwatched jobs too.
apiServer:
  enabled: false
  # The pod labels to export, such as [team, kueue.x-k8s.io/queue-name].
  podLabels: []

## Access to the node (full profile only)

# SYS_PTRACE opens /proc/PID/root, through which the pages of probes in other pods are read.
capabilities: [SYS_PTRACE]
hostPaths:
  # The kubelet's socket, which says which pod each GPU is allocated to.
  podResources: /var/lib/kubelet/pod-resources
  # Its folder names turn the pod id in a process's cgroup into a namespace and a pod name.
  podLogs: /var/log/pods
  # While a file named "pause" is in this folder, the exporter releases the driver.
  pause: /run/gpuvitals
  # Keeps the reports of jobs, and lasting faults, across restarts. It is the one writable mount.
  state: /var/lib/gpuvitals
  # A pod's own sysfs lacks the counters of RDMA ports. Only bus, class and devices are mounted.
  sysfs: /sys
  # Where a scheduler's prolog lists each GPU's jobs (--dcgm.hpc-job-mapping-dir).
  hpcJobMapping: ""
  # A folder with the driver's libraries in lib64, where no container runtime mounts them.
  driver: ""
# Serves `port` on the node's address, where the other nodes of a training job look for it.
hostPort: true
# Also reads XIDs and NVSwitch errors from /dev/kmsg. This makes the container privileged.
kernelLog: false
# Gives access to MIG instances. `true` adds SYS_ADMIN, which is enough for NVIDIA's legacy hook.
# Under CDI, which is now NVIDIA's default, use `privileged`.
migMonitoring: false

## Security

# Each key replaces the profile's own, and null removes it.
podSecurityContext: {}
securityContext: {}
hostNetwork: false
openshift:
  # The SecurityContextConstraints that the pod's account may use.
  securityContextConstraints: ""

tls:
  # A Secret with tls.crt and tls.key. A renewed certificate is picked up without a restart.
  secretName: ""
  # Accepts only clients with a certificate signed by the Secret's ca.crt.
  requireClientCertificate: false
# User names and bcrypt hashes, as made by `htpasswd -nBC 10 USER`.
basicAuthUsers: {}
peers:
  # A Secret with client.yml (--client.config.file) and the files that it names. It is mounted at
  # /etc/gpuvitals/client. Exporters need it to read each other once TLS or passwords are on.
  clientConfigSecretName: ""
  # The CIDRs of your nodes. Credentials go only there, and the NetworkPolicy admits them.
  allow: []

networkPolicy:
  enabled: false
  # Who may scrape, as NetworkPolicy peers.
  from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

## Prometheus and Grafana

service:
  annotations: {}

# These three need the Prometheus Operator. Its selectors often want a label such as
# {release: kube-prometheus-stack}.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # Added to the endpoint: tlsConfig, basicAuth, metricRelabelings and so on.
  endpoint: {}
# The same, in place of serviceMonitor.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
  endpoint: {}
prometheusRule:
  enabled: false
  # Of the PrometheusRule object, for the Operator's ruleSelector.
  labels: {}
  # Where your copy of docs/alerts.md can be read. Each alert's runbook_url adds its anchor to this.
  runbookUrl: ""
  # Added to every alert.
  alertLabels: {}
  # By name, e.g. {GpuVitalsJobSlow: {enabled: false}, GpuVitalsJobHung: {labels: {severity: warning}}}
  alerts: {}
  # The pod label that names a team in "Who wastes what". List it in apiServer.podLabels too.
  teamLabel: team

# One ConfigMap for each dashboard, for Grafana's sidecar.
dashboards:
  enabled: false
  # Defaults to the release's namespace.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

## Anything else

podLabels: {}
podAnnotations: {}
livenessProbe:
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  periodSeconds: 5
  timeoutSeconds: 5
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
