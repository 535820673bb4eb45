import pytest
from click.testing import CliRunner

from npu_probe.cli import main


@pytest.fixture
def command():
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)))
