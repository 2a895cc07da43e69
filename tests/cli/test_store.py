"""`store`, and the store in `status`, `top` and the metrics, against one pipeline with keys."""

import json
import os
import resource

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg_transfer import Client
from disagg_transfer.system.limits import MIB
from tests.cli.commands import run
from tests.cli.test_talking import HOSTILE, OBEYED
from tests.monitoring.scraping import get, total
from tests.support.cluster import reserved_port, role, wait_until


@pytest.fixture(scope="module")
def ports():
    with reserved_port() as controller, reserved_port() as daemon:
        yield {"controller": controller, "daemon": daemon}


@pytest.fixture(scope="module")
def pipeline(module_cluster, ports):
    cluster = module_cluster
    options = {"hold": str(cluster.folder / "hold")}
    cluster.configure(
        role(
            "policy", "tests.cli.handlers:Subscriber", options=options, subscribe=["weights"], store="32MiB"
        ),
        role("end", "tests.support.handlers:echo", store="64MiB"),
        security=cluster.new_keys(),
    )
    cluster.start_controller("--metrics", ports["controller"])
    cluster.start_worker("policy", "policy-0", "--metrics", ports["daemon"])
    cluster.start_worker("end", "end-0")
    for name in ("policy-0", "end-0"):
        cluster.wait_for_state(name, "ready")
    return cluster


@pytest.fixture
def ask(pipeline):
    return lambda *arguments, **options: run(*arguments, "-c", pipeline.config_file, **options)


@pytest.fixture
def file(tmp_path):
    tensors = {
        "bias": torch.tensor([1.0, 2.0]),
        "layer.weight": torch.randn(512, 1024).bfloat16(),
        "count": torch.tensor(7),
        "empty": torch.ones(0, 3),
    }
    save_file(tensors, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def error_of(outcome):
    (line,) = outcome.err.splitlines()
    return line


def words_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_file_is_put_listed_saved_and_deleted(ask, pipeline, file, tmp_path):
    version = ask("store", "put", "trip/a", file, "--json").json["version"]
    assert_same(pipeline.client.get("trip/a"), load_file(file))
    assert words_of(ask("store", "list", "trip/").out) == [
        "key workers copies version size expires in",
        f"trip/a end-0, policy-0 2 {version} 1 MiB -",
    ]
    saved = tmp_path / "out.safetensors"
    answer = ask("store", "get", "trip/a", saved, "--json").json
    assert answer == {"key": "trip/a", "version": version, "file": str(saved)}
    assert_same(load_file(saved), load_file(file))
    assert ask("store", "delete", "trip/a", "--json").json == {"deleted": "trip/a"}
    assert ask("store", "list", "trip/").out == "no keys\n"


def test_the_flags_of_put_say_how_the_value_is_kept(ask, file):
    ask("store", "put", "kept/a", file, "--copies", 1, "--ttl", "1h")
    ask("store", "put", "kept/b", file, "--cache")
    listed = ask("store", "list", "kept/", "--json").json
    kept = [(each["copies"], each["cache"], each["ttl_s"]) for each in listed["keys"]]
    assert (kept, listed["total"]) == ([(1, False, pytest.approx(3600, abs=60)), (1, True, None)], 2)
    assert "1 (cache)" in ask("store", "list", "kept/b").out
    assert "--copies" in ask("store", "put", "kept/c", file, "--cache", "--copies", 2, status=2).err
    assert "--ttl" in error_of(ask("store", "put", "kept/c", file, "--ttl", "0s", status=1))


def test_tied_tensors_views_and_arrays_are_saved_whole(ask, pipeline, tmp_path):
    weight = torch.randn(256, 256)
    tensors = {"embedding": weight, "head": weight, "turned": weight.T, "rows": weight[:2]}
    arrays = {"array": np.arange(4.0), "swapped": np.arange(4.0).astype(">f8")}
    pipeline.client.put("tied", tensors | arrays)
    ask("store", "get", "tied", tmp_path / "out")
    assert_same(load_file(tmp_path / "out"), tensors | dict.fromkeys(arrays, torch.arange(4.0).double()))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"step": 3}, "entry 'step' is of type int"),
        ({"layers": {"a": torch.ones(1)}}, "entry 'layers' is of type dict"),
        ({"names": np.array(["a"])}, "entry 'names' is an array of <U1"),
        ({"waves": torch.ones(1, dtype=torch.complex128)}, "cannot hold a tensor of torch.complex128"),
        ({"__metadata__": torch.ones(1)}, "reserves"),
    ],
)
def test_a_value_that_safetensors_cannot_hold_is_refused_whole(ask, pipeline, tmp_path, entry, words):
    pipeline.client.put("mixed", {"fine": torch.ones(1)} | entry)
    assert words in error_of(ask("store", "get", "mixed", tmp_path / "out", status=1))
    assert os.listdir(tmp_path) == []


