{{- if .Values.injection.enabled }}
{{- $group := "admissionregistration.k8s.io" }}
{{- /* The policy is stable from 1.36, and the beta before that is served only on request. */}}
{{- $version := semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version | ternary "v1" "v1beta1" }}
{{- $name := include "gpuvitals.clusterName" . }}
{{- $optedIn := dict "key" "gpuvitals/watch" "operator" "In" "values" (list "true") }}
{{- $notOptedOut := dict "key" "gpuvitals/watch" "operator" "NotIn" "values" (list "false") -}}
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuvitals.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  {{- if .Values.injection.waitForExporter }}
  paramKind: {apiVersion: apps/v1, kind: DaemonSet}
  {{- end }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    objectSelector:
      matchExpressions:
        - {{ toJson $notOptedOut }}
    namespaceSelector:
      matchExpressions:
        - {{ toJson $notOptedOut }}
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ append .Values.injection.excludeNamespaces .Release.Namespace | uniq | toJson }}
  matchConditions:
    {{- include "gpuvitals.injection.conditions" . | nindent 4 }}
  variables:
    {{- include "gpuvitals.injection.variables" . | nindent 4 }}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          {{- include "gpuvitals.injection.patches" . | nindent 10 }}

{{- /* One binding joins its selectors with "and", so each way to choose a pod has its own. */}}
{{- $bindings := dict
  "labelled-pods" (dict "objectSelector" (dict "matchExpressions" (list $optedIn)))
  "labelled-namespaces" (dict "namespaceSelector" (dict "matchExpressions" (list $optedIn)))
}}
{{- if has "*" .Values.injection.namespaces }}
{{- $bindings = dict "all-namespaces" dict }}
{{- else if .Values.injection.namespaces }}
{{- $named := dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" .Values.injection.namespaces }}
{{- $_ := set $bindings "named-namespaces" (dict "namespaceSelector" (dict "matchExpressions" (list $named))) }}
{{- end }}
{{- range $suffix, $match := $bindings }}
---
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-{{ $suffix }}
  labels:
    {{- include "gpuvitals.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  {{- if $.Values.injection.waitForExporter }}
  paramRef:
    name: {{ include "gpuvitals.fullname" $ }}
    namespace: {{ $.Release.Namespace | quote }}
    parameterNotFoundAction: Allow
  {{- end }}
  {{- with $match }}
  matchResources:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
