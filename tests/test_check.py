import pytest
import torch

from autotune.measure.check import Expected, PoisonedAllocations, WrongResult, checksums, poison_output


def judge(output, answer):
    expected = Expected(answer)
    expected.judge([expected.errors(output)], None)
    return max(expected.errors(output))


def test_one_wrong_element_cannot_hide_in_a_long_row():
    answer = torch.ones(1_000_003)
    output = answer.clone()
    output[-1] = 0
    with pytest.raises(WrongResult, match="off by"):
        judge(output, answer)


def test_a_small_row_is_judged_by_its_own_size():
    answer = torch.ones(100, 8)
    answer[3] = 0.01
    with pytest.raises(WrongResult, match="off by 1 "):
        judge(answer * (answer > 0.5), answer)


@pytest.mark.parametrize(
    "answer",
    [
        torch.tensor(3.0),
        torch.zeros(4),
        torch.tensor([1.0, torch.inf, -torch.inf, torch.nan]),
        torch.tensor([1 + 2j]),
        torch.tensor([True, False]),
        (torch.ones(2), {"index": torch.arange(3)}),
        torch.ones(4).to(torch.float8_e4m3fn),
    ],
)
def test_the_right_answer_passes(answer):
    assert judge(answer, answer) == 0


@pytest.mark.parametrize(
    ("output", "answer", "cause"),
    [
        (torch.tensor([1.0, torch.nan]), torch.ones(2), "NaN"),
        (torch.ones(1, 4), torch.ones(4), r"\[1, 4\]"),
        (torch.ones(4).double(), torch.ones(4), "float64"),
        (None, torch.ones(4), "0 tensor"),
        (torch.tensor([10**9, 1]), torch.tensor([10**9, 2]), "off by"),
        (torch.full((4,), 1e-9), torch.zeros(4), "off by"),
        (torch.zeros(4), torch.full((4,), 1e-30), "off by"),
        (torch.zeros(4), torch.full((4,), 1e30), "off by"),
    ],
)
def test_a_wrong_answer_names_its_fault(output, answer, cause):
    with pytest.raises(WrongResult, match=cause):
        judge(output, answer)


def test_uninitialised_and_used_buffers_are_poisoned():
    given = torch.ones(4)
    with PoisonedAllocations():
        made = [torch.empty(4), torch.empty_like(given), given.new_empty(4)]
    used = torch.ones(4)
    poison_output((used, given[:2]), (given,))
    assert all(tensor.isnan().all() for tensor in [*made, used])
    assert given.tolist() == [1] * 4


@pytest.mark.parametrize("index", [0, 5000, -1])
def test_checksums_notice_one_changed_element(index):
    tensor = torch.randn(10_001)
    before = checksums({"kv": (tensor, 3)})
    tensor[index] += 1
    assert not all(map(torch.equal, before, checksums({"kv": (tensor, 3)})))
