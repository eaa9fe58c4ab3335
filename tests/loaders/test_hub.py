"""`infini generate` with a model in safetensors, against a stand-in for the Hub."""

import shutil

import pytest
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

from infini.cli import main
from infini.loaders import hub as client
from tests.support.hub import serving
from tests.support.models import edit_json, save_model

TEMPLATE = "chat_template.jinja"
RAW, IN_CHAT = "prefill: 2 tokens", "prefill: 4 tokens"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), shard_size="100KB")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "generation_config.json").unlink()
    return folder


@pytest.fixture
def hub(original, tmp_path):
    with serving(shutil.copytree(original, tmp_path / "model"), tmp_path / "cache") as server:
        yield server


@pytest.fixture
def generate(hub, capsys):
    def run(*flags, status=0):
        capsys.readouterr()
        arguments = ["generate", "Hi", "--model", "owner/name", "--max-tokens=1", *flags]
        assert main(arguments) == status
        return capsys.readouterr().err

    return run


def upload_template(hub):
    (hub.folder / TEMPLATE).write_text("({{ messages[0].content }})")
    hub.commit = "2" * 40


@pytest.mark.parametrize("is_bare", [False, True], ids=["hub", "mirror"])
def test_a_file_that_has_since_been_uploaded_is_found(is_bare, generate, hub):
    hub.is_bare = is_bare
    assert RAW in generate()
    upload_template(hub)
    assert IN_CHAT in generate()


def test_the_template_is_found_when_the_cached_commit_is_gone(generate, hub):
    upload_template(hub)
    assert RAW in generate("--raw")
    hub.commit = "3" * 40
    assert IN_CHAT in generate()


def test_a_cached_commit_takes_only_the_listing(generate, hub):
    generate()
    hub.requests.clear()
    generate()
    assert hub.requests == ["/api/models/owner/name"]


def test_only_listed_names_are_requested(generate, hub):
    generate()
    requested = {path.rpartition("/")[2] for path in hub.requests[1:]}
    assert "config.json" in requested
    assert requested <= {path.name for path in hub.folder.iterdir()}


def test_other_users_of_the_cache_find_the_main_branch(generate, hub):
    for commit in "121":
        hub.commit = commit * 40
        generate()
        assert hub.commit in try_to_load_from_cache("owner/name", "tokenizer.json")


@pytest.mark.parametrize("is_bare", [False, True], ids=["hub", "mirror"])
def test_a_push_during_a_load_is_not_mixed_in(is_bare, generate, hub, original, monkeypatch):
    answer, hub.is_bare = hub.answer, is_bare

    def answer_after_a_push(path):
        if path.endswith("tokenizer.json"):
            hub.history["1" * 40] = original
            upload_template(hub)
        return answer(path)

    monkeypatch.setattr(hub, "answer", answer_after_a_push)
    assert RAW in generate()
    assert [each.name for each in client.Repository("owner/name").snapshots()] == ["1" * 40]
    assert IN_CHAT in generate()


def test_a_commit_that_vanishes_during_a_load_is_an_error(generate, hub):
    upload_template(hub)
    hub.faults = {TEMPLATE: [(404, "RevisionNotFound")]}
    assert f"owner/name: {TEMPLATE}: cannot be downloaded: " in generate(status=1)


@pytest.mark.parametrize("is_bare", [False, True], ids=["hub", "mirror"])
@pytest.mark.parametrize("lacking", ["tokenizer.json", "-00002-", TEMPLATE])
def test_with_no_network_a_complete_snapshot_beats_a_newer_part(lacking, is_bare, generate, hub):
    hub.is_bare = is_bare
    upload_template(hub)
    generate()
    hub.commit = "3" * 40
    if lacking == TEMPLATE:
        generate("--raw")
    else:
        edit_json(hub.folder / "config.json", max_position_embeddings=3)
        hub.faults = {lacking: [(503, None)] * 20}
        assert "cannot be downloaded" in generate("--raw", status=1)
    hub.go_offline()
    assert generate().startswith(IN_CHAT)


def test_with_no_network_the_newest_complete_snapshot_serves(generate, hub):
    upload_template(hub)
    generate()
    (hub.folder / TEMPLATE).unlink()
    hub.commit = "3" * 40
    generate()
    hub.go_offline()
    assert generate().startswith(RAW)


