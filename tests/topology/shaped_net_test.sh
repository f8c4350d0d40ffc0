#!/bin/bash
# Usage: shaped_net_test.sh SCRIPT
#
# On shaped links, the library picks the algorithm for the network and gets right results, and the
# interfaces count the bytes that the simulator does, with a little more for headers. Times vary with
# the machine's load, so they are not checked.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if ! command -v jq >/dev/null || ! unshare -Urnmpf --mount-proc sh -c 'ip link add name near type veth peer name far &&
    ip link add name rack type bridge && tc qdisc add dev near root tbf rate 1mbit burst 72kb limit 1mb'; then
  echo "skipped: no jq, or no user namespaces with veth, bridges and tbf"
  exit 77
fi

check() {
  local output
  output=$(CALLS=1 LINK_MBIT=$3 UPLINK_MBIT=200 "$1" "$2" 3M chosen)
  echo "$output"
  grep -Eq "^$4 .* $5 10[0-9](\.[0-9])?%, $6 10[0-9](\.[0-9])?%\$" <<<"$output"
}

check "$1" racks:2x3 800 hierarchical rack cluster
check "$1" torus:3x3 100 torus x y

for by_turns in 0 1; do
  output=$(BY_TURNS=$by_turns CALLS=1 "$1" racks:2x1 256K int8/direct)
  echo "$output"
  grep -Eq '^int8/direct .* times as fast as exact .* L2 error 0\.[0-9]+%, bytes 26\.6%$' <<<"$output"
done
