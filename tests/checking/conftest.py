import json

import pytest
from click.testing import CliRunner

from npu_probe.checking import references
from npu_probe.cli import main

CODES = {"rounding": 0, "diverged": 1, "inconclusive": 2}


@pytest.fixture(autouse=True)
def no_references():
    yield
    references.registered.clear()


@pytest.fixture
def replay():
    def replay(run, *options):
        done = CliRunner().invoke(main, ["replay", str(run.path), "--json", *map(str, options)])
        assert done.stdout, done.output
        report = json.loads(done.stdout)
        assert done.exit_code == CODES[report["verdict"]]
        return report

    return replay
