{{- include "gpuvitals.validate" . }}
{{- $full := eq .Values.profile "full" }}
{{- $volumes := include "gpuvitals.volumes" . | fromYamlArray }}
{{- $hasAppArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- $annotations := deepCopy .Values.podAnnotations }}
{{- with include "gpuvitals.configFiles" . }}
{{- $_ := set $annotations "checksum/config" (sha256sum .) }}
{{- end }}
{{- if and $full (not $hasAppArmorField) }}
{{- $_ := set $annotations "container.apparmor.security.beta.kubernetes.io/exporter" "unconfined" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
{{ include "gpuvitals.metadata" (dict "root" .) }}
spec:
  selector:
    matchLabels:
      {{- include "gpuvitals.selector" . | nindent 6 }}
  updateStrategy:
    {{- toYaml .Values.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels:
        {{- merge (include "gpuvitals.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "gpuvitals.fullname" . }}
      automountServiceAccountToken: {{ .Values.apiServer.enabled }}
      # Service links would set variables that begin with GPUVITALS_, like our own settings.
      enableServiceLinks: false
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
      {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
      {{- else }}
        nodeAffinity:
          # An open driver blocks the GPU Operator's upgrades and MIG changes, and a drain spares
          # DaemonSets. So the pod also leaves a node while the Operator has paused its own.
          # The last two labels are those of its DRA stack.
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range .Values.gpuNodeLabels | default (list "") }}
              - matchExpressions:
                  {{- with . }}
                  - {key: {{ . }}, operator: Exists}
                  - {key: {{ . }}, operator: NotIn, values: ["false"]}
                  {{- end }}
                  {{- range list "device-plugin" "client" "dra-validator" "dcgm-exporter-dra" }}
                  - key: nvidia.com/gpu.deploy.{{ . }}
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  {{- end }}
              {{- end }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if $full }}
      # The driver names processes by host pid, and probes in other pods are found through /proc.
      hostPID: true
      {{- end }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      securityContext:
        {{- include "gpuvitals.podSecurityContext" . | nindent 8 }}
      {{- if .Values.dra.deviceClass }}
      resourceClaims:
        - {name: gpus, resourceClaimTemplateName: {{ include "gpuvitals.fullname" . }}}
      {{- end }}
      containers:
        - name: exporter
          image: {{ include "gpuvitals.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "gpuvitals.args" . | trim | nindent 12 }}
          env:
            # Variables and not flags, so that `gpuvitals why` and `doctor` in the pod see them too.
            - name: GPUVITALS_WEB_LISTEN_ADDRESS
              value: ":{{ .Values.port }}"
            {{- if and $full .Values.hostPaths.pause }}
            - name: GPUVITALS_PAUSE_FILE
              value: /run/gpuvitals/pause
            {{- end }}
            {{- if and $full .Values.hostPaths.state }}
            - name: GPUVITALS_STATE_DIR
              value: /var/lib/gpuvitals
            {{- end }}
            {{- if and $full .Values.hostPaths.sysfs }}
            - name: GPUVITALS_PATH_SYSFS
              value: /host/sys
            {{- end }}
            {{- with .Values.expectGpus }}
            - name: GPUVITALS_EXPECT_GPUS
              value: {{ quote . }}
            {{- end }}
            {{- with .Values.rdmaExclude }}
            - name: GPUVITALS_RDMA_EXCLUDE
              value: {{ join "," . | quote }}
            {{- end }}
            {{- if .Values.peers.clientConfigSecretName }}
            - name: GPUVITALS_CLIENT_CONFIG_FILE
              value: /etc/gpuvitals/client/client.yml
            {{- end }}
            {{- if .Values.restartForDriver }}
            - name: GPUVITALS_DRIVER_EXIT_FOR_RESTART
              value: "true"
            {{- end }}
            {{- if .Values.apiServer.enabled }}
            - name: GPUVITALS_KUBERNETES_API
              value: "true"
            {{- end }}
            {{- with .Values.apiServer.podLabels }}
            - name: GPUVITALS_KUBERNETES_POD_LABEL
              value: {{ join "," . | quote }}
            {{- end }}
            {{- if .Values.hostPaths.driver }}
            - name: LD_LIBRARY_PATH
              value: /usr/local/nvidia/lib64
            {{- end }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if .Values.migMonitoring }}
            - name: NVIDIA_MIG_MONITOR_DEVICES
              value: all
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.port }}
              {{- if and $full .Values.hostPort }}
              hostPort: {{ .Values.port }}
              {{- end }}
          livenessProbe:
            {{- include "gpuvitals.probe" (dict "path" "/health" "tls" .Values.tls "timing" .Values.livenessProbe) | nindent 12 }}
          readinessProbe:
            {{- include "gpuvitals.probe" (dict "path" "/ready" "tls" .Values.tls "timing" .Values.readinessProbe) | nindent 12 }}
          resources:
            {{- $claims := empty .Values.dra.deviceClass | ternary dict (dict "claims" (list (dict "name" "gpus"))) }}
            {{- merge $claims (.Values.resources | default dict) | toYaml | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "gpuvitals.securityContext" . | nindent 12 }}
          {{- if or $volumes .Values.extraVolumeMounts }}
          volumeMounts:
            {{- range $volumes }}
            - {name: {{ .name }}, mountPath: {{ .mountPath }}, readOnly: {{ ne .name "state" }}}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
      {{- if or $volumes .Values.extraVolumes }}
      volumes:
        {{- range $volumes }}
        - name: {{ .name }}
          {{- omit . "name" "mountPath" | toYaml | nindent 10 }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