def test_a_file_is_replaced_only_by_a_whole_one_and_keeps_its_mode_and_links(ask, file, tmp_path):
    ask("store", "put", "whole", file)
    (old := tmp_path / "old").write_text("old")
    old.chmod(0o640)
    (link := tmp_path / "link").symlink_to(old)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 2, limits[1]))  # a disk that fills up halfway
    try:
        outcome = ask("store", "get", "whole", link, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "link: cannot be written" in error_of(outcome)
    assert (old.read_text(), sorted(os.listdir(tmp_path))) == ("old", [file.name, "link", "old"])
    ask("store", "get", "whole", link)
    assert_same(load_file(old), load_file(file))
    assert (link.is_symlink(), old.stat().st_mode & 0o777) == (True, 0o640)


def test_a_folder_stands_for_its_one_checkpoint_which_may_have_several_files(ask, pipeline, file, tmp_path):
    ask("store", "put", "folder", tmp_path)
    assert_same(pipeline.client.get("folder"), load_file(file))

    tensors = {"first": torch.randn(3), "second": torch.randn(70_000)}
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in tensors}}))
    refusal = error_of(ask("store", "put", "folder", tmp_path, status=1))
    assert refusal.endswith(f"name one of {index.name}, {file.name}")
    file.unlink()
    for checkpoint in (tmp_path, index):
        ask("store", "delete", "folder")
        ask("store", "put", "folder", checkpoint)
        assert_same(pipeline.client.get("folder"), tensors)

    reasons = {
        '{"weight_map": {"first": "second.safetensors"}}': "lacks the tensor 'first'",
        '{"weight_map": {"first": "absent.safetensors"}}': "No such file",
        '{"weight_map": []}': "not a checkpoint's index",
    }
    for text, reason in reasons.items():
        index.write_text(text)
        assert reason in error_of(ask("store", "put", "folder", index, status=1))
    assert_same(pipeline.client.get("folder"), tensors)
    ask("store", "delete", "folder")


def test_a_missing_key_or_a_bad_file_is_one_line(ask, file, tmp_path):
    assert "has no key 'absent'" in error_of(ask("store", "get", "absent", tmp_path / "out", status=1))
    assert "after 50ms" in error_of(ask("store", "get", "absent", file, "--timeout", "50ms", status=4))
    error = ask("store", "delete", "absent", "--json", status=1).json["error"]
    assert error == {"type": "DisaggError", "message": "the store has no key 'absent'"}
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-1])
    (tmp_path / "text").write_text("not a header")
    (tmp_path / "bare").mkdir()
    reasons = {
        "absent": "No such file",
        "bare": "no safetensors",
        "cut": "not a valid",
        "text": "not a valid",
    }
    for command in ("put", "publish"):
        for name, reason in reasons.items():
            assert reason in error_of(ask("store", command, "bad", tmp_path / name, status=1))
    ask("store", "put", "good", file)
    os.mkfifo(tmp_path / "pipe")
    for name, reason in {"absent/out": "No such file", "pipe": "not a regular file"}.items():
        assert reason in error_of(ask("store", "get", "good", tmp_path / name, status=1))
    for key in ("", "é" * 129):
        assert "key must have" in ask("store", "delete", key, status=2).err


def test_a_key_stays_text(ask, file, tmp_path):
    outcomes = [
        ask("store", "put", HOSTILE, file),
        ask("store", "publish", HOSTILE, file),
        ask("store", "list", "[red]"),
        ask("store", "get", HOSTILE, tmp_path / "out"),
        ask("store", "delete", HOSTILE),
        ask("store", "delete", HOSTILE, status=1),
    ]
    for text in (outcome.out + outcome.err for outcome in outcomes):
        assert "[red]a[/nothing]" in text
        assert not OBEYED.search(text)
        assert "\n2030" not in text


