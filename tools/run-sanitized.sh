#!/bin/sh
# Runs a program of a FLOE_SANITIZE build, from the project's root.
export LSAN_OPTIONS="suppressions=$PWD/tests/support/leaks.supp:print_suppressions=0"
export UBSAN_OPTIONS=print_stacktrace=1
exec "$@"
