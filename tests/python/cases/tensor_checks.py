"""Searches among real tensors, and prints what each search found and what it disturbed."""

import json
import threading
import warnings
import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from caulk._diagnosis import Diagnoser
from caulk._holders.search import Question, search
from caulk._holders.stillness import backward_held_off
from caulk._native import ledger

ROWS = 1 << 16  # 256 KiB of float32.
calls = []


def holders():
    """The quarters of a MiB that each holder keeps."""
    blocks = [block for block in ledger.live_blocks("host") if block.bytes >= 4 * ROWS]
    answer = search(Question(blocks={"host": blocks}), 30)
    assert answer.complete
    return {
        holding.holder.path: sum(block.bytes for _, block in holding.blocks) // (4 * ROWS)
        for holding in answer.holdings
        if holding.blocks
    }


def spread(weight):
    return weight.expand(ROWS) + 1


class Spy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        calls.append(function)
        return super().__torch_function__(function, types, arguments, keywords)

    @property
    def grad_fn(self):
        calls.append("grad_fn")


class FunctionSpy(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        calls.append(function)
        return function(*arguments, **(keywords or {}))


class DispatchSpy(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        calls.append(function)
        return function(*arguments, **(keywords or {}))


def check_subclasses_and_modes():
    spy = torch.zeros(ROWS).as_subclass(Spy)
    output = spread(torch.ones(1, requires_grad=True)).exp()
    calls.clear()
    with FunctionSpy(), DispatchSpy():
        found = holders()
    del spy, output
    return found, len(calls)


def check_saved_tensors():
    weight = torch.ones(1, requires_grad=True)
    plain = spread(weight).exp().sum()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: {"x": x.detach()}, calls.append):
        packed = spread(weight).exp().sum()
    recomputed = checkpoint(
        lambda x: calls.append(1) or x.exp().exp(), spread(weight), use_reentrant=False
    ).sum()
    calls.clear()
    found = holders()
    del plain, packed, recomputed
    return found, len(calls)


def check_copy_on_write():
    original = torch.zeros(ROWS)
    copy = torch._lazy_clone(original)
    return holders(), torch._C._is_cow_tensor(copy) and torch._C._is_cow_tensor(original)


def check_awkward_tensors():
    base = spread(torch.ones(1, requires_grad=True))
    with torch.no_grad():
        view = base[:2]
    base.add_(1)  # Now `view.grad_fn` raises.
    odd = [torch.eye(3).to_sparse(), torch.empty(3, device="meta"), torch.ones(2).to_mkldnn(), torch.empty(0)]
    with torch.inference_mode():
        inferred = torch.zeros(ROWS)
    leaf = torch.zeros(ROWS, requires_grad=True)
    leaf.sum().backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = holders()
    del view, odd, inferred
    return found


def check_module_paths():
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ModuleDict({"head": torch.nn.Linear(ROWS, 1)}))
    model[0].register_buffer("mean", torch.zeros(ROWS))
    return holders()


def check_graph_is_released():
    saved = spread(torch.ones(1, requires_grad=True))
    loss, witness = saved.sin().sum(), weakref.ref(saved.untyped_storage())
    del saved
    found = holders()
    del loss
    return found, witness() is None


def check_during_backward():
    class Searching(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            blocks = [block for block in ledger.live_blocks("host") if block.bytes >= 4 * ROWS]
            answers.append(search(Question(blocks={"host": blocks}), 30))
            return gradient

    answers, weight = [], torch.ones(1, requires_grad=True)
    other = spread(weight).exp().sum()
    Searching.apply(weight).backward()
    del other
    return answers[0].complete, len(answers[0].unclaimed)


def check_backward_on_another_thread():
    weight = torch.ones(1, requires_grad=True)
    thread = threading.Thread(target=spread(weight).exp().sum().backward)
    with backward_held_off() as are_still:
        thread.start()
        thread.join(0.3)
        ran_meanwhile = weight.grad is not None
    thread.join()
    return are_still, ran_meanwhile, weight.grad is not None


def check_example():
    kept = [torch.zeros(rows) for rows in (1, ROWS, 2)]
    answer = search(Question(blocks={"host": ledger.live_blocks("host")}), 30)
    (line,) = (block.line for block in ledger.live_blocks("host") if block.address == kept[1].data_ptr())
    return answer.examples[line].shape


def check_hoard():
    data = []
    for _ in range(16):
        data.append(torch.zeros(ROWS))
    outputs = []
    for batch in data:
        outputs.append(batch + 1)
        if len(data) * 4 * ROWS == sum(output.nbytes for output in outputs):
            diagnoser = Diagnoser()
            found = [diagnoser.explain_now("host", rising=rising) for rising in (False, True)]
    return [[(each.verdict, each.holder, each.fix.source) for each in findings] for findings in found]


if __name__ == "__main__":
    ledger.start_attribution()
    results = {name[6:]: check() for name, check in list(globals().items()) if name.startswith("check_")}
    print(json.dumps(results))
