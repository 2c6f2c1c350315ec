# GKE Standard with Google's own driver installer. It has no runtime class, so the driver's
# libraries are mounted from the node, and only a privileged container may open the GPUs.
runtimeClassName: ""
gpuNodeLabels: [cloud.google.com/gke-accelerator]
hostPaths:
  driver: /home/kubernetes/bin/nvidia
securityContext:
  privileged: true
