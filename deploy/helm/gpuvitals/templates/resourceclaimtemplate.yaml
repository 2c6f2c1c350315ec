{{- with .Values.dra.deviceClass -}}
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
{{ include "gpuvitals.metadata" (dict "root" $) }}
spec:
  spec:
    devices:
      requests:
        - name: gpus
          # Admin access shows every GPU to the pod, and leaves them all free for jobs.
          exactly: {deviceClassName: {{ quote . }}, allocationMode: All, adminAccess: true}
{{- end }}
