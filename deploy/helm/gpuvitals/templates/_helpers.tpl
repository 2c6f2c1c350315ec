{{- define "gpuvitals.name" -}}
{{ .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{- define "gpuvitals.fullname" -}}
{{- $name := include "gpuvitals.name" . }}
{{- $default := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $default | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* The name of an object that is in no namespace, and so must differ between releases. */}}
{{- define "gpuvitals.clusterName" -}}
{{- $name := include "gpuvitals.fullname" . }}
{{- eq $name .Release.Namespace | ternary $name (printf "%s.%s" $name .Release.Namespace) }}
{{- end }}

{{- define "gpuvitals.image" -}}
{{- with .Values.image }}
{{- /* A values file gives a numeric tag as a float, which would print as 2.0261225e+07. */}}
{{- $tag := kindIs "float64" .tag | ternary (int64 .tag) .tag | default $.Chart.AppVersion }}
{{- .repository }}:{{ $tag }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{- define "gpuvitals.selector" -}}
app.kubernetes.io/name: {{ include "gpuvitals.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuvitals.labels" -}}
{{ include "gpuvitals.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* An object's metadata. Takes root, and optionally suffix, namespace, labels and annotations. */}}
{{- define "gpuvitals.metadata" -}}
metadata:
  name: {{ include "gpuvitals.fullname" .root }}{{ .suffix }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  labels:
    {{- merge (include "gpuvitals.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Refuses values that would be ignored, stall an update, or protect less than they suggest. */}}
{{- define "gpuvitals.validate" -}}
{{- if not .Values.image.repository }}
{{- fail "set image.repository to where you pushed the image built from the Dockerfile" }}
{{- end }}
{{- range $name := list "kernelLog" "migMonitoring" }}
{{- if and (get $.Values $name) (ne $.Values.profile "full") }}
{{- fail (printf "%s needs profile=full" $name) }}
{{- end }}
{{- end }}
{{- $surge := dig "rollingUpdate" "maxSurge" 0 (.Values.updateStrategy | default dict) | toString | trimSuffix "%" | int }}
{{- if and $surge .Values.hostPort (eq .Values.profile "full") }}
{{- fail "maxSurge needs hostPort=false, or the new pod waits forever for the old one's port" }}
{{- end }}
{{- if and $surge .Values.hostNetwork }}
{{- fail "maxSurge needs hostNetwork=false, or the new pod waits forever for the old one's port" }}
{{- end }}
{{- range $name, $value := dict "injection.enabled" .Values.injection.enabled "apiServer.enabled" .Values.apiServer.enabled "hostPaths.driver" .Values.hostPaths.driver }}
{{- if and $value (ne $.Values.profile "full") }}
{{- fail (printf "%s needs profile=full" $name) }}
{{- end }}
{{- end }}
{{- if and .Values.injection.namespaces (not .Values.injection.enabled) }}
{{- fail "injection.namespaces needs injection.enabled" }}
{{- end }}
{{- if and .Values.apiServer.podLabels (not .Values.apiServer.enabled) }}
{{- fail "apiServer.podLabels needs apiServer.enabled, which lets the exporter read pods" }}
{{- end }}
{{- if and .Values.serviceMonitor.enabled .Values.podMonitor.enabled }}
{{- fail "enable serviceMonitor or podMonitor, since both would scrape each node twice" }}
{{- end }}
{{- if and .Values.tls.requireClientCertificate (not .Values.tls.secretName) }}
{{- fail "tls.requireClientCertificate needs tls.secretName" }}
{{- end }}
{{- if and .Values.dcgm.counters (not .Values.dcgm.compat) }}
{{- fail "dcgm.counters needs dcgm.compat" }}
{{- end }}
{{- if and .Values.peers.clientConfigSecretName (not .Values.peers.allow) }}
{{- fail "peers.clientConfigSecretName needs peers.allow, the CIDRs of your nodes" }}
{{- end }}
{{- end }}
