#!/bin/bash
# hosts.sh COMMAND...: runs it as one MPI rank on each of three hosts that share only a network.
#
# A host is a network namespace, named by its address. It sees hosts/<address> as its folder, `work`.
# Run this under `unshare`, as test_mpi_hosts.py does, so that nothing of it reaches the machine.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# mpiexec calls this script in place of ssh: `hosts.sh -x HOST COMMAND...`.
if [ "$1" = -x ]; then
    host=$2
    shift 2
    exec ip netns exec "$host" unshare --uts --ipc bash -ec "
        hostname $host
        mount --bind hosts/$host work
        mount -t tmpfs none hosts
        mount -t tmpfs none /dev/shm
        exec $*"
fi

hosts=(10.77.0.{1..3})
mount -t tmpfs none /run
ip link set lo up
ip link add switch up type bridge
ip address add 10.77.0.254/24 dev switch
for host in "${hosts[@]}"; do
    mkdir -p work "hosts/$host"
    ip netns add "$host"
    ip link add "port${host##*.}" up master switch type veth peer name eth0 netns "$host"
    ip -n "$host" address add "$host/24" dev eth0
    ip -n "$host" link set eth0 up
    ip -n "$host" link set lo up
done

status=0
"$MPIEXEC" -launcher ssh -launcher-exec "$0" -iface switch -hosts "$(IFS=,; echo "${hosts[*]}")" \
    -wdir "$PWD/work" -genv UCX_TLS tcp,self -genv UCX_NET_DEVICES eth0 "$@" || status=$?

survivors() { for host in "${hosts[@]}"; do ip netns pids "$host"; done; }
for _ in {1..50}; do
    [ -z "$(survivors)" ] || sleep 0.1
done
survivors >survivors.txt
ip -json -statistics link show master switch >ports.json
exit $status
