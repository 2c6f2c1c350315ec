{{/* `ours` as YAML, with each key of `theirs` in place of our own. A null removes the key. */}}
{{- define "gpuvitals.overridden" -}}
{{- $result := .ours }}
{{- range $key, $value := .theirs }}
{{- $_ := set $result $key $value }}
{{- if kindIs "invalid" $value }}
{{- $_ := unset $result $key }}
{{- end }}
{{- end }}
{{- toYaml $result }}
{{- end }}

{{- define "gpuvitals.podSecurityContext" -}}
{{- $ours := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532 }}
{{- if eq .Values.profile "full" }}
{{- /* Only uid 0 may connect to the kubelet's socket. */}}
{{- $ours = dict "runAsUser" 0 "runAsGroup" 0 }}
{{- end }}
{{- $_ := set $ours "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- include "gpuvitals.overridden" (dict "ours" $ours "theirs" .Values.podSecurityContext) }}
{{- end }}

{{- define "gpuvitals.securityContext" -}}
{{- $full := eq .Values.profile "full" }}
{{- $ours := dict "readOnlyRootFilesystem" true }}
{{- /* The device cgroup lets no other container open /dev/kmsg, or MIG's devices under CDI. */}}
{{- if or .Values.kernelLog (eq (toString .Values.migMonitoring) "privileged") .Values.securityContext.privileged }}
{{- $_ := set $ours "privileged" true }}
{{- else }}
{{- $capabilities := dict "drop" (list "ALL") }}
{{- if .Values.migMonitoring }}
{{- $_ := set $capabilities "add" (append .Values.capabilities "SYS_ADMIN") }}
{{- else }}
{{- $_ := set $ours "allowPrivilegeEscalation" false }}
{{- if $full }}
{{- $_ := set $capabilities "add" .Values.capabilities }}
{{- end }}
{{- end }}
{{- $_ := set $ours "capabilities" $capabilities }}
{{- end }}
{{- if and $full (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- /* The default profile refuses, and logs, each look at a process outside that profile. */}}
{{- $_ := set $ours "appArmorProfile" (dict "type" "Unconfined") }}
{{- end }}
{{- include "gpuvitals.overridden" (dict "ours" $ours "theirs" .Values.securityContext) }}
{{- end }}
