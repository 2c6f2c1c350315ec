# Generated from the Helm chart by deploy/generate.py. Change it through kustomization.yaml.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuvitals
  labels:
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/warn: privileged
---
# It has no permissions unless apiServer.enabled is set.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuvitals
  namespace: "gpuvitals"
  labels:
    app.kubernetes.io/instance: gpuvitals
    app.kubernetes.io/name: gpuvitals
    app.kubernetes.io/version: 0.1.0
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: gpuvitals
  namespace: "gpuvitals"
  labels:
    app.kubernetes.io/instance: gpuvitals
    app.kubernetes.io/name: gpuvitals
    app.kubernetes.io/version: 0.1.0
spec:
  # Headless: each node is scraped on its own, so there is nothing to balance.
  clusterIP: None
  selector:
    app.kubernetes.io/name: "gpuvitals"
    app.kubernetes.io/instance: "gpuvitals"
  ports:
    - name: metrics
      port: 9477
      targetPort: metrics
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuvitals
  namespace: "gpuvitals"
  labels:
    app.kubernetes.io/instance: gpuvitals
    app.kubernetes.io/name: gpuvitals
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "gpuvitals"
      app.kubernetes.io/instance: "gpuvitals"
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gpuvitals
        app.kubernetes.io/name: gpuvitals
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: gpuvitals
      automountServiceAccountToken: false
      # Service links would set variables that begin with GPUVITALS_, like our own settings.
      enableServiceLinks: false
      runtimeClassName: nvidia
      affinity:
        nodeAffinity:
          # An open driver blocks the GPU Operator's upgrades and MIG changes, and a drain spares
          # DaemonSets. So the pod also leaves a node while the Operator has paused its own.
          # The last two labels are those of its DRA stack.
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nvidia.com/gpu.present, operator: Exists}
                  - {key: nvidia.com/gpu.present, operator: NotIn, values: ["false"]}
                  - key: nvidia.com/gpu.deploy.device-plugin
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.client
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.dra-validator
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.dcgm-exporter-dra
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
              - matchExpressions:
                  - {key: feature.node.kubernetes.io/pci-10de.present, operator: Exists}
                  - {key: feature.node.kubernetes.io/pci-10de.present, operator: NotIn, values: ["false"]}
                  - key: nvidia.com/gpu.deploy.device-plugin
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.client
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.dra-validator
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.dcgm-exporter-dra
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
              - matchExpressions:
                  - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: Exists}
                  - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: NotIn, values: ["false"]}
                  - key: nvidia.com/gpu.deploy.device-plugin
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.client
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.dra-validator
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.dcgm-exporter-dra
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
              - matchExpressions:
                  - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: Exists}
                  - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: NotIn, values: ["false"]}
                  - key: nvidia.com/gpu.deploy.device-plugin
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.client
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.dra-validator
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.dcgm-exporter-dra
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
      tolerations:
        - operator: Exists
      # The driver names processes by host pid, and probes in other pods are found through /proc.
      hostPID: true
      securityContext:
        runAsGroup: 0
        runAsUser: 0
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: exporter
          image: "gpuvitals:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
          env:
            # Variables and not flags, so that `gpuvitals why` and `doctor` in the pod see them too.
            - name: GPUVITALS_WEB_LISTEN_ADDRESS
              value: ":9477"
            - name: GPUVITALS_PAUSE_FILE
              value: /run/gpuvitals/pause
            - name: GPUVITALS_STATE_DIR
              value: /var/lib/gpuvitals
            - name: GPUVITALS_PATH_SYSFS
              value: /host/sys
            - name: GPUVITALS_DRIVER_EXIT_FOR_RESTART
              value: "true"
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - name: metrics
              containerPort: 9477
              hostPort: 9477
          livenessProbe:
            httpGet:
              path: /health
              port: metrics
              scheme: HTTP
            failureThreshold: 6
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /ready
              port: metrics
              scheme: HTTP
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 20m
              memory: 64Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            appArmorProfile:
              type: Unconfined
            capabilities:
              add:
              - SYS_PTRACE
              drop:
              - ALL
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: pause, mountPath: /run/gpuvitals, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuvitals, readOnly: false}
            - {name: sysfs-bus, mountPath: /host/sys/bus, readOnly: true}
            - {name: sysfs-class, mountPath: /host/sys/class, readOnly: true}
            - {name: sysfs-devices, mountPath: /host/sys/devices, readOnly: true}
      volumes:
        - name: pod-resources
          hostPath:
            path: /var/lib/kubelet/pod-resources
            type: Directory
        - name: pod-logs
          hostPath:
            path: /var/log/pods
            type: Directory
        - name: pause
          hostPath:
            path: /run/gpuvitals
            type: DirectoryOrCreate
        - name: state
          hostPath:
            path: /var/lib/gpuvitals
            type: DirectoryOrCreate
        - name: sysfs-bus
          hostPath:
            path: /sys/bus
            type: Directory
        - name: sysfs-class
          hostPath:
            path: /sys/class
            type: Directory
        - name: sysfs-devices
          hostPath:
            path: /sys/devices
            type: Directory
