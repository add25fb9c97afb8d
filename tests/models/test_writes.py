"""A compiled model follows every write to a weight, wherever the weight's memory comes from."""

import gc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright import torch_compat
from tilewright.graph.layers import Layer
from tilewright.graph.weights import changes, marks, pages
from tilewright.graph.weights.changes import Stamp

SHAPE = (96, 96)  # several pages, and several rows of a fingerprint


def mapped_checkpoint(folder):
    safetensors.torch.save_file({"weight": randn(SHAPE)}, folder / "model.safetensors")
    return safetensors.torch.load_file(folder / "model.safetensors")["weight"].data


def loaded(folder, **options):
    torch.save(randn(SHAPE), folder / "model.pt")
    return torch.load(folder / "model.pt", **options)


def mapped_array(folder):
    np.save(folder / "weight.npy", randn(SHAPE).numpy())
    return np.load(folder / "weight.npy", mmap_mode="c")


TENSORS = {
    "plain": lambda _: randn(SHAPE),
    "loaded": loaded,
    "mapped": lambda folder: loaded(folder, mmap=True),
    "safetensors": mapped_checkpoint,
    "shared": lambda _: randn(SHAPE).share_memory_(),
    "from NumPy": lambda _: torch.from_numpy(randn(SHAPE).numpy()),
}


@pytest.fixture
def reads(monkeypatch):
    """The storages that were read in full."""
    sizes, fingerprint = [], changes._fingerprint
    monkeypatch.setattr(changes, "_fingerprint", lambda tensor: sizes.append(tensor.nbytes) or fingerprint(tensor))
    return sizes


@pytest.fixture(autouse=True)
def never_in_training(monkeypatch):
    """Otherwise quick writes would leave every storage to be compared in full."""
    monkeypatch.setattr(changes, "_BUSY_SECONDS", 0)


def assert_notices(weight, write):
    for _ in range(3):  # a written page or a removed mark must be watched again
        Stamp([weight]).is_current([weight])
        stamp = Stamp([weight])
        assert all(stamp.is_current([weight]) for _ in range(3))
        write()
        assert not stamp.is_current([weight]) and not stamp.is_current([weight])


@pytest.mark.parametrize("memory", TENSORS)
def test_a_write_to_one_element_is_noticed(memory, tmp_path):
    weight = TENSORS[memory](tmp_path)
    assert_notices(weight, lambda: weight.data[40, 3].add_(1))


@pytest.mark.parametrize("memory", TENSORS)
@pytest.mark.parametrize("view", [lambda x: x.numpy(), lambda x: x.data[1:]], ids=["NumPy", "torch"])
def test_an_earlier_view_stays_attached_and_its_writes_are_noticed(memory, view, tmp_path):
    alias = view(weight := TENSORS[memory](tmp_path))

    def write():
        alias[-1, -1] += 1
        assert weight[-1, -1] == float(alias[-1, -1])

    assert_notices(weight, write)


def test_a_mapped_array_stays_attached(tmp_path):
    weight = torch.from_numpy(array := mapped_array(tmp_path))
    assert_notices(weight, lambda: np.negative(array, out=array))
    assert weight.data_ptr() == array.ctypes.data


@pytest.mark.parametrize("memory", ["plain", "loaded", "mapped", "safetensors"])
def test_an_ordinary_weight_is_not_read_again_once_it_has_settled(memory, tmp_path, reads):
    weight = TENSORS[memory](tmp_path)
    for change in (lambda: None, lambda: weight.data.mul_(2), lambda: weight.numpy().sum()):
        change()
        Stamp([weight]).is_current([weight])
        stamp = Stamp([weight])
        reads.clear()
        assert weight.sum().isfinite() and stamp.is_current([weight]) and not reads


def test_a_weight_in_training_is_not_marked(monkeypatch):
    """Marking it while another thread starts to write could crash torch."""
    monkeypatch.setattr(changes, "_BUSY_SECONDS", 1000)
    weight = randn(SHAPE)
    for _ in range(3):
        stamp = Stamp([weight.add_(1)])
    assert stamp.is_current([weight]) and not torch_compat.is_copy_on_write(weight)


