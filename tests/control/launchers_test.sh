#!/bin/bash
# Usage: launchers_test.sh PRINT_RANK HCCL
# Starts jobs under a mock of MPICH's launchers, with wrappers and with launchers inside each other.
set -euo pipefail
program=$1 hccl=$2
command -v python3 >/dev/null || { echo "skipped: there is no python3" && exit 77; }
unset "${!HCCL_@}" "${!NCCL_@}" "${!SLURM_@}" "${!OMPI_@}" "${!PMI@}" "${!MASTER_@}" RANK WORLD_SIZE
export HCCL_SOCKET_IFNAME=lo HCCL_TIMEOUT=30s
mpiexec=(python3 "$(dirname "$0")/mock_mpiexec.py")
failures=0

# expect "PLACES" COMMAND...
expect() {
  local got
  got=$("${@:2}" | sort | xargs) && [[ $got == "$1" ]] && return
  echo "FAILED: ${*:2} gave \"$got\", not \"$1\""
  failures=1
}

for style in hydra gforker port; do
  expect "0/3 1/3 2/3" "${mpiexec[@]}" $style 3 timeout 60 "$program"
  # No ancestor shows these variables, as when a wrapper is setuid or sets its process title.
  # shellcheck disable=SC2016 # Each rank expands it.
  expect "0/3 1/3 2/3" "${mpiexec[@]}" $style 3 sh -c 'exec env -i sh -c "$(export -p)
    \"\$0\" && true" "$0"' "$program"
  # shellcheck disable=SC2016 # Each rank expands it.
  expect "0/2 0/2 1/2 1/2" "${mpiexec[@]}" $style 2 sh -c '"$0" && "$0"' "$program"
done

# Variables that the launcher inherited are stale, and those that were set below it count.
expect "0/3 1/3 2/3" env RANK=0 WORLD_SIZE=1 "${mpiexec[@]}" port 3 "$program"
expect "0/2 1/2" env RANK=0 WORLD_SIZE=8 "${mpiexec[@]}" hydra 2 timeout 60 "$program"
expect "0/2 1/2" env SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_NTASKS=1 "${mpiexec[@]}" gforker 2 "$program"
expect "0/3 1/3 2/3" "${mpiexec[@]}" hydra 1 "${mpiexec[@]}" port 3 "$program"
expect "0/3 1/3 2/3" "$hccl" run -n 1 "${mpiexec[@]}" hydra 3 "$program"
expect "0/2 0/2 0/2 1/2 1/2 1/2" "${mpiexec[@]}" hydra 3 "$hccl" run -n 2 "$program"
# shellcheck disable=SC2016 # Each rank expands it.
expect "0/2 0/2 0/2 1/2 1/2 1/2" "${mpiexec[@]}" hydra 3 sh -c 'export WORLD_SIZE=2 LOCAL_WORLD_SIZE=2
  RANK=0 "$0" & RANK=1 "$0" && wait $!' "$program"
exit $failures
