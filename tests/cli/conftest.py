import json

import pytest

from infini import samples
from infini.bench import limits, timing
from infini.cli import main


@pytest.fixture
def bench(monkeypatch, capsys):
    every_workload = samples.workloads
    monkeypatch.setattr(samples, "workloads", lambda *given: [next(every_workload(*given))])
    monkeypatch.setattr(limits, "beyond_cache_bytes", lambda: 1 << 20)
    monkeypatch.setattr(timing, "ROUND_SECONDS", 1e-3)
    monkeypatch.setattr("infini.core.memory.keep_freed_memory", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        assert main(["bench", "--json", "--rounds=1", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return run
