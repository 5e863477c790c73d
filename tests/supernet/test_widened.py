import copy

import torch
import torch.nn.functional as F
from torch import nn

from supernet.widened import Widened


def test_it_computes_in_fp32_and_its_graph_keeps_no_fp32_copy():
    stored, inputs = torch.randn(64, 32).bfloat16(), torch.randn(2, 32, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        outputs = F.linear(inputs, Widened(stored))
    assert outputs.equal(F.linear(inputs, stored.float()))
    assert [each.stored.data_ptr() for each in saved] == [stored.data_ptr()]
    (gradient,) = torch.autograd.grad(outputs.sum(), inputs)
    torch.testing.assert_close(gradient[0], stored.float().sum(dim=0))


@torch.no_grad()
def test_a_change_in_place_is_stored_rounded_and_leaves_a_copy_alone():
    stored, change = torch.randn(4, 3).bfloat16(), torch.randn(4, 3)
    before, weight = stored.clone(), nn.Parameter(Widened(stored))
    twin = copy.deepcopy(weight)
    weight += change
    assert stored.equal((before.float() + change).bfloat16())
    assert isinstance(twin, nn.Parameter)
    assert twin.stored.equal(before)
