#!/bin/sh
# Slurm's Epilog: removes what prolog.sh wrote about a job.
#
# If this script failed, Slurm would drain the node. So it ends with status 0 whatever happens.
trap 'exit 0' EXIT
export PATH=/usr/bin:/bin # Slurm sets none.

folder=/run/gpuvitals-jobs # As in prolog.sh.

job=$SLURM_JOB_ID
[ -n "$job" ] && [ -d "$folder" ] && cd "$folder" || exit

# Without the lock it goes on all the same, since a line left behind would name a job that is gone.
umask 077
command exec 9>.lock && flock --timeout 2 9
umask 022
for file in $(grep --files-with-matches --no-messages --line-regexp "$job" [0-9]* nvidia*); do
    if grep --invert-match --line-regexp "$job" "$file" >".$file"; then
        mv ".$file" "$file"
    else
        rm -f ".$file" "$file"
    fi
done
rm -f "job-$job"
