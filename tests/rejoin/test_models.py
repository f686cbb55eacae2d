"""Rejoining in modules and packages, with draws, gradients and notebook cells."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jvp

from batching import clipped_grad_sum, cond, explain, hessian, jacrev, per_sample_grad, scan, vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rejoin.checks import assert_rejoins, examples


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6, dtype=torch.float64)

    def forward(self, x):
        return x + self.layer(x).tanh() if x.sum() > 0 else -x.roll(1, -1) * 0.9 - 0.2


class Pondering(nn.Module):
    """Skips layers, and repeats one until it is sure."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Gated() for _ in range(8)))
        self.again = nn.Linear(6, 6, dtype=torch.float64)

    def forward(self, x):
        x, sure = self.blocks(x), 0.0
        while sure < 1:
            x = self.again(x).sin()
            sure += x.abs().max().item() / 2 + 0.1
        return x * sure


def test_modules_and_their_hooks():
    model = Pondering()
    model.blocks[2].register_forward_hook(lambda _, given, y: y * 2 if y[0] > 0 else None)
    assert_rejoins(model, examples(grad=True)[0], wrt=model.parameters())


def test_an_ensemble():
    models = [Pondering() for _ in range(70)]
    stacked, _ = torch.func.stack_module_state(models)
    x = examples()[0][0]
    assert_rejoins(lambda own: functional_call(models[0], own, x), stacked)


@pytest.mark.parametrize("chunk_size", [None, 40])
def test_per_sample_gradients(chunk_size):
    model, xs = Pondering(), examples()[0]
    loss = lambda x: model(x).square().sum()
    rows = [
        torch.autograd.grad(loss(x[None]), [*model.parameters()], materialize_grads=True)
        for x in xs
    ]
    want = [torch.stack(column) for column in zip(*rows)]
    options = {"chunk_size": chunk_size, "fallback": "error"}
    assert_same(list(per_sample_grad(loss, model, **options)(xs).values()), want)
    scale = (0.5 / torch.cat([g.flatten(1) for g in want], 1).norm(dim=1)).clamp(max=1)
    got = clipped_grad_sum(loss, model, 0.5, **options)(xs)
    assert_same(list(got.values()), [torch.tensordot(scale, g, 1) for g in want], 1e-5)


def test_cond_does_not_run_the_loss_again():
    model, runs = nn.Linear(6, 6, dtype=torch.float64), []

    def loss(x):
        runs.append(0)
        for i in range(6):
            x = cond(x[0, i] > 0, model, torch.cos, (x,))
        return (x * model.bias).sum()

    xs = examples()[0]
    got = per_sample_grad(loss, model, chunk_size=None, fallback="error")(xs)
    assert len(runs) == 1
    assert_same(
        got["bias"], torch.stack([torch.autograd.grad(loss(x[None]), model.bias)[0] for x in xs])
    )


def newton(x):
    root = target = x.square().sum() + 1
    while (root * root - target).abs() > 1e-6:
        root = (root + target / root) / 2 if root > 2 else root - (root * root - target) / 4
    return root


@pytest.mark.parametrize(
    "derivative",
    [
        grad(newton),
        jacrev(newton),
        hessian(newton),
        torch.func.jacfwd(newton),
        lambda x: jvp(newton, (x,), (x.cos(),)),
        grad(lambda x: grad(newton)(x).sin().sum()),
        lambda x: torch.autograd.grad(newton(y := x.detach().requires_grad_()), y)[0],
    ],
)
def test_derivatives_inside_the_map(derivative):
    assert_rejoins(derivative, examples()[0])


def test_the_step_of_a_scan():
    def step(level, value):
        return (value, level) if value > level else (level * 0.9, value)

    assert_rejoins(lambda x: scan(step, x[0], x), examples(grad=True)[0])


def test_a_gradient_around_the_map():
    xs = examples()[0]
    assert_same(
        grad(lambda xs: vmap(newton, fallback="error")(xs).sum())(xs), loop(grad(newton))(xs)
    )


