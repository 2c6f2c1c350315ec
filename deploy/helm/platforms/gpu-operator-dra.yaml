# The GPU Operator's DRA stack (GPUCluster), which has no runtime class. The namespace needs the
# label resource.kubernetes.io/admin-access=true.
runtimeClassName: ""
dra:
  deviceClass: gpu.nvidia.com
