#!/usr/bin/env bash
# The two halves of ./run gpu-check, on programs that are already built. Each check is one line of
# the report, and its whole output goes to the log.
#   gpu_check.sh kernels LOG TESTS [LENGTH]
#   gpu_check.sh job LOG TESTS PROGRAMS WORKLOADS MPIRUN_FLAG...
set -euo pipefail

part=$1 log=$2 tests=$3
shift 3
failures=0
output=

# Takes a title and a command, and leaves the command's stdout and stderr in $output.
check() {
  local title=$1 status=0
  shift
  output=$(timeout 900 "$@" 2>&1 </dev/null) || status=$?
  printf '== %s\n%s\n' "$title" "$output" >>"$log"
  if ((status == 0)); then
    echo "ok      $title"
  else
    echo "FAILED  $title (status $status)"
    # Open MPI's own remarks stand between lines of dashes.
    sed '/^-\{20,\}$/,/^-\{20,\}$/d' <<<"$output" | grep -v '^\[.*:[0-9]*\]' | tail -n 5 |
      sed 's/^/          /' || true
    failures=$((failures + 1))
  fi
  ((status == 0))
}

show() { grep -E "$1" <<<"$output" | sed 's/^/          /' || true; }

check_kernels() {
  check "the kernels against the CPU's" "$tests/kernel_check" || return 0
  show .
  check "the kernels' speed" "$tests/kernel_speed" "$@" || return 0
  show .
}

check_job() {
  local programs=$1 workloads=$2 workload optimizer
  shift 2
  check "the reference cases" mpirun "$@" "$tests/test_reference_optimizers" cuda || return 0
  check "the step against the CPU's" mpirun "$@" "$tests/test_gpu_step" || true
  show '^halay: '
  # The checks above turn to MPI where NCCL cannot be used, so this one insists on it.
  check "the step over NCCL" mpirun "$@" "$tests/test_gpu_step" 12 'naming_nccl*' insist || true
  check "mixed precision" mpirun "$@" "$tests/test_precision" cuda || true
  check "named collectives" mpirun "$@" "$tests/test_stress" cuda 2 || true
  for workload in "$workloads"/*.tsv; do
    for optimizer in adamw lamb; do
      check "speed of $optimizer on $(basename "$workload" .tsv)" mpirun "$@" \
        "$programs/halay-bench" step --device cuda --workload "$workload" --optimizer $optimizer || continue
      show 'transport|GB/s|ncclAllReduce'
    done
  done
}

case $part in
kernels) check_kernels "$@" ;;
job) check_job "$@" ;;
esac
((failures == 0))
