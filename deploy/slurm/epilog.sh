#!/bin/sh
# A Slurm epilog: keeps what a job did on this node's GPUs, as OUT/JOB/HOST.jsonl.
# In slurm.conf: Epilog=/etc/slurm/hsatrace-epilog.sh
PATH=$PATH:/usr/local/bin:/usr/bin:/bin
dir=${HSATRACE_DIR:-/var/lib/hsatrace}
out=${HSATRACE_OUT:-/var/log/hsatrace-jobs}/$SLURM_JOB_ID

umask 077
mkdir -p "$out" &&
	timeout 60 hsatrace audit --dir "$dir" --job "$SLURM_JOB_ID" --format jsonl \
		-o "$out/${SLURMD_NODENAME:-$(uname -n)}.jsonl"

# An epilog that fails drains its node.
exit 0
