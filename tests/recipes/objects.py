"""Python objects in a checkpoint are inert data, and the tensors inside them are still found."""

import collections
import dataclasses
import os

import torch

from kit import (
    PAIR,
    Net,
    case,
    identical,
    nudged,
    save_pair,
    save_st,
    step,
    tensors,
    weights,
)

Point = collections.namedtuple("Point", "x")


class Holder:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


class Reduced(Holder):
    def __reduce__(self):
        return Reduced, (self.value,)


class TupleState(Holder):
    def __getstate__(self):
        return 1, [self.value]


class Table(dict):
    pass


class Row(list):
    pass


class Tagged(torch.Tensor):
    pass


class Wrapped(torch.Tensor):
    """Has no storage of its own, as with quantised and distributed tensors."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


@case
def whole_module():
    """torch.save(model): names as in state_dict(), so no non-persistent buffer."""
    model = Net()
    model.register_buffer("cache", torch.ones(3), persistent=False)
    save_pair(model, model.state_dict())
    yield identical(11)


@case
def module_with_shared_parts():
    """One layer used twice and a tied head appear under every name, as in state_dict()."""
    model = Net()
    model.layers[1] = model.layers[0]
    model.head.weight = model.embed.weight
    save_pair(model, model.state_dict())
    yield identical(11)


@case
def code_is_never_run():
    """A pickled call is data: the weights beside it are read and the call is not made."""

    class Call:
        def __reduce__(self):
            return os.mkdir, ("was-run",)

    state = weights()
    save_pair({"state_dict": state, "hook": Call()}, state)
    yield step(PAIR, 0, "identical", never_creates=["was-run"])


@case
def unknown_classes():
    """A changed tensor is found in every kind of container."""
    containers = {
        "attribute": Holder,
        "slots": Slotted,
        "argument": Reduced,
        "tuple-state": TupleState,
        "named-tuple": Point,
        "dict-subclass": lambda value: Table(w=value),
        "list-subclass": lambda value: Row([value]),
        "default-dict": lambda value: collections.defaultdict(list, w=value),
        "deque": lambda value: collections.deque([value]),
        "set": lambda value: {value},
    }
    values = {name: torch.randn(2) for name in containers}
    for file, change in {"a": torch.clone, "same": torch.clone, "changed": nudged}.items():
        torch.save({name: contain(change(values[name])) for name, contain in containers.items()}, f"{file}.pt")
    yield step("compare a.pt same.pt", 0, "identical")
    yield step("compare a.pt changed.pt", 1, "different", counts={"different": len(containers)})
    yield step("inspect a.pt", 0, "sound", counts={"tensors": len(containers)})


@case
def cycles():
    """A trainer and its callback refer to each other, and a list holds itself."""
    state = tensors()
    save_st(state)
    for name, best in {"a": 0.5, "same": 0.5, "changed": 0.25}.items():
        trainer, history = Holder(torch.tensor(best)), [1]
        trainer.callback = Holder(trainer)
        history.append(history)
        torch.save({"state_dict": state, "trainer": trainer, "history": history}, f"{name}.pt")
    yield identical(3)
    yield step("compare a.pt same.pt", 0, "identical")
    yield step("compare a.pt changed.pt", 1, "different", counts={"different": 1})


@case
def tensor_subclass():
    """A subclass with a storage of its own is an ordinary tensor."""
    state = tensors()
    save_pair({name: value.as_subclass(Tagged) for name, value in state.items()}, state)
    yield identical(3)


@case
def wrapper_subclass():
    """What a wrapper stands for is not known, so a change inside it, or its absence, never passes."""
    state, inner = tensors(), torch.randn(3, 4)
    save_pair(state | {"packed": Wrapped(inner)}, state)
    torch.save(state | {"packed": Wrapped(nudged(inner))}, "changed.pt")
    save_st(state | {"packed": torch.zeros(3, 4)}, "zeros.safetensors")
    for export in ("changed.pt", "b.safetensors", "zeros.safetensors"):
        yield step(f"compare a.pt {export}", [1, 2], ["different", "error"], says=["packed"])


@case
def nested_tensor():
    """A tensor that is not decoded is `unread` and gives no verdict, unless something else differs."""
    state = tensors() | {"ragged": torch.nested.nested_tensor([torch.randn(2), torch.randn(3)])}
    torch.save(state, "a.pt")
    torch.save(state, "b.pt")
    torch.save(state | {"fc1.weight": nudged(state["fc1.weight"])}, "changed.pt")
    yield step("compare a.pt b.pt", 2, "error", entries={"ragged": {"status": "unread"}}, says=["ragged"])
    yield step("compare a.pt changed.pt", 1, "different", counts={"different": 1, "unread": 1})
    yield identical(3, "compare a.pt b.pt --ignore ragged")
