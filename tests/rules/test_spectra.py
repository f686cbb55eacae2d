import pytest
import torch

from batching import vmap
from tests.rules.layouts import assert_all_layouts, floats


def windows():
    return floats(3, 6).abs() + 0.5


@pytest.mark.parametrize("shape", [(20,), (2, 20)])
@pytest.mark.parametrize("center", [False, True])
def test_stft(shape, center):
    func = lambda x, window: torch.stft(x, 8, 3, 6, window, center, return_complex=True)
    assert_all_layouts(func, floats(3, *shape), windows())


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("length", [None, 10])
def test_istft(shape, length):
    func = lambda x, w: torch.istft(torch.complex(x, x.cos()), 8, 3, 6, w, length=length)
    assert_all_layouts(func, floats(3, *shape, 5, 6), windows())


def test_a_window_that_leaves_gaps_raises():
    window = windows()
    window[1] = 0
    func = lambda x, w: torch.istft(torch.complex(x, x), 8, 3, 6, w)
    with pytest.raises(RuntimeError, match="window overlap"):
        vmap(func, fallback="allow")(floats(3, 5, 6), window)


@pytest.mark.parametrize("func", [torch.fft.ihfft, torch.fft.ihfft2, torch.fft.ihfftn])
def test_ihfft(func):
    assert_all_layouts(func, floats(3, 2, 3, 4))
