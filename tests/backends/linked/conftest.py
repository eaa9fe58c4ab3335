import subprocess

import pytest

from infini.backends.linked import glue, location, resolution
from tests.backends.linked import support
from tests.support.operators import providers_restored


@pytest.fixture(autouse=True)
def _restored_providers():
    with providers_restored():
        yield
    resolution.resolve.cache_clear()
    location.locate.cache_clear()


@pytest.fixture(scope="session")
def vendor_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("vendors")
    support.install_vendors(site)
    return site


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The file of a library in C."""
    file = tmp_path_factory.mktemp("plain") / "libplain.so"
    source = support.STAND_INS / "plain.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", file, "-lm"], check=True)
    return file


@pytest.fixture
def vendors(vendor_site, monkeypatch):
    """Apex, vLLM and FlashAttention are installed."""
    monkeypatch.syspath_prepend(vendor_site)
    return vendor_site


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty folder that distributions are looked for in."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.fixture
def nothing_compiled(tmp_path, monkeypatch):
    """For tests that load no glue."""
    monkeypatch.setenv("INFINI_OPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(glue, "_loaded", {})
