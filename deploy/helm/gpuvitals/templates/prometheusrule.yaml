{{- if .Values.prometheusRule.enabled -}}
{{- $chosen := .Values.prometheusRule }}
{{- /* `helm upgrade --reuse-values` from an older release leaves the newer values unset. */}}
{{- $alerts := $chosen.alerts | default dict }}
{{- $teamMatcher := printf "label=%q" ($chosen.teamLabel | default "team") }}
{{- $names := list }}
{{- $groups := list }}
{{- range $path, $_ := .Files.Glob "files/rules/*.yml" }}
  {{- range $group := ($.Files.Get $path | replace `label="team"` $teamMatcher | fromYaml).groups }}
    {{- $kept := list }}
    {{- range $rule := $group.rules }}
      {{- $own := get $alerts ($rule.alert | default "") | default dict }}
      {{- if $rule.alert }}
        {{- $names = append $names $rule.alert }}
        {{- $_ := mergeOverwrite $rule.labels ($chosen.alertLabels | default dict) ($own.labels | default dict) }}
        {{- with $chosen.runbookUrl }}
          {{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) }}
        {{- end }}
      {{- end }}
      {{- if dig "enabled" true $own }}
        {{- $kept = append $kept $rule }}
      {{- end }}
    {{- end }}
    {{- if $kept }}
      {{- $groups = append $groups (set $group "rules" $kept) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $name, $_ := $alerts }}
  {{- if not (has $name $names) }}
    {{- fail (printf "prometheusRule.alerts: there is no alert named %s. docs/alerts.md lists them." $name) }}
  {{- end }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "gpuvitals.metadata" (dict "root" . "labels" $chosen.labels) }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
