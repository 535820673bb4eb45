import numpy as np
import pytest
import torch

from npu_probe.summary import native, row_sketches, rows
from tests.summary import interpreter
from tests.summary.support import PATHS, normal, taking, with_specials


def sketches(x, path):
    with taking(path):
        if path in interpreter.TUNINGS:
            launch, data = interpreter.launched(x, rows=True)
            return launch.row_sketches(data)
        data = native.sketch_rows(x)
    return row_sketches.sketch_rows(x).numpy() if data is None else np.frombuffer(data, np.float32)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(3, 1), (2, 5, 37), (70, 64), (2, 3, 5, 8), (3, 4099), (2, 9000)], ids=str)
def test_every_path_gives_the_definition(shape, dtype, path):
    for x in (normal(*shape), with_specials(normal(*shape)), normal(*shape[::-1]).permute(*range(len(shape))[::-1])):
        expected = rows.sketch_array(x.to(dtype).float().numpy()).reshape(-1, rows.FIELDS)
        found = sketches(x.to(dtype), path).reshape(expected.shape)
        assert (np.abs(found - expected) <= 2e-6 * expected[:, rows.NORM, None]).all()
        assert np.array_equal(found[:, rows.LEAST :], expected[:, rows.LEAST :])


def test_the_sums_estimate_the_distance_of_two_rows():
    errors = normal(2000, 300).numpy()
    ratios = np.linalg.norm(rows.sketch_array(errors)[:, : rows.SUMS], axis=1) / np.linalg.norm(errors, axis=1)
    assert np.quantile(ratios, [0.01, 0.5, 0.99]) == pytest.approx([0.6, 1.0, 1.4], abs=0.06)


def test_the_example_of_the_definition():
    assert rows.sketch_array(np.array([[1.0, 2.0, 3.0]]))[0, :4].tolist() == [1, -2, -3, 0]
