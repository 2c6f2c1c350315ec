# A two-node PyTorch job that gpuvitals watches, with no change to its image or code.
# The chart's admission policy does the same for every job; this is for clusters without it.
# The lines marked "gpuvitals" are all that an existing job needs. Set the two images first.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        # gpuvitals: copies the probe, which needs only Python's standard library, to a volume.
        - name: install-probe
          image: registry.example.com/gpuvitals:0.1.0
          args: [install-probe, /gpuvitals]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}  # It needs no GPU.
          volumeMounts:
            - {name: gpuvitals, mountPath: /gpuvitals}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: train
          image: registry.example.com/your-training-image:latest
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --nproc-per-node=gpu
            - --master-addr=train-0.train
            - train.py
          env:
            # gpuvitals: attaches the probe. If the image sets PYTHONPATH, append that here.
            - {name: PYTHONPATH, value: /gpuvitals/bootstrap}
            # gpuvitals: where other nodes find this node's exporter, on its host port 9477.
            - name: GPUVITALS_ADVERTISE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            # gpuvitals: the job's kind and name, for `why train` and the dashboards. It is optional.
            - {name: GPUVITALS_WORKLOAD, value: Job/train}
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: gpuvitals, mountPath: /gpuvitals, readOnly: true}  # gpuvitals
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: gpuvitals, emptyDir: {}}  # gpuvitals
        - {name: shm, emptyDir: {medium: Memory}}
