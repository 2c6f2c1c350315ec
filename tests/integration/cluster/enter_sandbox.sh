#!/usr/bin/env bash
# Usage: enter_sandbox.sh FOLDER [KEEP...]. Run by sandbox.py inside fresh namespaces. It hides the
# machine's state behind FOLDER, but for the folders in KEEP, then says "ready" and keeps the
# namespaces alive until its input is closed.
set -euo pipefail
folder=$1
[[ $PPID == 1 && $(ip -oneline link show up) == "" ]] || {
    echo "not in a fresh pid and network namespace" >&2
    exit 1
}

# Mounted again inside our cgroup namespace, each hierarchy shows only our own subtree.
hierarchies=$(awk '$3 ~ /^cgroup2?$/ {print $2, $3, $4}' /proc/self/mounts)
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r path type options; do
    mkdir "$path"
    mount -t "$type" -o "${options/release_agent=*,/}" cgroup "$path"
done <<<"$hierarchies"

# The kubelet insists on these machine-wide sysctls. It is shown files that already hold what it
# wants, and may write only the ones that belong to our network namespace.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p "$folder")
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount -o remount,bind,ro /proc/sys

declare -A kept
for path in "${@:2}"; do
    exec {descriptor}<"$path"
    kept[$path]=/proc/self/fd/$descriptor
done
cd "$folder"
for path in /var/lib /var/log /var/cache; do
    mkdir -p ".$path"
    mount --no-canonicalize --bind ".$path" "$path"
done
for path in /run /dev/shm /var/tmp; do
    mount -t tmpfs tmpfs "$path"
done
for path in "${!kept[@]}"; do
    if [[ ! $path -ef ${kept[$path]} ]]; then
        mkdir -p "$path"
        mount --no-canonicalize --bind "${kept[$path]}" "$path"
    fi
done
# The kubelet needs shared mounts. They began as private, so they have no peer outside.
mount --make-rshared /

ip link set lo up
hostname gpu-node
echo ready
read -r _ || true
