{{- with .Values.podMonitor }}
{{- if .enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "gpuvitals.metadata" (dict "root" $ "labels" .labels) }}
spec:
  selector:
    matchLabels:
      {{- include "gpuvitals.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    {{- include "gpuvitals.endpoints" (dict "root" $ "monitor" .) | nindent 4 }}
{{- end }}
{{- end }}
