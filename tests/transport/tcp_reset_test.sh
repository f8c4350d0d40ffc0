#!/bin/bash
# Usage: tcp_reset_test.sh CHECKED_JOB [TIMES]
#
# Resets all the connections of a job that checks every result, those of the control plane too, in a
# network namespace of its own. Each link has one socket. The job must go on, and warn of the resets.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ $1 != --inside ]]; then
  if ! command -v ss >/dev/null || ! unshare -Urnmpf --mount-proc true; then
    echo "skipped: no ss, or no user namespaces"
    exit 77
  fi
  exec unshare -Urnmpf --kill-child --mount-proc "$0" --inside "$@"
fi
job=$2 times=${3:-20}
mount -t tmpfs none /run
ip link set lo up
touch /run/log

fail() {
  grep -v '^job: round' /run/log | tail -n 40
  echo "FAILED: $*"
  exit 1
}

rounds() { grep -c '^job: round' /run/log || true; }
has_rounds() { (($(rounds) >= $1)); }
connections() { ss -Htn state established "$@"; }
# The control plane takes the reset of a connection that is not yet answered for a death.
are_all_answered() {
  (($(connections | wc -l) >= $1)) && [[ $(connections -iO | grep -vc bytes_received) == 0 ]]
}
await() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ! grep -qE '^job: (rank|WRONG)' /run/log || fail "the job has ended"
    ((SECONDS < deadline)) || fail "the job is stuck"
    sleep 0.02
  done
}

unset "${!HCCL_@}" "${!NCCL_@}"
export HCCL_TRANSPORT=tcp HCCL_SOCKET_IFNAME=lo HCCL_NRANKS=3 HCCL_COMM_ID=127.0.0.1:29500 HCCL_TOKEN=reset
pids=()
for rank in 0 1 2; do
  HCCL_RANK=$rank "$job" 1500000 /run/stop >>/run/log 2>&1 &
  pids+=($!)
done

await has_rounds 3
for ((time = 0; time < times; ++time)); do
  # Three links and two edges of the control plane's tree have ten ends.
  await are_all_answered 10
  await has_rounds $(($(rounds) + 3))
  # Naming them spares those that are made again while ss runs.
  ends=$(connections | awk '{ printf "%s( src %s and dst %s )", (NR > 1 ? " or " : ""), $3, $4 }')
  if [[ -z $(ss -HKtn state established "$ends") ]]; then
    echo "skipped: this kernel cannot destroy sockets"
    exit 77
  fi
  await has_rounds $(($(rounds) + 3))
done
touch /run/stop
for pid in "${pids[@]}"; do wait "$pid" || fail "a rank ended with status $?"; done
grep -q 'the rail from lo to rank .* works again' /run/log || fail "no rank warned of a reset"
grep 'sent [1-9][0-9]* frames again' /run/log || fail "no reset found a frame on the way"
echo "$(rounds) rounds were exact, through $times resets of every connection"