def test_publish_uses_the_service_key_and_ends_as_the_subscriber_s_update_does(ask, pipeline, file, tmp_path):
    assert "use the service key" in error_of(ask("store", "put", "weights", file, status=1))
    save_file({"other": torch.ones(1)}, tmp_path / "unfit")
    error = ask("store", "publish", "weights", tmp_path / "unfit", "--json", status=1).json["error"]
    assert (error["worker"], error["error_type"]) == ("policy-0", "KeyError")
    ask("store", "publish", "weights", file)
    assert pipeline.client.run({}) == {"names": sorted(load_file(file))}


def test_status_top_and_the_metrics_show_a_subscriber_that_is_behind(ask, pipeline, ports, file):
    old = ask("store", "publish", "weights", file, "--json").json["version"]
    (hold := pipeline.folder / "hold").touch()
    try:
        assert "policy-0" in error_of(ask("store", "publish", "weights", file, "--timeout", "1s", status=4))
        new = pipeline.client.get("weights").version
        for command in (["status"], ["top", "-n", 1, "--interval", "10ms"]):
            lines = words_of(ask(*command).out)
            assert f"weights has version {new}" in lines
            assert any(line.startswith(f"policy-0 weights {old} (behind)") for line in lines)
        assert total(ports["controller"], "disagg_store_version", key="weights") == new
        assert total(ports["controller"], "disagg_worker_applied_version", worker="policy-0") == old
    finally:
        hold.unlink()
    wait_until(lambda: f"weights {new} " in ask("status").out)
    assert "behind" not in ask("status").out


def test_status_and_the_metrics_have_the_store_s_size_hits_and_misses(ask, pipeline, ports):
    client = pipeline.client
    before = client.status()["store"]
    client.put("counted-key", {"x": np.ones(8 * MIB, np.uint8)})
    for key in ("counted-key", "absent", "absent"):
        client.get(key)
    keys, hits, misses = before["keys"] + 1, before["hits"] + 1, before["misses"] + 2
    lines = words_of(ask("status").out)
    (headline,) = (line for line in lines if line.startswith(f"store: {keys} keys, "))
    assert headline.endswith(f" MiB, {hits} hits, {misses} misses")
    assert any(line.startswith("end-0 - ") and line.endswith(" of 64 MiB") for line in lines)

    def read(name, process="controller", **labels):
        return total(ports[process], f"disagg_{name}", **labels)

    assert read("store_keys") == keys
    assert (read("store_value_bytes") - before["bytes"]) // MIB == 8
    assert [read("store_gets_total", outcome=each) for each in ("hit", "miss")] == [hits, misses]
    for process, prefix in (("controller", "worker"), ("daemon", "daemon")):
        assert read(f"{prefix}_store_bytes", process, worker="policy-0") == 32 * MIB
        wait_until(lambda: read(f"{prefix}_store_used_bytes", process, worker="policy-0") > 8 * MIB)  # noqa: B023
    assert "counted-key" not in get(ports["controller"], "/metrics")[1]


def test_a_list_that_is_cut_says_so(ask, pipeline, monkeypatch):
    """The client cuts it here, since reaching the controller's limit takes seconds."""
    describe = Client._describe_keys
    monkeypatch.setattr(Client, "_describe_keys", lambda client, prefix: describe(client, prefix)[:2])
    monkeypatch.setattr("disagg_transfer.cli.store.DESCRIBED_KEYS", 2)
    for key in ("many/a1", "many/a2", "many/b"):
        pipeline.client.put(key, {})
    outcome = ask("store", "list", "many/", "--json")
    assert (len(outcome.json["keys"]), outcome.json["total"]) == (2, 3)
    assert "the first 2 of 3 keys" in outcome.err
    assert ask("store", "list", "many/a").err == ""


def test_a_key_whose_copies_are_gone_is_listed_as_lost(ask, pipeline, file, tmp_path):
    """It comes last, since it takes a worker away."""
    ask("store", "put", "single", file, "--copies", 1)
    (holder,) = ask("store", "list", "single", "--json").json["keys"][0]["workers"]
    pipeline.kill(holder)
    pipeline.wait_for_state(holder, "gone")
    assert words_of(ask("store", "list", "single").out)[1].startswith("single lost 0 ")
    assert "is lost" in error_of(ask("store", "get", "single", tmp_path / "out", status=1))