def test_a_weight_whose_pointer_is_taken_in_every_call_is_seldom_marked(monkeypatch):
    """Torch crashes if two threads ask for the pointer just as the mark is put back."""
    clock, marked, mark = types.SimpleNamespace(now=0), [], marks.mark
    monkeypatch.setattr(changes, "_BUSY_SECONDS", 1)
    monkeypatch.setattr(changes, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(marks, "mark", lambda tensor: marked.append(clock.now) or mark(tensor))
    stamp = Stamp([weight := randn(SHAPE)])
    for step in range(1000):
        clock.now = step / 10
        weight.data.mul_(1)
        assert stamp.is_current([weight])
    assert len(marked) == 5
    clock.now = 1000
    assert stamp.is_current([weight]) and torch_compat.is_copy_on_write(weight)
    weight.data[0, 0] += 1
    assert not stamp.is_current([weight])


RESIZINGS = {
    "resize_": lambda weight: weight.resize_(200, 96),
    "resize_as_": lambda weight: weight.resize_as_(randn(200, 96)),
    "storage": lambda weight: (weight.untyped_storage().resize_(0), weight.untyped_storage().resize_(weight.nbytes)),
}


@pytest.mark.parametrize("resizing", RESIZINGS)
def test_a_watched_weight_can_be_resized_and_written_to(resizing):
    stamp = Stamp([weight := randn(SHAPE)])
    RESIZINGS[resizing](weight)
    assert weight.fill_(1).sum() == weight.numel() and not stamp.is_current([weight])
    assert_notices(weight, lambda: weight.data.neg_())


def test_without_a_page_map_a_checkpoint_is_still_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(pages.AddressSpace, "_page_map", None)
    weight = mapped_checkpoint(tmp_path)
    assert_notices(weight, lambda: weight.data[0, 0].add_(1))


def test_a_move_to_shared_memory_is_followed():
    stamp = Stamp([weight := randn(SHAPE)])
    assert not stamp.is_current([weight.share_memory_()])
    assert_notices(weight, lambda: weight.data.neg_())


def test_a_watch_goes_with_its_storage():
    gc.collect()
    before = len(changes._watches)
    Stamp([randn(SHAPE)])
    assert len(changes._watches) == before


class Tied(nn.Module):
    """Its weight is packed for the head, and also read in place by the embedding's kernel."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 32), nn.Linear(32, 32)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.embedding(ids) * 2)


IDS = torch.arange(4)


def test_calls_and_readers_of_a_model_cause_no_packing(untuned, reads, monkeypatch, tmp_path):
    (fast := untuned(model := Tied()))(IDS)
    reads.clear()
    monkeypatch.setattr(Layer, "pack", lambda *_: pytest.fail("an unchanged weight was packed again"))
    assert_close(fast(IDS), model(IDS))
    assert_close(fast(IDS), model(IDS))
    assert not reads and not tw.explain(fast).fallback
    torch.save(model.state_dict(), tmp_path / "model.pt")
    assert_close(fast(IDS), model(IDS))


def test_all_twins_and_threads_follow_one_write(untuned):
    model = Tied()
    twins = [untuned(model), untuned(model)] * 4
    with ThreadPoolExecutor(4) as threads:
        for _ in range(4):
            for result in threads.map(torch.no_grad()(lambda twin: twin(IDS)), twins):
                assert_close(result, model(IDS), atol=1e-4, rtol=1e-4)
            model.head.weight.data[3, 1] += 1


def test_releasing_leaves_a_weight_that_others_view(untuned):
    model, x = nn.Linear(32, 32), randn(4, 32)
    array = model.weight.detach().numpy()
    (fast := untuned(model, release_weights=True))(x)
    array[:] = 0
    assert_close(fast(x), model.bias.expand(4, 32))


def test_refresh_covers_a_dlpack_view_that_was_kept(untuned):
    model, x = nn.Linear(32, 32), randn(4, 32)
    array = np.from_dlpack(model.weight.detach())
    (fast := untuned(model))(x)
    array[:] = 0
    tw.refresh(model)
    assert_close(fast(x), model.bias.expand(4, 32))


def test_refresh_covers_a_mapped_checkpoint_that_was_overwritten(untuned, tmp_path):
    model, x, path = nn.Linear(32, 32), randn(4, 32), tmp_path / "model.pt"
    torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    (fast := untuned(model))(x)
    torch.save((other := nn.Linear(32, 32)).state_dict(), path)
    tw.refresh(model)
    assert_close(fast(x), other(x))
