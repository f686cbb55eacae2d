"""Seeded random programs against the loop: values, dtypes, exceptions and gradients."""

from collections import Counter

import pytest
import torch

from tests.generated.judge import judge, trial
from tests.oracle import assert_like_loop


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first_seed", range(0, 300, 75))
def test_none_is_wrong_and_nearly_all_are_vectorised(first_seed):
    trials = {seed: trial(seed) for seed in range(first_seed, first_seed + 75)}
    assert not {seed: found for seed, found in trials.items() if found[1] in ("wrong", "error")}
    assert Counter(verdict for _, verdict, _ in trials.values())["vectorised"] >= 64


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_kernel_is_wrong():
    trials = {seed: trial(seed, "compiled") for seed in range(24)}
    assert not {seed: found for seed, found in trials.items() if found[1] in ("wrong", "error")}
    assert Counter(verdict for _, verdict, _ in trials.values())["compiled"] >= 12


@pytest.mark.parametrize("seed", [31277, 43987])
def test_a_last_bit_and_a_write_in_a_branch(seed):
    assert trial(seed)[1] not in ("wrong", "error")


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("seen.write('.'); return x * seen.tell(),", "wrong"),
        ("return x * x.detach().numpy()[0],", "looped"),
        ("return x * len(locals()) if k > 1 else x,", "split"),
    ],
)
def test_the_judge_can_tell(body, verdict):
    assert (
        judge(f"import io\nseen = io.StringIO()\ndef f(x, k, w):\n    {body}\n", 0, "flat")[0]
        == verdict
    )


@pytest.mark.parametrize("index", [0, 2])
def test_a_row_is_copied_within_its_matrix_in_a_run_of_one_example(index):
    def f(m, k):
        m = m * 1
        m[k] = m[2]
        return m

    assert_like_loop(f, torch.randn(1, 4, 4, requires_grad=True), torch.tensor([index]))
