# Sets every value of the chart that changes what is rendered.
image:
  repository: registry.example.com:5000/gpuvitals
  tag: "7"
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pullSecrets: [{name: registry}]
runtimeClassName: ""
nodeSelector: {pool: gpu}
priorityClassName: system-node-critical
port: 9400
sampleInterval: 500ms
sampleTimeout: 10s
sampleWindow: 30s
jobRetention: 10m
latencyWindow: 2m
jobHangAfter: 1m30s
cudaMemory: hold
logLevel: debug
logFormat: json
enableSd: true
allowOrigins: ["https://gpus.example.com"]
gpmActivity: false
expectGpus: 8
rdmaExclude: ["mlx5_bond_*", "mlx5_3:1"]
collectorSet: lean
hostPaths: {hpcJobMapping: /var/spool/gpu-jobs, driver: /opt/nvidia}
collectors: {process: false, device: true}
dcgm:
  compat: 4.9
  exportedLabels: true
  counters: |
    DCGM_FI_DEV_GPU_TEMP, gauge, GPU temperature (in C).
kernelLog: true
migMonitoring: true
injection: {enabled: true, namespaces: [research], excludeNamespaces: [serving]}
apiServer: {enabled: true, podLabels: [team, kueue.x-k8s.io/queue-name]}
dra: {deviceClass: gpu.nvidia.com}
hostNetwork: true
podSecurityContext: {supplementalGroups: [44]}
securityContext: {seLinuxOptions: {type: spc_t}}
openshift: {securityContextConstraints: privileged}
tls: {secretName: tls, requireClientCertificate: true}
basicAuthUsers:
  prometheus: $2b$04$abcdefghijklmnopqrstuuabcdefghijklmnopqrstuvwxyz01234
peers:
  clientConfigSecretName: client
  allow: [192.0.2.0/24, "2001:db8::/32"]
networkPolicy: {enabled: true}
service:
  annotations: {example.com/team: research}
serviceMonitor:
  enabled: true
  labels: {release: prometheus}
  endpoint:
    tlsConfig: {serverName: gpuvitals}
    relabelings: [{targetLabel: cluster, replacement: east}]
prometheusRule: {enabled: true}
dashboards:
  enabled: true
  annotations: {grafana_folder: GPUs}
podLabels: {team: research}
podAnnotations: {example.com/team: research}
extraArgs: [--path.sysfs=/sys]
extraEnv: [{name: TZ, value: UTC}]
extraVolumes: [{name: scratch, emptyDir: {}}]
extraVolumeMounts: [{name: scratch, mountPath: /scratch}]
