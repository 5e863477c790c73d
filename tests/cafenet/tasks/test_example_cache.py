import pytest
import torch

from cafenet.tasks.example_cache import ExampleCache
from supernet.tensors import Inputs


def passes_for(batches, model=lambda *tensors: sum(each.flatten(1).sum(1) for each in tensors)):
    """How often the model runs. Whether it does or not, the cache must give its outputs."""
    cache, passes = ExampleCache(), []
    for tensors in batches:

        def compute(tensors=tensors):
            passes.append(1)
            return [model(*tensors)]

        torch.testing.assert_close(cache.results(Inputs(tensors, {}), compute), [model(*tensors)])
    return len(passes)


def shuffled(examples, epochs):
    orders = (torch.randperm(len(examples)) for _ in range(epochs))
    return [(batch,) for order in orders for batch in examples[order].split(4)]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8], ids=str
)
def test_only_the_first_epoch_and_one_check_run_the_model(dtype):
    assert passes_for(shuffled((100 * torch.rand(12, 3, 5)).to(dtype), epochs=3)) == 3 + 1


def test_an_example_is_another_if_any_input_or_shape_differs():
    images, masks = torch.randn(2, 4, 2, 6)
    others = [(images.flip(2), masks), (images, masks + 1), (images.view(4, 3, 4), masks)]
    assert passes_for([(images, masks)] * 3 + others) == 2 + 3


def test_examples_that_affect_each_other_are_never_served_from_it():
    batches = shuffled(torch.randn(12, 5), epochs=3)
    assert passes_for(batches, lambda batch: batch - batch.mean(dim=0)) == 9


def test_an_input_that_all_examples_share_is_never_overlooked():
    examples = torch.randn(4, 5)
    batches = [(examples, torch.tensor(scale)) for scale in (1.0, 1.0, 2.0)]
    assert passes_for(batches, torch.mul) == 3


def test_it_holds_no_more_than_its_limit(monkeypatch):
    monkeypatch.setattr("cafenet.tasks.example_cache._MOST_BYTES", 2 * 4 * 4)
    batches = [(each,) for each in torch.randn(3, 4, 5)]
    assert passes_for(batches * 3) == 9
