#!/bin/sh
# Slurm's Prolog: tells gpuvitals which GPUs a job holds, and its name, account and user.
#
# If this script failed, Slurm would drain the node and hold the job. So every wait has a limit,
# and it ends with status 0 whatever happens.
trap 'exit 0' EXIT
export PATH=/usr/local/bin:/usr/bin:/bin # Add the folder of squeue, if it is elsewhere.

folder=/run/gpuvitals-jobs # The exporter's --dcgm.hpc-job-mapping-dir.
prefix=                    # Set it to `nvidia` if gres.conf lists the GPUs by minor number.

job=$SLURM_JOB_ID
[ -n "$SLURM_JOB_GPUS" ] || exit
umask 022
mkdir -p "$folder" && cd "$folder" || exit

# A prolog is not told the job's name, which costs one request to the controller.
{
    printf 'version=1\nuser=%s\n' "$SLURM_JOB_USER"
    timeout --kill-after=1 3 squeue --noheader --jobs="$job" --format='job=%A
id=%i
account=%a
name=%j' | sed -n "/^job=$job\$/,+3p" # The last task of an array has the id of the whole array.
} >".job-$job" && mv ".job-$job" "job-$job"

# Jobs can share a GPU, and each has a line in its file. Only root may open the lock.
umask 077
command exec 9>.lock && flock --timeout 2 9
umask 022
IFS=,
for number in $SLURM_JOB_GPUS; do
    grep --quiet --no-messages --line-regexp "$job" "$prefix$number" ||
        echo "$job" >>"$prefix$number"
done
