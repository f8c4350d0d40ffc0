#!/bin/bash
# Usage: layering_test.sh REPOSITORY
# Holds every #include to the table of folders in docs/architecture.md.
set -euo pipefail
rule=$(dirname "$(readlink -f "$0")")/layering.awk
cd "$1"

check() {
  local files
  mapfile -t files < <(find . \( -path './build*' -o -path ./tests -o -path './.*' \) -prune -o \
    -regextype egrep -regex '.*\.(h|hpp|c|cc|cu|cuh)' -printf '%P\n')
  awk -f "$rule" docs/architecture.md "${files[@]}"
}

check

# The rule catches what it should, in a copy.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r --parents docs/architecture.md include src/{base,comm,ir} "$copy"
cd "$copy"

# refuses FILE LINE COMPLAINT
refuses() {
  local said
  mkdir -p "$(dirname "$1")"
  echo "$2" >"$1"
  if said=$(check) || [[ $said != *"$3"* ]]; then
    echo "FAILED: $1 with $2 gave: $said" >&2
    exit 1
  fi
  rm "$1"
}

header=$(cd src && find comm -name '*.h' -print -quit)
refuses src/ir/a.cc "#include \"$header\"" 'src/ir may not include src/comm'
refuses src/ir/a.cc "#  include <$header>" 'src/ir may not include src/comm'
refuses src/ir/a.cc "#include \"../$header\"" 'has a dot'
refuses python/a.cc '#include "base/status.h"' 'python may not include src/base'
refuses src/ir/a.cc '#include "absl/container/flat_hash_set.h"' 'use base/hash_map.h'
refuses src/comm/a.cc 'namespace cuda {}' 'may know of CUDA'
refuses src/new/a.cc '' 'src/new/a.cc is in no folder'
sed -i '/^| .src\/base/s/include |$/comm |/' docs/architecture.md
refuses src/ir/a.cc '' 'src/base names comm, which is not above it'
