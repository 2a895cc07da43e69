"""`job.inputs` never answers for a key that a later source gave in parts, or as a stream's writer."""

import pytest

from disagg_transfer import PayloadError, Spread, testing

CLIENTS = {"text": "secret", "language": "en"}
REDACTED = {"text": "***", "flagged": True}
QUESTIONS = {
    "an earlier source's key": lambda inputs: inputs["text"],
    "a key with a default": lambda inputs: inputs.get("flagged", False),
    "a test and then a read": lambda inputs: "flagged" in inputs and inputs["flagged"],
    "a copy": lambda inputs: dict(inputs),
}
IN_PARTS = {
    "cut": "",
    "redact": "",
    "last": 'after = ["@client", "redact"]',
}
STREAMED = {
    "redact": "",
    "last": 'after = ["@client", "redact"]\nstream_from = "redact"',
}
handlers = {}


def cut(job):
    return Spread([{}, {}])


def redact(job):
    if job.part is None:
        job.stream({"progress": 1})
    return REDACTED


def review(job):
    return {"text": "reviewed"}


def last(job):
    return {"answer": handlers["last"](job)}


@pytest.fixture
def answer(tmp_path):
    def answer(roles, handler):
        handlers["last"] = handler
        tables = [
            f'[[roles]]\nname = "{name}"\nhandler = "{__name__}:{name}"\n{keys}\n'
            for name, keys in roles.items()
        ]
        (file := tmp_path / "pipeline.toml").write_text("".join(tables))
        return testing.run(file, CLIENTS).result["answer"]

    return answer


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_a_key_of_a_role_in_parts_is_refused(answer, ask):
    with pytest.raises(PayloadError, match=r"ran in parts.*job\.sources\['redact'\]"):
        answer(IN_PARTS, lambda job: ask(job.inputs))


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_a_key_of_a_writer_is_refused_after_the_stream(answer, ask):
    with pytest.raises(PayloadError, match=r"job\.sources\['redact'\]"):
        answer(STREAMED, lambda job: [len(list(job.chunks())), ask(job.inputs)])


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_a_key_that_was_read_too_early_fails_the_stream_s_end(answer, ask):
    with pytest.raises(PayloadError, match=r"job\.sources\['redact'\]"):
        answer(STREAMED, lambda job: [ask(job.inputs), len(list(job.chunks()))])


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_a_reader_that_ignores_its_stream_cannot_answer_from_its_inputs(answer, ask):
    with pytest.raises(PayloadError, match=r"may come from role redact.*job\.sources"):
        answer(STREAMED, lambda job: ask(job.inputs))
    assert answer(STREAMED, lambda job: job.sources["@client"]["text"]) == "secret"


def test_a_chunk_s_key_counts_as_its_writer_s(answer):
    with pytest.raises(PayloadError, match=r"inputs\['progress'\] comes from role redact"):
        answer(STREAMED, lambda job: [job.inputs.get("progress"), len(next(job.chunks()))])


def test_other_keys_and_the_sources_can_be_read(answer):
    def read(job):
        found = [job.inputs["language"], job.inputs.get("absent"), job.sources["@client"]["text"]]
        if "redact" not in job.sources:
            list(job.chunks())
        return [*found, job.inputs["language"]]

    assert answer(IN_PARTS, read) == answer(STREAMED, read) == ["en", None, "secret", "en"]


def test_a_source_that_comes_later_still_wins(answer):
    def read(job):
        return [job.inputs["text"], len(list(job.chunks())), job.inputs["text"]]

    in_parts = {"cut": "", "redact": "", "review": "", "last": 'after = ["redact", "review"]'}
    streamed = {"redact": "", "review": "", "last": 'after = "review"\nstream_from = "redact"'}
    assert answer(in_parts, lambda job: job.inputs["text"]) == "reviewed"
    assert answer(streamed, read) == ["reviewed", 1, "reviewed"]
