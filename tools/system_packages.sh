#!/usr/bin/env bash
# Installs the system packages that building, testing and linting need, if any is missing.
set -euo pipefail

python=${1:-python3}
missing=()
for pair in g++:g++ cmake:cmake ninja:ninja-build ccache:ccache \
  clang-format:clang-format clang-tidy:clang-tidy "$python":python3 \
  ip:iproute2 mpirun:openmpi-bin; do
  command -v "${pair%%:*}" >/dev/null || missing+=("${pair##*:}")
done
"$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
"$python" -c 'import os, sys, sysconfig
sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' 2>/dev/null ||
  missing+=(python3-dev)
for pair in gtest/gtest.h:libgtest-dev benchmark/benchmark.h:libbenchmark-dev \
  nlohmann/json_fwd.hpp:nlohmann-json3-dev xxhash.h:libxxhash-dev; do
  g++ -E -x c++ -include "${pair%%:*}" /dev/null >/dev/null 2>&1 || missing+=("${pair##*:}")
done
((${#missing[@]} > 0)) || exit 0

if ! command -v apt-get >/dev/null; then
  echo "Install these, by their names on your system, and run make again: ${missing[*]}" >&2
  exit 1
fi
as_root=()
((EUID == 0)) || as_root=(sudo)
echo "Installing ${missing[*]}"
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
