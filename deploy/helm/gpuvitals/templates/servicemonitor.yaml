{{- with .Values.serviceMonitor }}
{{- if .enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "gpuvitals.metadata" (dict "root" $ "labels" .labels) }}
spec:
  selector:
    matchLabels:
      {{- include "gpuvitals.selector" $ | nindent 6 }}
  endpoints:
    {{- include "gpuvitals.endpoints" (dict "root" $ "monitor" .) | nindent 4 }}
{{- end }}
{{- end }}
