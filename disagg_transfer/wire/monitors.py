"""ZMQ's reports on a socket's connections."""

import uuid

import zmq


def open_monitor(watched: zmq.Socket[bytes], events: int) -> zmq.Socket[bytes]:
    """Call `watched.monitor(None, 0)` before closing it, or ZMQ's thread would wait for ever to report."""
    address = f"inproc://{uuid.uuid4()}"
    monitor: zmq.Socket[bytes] = watched.context.socket(zmq.PAIR)
    monitor.rcvhwm = 0  # nor may that thread, which serves every socket, wait for a stalled reader
    try:
        watched.monitor(address, events)
    except zmq.ZMQError:
        monitor.close(0)
        raise
    monitor.connect(address)
    return monitor
