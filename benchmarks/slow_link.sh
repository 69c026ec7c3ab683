#!/bin/sh
# Runs a command in a private network namespace whose loopback carries 1 Gbit/s in all.
exec unshare --map-root-user --net sh -ec '
    export PATH="$PATH:/usr/sbin:/sbin"
    ip link set lo up
    tc qdisc add dev lo root tbf rate 1000mbit burst 256kb latency 2s
    exec "$@"' sh "$@"
