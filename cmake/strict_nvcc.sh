#!/bin/sh
# Runs a compiler's command line, and fails if ptxas reports a slowdown, such as serialising wgmma instructions.
# ptxas prints those as information, so no -Werror reaches them.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *"Potential Performance Loss"*)
    echo "error: PYOPS_STRICT allows no performance loss reported by ptxas" >&2
    exit 1
    ;;
esac
exit $status
