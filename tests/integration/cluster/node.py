"""A one-node Kubernetes cluster of real parts, inside a sandbox."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

import yaml

from tests.integration.cluster import images
from tests.support.tools import ROOT, require_tool
from tests.support.waiting import eventually

NAME = "gpu-node"
# A documentation range, which exists only on the sandbox's bridge.
NETWORK = "192.0.2.0/24"
ADDRESS = "192.0.2.1"
PINNED_TOOLS = ROOT / ".tools/kubernetes/bin"
TOOLS = (
    *("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet"),
    *("kubectl", "helm", "containerd", "ctr", "runc", "iptables", "openssl"),
)

# Its handler is plain runc. Tests mount the stand-in driver where NVIDIA's would mount the real.
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "runc",
}
POD_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "cni0",
            "isGateway": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "ranges": [[{"subnet": NETWORK, "gateway": ADDRESS}]]},
        },
        {"type": "portmap", "capabilities": {"portMappings": True}},
    ],
}
CONTAINERD = f"""
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "/run/cni"
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": ADDRESS,
    # Nothing outside the sandbox can reach it.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/volume-plugins",
    "syncFrequency": "5s",  # How soon a changed Secret reaches its pods.
    # A nearly full disk must not evict our pods or delete images that cannot be pulled again.
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
}


def find_tool(name):
    """Prefers the release that scripts/install-tools pins, so that clients match the server."""
    pinned = PINNED_TOOLS / name
    return str(pinned) if pinned.exists() else require_tool(name)


def until(check, timeout=120):
    """Polls slowly, since each kubectl costs about 0.1 s of CPU."""
    return eventually(check, timeout, interval=0.4)


class Node:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.tools = {name: find_tool(name) for name in TOOLS}
        self.kubeconfig = sandbox.folder / "kubeconfig"

    def start(self, archives, gpu_uuids):
        for step in ("link add cni0 type bridge", f"addr add {ADDRESS}/24 dev cni0"):
            self.sandbox.run("ip", *step.split())
        self.sandbox.run("ip", "link", "set", "cni0", "up")
        self._start_api_server()
        self._start_containerd(archives)
        until(lambda: self.kubectl("get", "--raw=/readyz"))
        self._start_controllers()
        self._start_kubelet(gpu_uuids)
        self.apply(RUNTIME_CLASS)

    def _daemon(self, name, *flags):
        self.sandbox.start(name, self.tools[name], *flags)

    def _write(self, path, text):
        self.sandbox.path(path).parent.mkdir(exist_ok=True)
        self.sandbox.path(path).write_text(text)
        return path

    def _start_api_server(self):
        token = secrets.token_hex(16)
        tokens = self._write("/run/tokens.csv", f"{token},admin,admin,system:masters\n")
        self.sandbox.run(self.tools["openssl"], "genrsa", "-out", "accounts.key", "2048")
        cluster = {
            "server": f"https://{ADDRESS}:6443",
            "certificate-authority": f"{self.sandbox.folder}/certificates/apiserver.crt",
        }
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(yaml.safe_dump(kubeconfig))
        self._daemon(
            "etcd",
            "--data-dir=/run/etcd",  # In memory, so that a busy disk cannot stall it.
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
            "--listen-peer-urls=http://127.0.0.1:2380",
        )
        self._daemon(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--bind-address={ADDRESS}",  # Pods reach it there, as there is no kube-proxy.
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            f"--advertise-address={ADDRESS}",
            "--cert-dir=certificates",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-cluster-ip-range=198.51.100.0/24",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://cluster.invalid",
            "--kubelet-preferred-address-types=InternalIP",
        )

    def _start_containerd(self, archives):
        self._write("/run/cni/pods.conflist", json.dumps(POD_NETWORK))
        self._daemon("containerd", "--config", self._write("/run/containerd.toml", CONTAINERD))
        until(lambda: self.sandbox.run(self.tools["ctr"], "version"))
        for archive in archives:
            self.sandbox.run(self.tools["ctr"], "--namespace=k8s.io", "images", "import", archive)

    def _start_controllers(self):
        common = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self._daemon("kube-scheduler", *common)
        self._daemon(
            "kube-controller-manager",
            *common,
            "--service-account-private-key-file=accounts.key",
            "--root-ca-file=certificates/apiserver.crt",
            "--flex-volume-plugin-dir=/var/lib/volume-plugins",
            "--node-monitor-grace-period=10m",
        )

    def _start_kubelet(self, gpu_uuids):
        self._daemon(
            "kubelet",
            f"--config={self._write('/run/kubelet.yaml', yaml.safe_dump(KUBELET))}",
            f"--kubeconfig={self.kubeconfig}",
            f"--node-ip={ADDRESS}",
            "--node-labels=nvidia.com/gpu.present=true",
        )
        until(self.sandbox.path("/var/lib/kubelet/device-plugins/kubelet.sock").exists)
        plugin = Path(__file__).with_name("device_plugin.py")
        self.sandbox.start("device-plugin", sys.executable, "-B", plugin, *gpu_uuids)
        until(lambda: self._is_schedulable(gpus=len(gpu_uuids)))

    def _is_schedulable(self, gpus):
        node = self.get("node", NAME)
        ready = {c["type"]: c["status"] for c in node["status"]["conditions"]}["Ready"] == "True"
        offered = node["status"]["allocatable"]["nvidia.com/gpu"] == str(gpus)
        return ready and offered and not node["spec"].get("taints")

    def _client(self, name, arguments):
        return [self.tools[name], f"--kubeconfig={self.kubeconfig}", *arguments]

    def kubectl(self, *arguments, **options):
        return self.sandbox.run(*self._client("kubectl", arguments), **options)

    def try_kubectl(self, *arguments, **options):
        command = self.sandbox.command(*self._client("kubectl", arguments))
        return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)

    def helm(self, *arguments, **options):
        return self.sandbox.run(*self._client("helm", arguments), **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def apply(self, *objects, namespace="default"):
        self.kubectl("apply", "-n", namespace, "-f", "-", input=yaml.safe_dump_all(objects))

    def create_namespace(self, name, level):
        """A namespace at a Pod Security level."""
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        metadata = {"name": name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        until(lambda: self.get("-n", name, "serviceaccount", "default"))

    def describe(self):
        """What to read first when a test fails."""
        events = self.try_kubectl("get", "events", "-A", "--sort-by=.lastTimestamp").stdout
        parts = [self.try_kubectl("get", "pods", "-A").stdout, *events.splitlines()[-30:]]
        for log in sorted(self.sandbox.path("/var/log/pods").glob("*/*/*.log")):
            parts += [f"--- {log.parent.parent.name}", *log.read_text().splitlines()[-15:]]
        return "\n".join([*parts, f"The daemons' logs are in {self.sandbox.logs}"])
