"""All of the daemon that touches the system: sockets, threads and the runners' processes."""
