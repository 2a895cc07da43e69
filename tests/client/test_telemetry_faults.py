"""Whatever is wrong with tracing, requests succeed, and the log says what is wrong."""

import sys

import pytest

from tests.support.cluster import PATIENCE_S, reserved_port, role

PROGRAM = """
import sys
from disagg_transfer import Client
{set_up}
with Client(sys.argv[1]) as client:
    tracing = client._caller.tracing
    for _ in range(2):
        if tracing:  # as the front end does
            with tracing.under({{"traceparent": "00-{trace_id}-{span_id}-01"}}):
                client.run({{}}, timeout=60)
        else:
            client.run({{}}, timeout=60)
print("both succeeded")
"""
BROKEN_SAMPLER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling
class Broken(sampling.StaticSampler):
    def should_sample(self, context, trace_id, name, *others, **named):
        if name.startswith({span!r}):
            raise RuntimeError("a broken sampler")
        return super().should_sample(context, trace_id, name, *others, **named)
trace.set_tracer_provider(TracerProvider(Broken(sampling.Decision.RECORD_AND_SAMPLE)))
"""
TRACE_ID = "ab" * 16


@pytest.fixture(scope="module")
def pipeline(module_cluster):
    return module_cluster.start(role("only", "tests.support.handlers:echo"), transfer={"same_host": True})


@pytest.fixture
def output_of(pipeline, tmp_path):
    def output_of(set_up="", **variables):
        program = PROGRAM.format(set_up=set_up, trace_id=TRACE_ID, span_id="cd" * 8)
        command = [sys.executable, "-c", program, pipeline.address]
        process = pipeline.spawn(tmp_path.name, command, {"OTEL_TRACES_EXPORTER": "console"} | variables)
        status = process.wait(PATIENCE_S)
        output = pipeline.log(tmp_path.name)
        assert status == 0, output
        assert "both succeeded" in output
        return output

    return output_of


def test_a_missing_propagator_is_named_and_the_others_still_work(output_of):
    output = output_of(OTEL_PROPAGATORS="tracecontext,absent")
    assert output.count("Propagator absent not found") == 1
    assert TRACE_ID in output


def test_a_queue_that_is_smaller_than_the_default_batch_still_exports(output_of):
    assert '"name": "request default"' in output_of(OTEL_BSP_MAX_QUEUE_SIZE="100")


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size"),
        ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "many", "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"),
        ("OTEL_PYTHON_TRACER_PROVIDER", "absent", "begin a span"),
    ],
)
def test_a_bad_setting_is_told(output_of, variable, value, words):
    (warning,) = (line for line in output_of(**{variable: value}).splitlines() if "tracing could not" in line)
    assert words in warning


def test_an_unknown_protocol_is_not_taken_for_another(output_of):
    set_up = "import atexit; atexit.register(lambda: print([name for name in sys.modules if 'otlp' in name]))"
    with reserved_port() as port:
        output = output_of(
            set_up,
            OTEL_TRACES_EXPORTER="otlp,console",
            OTEL_EXPORTER_OTLP_PROTOCOL="http/json",
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{port}",
        )
    assert "'http/json'" in output
    assert "[]" in output.splitlines()
    assert '"name": "request default"' in output


@pytest.mark.parametrize("span", ["request", "role"])
def test_a_programs_broken_sampler_is_told_once(output_of, span):
    output = output_of(BROKEN_SAMPLER.format(span=span))
    assert output.count("a broken sampler") == 1
    assert "Traceback" not in output
