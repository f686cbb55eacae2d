import pytest
import torch

from tests.rules.layers import assert_any_mapping


@pytest.mark.parametrize("shape", [(), (4,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_lerp_with_a_complex_weight(dtype, shape):
    start, end = torch.randn(2, 3, *shape, dtype=dtype)
    assert_any_mapping(torch.lerp, start, end, torch.randn(3, dtype=torch.complex128))
