{{- define "gpuvitals.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpuvitals.fullname" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{- if .Values.apiServer.enabled }}
{{- $name := include "gpuvitals.clusterName" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuvitals.labels" . | nindent 4 }}
rules:
  # The node says which pods hold its GPUs, so the exporter need not list or watch any.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuvitals.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
{{ include "gpuvitals.subjects" . }}
{{- end }}

{{- with .Values.openshift.securityContextConstraints }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpuvitals.metadata" (dict "root" $) }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ quote . }}]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "gpuvitals.metadata" (dict "root" $) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "gpuvitals.fullname" $ }}}
{{ include "gpuvitals.subjects" $ }}
{{- end }}
