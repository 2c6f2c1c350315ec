#!/bin/sh
# Slurm's TaskProlog: puts the gpuvitals probe on the PYTHONPATH of every task.
# A user opts out with GPUVITALS_DISABLE=1.
#
# Slurm kills the task if this script fails, and runs it with the user's variables and no search
# path. So it calls no program, and ends with status 0 whatever happens.
trap 'exit 0' EXIT

probe=/opt/gpuvitals/probe/bootstrap # Made by `gpuvitals install-probe /opt/gpuvitals/probe`.
port=9477                            # Where this node's exporter listens.

case ${GPUVITALS_DISABLE:-0} in 0) ;; *) exit ;; esac
[ -r "$probe/sitecustomize.py" ] || exit

# Slurm reads our output in lines of at most 4096 bytes, and would cut any other value short.
LC_ALL=C
path=${PYTHONPATH:-}
[ "${#path}" -le 3800 ] || exit
case $path in *'
'*) exit ;; esac

case :$path: in
*:"$probe":*) ;; # The batch script that started this task has it already.
*) printf 'export PYTHONPATH=%s\n' "$probe${path:+:$path}" ;;
esac
if [ -z "${GPUVITALS_ADVERTISE_ADDRESS:-}${GPUVITALS_WEB_LISTEN_ADDRESS:-}" ]; then
    printf 'export GPUVITALS_ADVERTISE_ADDRESS=:%s\n' "$port"
fi
