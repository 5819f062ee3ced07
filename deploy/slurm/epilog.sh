#!/bin/sh
# A Slurm epilog: keeps what a job did on this node's GPUs, as OUT/JOB/HOST.jsonl.
# In slurm.conf: Epilog=/etc/slurm/hsatrace-epilog.sh
# Where Slurm gives no SLURM_JOB_START_TIME, as 22.05 does not, make it the Prolog too.
PATH=$PATH:/usr/local/bin:/usr/bin:/bin
dir=${HSATRACE_DIR:-/var/lib/hsatrace}
out=${HSATRACE_OUT:-/var/log/hsatrace-jobs}/$SLURM_JOB_ID
file=$out/${SLURMD_NODENAME:-$(uname -n)}
# A job that is queued again keeps its id.
[ "${SLURM_JOB_RESTART_COUNT:-0}" = 0 ] || file=$file.$SLURM_JOB_RESTART_COUNT

keep() {
	mkdir -p "$out" || return
	if [ "${SLURM_SCRIPT_CONTEXT:-}" = prolog_slurmd ]; then
		date +%s >"$file.start"
		return
	fi
	start=${SLURM_JOB_START_TIME:-$(cat "$file.start" 2>/dev/null)}
	rm -f "$file.start"
	timeout 60 hsatrace audit --dir "$dir" --raw-job "$SLURM_JOB_ID" ${start:+--since "@$start"} \
		--format jsonl -o "$file.jsonl"
}

umask 077
said=$(keep 2>&1) || {
	# Slurm discards the output of a script that succeeds.
	message="job $SLURM_JOB_ID was not kept (status $?): $said"
	echo "hsatrace-epilog: $message" >&2
	logger -t hsatrace-epilog -p daemon.err -- "$message"
}

# A script that fails drains its node.
exit 0
