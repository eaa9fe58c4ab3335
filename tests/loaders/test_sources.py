import os

import numpy as np
import pytest

from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.sources import open_model
from tests.support.gguf_files import write_gguf
from tests.support.hub import serving

TENSORS = {name: np.zeros(8, np.float32) for name in "abc"}
SPLIT = "Q6_K/m-Q6_K-0000{}-of-00003.gguf"
NAMES = ["a-mmproj-F16", "m-BF16", "m-IQ4_XS-imat", "m-Q2_K", "m-Q4_K_M", "m.f16", "m.q8_0"]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "models").joinpath("Q6_K").mkdir(parents=True)
    for name in NAMES:
        write_gguf(folder / f"{name}.gguf", {"name": name}, TENSORS)
    write_gguf(folder / "Q6_K/m-Q6_K.gguf", {"name": "split"}, TENSORS, shard_tensors=1)
    return folder


@pytest.fixture
def hub(folder, tmp_path):
    with serving(folder, tmp_path / "cache") as server:
        yield server


@pytest.fixture(params=["folder", "hub"])
def source(request, folder):
    if request.param == "folder":
        return str(folder)
    request.getfixturevalue("hub")
    return "owner/name"


def chosen(source):
    file = open_model(source)
    assert list(file.tensors) == list(TENSORS)
    return file.metadata["name"]


def refusal(source):
    with pytest.raises(ModelError) as caught:
        open_model(source)
    return str(caught.value)


def test_a_tag_matches_a_whole_part_of_a_name_in_either_case(source):
    tags = {"F16": "m.f16", "bf16": "m-BF16", "IQ4_XS": "m-IQ4_XS-imat", "Q6_K": "split"}
    assert {tag: chosen(f"{source}:{tag}") for tag in tags} == tags


def test_with_no_tag_the_usual_types_come_first(source, folder):
    (folder / "config.json").write_text("{}")
    assert chosen(f"{source}:Q2_K") == "m-Q2_K"  # Being in the cache does not make it the default.
    for name in ("m-Q4_K_M", "m.q8_0"):
        assert chosen(source) == name
        (folder / f"{name}.gguf").unlink()
    assert chosen(source) == "split"


@pytest.mark.parametrize("tag", ["Q4_K", "(", ".*"])
def test_an_unknown_tag_lists_those_that_exist(tag, source):
    known = "BF16, IQ4_XS, Q2_K, Q4_K_M, Q6_K, f16, q8_0"
    expected = f"{source} has no GGUF file with the tag {tag}; it has {known}"
    assert refusal(f"{source}:{tag}") == expected


def test_safetensors_come_first_unless_there_is_a_tag(source, folder):
    (folder / "model.safetensors").write_text("weights")
    assert chosen(f"{source}:Q4_K_M") == "m-Q4_K_M"
    assert open_model(source).read_text("model.safetensors") == "weights"


def test_a_tag_needs_gguf_files(source, folder):
    for path in list(folder.rglob("m*.gguf")):
        path.unlink()
    assert isinstance(open_model(source), ModelFiles)
    assert refusal(f"{source}:F16") == f"{source} has no GGUF model"


@pytest.mark.parametrize("number", [1, 3])
def test_a_missing_shard_is_named(number, source, folder):
    (folder / SPLIT.format(number)).unlink()
    assert f"{SPLIT.format(number)}: " in refusal(f"{source}:Q6_K")


def test_only_the_chosen_files_are_downloaded(hub):
    chosen("owner/name:Q6_K")
    fetched = {path.split("/", 5)[5] for path in hub.requests if ".gguf" in path}
    assert fetched == {SPLIT.format(number) for number in (1, 2, 3)}


def test_a_cached_file_is_replaced_by_a_newer_one(hub, folder):
    assert chosen("owner/name:Q2_K") == "m-Q2_K"
    write_gguf(folder / "m-Q2_K.gguf", {"name": "mended"}, TENSORS)
    hub.commit = "2" * 40
    assert chosen("owner/name:Q2_K") == "mended"


def test_with_no_network_the_files_of_every_cached_commit_serve(hub, folder):
    (folder / "model.safetensors").touch()
    open_model("owner/name").path("model.safetensors")
    link = open_model("owner/name:Q6_K").tensors["c"].path
    hub.commit = "2" * 40
    chosen("owner/name:F16")
    hub.go_offline()
    assert (chosen("owner/name:q6_k"), chosen("owner/name:F16")) == ("split", "m.f16")
    assert isinstance(open_model("owner/name"), ModelFiles)
    assert os.path.islink(link)
    assert chosen(link) == "split"


@pytest.mark.parametrize("source", ["owner/name", "owner/name:Q4_K_M"])
def test_a_listing_that_is_rate_limited_once_is_retried(source, hub):
    hub.faults = {"/api/": [(429, None)]}
    assert chosen(source) == "m-Q4_K_M"
    assert hub.waits == [1]


@pytest.mark.parametrize("source", ["owner/name", "owner/name:Q4_K_M"])
@pytest.mark.parametrize("commit", "12", ids=["same", "newer"])
@pytest.mark.parametrize(("path", "status"), [("/", 429), ("/resolve/", 503)])
def test_a_cached_file_does_not_wait_for_a_failing_hub(path, status, commit, source, hub):
    chosen(source)
    hub.commit, hub.faults = commit * 40, {path: [(status, None)] * 99}
    assert chosen(source) == "m-Q4_K_M"
    assert sum(hub.waits) <= 1


def test_an_interrupted_download_goes_on(hub):
    os.unlink(open_model("owner/name:Q6_K").tensors["c"].path)
    assert chosen("owner/name:Q6_K") == "split"


def test_with_no_network_the_cache_is_all_there_is(hub):
    chosen("owner/name:Q8_0")
    chosen("owner/name:Q2_K")
    hub.go_offline()
    assert chosen("owner/name") == "m.q8_0"
    assert refusal("owner/name:F16").startswith("owner/name: its files cannot be listed: ")


def test_an_unknown_repository_is_refused(hub):
    assert refusal("owner/other:F16").startswith("owner/other is neither a folder nor an open")


def test_a_listed_name_cannot_leave_the_cache(hub):
    hub.extra_names = ["../../m-Q3_K.gguf", "/m-Q3_K.gguf"]
    assert "has no GGUF file with the tag Q3_K" in refusal("owner/name:Q3_K")


def test_a_file_is_known_by_its_content(folder, monkeypatch):
    (folder / "m-Q2_K.gguf").rename(folder / "blob:1")
    monkeypatch.setenv("HOME", str(folder))
    assert isinstance(open_model("~/blob:1"), GgufFile)


def test_a_mistyped_path_is_not_sent_to_the_hub(hub):
    expected = "cannot be read: No such file or directory"
    assert refusal("models/absent.gguf") == f"models/absent.gguf: {expected}"
    assert not hub.requests


@pytest.mark.parametrize("source", ["", ":", ":F16", "a/b/c:F16", "a b"])
def test_what_names_nothing_is_refused(source):
    assert "is neither a folder nor a model id" in refusal(source)
