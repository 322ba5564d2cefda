#!/bin/sh
# Usage: two_hosts.sh COMMAND...   Needs root.
# Runs a command under mpirun as two ranks on each of two hosts. A host is a network namespace with a name of its own;
# a veth pair joins the two, and nothing else is reachable from them. The last line printed is the number of bytes that
# the second host received.
set -eu
first=floe-a-$$ second=floe-b-$$

agent=$(mktemp)
trap 'rm "$agent"; ip netns delete $first; ip netns delete $second' EXIT
ip netns add $first
ip netns add $second
ip link add wire netns $first type veth peer name wire netns $second
ip -n $first address add 10.77.0.1/24 dev wire
ip -n $second address add 10.77.0.2/24 dev wire
for host in $first $second; do
  ip -n "$host" link set lo up
  ip -n "$host" link set wire up
done

# Stands for ssh, which mpirun calls with a host and a command line.
cat >"$agent" <<END
#!/bin/sh
shift
exec ip netns exec $second unshare --uts sh -c "hostname $second; \$*"
END
chmod +x "$agent"

ip netns exec $first unshare --uts sh -c "hostname $first; exec \"\$@\"" sh \
  mpirun --allow-run-as-root --oversubscribe --bind-to none --timeout 240 --mca mpi_yield_when_idle 1 \
  --mca plm_rsh_agent "$agent" --host 10.77.0.1:2,10.77.0.2:2 -np 4 "$@"
ip netns exec $second cat /sys/class/net/wire/statistics/rx_bytes
