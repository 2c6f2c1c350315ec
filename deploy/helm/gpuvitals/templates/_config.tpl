{{/* The file for --web.config.file, or nothing. */}}
{{- define "gpuvitals.webConfig" -}}
{{- if .Values.tls.secretName }}
tls_server_config:
  cert_file: /etc/gpuvitals/tls/tls.crt
  key_file: /etc/gpuvitals/tls/tls.key
  {{- if .Values.tls.requireClientCertificate }}
  client_ca_file: /etc/gpuvitals/tls/ca.crt
  client_auth_type: RequireAndVerifyClientCert
  {{- end }}
{{- end }}
{{- with .Values.basicAuthUsers }}
basic_auth_users:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The files under /etc/gpuvitals/config as a Secret's data, or nothing. */}}
{{- define "gpuvitals.configFiles" -}}
{{- with include "gpuvitals.webConfig" . }}
web.yml: {{ b64enc . }}
{{- end }}
{{- with .Values.dcgm.counters }}
counters.csv: {{ b64enc . }}
{{- end }}
{{- end }}

{{- define "gpuvitals.args" -}}
{{- $full := eq .Values.profile "full" }}
{{- /* YAML reads a bare `off` as false. */}}
{{- $cudaMemory := toString .Values.cudaMemory | replace "false" "off" }}
{{- $flags := dict
  "collector-set" .Values.collectorSet
  "cuda.memory" ($cudaMemory | default ($full | ternary "" "off"))
  "dcgm.compat" .Values.dcgm.compat
  "job.hang-after" .Values.jobHangAfter
  "job.retention" .Values.jobRetention
  "latency.window" .Values.latencyWindow
  "log.format" .Values.logFormat
  "log.level" .Values.logLevel
  "sample.interval" .Values.sampleInterval
  "sample.timeout" .Values.sampleTimeout
  "sample.window" .Values.sampleWindow
}}
- serve
{{- range $flag, $value := $flags }}
{{- if $value }}
- --{{ $flag }}={{ $value }}
{{- end }}
{{- end }}
{{- range $name, $enabled := .Values.collectors }}
- --{{ $enabled | ternary "" "no-" }}collector.{{ $name }}
{{- end }}
{{- if and $full .Values.hostPaths.hpcJobMapping }}
- --dcgm.hpc-job-mapping-dir=/var/lib/job-mapping
{{- end }}
{{- if not .Values.gpmActivity }}
- --no-gpm.activity
{{- end }}
{{- range .Values.allowOrigins }}
- {{ printf "--web.allow-origin=%s" . | quote }}
{{- end }}
{{- if .Values.enableSd }}
- --web.enable-sd
{{- end }}
{{- if include "gpuvitals.webConfig" . }}
- --web.config.file=/etc/gpuvitals/config/web.yml
{{- end }}
{{- if .Values.dcgm.counters }}
- --dcgm.counters=/etc/gpuvitals/config/counters.csv
{{- end }}
{{- range .Values.peers.allow }}
- {{ printf "--peers.allow=%s" . | quote }}
{{- end }}
{{- with .Values.extraArgs }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Every volume of ours, each with the path at which it is mounted read-only. */}}
{{- define "gpuvitals.volumes" -}}
{{- if eq .Values.profile "full" }}
{{- with .Values.hostPaths.podResources }}
# The folder and not the socket, which the kubelet replaces when it restarts.
- name: pod-resources
  mountPath: /var/lib/kubelet/pod-resources
  hostPath: {path: {{ quote . }}, type: Directory}
{{- end }}
{{- with .Values.hostPaths.podLogs }}
- name: pod-logs
  mountPath: /var/log/pods
  hostPath: {path: {{ quote . }}, type: Directory}
{{- end }}
{{- with .Values.hostPaths.pause }}
- name: pause
  mountPath: /run/gpuvitals
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- with .Values.hostPaths.state }}
- name: state
  mountPath: /var/lib/gpuvitals
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- with $sysfs := .Values.hostPaths.sysfs }}
{{- /* All of sysfs would bring the cgroups along, which a read-only mount leaves writable. */}}
{{- range list "bus" "class" "devices" }}
- name: sysfs-{{ . }}
  mountPath: /host/sys/{{ . }}
  hostPath: {path: {{ printf "%s/%s" $sysfs . | quote }}, type: Directory}
{{- end }}
{{- end }}
{{- with .Values.hostPaths.driver }}
{{- /* An installer fills the folder, and may do so after this pod has started. */}}
- name: driver-libraries
  mountPath: /usr/local/nvidia
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- with .Values.hostPaths.hpcJobMapping }}
- name: job-mapping
  mountPath: /var/lib/job-mapping
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
{{- $secrets := dict
  "config" (empty (include "gpuvitals.configFiles" .) | ternary "" (include "gpuvitals.fullname" .))
  "tls" .Values.tls.secretName
  "client" .Values.peers.clientConfigSecretName
}}
{{- range $name, $secret := $secrets }}
{{- if $secret }}
- name: {{ $name }}
  mountPath: /etc/gpuvitals/{{ $name }}
  secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
{{- end }}
{{- end }}
{{- end }}

{{/* The kubelet's check of `path`, which needs no password or client certificate. */}}
{{- define "gpuvitals.probe" -}}
httpGet:
  path: {{ .path }}
  port: metrics
  scheme: {{ empty .tls.secretName | ternary "HTTP" "HTTPS" }}
{{ toYaml .timing }}
{{- end }}
