"""PyTorch features that must work on the simulated GPU, whichever allocator places."""

import pytest
import simgpu
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

MIB = 1 << 20


@pytest.fixture(autouse=True)
def idle_device():
    yield
    simgpu.set_lag(0)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def test_bytes_move():
    host = torch.arange(10_000_000)
    assert torch.equal(host.cuda().clone().cpu(), host)


def test_the_ledger_agrees_with_torch():
    others = simgpu.physical_bytes() - torch.cuda.memory_reserved()
    kept = [torch.empty(n, device="cuda") for n in (1, 10**6, 10**8)]
    assert torch.cuda.memory_reserved() >= sum(tensor.nbytes for tensor in kept)
    assert simgpu.physical_bytes() - others == torch.cuda.memory_reserved()


def test_running_out_raises():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[0] + 64 * MIB, dtype=torch.uint8, device="cuda")


def test_a_transformer_trains_with_amp_and_checkpointing():
    layers = nn.Embedding(1000, 256), nn.TransformerEncoderLayer(256, 4, batch_first=True)
    model = nn.Sequential(*layers).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    data = TensorDataset(torch.randint(1000, (128, 128)))
    for (tokens,) in DataLoader(data, 32, pin_memory=True, num_workers=1):
        assert tokens.is_pinned()
        with torch.autocast("cuda"):
            loss = checkpoint(model, tokens.cuda(non_blocking=True), use_reentrant=False).mean()
        scaler.scale(loss).backward()
        assert all(parameter.grad.is_cuda for parameter in model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def test_convolutions_run_forward_and_backward():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2)).cuda()
    images = torch.randn(4, 3, 32, 32, device="cuda")
    model(images).sum().backward()
    assert model[0].weight.grad.shape == (16, 3, 3, 3)
    assert model.eval()(images).shape == (4, 16, 15, 15)


def test_record_stream_delays_reuse():
    simgpu.set_lag(100)
    side, tensor = torch.cuda.Stream(), torch.empty(64 * MIB, device="cuda")
    with torch.cuda.stream(side):
        tensor.add_(1)
    tensor.record_stream(side)
    address = tensor.data_ptr()
    del tensor
    other = torch.empty(64 * MIB, device="cuda")
    assert other.data_ptr() != address
    side.synchronize()
    assert torch.empty(64 * MIB, device="cuda").data_ptr() == address


def test_a_graph_replays_its_copies():
    source, graph = torch.zeros(1000).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        copy = source.clone()
        torch.rand_like(source).relu()
    source.copy_(torch.ones(1000))
    graph.replay()
    assert copy.cpu().sum() == 1000


# Last, because torch does not recover from a broken capture.
def test_synchronizing_breaks_a_capture():
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.synchronize()
