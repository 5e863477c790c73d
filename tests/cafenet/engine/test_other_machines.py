"""What Windows, CUDA and MPS need, against stand-ins. `test_second_device.py` has the rest."""

import os
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import cafenet
from cafenet import files
from cafenet.engine.distributed import Ranks
from cafenet.engine.hardware import Hardware
from cafenet.runs.tensor_files import load_tensors, save_tensors
from experiments.accelerator.workloads import RowReader
from supernet.tensors import Inputs, copied, sent
from tests.support import batches_of, shrink

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("refusals", "content"), [(2, "new"), (100, "old")])
def test_windows_gets_some_time_to_let_go_of_a_file(monkeypatch, refusals, content):
    path, replace, outcomes = Path("file"), os.replace, iter([False] * refusals + [True])
    path.write_text("old")

    def reluctant(source, target):
        if not next(outcomes):
            raise PermissionError
        replace(source, target)

    monkeypatch.setattr(files, "sys", Mock(platform="win32"))
    monkeypatch.setattr(files, "time", Mock())
    monkeypatch.setattr(os, "replace", reluctant)
    with pytest.raises(PermissionError) if content == "old" else nullcontext():
        files.write_bytes(path, b"new")
    assert [each.read_text() for each in Path().iterdir()] == [content]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Only Linux lists its mappings.")
def test_no_loaded_file_stays_mapped(run_copy):
    save_tensors(run_copy / "own.safetensors", {"a": torch.ones(4096)}, {})
    held = load_tensors(run_copy / "own.safetensors"), cafenet.load(run_copy)
    assert str(run_copy) not in Path("/proc/self/maps").read_text(), held


@pytest.mark.parametrize(
    ("has_nccl", "gpus", "is_used"), [(True, 2, True), (False, 2, False), (True, 1, False)]
)
def test_nccl_needs_a_gpu_for_each_rank(monkeypatch, has_nccl, gpus, is_used):
    dist = Mock(is_initialized=lambda: False, is_nccl_available=lambda: has_nccl)
    monkeypatch.setattr("cafenet.engine.distributed.dist", dist)
    monkeypatch.setattr("cafenet.engine.distributed.atexit", Mock())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    Ranks.joined()
    (backend,) = dist.init_process_group.call_args.args
    assert ("gloo" in backend, "nccl" in backend) == (True, is_used)


def test_no_gradient_passes_through_cudnns_recurrence_in_eval_mode(monkeypatch):
    forward, differentiated = nn.RNN.forward, []

    def as_on_cuda(layer, *inputs):
        outputs = forward(layer, *inputs)
        if outputs[0].requires_grad and not layer.training:
            uses_cudnn = torch.backends.cudnn.enabled
            outputs[0].register_hook(lambda _: differentiated.append(uses_cudnn))
        return outputs

    monkeypatch.setattr(nn.RNN, "forward", as_on_cuda)
    batches = batches_of(torch.randn(16, 1, 8, 8), torch.arange(16) % 10)
    for call in (
        lambda: cafenet.Supernet(RowReader(), batches[0][0]).sort_channels(batches),
        lambda: shrink(RowReader(), batches, epochs=0, budget="70%"),
    ):
        differentiated.clear()
        call()
        assert set(differentiated) == {False}
    assert torch.backends.cudnn.enabled


@pytest.fixture
def packed(monkeypatch):
    """As on CUDA, recurrent layers move their weights to new memory. Lists those that did."""
    layers = []

    @torch.no_grad()
    def pack(layer):
        if torch.backends.cudnn.enabled:
            assert layer.weight_ih_l0.shape[1] == layer.input_size
            layers.append(layer)
            for weight in layer._flat_weights:
                weight.set_(weight.clone(memory_format=torch.contiguous_format))

    monkeypatch.setattr(nn.RNN, "flatten_parameters", pack)
    return layers


def test_the_copies_of_a_recurrent_layer_are_packed_for_cudnn(packed):
    net = cafenet.Supernet(RowReader(), torch.randn(4, 1, 8, 8))
    assert copied(net.model).recurrence in packed
    assert net.extract(net.widest | {"embed": 16}).recurrence in packed


def test_cudnn_does_not_pack_the_slices_of_a_recurrent_layer(packed):
    images = torch.randn(4, 1, 8, 8)
    net = cafenet.Supernet(RowReader(), images)
    widths = net.widest | {"embed": 16}
    small = net.extract(widths)
    small(images).sum().backward()
    # Min-min runs the other patterns before it goes back through the best.
    outputs = [net(images, widths, pattern) for pattern in range(net.patterns)]
    outputs[0].sum().backward()
    gradient = net.model.recurrence.weight_ih_l0.grad
    torch.testing.assert_close(gradient[:, :16], small.recurrence.weight_ih_l0.grad)


@pytest.mark.parametrize(
    ("device", "groups", "is_channels_last"), [(CUDA, 8, False), (CUDA, 1, True), ("cpu", 8, True)]
)
def test_depthwise_models_train_channels_first_on_cuda(
    monkeypatch, device, groups, is_channels_last
):
    monkeypatch.setattr(Hardware, "_tried", lambda hardware, *rest: hardware)
    model, images = nn.Conv2d(8, 8, 3, groups=groups), Inputs.of(torch.randn(2, 8, 4, 4))
    suited = Hardware(torch.device(device), bf16=True).suited_to(model, images)
    assert (suited.memory_format == torch.channels_last, suited.bf16) == (is_channels_last, True)


@pytest.mark.parametrize(("size", "is_pinned"), [(16, True), (1 << 27, False)])
def test_a_batch_for_cuda_is_pinned_but_a_data_set_is_not(monkeypatch, size, is_pinned):
    tensor, empty_like = torch.ones(1).expand(size), Mock(return_value=torch.empty(16))
    monkeypatch.setattr(torch, "empty_like", empty_like)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: tensor)
    assert sent(tensor, CUDA)[:16].tolist() == [1] * 16
    assert [each.kwargs for each in empty_like.call_args_list] == [{"pin_memory": True}] * is_pinned


@pytest.mark.parametrize(("held", "is_emptied"), [(4, False), (6, True)])
def test_mps_drops_its_graphs_once_half_of_the_memory_is_held(monkeypatch, held, is_emptied):
    mps = Mock(driver_allocated_memory=lambda: held, recommended_max_memory=lambda: 10)
    monkeypatch.setattr(torch, "mps", mps)
    Hardware(torch.device("mps"), bf16=False).trim_caches()
    assert mps.empty_cache.called == is_emptied
