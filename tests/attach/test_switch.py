"""The option `enabled`."""

import pytest
import torch

import npu_probe


def test_edits_pause_and_resume_and_a_broken_one_keeps_the_state(tmp_path):
    file, model = tmp_path / "probe.toml", torch.nn.ReLU()
    file.write_text("enabled = false")
    edits = [None, "enabled = true", "enabled = ", "enabled = 'x'", "enabled = false", "", "level = 'L0'"]
    with (
        pytest.warns(npu_probe.ProbeWarning) as caught,
        npu_probe.capture(model, tmp_path / "dump", config=file, step_on="forward"),
    ):
        for text in edits:
            if text is not None:
                file.write_text(text)
            model(torch.ones(1))
    assert npu_probe.load(tmp_path / "dump").steps == [1, 2, 3, 6]
    broken, other_option = (str(warning.message) for warning in caught)
    assert "Recording stays on" in broken and "only `enabled` applies" in other_option


def test_a_capture_that_is_never_enabled_says_so(record):
    model = torch.nn.ReLU()
    with pytest.warns(npu_probe.ProbeWarning, match="`enabled` is false"):
        assert record(model, lambda: model(torch.ones(1)), enabled=False).steps == []
