"""The metadata that each kind of controller gives its pods, and the name that we should find."""


def controlled_by(kind, name, controller=True):
    reference = {"apiVersion": "v1", "kind": kind, "name": name, "uid": "1"}
    return {"ownerReferences": [{**reference, "controller": controller}]}


_KUBEFLOW = {"labels": {"training.kubeflow.org/job-name": "bert"}}
POD_KINDS = {
    "job": (controlled_by("Job", "train"), "Job/train"),
    "jobset": (
        {
            "labels": {"jobset.sigs.k8s.io/jobset-name": "llama"},
            **controlled_by("Job", "llama-w-0"),
        },
        "JobSet/llama",
    ),
    "pytorchjob": ({**_KUBEFLOW, **controlled_by("PyTorchJob", "bert")}, "PyTorchJob/bert"),
    "mpijob-launcher": ({**_KUBEFLOW, **controlled_by("Job", "bert-launcher")}, "MPIJob/bert"),
    "ray": (
        {"labels": {"ray.io/cluster": "tune-x7k2p"}, **controlled_by("RayCluster", "tune-x7k2p")},
        "RayCluster/tune-x7k2p",
    ),
    "deployment": (controlled_by("ReplicaSet", "server-5d9c"), ""),
    "merely-owned": (controlled_by("Job", "train", controller=False), ""),
    "bare": ({}, ""),
}
