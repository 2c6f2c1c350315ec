#!/usr/bin/env bash
# Usage: slurm_host.sh FOLDER [KEEP...]. Run by slurm.py as the first process of fresh namespaces.
# It makes one host of the cluster from the files in FOLDER, says "ready", and keeps the namespaces
# alive until its input is closed. Every user of the cluster can read the folders in KEEP.
set -euo pipefail
folder=$1
[[ $$ == 1 ]] || {
    echo "not in a fresh pid namespace" >&2
    exit 1
}

# Mounted again inside our cgroup namespace, a hierarchy shows only this host's subtree.
mount -t tmpfs tmpfs /sys/fs/cgroup
mkdir /sys/fs/cgroup/freezer
mount -t cgroup -o freezer cgroup /sys/fs/cgroup/freezer

for name in passwd group hosts slurm; do
    mount --bind "$folder/etc/$name" "/etc/$name"
done

# A Python in root's home is out of a user's reach, so each closed folder on the way to it is
# replaced by an open one that holds nothing else.
declare -A kept
hidden=(/run /dev/shm /opt)
for path in "$@"; do
    exec {descriptor}<"$path"
    kept[$path]=/proc/self/fd/$descriptor
    while path=${path%/*} && [[ $path ]]; do
        [[ $(stat --format %A "$path") == *[xt] ]] || hidden+=("$path")
    done
done
for path in $(printf '%s\n' "${hidden[@]}" | sort --unique); do
    [[ ! -d $path ]] || mount -t tmpfs tmpfs "$path"
done
for path in $(printf '%s\n' "${!kept[@]}" | sort); do
    if [[ ! $path -ef ${kept[$path]} ]]; then
        mkdir -p "$path"
        mount --no-canonicalize --rbind "${kept[$path]}" "$path"
    fi
done

mkdir /run/gpu
for index in 0 1 2 3 4 5 6 7; do
    mknod --mode 666 "/run/gpu/nvidia$index" c 1 3
done

echo ready
read -r _ || true
