# For `dask-ensembles train --cluster SYSTEM`. Copy it to ~/.config/dask/ and change the section for your system.
# The command adds TLS, and has each worker retire before its walltime. docs/hpc.md explains the sizes.
jobqueue:
  slurm:
    cores: 16
    memory: 64GiB
    walltime: "04:00:00"  # keep the quotes, or YAML reads it as a number
    queue: null
    account: null
    interface: null  # such as ib0, if this node and the compute nodes both have it
    local-directory: '"${TMPDIR:-/tmp}"'  # scratch: a disk of the node itself. The job's shell expands this
    log-directory: dask-logs

  pbs:
    cores: 16
    memory: 64GiB
    walltime: "04:00:00"
    queue: null
    account: null
    interface: null
    local-directory: '"${TMPDIR:-/tmp}"'
    log-directory: dask-logs
    job-extra-directives: ["-V"]  # passes on your environment, as Slurm and LSF do by default

  sge:
    cores: 16
    memory: 64GiB
    walltime: "04:00:00"
    queue: null
    project: null
    interface: null
    local-directory: '"${TMPDIR:-/tmp}"'
    log-directory: dask-logs
    # SGE is told neither `cores` nor `memory`. Each site has its own names for them; memory is often per core.
    resource-spec: m_mem_free=4G
    job-extra-directives: ["-pe smp 16", "-V"]

  lsf:
    cores: 16
    memory: 64GiB
    walltime: "04:00"  # hours and minutes
    queue: null
    project: null
    interface: null
    local-directory: '"${TMPDIR:-/tmp}"'
    log-directory: dask-logs

ensembles:
  wait-for-workers: 12 hours  # jobs may stay queued for hours
