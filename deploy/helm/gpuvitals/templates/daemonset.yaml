{{- include "gpuvitals.validate" . }}
{{- $full := eq .Values.profile "full" }}
{{- $volumes := include "gpuvitals.volumes" . | fromYamlArray }}
{{- $hasAppArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- $annotations := deepCopy .Values.podAnnotations }}
{{- /* A values file gives a numeric tag as a float, which would print as 2.0261225e+07. */}}
{{- $tag := kindIs "float64" .Values.image.tag | ternary (int64 .Values.image.tag) .Values.image.tag }}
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
      automountServiceAccountToken: false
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
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range .Values.gpuNodeLabels | default (list "") }}
              - matchExpressions:
                  {{- with . }}
                  - {key: {{ . }}, operator: Exists}
                  - {key: {{ . }}, operator: NotIn, values: ["false"]}
                  {{- end }}
                  {{- range list "device-plugin" "client" }}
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
      securityContext:
        # Only uid 0 may connect to the kubelet's socket.
        runAsUser: 0
        runAsGroup: 0
      {{- else }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
      {{- end }}
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: exporter
          image: {{ printf "%s:%s" .Values.image.repository ($tag | default .Chart.AppVersion | toString) | quote }}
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
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.kernelLog }}
            # The device cgroup lets no other container open /dev/kmsg.
            privileged: true
            {{- else }}
            {{- if not .Values.migMonitoring }}
            allowPrivilegeEscalation: false
            {{- end }}
            capabilities:
              drop: [ALL]
              {{- if $full }}
              add: {{ concat .Values.capabilities (.Values.migMonitoring | ternary (list "SYS_ADMIN") list) | toJson }}
              {{- end }}
            {{- end }}
            {{- if and $full $hasAppArmorField }}
            # The default profile refuses, and logs, each look at a process outside that profile.
            appArmorProfile:
              type: Unconfined
            {{- end }}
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
