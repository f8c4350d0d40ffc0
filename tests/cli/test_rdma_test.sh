#!/bin/bash
# Runs scripts/test-rdma on this host's loopback, and under launchers that fail or hang.
# Usage: test_rdma_test.sh SCRIPT, with BUILD naming the build folder.
set -euo pipefail
script=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
  cat output >&2
  echo "FAILED: $*" >&2
  exit 1
}

# run STATUS WORD... sets `report` to the file that the script names.
run() {
  local status=0
  "$script" "${@:2}" >output 2>&1 || status=$?
  ((status == $1)) || fail "the exit status is $status"
  report=$(sed -n 's/^== the file to send back is //p' output)
}
has() { grep -qF -- "$1" "${2:-$report}" || fail "\"$1\" is missing"; }

run 0 --transport tcp --max-bytes 4K --engines 2 hccl run -n 2
has "== sendrecv, registered memory, HCCL_ENGINES=2"
has "== all passed"
(($(grep -c 'Avg bus bandwidth' "$report") >= 16)) || fail "benchmarks are missing"
(($(grep -c 'memlock: ' "$report") == 1)) || fail "the host is not described just once"
first=$report sum=$(cksum <"$report")

# With no device, every job fails, and none uses TCP instead.
HCCL_IB_HCA="=absent" FI_PROVIDER=tcp FI_TCP_IFACE=lo run 1 hccl run -n 2
has "HCCL_TRANSPORT asks for verbs"
has "  sendrecv, registered memory, HCCL_ENGINES=4 (exit status"
! grep -q 'Avg bus bandwidth' "$report" || fail "a benchmark ran without RDMA"

# It stands for two hosts with EFA, prints its words and the token, and hangs in one step.
cat >launcher <<'END'
#!/bin/bash
echo "words: $*; token: $HCCL_TOKEN"
[[ $* != *--describe-host* ]] || printf '@host %s 0000 ofi, unasked: usable\n' a b a
[[ $* != *topo ]] || exec sleep 600
END
chmod +x launcher
HCCL_TOKEN='in*the-environment' run 1 --step-seconds 2 ./launcher -x HCCL_TOKEN=secret,a-name \
  --export=A_SECRET=abc,B_TOKEN=in-a-list,C=d -genv HCCL_TOKEN next-word
has "  hccl topo (stopped after 2 s)"
has "== the transport is ofi, on 2 host(s)"
has "env -u FI_PROVIDER HCCL_TRANSPORT=shm,ofi "
has "token: <hidden>"
! grep -E 'the-environment|secret,|a-name|abc|in-a-list|next-word' "$report" ||
  fail "a secret shows"

# The launcher's parent is timeout, whose parent is the script.
# shellcheck disable=SC2016 # The launcher expands these.
run 1 sh -c 'echo $$ >step; kill $(cut -d " " -f 4 /proc/$PPID/stat); exec sleep 600'
has "interrupted"
[[ ! -e /proc/$(<step) ]] || fail "an interrupted step goes on"

for words in "" "--engines 1 true" "--transport" "--other true" "absent-launcher"; do
  # shellcheck disable=SC2086 # They are several words.
  run 1 $words
  has "test-rdma: " output
done

reports=(hccl-rdma-*.txt)
((${#reports[@]} == 4)) || fail "four runs left ${reports[*]}"
[[ $(cksum <"$first") == "$sum" ]] || fail "the first report has changed"
