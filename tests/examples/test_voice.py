import re
import subprocess
import sys

import pytest

from tests.support.cluster import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # and it needs the example's requirements.txt

QUESTION = "Why do birds sing in the morning?"


@pytest.fixture(scope="module")
def pipeline(start_example):
    cluster = start_example("voice")
    wait_until(lambda: "ready: " in cluster.log("up") or cluster.processes["up"].poll(), "up", 400)
    return cluster


def script(pipeline, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=pipeline.folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_a_stereo_recording_is_answered_aloud_with_the_same_text_both_ways(pipeline):
    import soundfile

    script(pipeline, "speak.py", QUESTION, "question.wav")
    samples, rate = soundfile.read(pipeline.folder / "question.wav", always_2d=True)
    soundfile.write(pipeline.folder / "question.wav", samples.repeat(2, 0).repeat(2, 1), 2 * rate, "PCM_24")
    printed = script(pipeline, "talk.py", "question.wav", "answer.wav", "--max-tokens=60")
    assert f"heard: {QUESTION}".lower()[:-1] in printed.lower() and "the same both ways" in printed
    assert len(re.findall(r"first audio with(?:out)? streaming: +[\d.]+ s", printed)) == 2
    assert soundfile.info(pipeline.folder / "answer.wav").duration > 10

    inputs = {"wav": (pipeline.folder / "question.wav").read_bytes()}
    request = pipeline.client.submit(inputs, params={"max_tokens": 1000, "streaming": True})
    next(request.events())
    assert pipeline.client.status(request.request_id)["roles"]["think"] == "running"
    request.cancel()
    pipeline.wait_until_empty()


def test_a_file_that_is_no_recording_is_refused_in_words(pipeline, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        script(pipeline, "talk.py", "README.md", "answer.wav")
    assert "the recording is no WAV file" in capfd.readouterr().err
