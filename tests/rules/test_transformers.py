import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rules.layers import randn

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

PADDING = torch.arange(5) >= torch.tensor([[5, 2], [3, 4], [1, 5]]).unsqueeze(-1)


def make_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).double().eval()


def make_encoder(**options):
    return nn.TransformerEncoder(make_layer(), 2, nn.LayerNorm(8).double(), **options).eval()


def masks(kind):
    return {
        "padding": {"key_padding_mask": PADDING},
        "all masked": {"key_padding_mask": PADDING | (torch.arange(2) == 1).unsqueeze(-1)},
        "both": {"key_padding_mask": PADDING, "attn_mask": torch.rand(3, 5, 5).triu(1) > 0.5},
        "none": {},
    }[kind]


@pytest.mark.parametrize("kind", ["none", "padding", "all masked", "both"])
@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
@pytest.mark.parametrize("trains", [False, True])
def test_multi_head_attention(kind, options, trains):
    model = nn.MultiheadAttention(8, 2, batch_first=True).double().eval().requires_grad_(False)
    f = lambda x, masks: model(x, x, x, **masks, **options)
    assert_like_loop(f, randn(3, 2, 5, 8).requires_grad_(trains), masks(kind))


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
@pytest.mark.parametrize("kind", ["none", "all masked", "both"])
def test_encoder_layer(options, kind):
    layer = make_layer(**options)
    f = lambda x, masks: layer(x, masks.get("attn_mask"), masks.get("key_padding_mask"))
    with torch.no_grad():
        assert_like_loop(f, randn(3, 2, 5, 8).detach(), masks(kind))


def test_an_ensemble_in_eval_mode_trains_from_outside():
    layers = [make_layer() for _ in range(3)]
    x, bias = randn(2, 5, 8).detach(), randn(5, 5).detach()
    f = lambda params: functional_call(layers[0], params, (x, bias))
    assert_like_loop(f, stack_module_state(layers)[0])


@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("trains", [False, True])
def test_padded_positions_of_the_encoder(dims, check, trains):
    encoder = make_encoder(mask_check=check).requires_grad_(False)
    x = randn(3, 2, 5, 8).requires_grad_(trains)
    args = [value if dim == 0 else value[0] for value, dim in zip((x, PADDING), dims)]
    assert_like_loop(lambda x, pad: encoder(x, src_key_padding_mask=pad), *args, in_dims=dims)


def test_examples_that_are_not_padded_at_the_end():
    encoder, padding = make_encoder(), torch.cat([PADDING, PADDING.flip(-1)] * 4)
    with torch.no_grad():
        f = lambda x, pad: encoder(x, src_key_padding_mask=pad)
        assert_like_loop(f, randn(24, 2, 5, 8).detach(), padding)


def test_nested_maps_over_the_encoder():
    encoder, x = make_encoder(), randn(2, 2, 5, 8).detach()
    f = lambda x, pad: encoder(x, src_key_padding_mask=pad)
    with torch.no_grad():
        assert_same(*(m(m(f, (0, None)), (None, 0))(x, PADDING) for m in (vmap, loop)))


def test_an_ensemble_of_encoders_on_shared_padding():
    encoders, x = [make_encoder() for _ in range(2)], randn(2, 5, 8).detach()
    f = lambda params: functional_call(encoders[0], params, (x, None, PADDING[0]))
    params = stack_module_state(encoders)[0]
    assert_like_loop(f, params)
    with torch.no_grad():
        assert_like_loop(f, {name: value.detach() for name, value in params.items()})


@pytest.mark.parametrize("obstacle", ["hook", "write"])
def test_padding_stays_right_off_the_fast_path(obstacle):
    encoder = make_encoder()
    if obstacle == "hook":
        encoder.layers[1].register_forward_hook(lambda layer, args, output: output * 2)

    def f(x, pad):
        if obstacle == "write":
            x = torch.zeros(x.shape, dtype=x.dtype).copy_(x)
        return encoder(x, src_key_padding_mask=pad)

    with torch.no_grad():
        assert_like_loop(f, randn(3, 2, 5, 8).detach(), PADDING, fallback="allow")