@pytest.mark.parametrize(
    "f",
    [
        lambda x: sum(v.sqrt() if v > 0 else (-v).log() for v in x),
        lambda x: root if (root := x[0].sqrt()) > 0 else x[1],
    ],
)
def test_no_nan_comes_from_a_branch_not_taken(f):
    xs = examples(grad=True)[0]
    assert torch.autograd.grad(assert_like_loop(f, xs).sum(), xs)[0].isfinite().all()


def test_batch_norm_in_a_branch():
    def f(norm, x):
        for value in x:
            x = norm(x.view(3, 2)).flatten() + x if value > 0 else x
        return x

    ours, xs = nn.BatchNorm1d(2, dtype=torch.float64), examples()[0]
    theirs = copy.deepcopy(ours)
    assert_same(vmap(lambda x: f(ours, x), fallback="error")(xs), loop(lambda x: f(theirs, x))(xs))
    assert_same(ours.state_dict(), theirs.state_dict())


def tosses(x):
    count = 1
    while torch.rand(()) > 0.25:
        count += 1
    return count, torch.randn(()) + 3 if x > 0 else torch.randn(())


def test_different_draws_have_the_loops_distribution():
    xs = torch.randn(20_000)
    counts, noise = vmap(tosses, randomness="different", fallback="error")(xs)
    shares = counts.bincount()[1:5] / len(xs)
    assert_same(shares, 0.25 * 0.75 ** torch.arange(4), 0.012)
    noise = noise - 3 * (xs > 0)
    assert abs(noise.mean()) < 0.03 and abs(noise.std() - 1) < 0.03
    assert abs(torch.corrcoef(torch.stack([counts, noise]))[0, 1]) < 0.03


def test_the_same_draws_are_those_of_a_loop_from_one_state():
    def f(x, n):
        for value in x:
            x = x + torch.rand(6) if value > 0 else x * torch.randn(())
        return x

    def from_the_start(*args):
        torch.manual_seed(1)
        return f(*args)

    args = examples()
    torch.manual_seed(1)
    got = vmap(f, randomness="same", fallback="allow")(*args)
    assert_same(got, loop(from_the_start)(*args))


def test_a_draw_in_a_branch_needs_a_choice_of_randomness():
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(lambda x: F.dropout(x) if x[0] > 0 else x)(examples()[0])


def test_a_notebook_cell():
    shell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell()
    cell = "%pwd\nlimit = 9\ndef f(x, n):\n    while x.sum() < limit:\n"
    shell.run_cell(cell + "        x = x + 1 if x[0] > 0 else x.abs()\n    return x").raise_error()
    assert_rejoins(shell.user_ns["f"], *examples())


def test_decoding_with_a_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=8, n_embd=16, n_layer=1, n_head=2, initializer_range=1.0
    )
    model = transformers.GPT2LMHeadModel(config).double().eval()

    @torch.no_grad()
    def generate(prompt):
        tokens, output = [], model(prompt[None], use_cache=True)
        while len(tokens) < 5 and (token := output.logits[0, -1].argmax().item()) > 1:
            tokens.append(token)
            output = model(torch.tensor([[token]]), past_key_values=output.past_key_values)
        return F.pad(torch.tensor(tokens, dtype=torch.long), (0, 5 - len(tokens)))

    assert_rejoins(generate, torch.randint(8, (70, 3)))


def test_layerdrop():
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(
        hidden_size=8,
        num_hidden_layers=12,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=(4,),
        conv_stride=(5,),
        conv_kernel=(10,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0,
    )
    model = transformers.Wav2Vec2Model(config).train()
    loss = lambda x: model(x).last_hidden_state.sin().sum()
    report = explain(clipped_grad_sum(loss, model, 1.0, chunk_size=None), torch.randn(32, 100))
    assert report.step == "rejoined" and set(report.runs) == {32}, report
