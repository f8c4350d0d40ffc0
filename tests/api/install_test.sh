#!/bin/bash
# Installs a build, moves the installed tree, and uses it as other projects would.
# Usage: install_test.sh CMAKE BUILD_FOLDER LIB_FOLDER_NAME C_COMPILER EXAMPLE.c
set -euo pipefail
cmake=$1 build=$2 libdir=$3 cc=$4 example=$5

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Naming the component leaves the manifest of a real installation alone.
"$cmake" --install "$build" --prefix "$work/first" --component Unspecified >/dev/null
mv first prefix
prefix=$work/prefix
lib=$prefix/$libdir

exported=$(nm -D --defined-only --format=just-symbols "$lib/libhccl.so" | sort)
declared=$(grep -hoP '^\S.* \Khccl\w+(?=\()' "$prefix"/include/hccl/{hccl,cuda}.h | sort)
diff <(echo "$declared") <(echo "$exported") || fail "the exports are not the header's functions"

soname=$(objdump -p "$lib/libhccl.so" | awk '$1 == "SONAME" { print $2 }')
[[ $soname =~ ^libhccl\.so\.[0-9]+$ && -e $lib/$soname ]] || fail "the soname is '$soname'"

sums_on_three_ranks() {
  local output
  output=$("$prefix/bin/hccl" run -n 3 "$1")
  [[ $(grep -c 'the sum is 6' <<<"$output") == 3 ]] || fail "$1 printed: $output"
}

mkdir consumer
cat >consumer/CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.22)
project(consumer C)
find_package(hccl 0.1 REQUIRED)
add_executable(by_cmake "$example")
target_link_libraries(by_cmake hccl::hccl)
END
"$cmake" -S consumer -B consumer/build -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_C_COMPILER="$cc"
"$cmake" --build consumer/build
sums_on_three_ranks consumer/build/by_cmake

read -ra flags < <(PKG_CONFIG_PATH=$lib/pkgconfig pkg-config --cflags --libs hccl)
"$cc" -std=c11 -pedantic -Wall -Wextra -Werror "$example" "${flags[@]}" -o by_pkg_config
LD_LIBRARY_PATH=$lib sums_on_three_ranks ./by_pkg_config

[[ $(ldd "$prefix/bin/hccl-perf") == *"$prefix/"*"/$soname"* ]] ||
  fail "hccl-perf does not use the installed library"
"$prefix/bin/hccl" run -n 2 "$prefix/bin/hccl-perf" allreduce -b 8 -e 64K -f 8 -n 2 -w 1

# With echo for a launcher, the script only shows what it would run.
[[ $(BUILD='' "$prefix/bin/hccl-test-rdma" echo) == *" $prefix/bin/hccl-perf allreduce "* ]] ||
  fail "hccl-test-rdma does not use the installed programs"
