{{- define "gpuvitals.relabelings" -}}
# The rules and dashboards expect this job, and an instance that outlives the pod.
- {action: replace, targetLabel: job, replacement: gpuvitals}
- {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
# These would name the exporter's own pod, start new series at each update, and push the
# workload's labels on DCGM_* series aside to exported_*.
- {action: labeldrop, regex: pod|container|namespace}
{{- end }}

{{- define "gpuvitals.exportedLabels" -}}
{{- range list "pod" "namespace" "container" }}
- {action: replace, sourceLabels: [__name__, {{ . }}], regex: "(?:DCGM|dcgm)_[^;]*;(.+)", targetLabel: exported_{{ . }}}
{{- end }}
{{- end }}

{{/* The endpoints of a ServiceMonitor or a PodMonitor. Takes root and monitor. */}}
{{- define "gpuvitals.endpoints" -}}
{{- with .monitor }}
{{- $endpoint := dict "port" "metrics" "interval" .interval "scheme" (empty $.root.Values.tls.secretName | ternary "http" "https") }}
{{- $relabelings := concat (include "gpuvitals.relabelings" $.root | fromYamlArray) (.endpoint.relabelings | default list) }}
{{- $ours := dict "relabelings" $relabelings }}
{{- if $.root.Values.dcgm.exportedLabels }}
{{- $_ := set $ours "metricRelabelings" (concat (include "gpuvitals.exportedLabels" $.root | fromYamlArray) (.endpoint.metricRelabelings | default list)) }}
{{- end }}
{{- mergeOverwrite $endpoint .endpoint $ours | list | toYaml }}
{{- end }}
{{- end }}
