"""The form of a call, the hooks that reach a function, and the answers that its lookups get."""

import functools
import inspect
import random
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from autotune.records import Shape
from autotune.serve.calls.form import call_key, following, form_at, form_of, size_in, with_numbers
from autotune.serve.calls.interception import intercept
from autotune.serve.calls.lookups import Answers, hook_lookup


def arguments(m, **changes):
    x = torch.empty(m, 64, dtype=torch.bfloat16)
    return {"x": x, "starts": torch.empty(m + 1), "m": 3 * m, "more": SimpleNamespace(w=x.new_empty(8, 8)), **changes}


def test_a_template_gives_the_form_of_every_size_and_of_nothing_else():
    forms = [(m, form_of(arguments(m))) for m in (8, 64)]
    template = with_numbers(forms[0][1], following(forms))
    assert template == Shape(x="bfloat16.Mx64", starts="float32.M+1", m_="int.3M", more_w="bfloat16.8x8")
    for m in random.Random(0).sample(range(1, 5000), 20):
        assert (size_in(template, form := form_of(arguments(m))), form_at(template, m)) == (m, form)
        assert size_in(template, form_of(arguments(m, starts=torch.empty(m)))) is None


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (torch.empty(4, 4), torch.empty(4, 4).T),
        (torch.empty(4, 4), torch.empty(4, 4, requires_grad=True)),
        (torch.empty(4, 4), torch.empty(4, 4).half()),
        ([torch.empty(4)], [torch.empty(5)]),
        ({"causal": True}, {"causal": False}),
        (0.0, 0.1),
        (torch.float16, torch.bfloat16),
        (torch.relu, torch.tanh),
    ],
)
def test_calls_of_unlike_forms_never_share_a_key(one, other):
    assert form_of({"a": one}) != form_of({"a": other})
    assert call_key([one], {}) != call_key([other], {})


def test_a_hook_reaches_a_closure_in_a_table_and_keeps_its_signature():
    step = 1

    def function(a, b=2, *, c=3):
        return a + b + c + step

    table = {"f": function}
    intercept(function, lambda original: lambda *args, **kwargs: -original(*args, **kwargs))
    assert (table["f"](1), str(inspect.signature(function))) == (-7, "(a, b=2, *, c=3)")


class _Tiles(Answers):
    def config_for(self, question, arguments, own):
        return {"BLOCK": 64, "2.inner.BLOCK": 32}


def test_each_lookup_of_a_call_gets_its_own_part_in_a_fresh_dict(monkeypatch):
    module = ModuleType("by_name")
    monkeypatch.setitem(sys.modules, "by_name", module)
    own = {"BLOCK": 16, "inner": {"BLOCK": 16}}
    module.lookup = functools.lru_cache(lambda m: (own, True))
    hook_lookup("by_name:lookup", module.lookup)

    def function():
        found = [module.lookup(m)[0] for m in (1, 2)]
        return [(each.pop("BLOCK"), each["inner"].pop("BLOCK")) for each in found]

    answers = _Tiles(["by_name:lookup"], {})
    assert [answers.during(function, (), {}) for _ in range(2)] == [[(64, 16), (16, 32)]] * 2
    assert module.lookup(1) == ({"BLOCK": 16, "inner": {"BLOCK": 16}}, True)


def test_a_lookup_whose_answer_changes_is_left_alone():
    own = {"BLOCK": 16, "scale": 0.5}

    def lookup():
        return dict(own)

    hook_lookup("here:lookup", lookup)
    answers = _Tiles(["here:lookup"], {})
    assert answers.during(lookup, (), {}) == {"BLOCK": 64, "scale": 0.5}
    own["scale"] = 0.25
    assert answers.during(lookup, (), {}) == own


@pytest.mark.slow
def test_torch_compile_traces_through_a_hook():
    def lookup():
        return {"BLOCK": 16}

    hook_lookup("here:traced", lookup)
    compiled = torch.compile(lambda x: x * lookup()["BLOCK"], backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)) == 16
