# It has no permissions unless apiServer.enabled is set.
apiVersion: v1
kind: ServiceAccount
{{ include "gpuvitals.metadata" (dict "root" .) }}
automountServiceAccountToken: false
