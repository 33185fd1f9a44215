#!/usr/bin/env bash
# Scheduler, workers and fit in one Slurm allocation. Submit it from a directory that all the nodes share, with the
# environment that has dask-ensembles active. Its arguments are those of `dask-ensembles train`:
#
#     sbatch --nodes 8 train.sbatch flights/ --target late --out late.dens
#
#SBATCH --job-name=dask-ensembles
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

scratch=${SCRATCH_DIRECTORY:-${TMPDIR:-/tmp}}  # on a disk of each node itself
interface=${NETWORK_INTERFACE:-}               # such as ib0
workers_memory_percent=80                      # the remainder on the first node is for the scheduler and the fit
max_requeues=10

# Whoever can reach a Dask port can run code, so connections require this job's TLS key.
key_directory=$(mktemp -d "$PWD/.dask-ensembles-$SLURM_JOB_ID.XXXXXX")
clean_up() {
    jobs -pr | xargs -r kill 2>/dev/null || true
    rm -rf "$key_directory"
    wait
}
trap clean_up EXIT
openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=dask-ensembles \
    -keyout "$key_directory/key" -out "$key_directory/cert" 2>"$key_directory/log" || { cat "$key_directory/log" >&2; exit 1; }
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$key_directory/cert
for role in SCHEDULER WORKER CLIENT; do
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$key_directory/cert" "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$key_directory/key"
done
export DASK_LOGGING__DISTRIBUTED=warning
export DASK_ENSEMBLES__WAIT_FOR_WORKERS="10 minutes"  # the workers are already allocated

# This preload keeps one peer's disconnection from closing the other TLS connections of a process. It is appended to
# the configured preloads, which --preload would replace.
for role in scheduler worker; do
    preloads=$(python -c "import dask
print([*dask.config.get('distributed.$role.preload', []), 'dask_ensembles.runtime.cluster.tls'])")
    export "DASK_DISTRIBUTED__${role^^}__PRELOAD=$preloads"
done
common=(--scheduler-file "$key_directory/scheduler.json" --protocol tls ${interface:+--interface "$interface"}
    --no-dashboard --dashboard-address 127.0.0.1:0)
dask scheduler "${common[@]}" --port 0 &
scheduler_pid=$!
until [[ -s $key_directory/scheduler.json ]]; do
    kill -0 $scheduler_pid
    sleep 0.2
done

# The other workers continue if one worker or its node fails.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    dask worker "${common[@]}" --nthreads "$SLURM_CPUS_PER_TASK" --local-directory "$scratch" \
    --memory-limit "$((SLURM_MEM_PER_NODE * workers_memory_percent / 100 / SLURM_NTASKS_PER_NODE))MiB" &

# A requeued job keeps its id, and so finds its checkpoint.
checkpoint=(--checkpoint "job-$SLURM_JOB_ID.checkpoint")
for argument; do
    [[ ${argument%%=*} != --checkpoint ]] || checkpoint=()
done
dask-ensembles train --scheduler-file "$key_directory/scheduler.json" "${checkpoint[@]}" "$@" &
fit_pid=$!

# On SIGTERM the fit saves its checkpoint. Slurm sends that to every process when it preempts or cancels the job.
out_of_time=false
trap 'out_of_time=true; kill $fit_pid || true' USR1
trap : TERM
while kill -0 $fit_pid 2>/dev/null; do wait $fit_pid || true; done  # a signal ends a wait early
wait $fit_pid && status=0 || status=$?

if $out_of_time && ((status != 0 && ${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
