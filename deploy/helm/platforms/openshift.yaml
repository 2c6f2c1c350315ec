# OpenShift with NVIDIA's GPU Operator.
openshift:
  # No lesser constraints allow hostPID together with uid 0 and SYS_PTRACE.
  securityContextConstraints: privileged
podSecurityContext:
  # SELinux keeps an ordinary container from the kubelet's socket and from other pods' pages.
  seLinuxOptions: {type: spc_t}
