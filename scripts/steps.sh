# shellcheck shell=bash
# For scripts that run many steps on hardware, where one run should show every failure.

step_seconds=1800
failures=()

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# attempt NAME COMMAND... goes on after a failure, and stops a command that takes too long.
attempt() {
  local status=0 outcome
  echo "== $1"
  # timeout has a process group of its own, which the terminal's signals do not reach.
  timeout --kill-after=10 "$step_seconds" "${@:2}" </dev/null &
  trap 'kill $! || true; wait $! || true; fail "interrupted"' INT TERM HUP
  wait $! || status=$?
  trap - INT TERM HUP
  ((status != 0)) || return 0
  outcome="exit status $status"
  ((status != 124)) || outcome="stopped after $step_seconds s"
  echo "== $1 failed: $outcome"
  failures+=("$1 ($outcome)")
}

conclude() {
  ((${#failures[@]} == 0)) || fail "these failed:$(printf '\n  %s' "${failures[@]}")"
  echo "== all passed"
}