@pytest.mark.parametrize("commit", ["same", "newer", "partly cached"])
@pytest.mark.parametrize(("path", "status"), [("/", 429), ("/resolve/", 429), ("/resolve/", 503)])
def test_a_cached_model_does_not_wait_for_a_failing_hub(path, status, commit, generate, hub):
    upload_template(hub)
    generate()
    if commit != "same":
        hub.commit = "3" * 40
    if commit == "partly cached":
        generate("--raw")
    hub.faults = {path: [(status, None)] * 99}
    assert generate().startswith(IN_CHAT)
    assert sum(hub.waits) <= 1


@pytest.mark.parametrize("path", ["/api/", "/config.json"])
def test_one_429_does_not_hide_a_newer_commit(path, generate, hub):
    generate()
    upload_template(hub)
    hub.faults = {path: [(429, None)]}
    assert IN_CHAT in generate()
    assert hub.waits == [1]


@pytest.mark.parametrize("path", ["/api/", "/config.json", TEMPLATE, "-00002-"])
def test_one_429_is_retried(path, generate, hub):
    upload_template(hub)
    hub.faults = {path: [(429, None)]}
    assert IN_CHAT in generate()
    assert not hub.faults[path]


def test_a_template_that_cannot_be_downloaded_is_not_taken_as_absent(generate, hub):
    upload_template(hub)
    hub.faults = {TEMPLATE: [(503, None)] * 20}
    assert f"owner/name: {TEMPLATE}: cannot be downloaded: " in generate(status=1)


@pytest.mark.parametrize("status", [401, 403])
def test_an_unaccepted_licence_is_named(status, generate, hub):
    hub.faults = {"/resolve/": [(status, "GatedRepo")]}
    assert "owner/name is gated: accept its licence at http" in generate(status=1)


@pytest.mark.parametrize("is_bare", [False, True], ids=["hub", "mirror"])
def test_a_repository_with_no_configuration_is_not_called_private(is_bare, generate, hub):
    hub.is_bare = is_bare
    (hub.folder / "config.json").unlink()
    assert generate(status=1) == "infini: owner/name: config.json: there is no such file\n"


@pytest.mark.parametrize("id", ["owner/other", "owner/a--b"])
def test_an_unknown_repository_is_named(id, generate):
    assert generate("--model", id, status=1).startswith(f"infini: {id}")


@pytest.mark.parametrize("is_bare", [False, True], ids=["hub", "mirror"])
@pytest.mark.parametrize("outage", ["refused", "silent", "failing"])
def test_a_cached_model_starts_with_no_hub_and_no_retry(
    outage, is_bare, generate, hub, monkeypatch
):
    hub.is_bare = is_bare
    upload_template(hub)
    generate()
    hub.requests.clear()
    if outage == "refused":
        hub.go_offline()
    elif outage == "silent":
        hub.is_silent = True
        monkeypatch.setattr(client, "_TIMEOUT_SECONDS_IF_CACHED", 0.1)
    else:
        hub.faults = {"/": [(503, None)] * 20}
    assert generate().startswith(IN_CHAT)
    assert len(hub.requests) <= 1
    assert not hub.waits


def test_a_cached_model_starts_when_the_login_has_lapsed(generate, hub):
    generate()
    hub.faults = {"/": [(401, "RepoNotFound")] * 20}
    assert generate().startswith(RAW)


def test_with_no_network_only_a_template_that_was_never_sought_gets_a_warning(
    generate, hub, monkeypatch
):
    def offline(*flags):
        with monkeypatch.context() as patch:
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            return generate(*flags)

    generate("--raw")
    assert "going on with no chat template" in offline()
    generate()
    assert offline().startswith(RAW)


@pytest.mark.parametrize("way", ["snapshot", "files", "files of a commit", "copy"])
def test_a_model_with_no_template_starts_offline_however_it_was_cached(
    way, generate, hub, tmp_path, monkeypatch
):
    if way == "snapshot":
        snapshot_download("owner/name", max_workers=1)
    elif way == "copy":
        shutil.copytree(hub.folder, tmp_path / "cache/models--owner--name/snapshots" / hub.commit)
    else:
        for path in hub.folder.iterdir():
            hf_hub_download("owner/name", path.name, revision=hub.commit if " " in way else None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    errors = generate()
    assert RAW in errors
    assert ("going on with no chat template" in errors) == (way != "snapshot")
    assert not hub.requests
