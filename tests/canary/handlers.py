import time

RUN = b"\xa5" * 32


def echo(job):
    for _ in range(job.params.get("events", 0)):
        job.emit(RUN)
    while job.params.get("lingers") and job.attempt == 1 and not job.cancelled:
        time.sleep(0.01)
    return {**job.inputs, **job.params.get("result", {})}
