"""A saved transformer, as its users call it."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from forking import passes_in_a_child
from torch.testing import assert_close

import tilewright as tw
from tilewright.artifacts import manifest as manifests
from tilewright.artifacts.kinds import SAVED_MODEL
from tilewright.runtime.saved import folder as folders


def in_eager(bert, inputs):
    return bert.model(**{name: torch.from_numpy(array) for name, array in inputs.items()})


@pytest.mark.parametrize("sizes", [(1, 1), (1, 7), (3, 1), (5, 13), (2, 24)])
def test_it_matches_eager_at_any_size_with_padding(bert, sizes):
    inputs = bert.inputs(*sizes)
    found, expected = bert.served(**inputs), in_eager(bert, inputs)
    assert list(found) == list(expected) == ["last_hidden_state", "pooler_output"]
    assert type(found[0]) is np.ndarray
    assert_close([torch.from_numpy(x) for x in found.values()], list(expected.values()), atol=1e-5, rtol=1e-4)


def test_an_output_is_read_by_name_attribute_or_place(bert):
    out = bert.served(**bert.inputs(2, 5))
    assert out["pooler_output"] is out.pooler_output is out[1] is out[-1] is out.to_tuple()[1]
    assert out.attentions is None
    assert pickle.loads(pickle.dumps(out)).pooler_output.shape == (2, 32)


def test_torch_tensors_give_torch_tensors_and_any_strides_are_taken(bert):
    inputs = bert.inputs(3, 6)
    expected = bert.served(**inputs)[0]
    assert torch.equal(
        bert.served(*(torch.from_numpy(x).T.contiguous().T for x in inputs.values()))[0], torch.from_numpy(expected)
    )
    ids, mask = np.asfortranarray(inputs["input_ids"]).astype(">i8"), inputs["attention_mask"]
    mask.flags.writeable = False
    assert np.array_equal(bert.served(ids, attention_mask=mask, token_type_ids=None)[0], expected)


def test_a_later_call_leaves_a_result_alone(bert):
    first = bert.served(**bert.inputs(2, 9))[0]
    kept = first.copy()
    bert.served(**bert.inputs(2, 9))
    assert np.array_equal(first, kept)


IDS = np.ones((2, 5), np.int64)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"input_ids": IDS.astype(np.int32)}, "input_ids must be int64, not int32"),
        ({"input_ids": torch.ones(2, 5)}, "input_ids must be int64, not float32"),
        ({"input_ids": IDS.tolist()}, "input_ids must be a NumPy array or a torch tensor, not a list"),
        ({"input_ids": IDS[0]}, r"input_ids has shape \(5,\), but the model was saved for \(any, any\)"),
        ({"input_ids": IDS[:0]}, "input_ids has shape .* must not be empty"),
        ({"input_ids": IDS * 60}, "out of range in embeddings.word_embeddings: check the values of input_ids"),
        ({"input_ids": -IDS}, "out of range .* input_ids"),
        (dict.fromkeys(("input_ids", "attention_mask"), np.tile(IDS, 5)), r"saved for input_ids.shape\[1\] <= 24"),
        ({"attention_mask": IDS[:, :3]}, r"attention_mask has shape \(2, 3\)"),
        ({"attention_mask": None}, "attention_mask must be a NumPy array"),
        ({"token_type_ids": IDS}, "saved without token_type_ids"),
    ],
)
def test_a_bad_input_is_named(bert, changed, message):
    with pytest.raises(tw.InputError, match=message):
        bert.served(**{"input_ids": IDS, "attention_mask": IDS, **changed})
    assert np.isfinite(bert.served(IDS, IDS)[0]).all()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_tensor_with_no_data_and_a_trace_are_refused(bert):
    ids = torch.from_numpy(IDS)
    bert.served(ids, ids)
    for hollow in (
        torch._subclasses.FakeTensorMode().from_tensor(ids),
        torch._efficientzerotensor((2, 5), dtype=ids.dtype),
    ):
        with pytest.raises(tw.InputError, match="input_ids has no data"):
            bert.served(hollow, ids)
    with pytest.raises(tw.Error, match="cannot be traced"):
        torch.fx.experimental.proxy_tensor.make_fx(lambda x: bert.served(x, x)[0])(ids)


def test_a_missing_or_repeated_input_is_named(bert):
    with pytest.raises(tw.InputError, match="attention_mask is missing"):
        bert.served(IDS)
    with pytest.raises(tw.InputError, match="input_ids is given twice"):
        bert.served(IDS, input_ids=IDS)


def test_many_threads_call_it_from_the_first_request(bert):
    requests = [bert.inputs(1 + n % 3, 1 + n % 24) for n in range(48)]
    cold = tw.load_model(bert.served.path, threads=1)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda inputs: cold(**inputs)[0], requests))
    for inputs, result in zip(requests, results, strict=True):
        np.testing.assert_allclose(result, bert.served(**inputs)[0], atol=1e-5)


def test_its_thread_count_does_not_change_torch(bert):
    before = torch.get_num_threads()
    tw.load_model(bert.served.path, threads=before + 1)(IDS, IDS)
    assert torch.get_num_threads() == before


def test_it_can_be_pickled_and_forked(bert):
    expected = bert.served(IDS, IDS)[0]
    assert np.array_equal(pickle.loads(pickle.dumps(bert.served))(IDS, IDS)[0], expected)
    assert passes_in_a_child(lambda: np.testing.assert_array_equal(bert.served(IDS, IDS)[0], expected))


def test_it_needs_numpy_alone(bert, python, tmp_path):
    script = """
import importlib.abc, sys

class Only(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "tilewright"}:
            raise ImportError(name)

sys.meta_path.insert(0, only := Only())
import numpy as np, tilewright as tw

served, ids = tw.load_model(sys.argv[1]), np.ones((2, 5), np.int64)
np.save(sys.argv[2], first := served(ids, ids)[0])
assert all(step.reason is None for step in tw.explain(served).tuned) and not tw.explain(served).fallback

sys.meta_path.remove(only)
import torch

torch.ones(300, 300) @ torch.ones(300, 300)
assert np.array_equal(served(ids, ids)[0], first)
print(len({line.split()[4] for line in open("/proc/self/maps") if "gomp" in line or "openmp-" in line}))
"""
    assert python(script, bert.served.path, tmp_path / "out.npy", CC="none", PATH="") == "1\n"
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), bert.served(IDS, IDS)[0], atol=1e-6)


def test_mapped_weights_are_not_copied(bert):
    mapped = tw.load_model(bert.served.path, mmap=True)
    assert np.array_equal(mapped(IDS, IDS)[0], bert.served(IDS, IDS)[0])
    weights = next(bert.served.path.glob("weights-*"))
    parts = Path("/proc/self/smaps").read_text().split(str(weights))[1:]
    assert parts and all(part.partition("Anonymous:")[2].split()[0] == "0" for part in parts)


def test_explain_names_the_modules(bert):
    bert.served(IDS, IDS)
    modules = {module for step in tw.explain(bert.served).tuned for module in step.modules}
    assert {"embeddings.word_embeddings", "encoder.layer.1.intermediate.dense"} <= modules


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def swap_words(path):
    words = np.fromfile(path, np.uint64)
    assert words[512] != words[513]
    words[[512, 513]] = words[[513, 512]]
    words.tofile(path)


def edit(folder, change):
    manifest = json.loads((folder / SAVED_MODEL.manifest).read_text())
    change(manifest)
    (folder / SAVED_MODEL.manifest).write_text(json.dumps(manifest))


def one(folder, pattern):
    return next(folder.glob(pattern))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: flip(one(f, "weights-*"), 4100), r"weights-.* is damaged \(the bytes from 0"),
        (lambda f: one(f, "weights-*").write_bytes(one(f, "weights-*").read_bytes()[:-1]), "cut short"),
        (lambda f: swap_words(one(f, "weights-*")), "have changed"),
        (lambda f: one(f, "weights-*").write_bytes(b""), "it is empty"),
        (lambda f: one(f, "weights-*").unlink(), "weights-.*No such file"),
        (lambda f: flip(one(f, "linear-*"), 2000), "linear-.* is damaged"),
        (lambda f: one(f, "launcher-*").unlink(), "launcher-.*missing"),
        (lambda f: (f / SAVED_MODEL.manifest).write_text("{"), "json is damaged"),
        (lambda f: (f / SAVED_MODEL.manifest).unlink(), "is not a saved model"),
        (lambda f: edit(f, lambda m: m["content"]["entry_points"]["forward"]["inputs"].reverse()), "it was altered"),
        (lambda f: edit(f, lambda m: m.update(version=4, content=None)), "format 4, which needs a newer Tilewright"),
    ],
)
@pytest.mark.parametrize("mmap", [False, True])
def test_a_damaged_or_newer_folder_is_refused(bert, tmp_path, damage, message, mmap):
    damage(folder := shutil.copytree(bert.served.path, tmp_path / "copy"))
    with pytest.raises(tw.InputError, match=message):
        tw.load_model(folder, mmap=mmap)


def test_a_loaded_model_keeps_its_answers_whatever_happens_to_its_files(bert, tmp_path):
    served = tw.load_model(folder := shutil.copytree(bert.served.path, tmp_path / "copy"))
    for change in (lambda path: path.write_bytes(bytes(path.stat().st_size)), lambda path: path.write_bytes(b"")):
        for path in folder.iterdir():
            change(path)
        assert np.array_equal(served(IDS, IDS)[0], bert.served(IDS, IDS)[0])


@pytest.mark.parametrize("mmap", [False, True])
def test_every_piece_of_large_weights_is_read_and_checked(save, mmap):
    table = torch.nn.Embedding(9000, 256)
    folder, rows = save(table, torch.tensor([1, 2])).path, np.arange(9000)
    assert np.array_equal(tw.load_model(folder, threads=2, mmap=mmap)(rows), table.weight.detach().numpy())
    for place in range(2**21, 9000 * 1024, 2**21):
        flip(one(folder, "weights-*"), place)
        with pytest.raises(tw.InputError, match=f"the bytes from {place} "):
            tw.load_model(folder, threads=2, mmap=mmap)
        flip(one(folder, "weights-*"), place)


def rewritten(bert, folder, **machine):
    shutil.copytree(bert.served.path, folder)
    model = folders.read(folder)
    model["targets"][0].update(machine)
    (folder / SAVED_MODEL.manifest).write_bytes(manifests.encode(SAVED_MODEL, model, ()))
    return folder


def test_another_cpu_is_refused_or_warned_of(bert, tmp_path):
    with pytest.raises(tw.NotTuned, match="built for Future, and this CPU lacks avx9000"):
        tw.load_model(rewritten(bert, tmp_path / "a", hardware="Future", flags=["avx9000"]))
    with pytest.warns(UserWarning, match="was tuned for Cousin, not for"):
        assert tw.load_model(rewritten(bert, tmp_path / "b", hardware="Cousin"))(IDS, IDS)[0].shape == (2, 5, 32)


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, "2"])
def test_bad_threads_are_refused(bert, threads):
    with pytest.raises(tw.InputError, match="threads must be an integer"):
        tw.load_model(bert.served.path, threads)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_repeated_call_is_native_and_still_checked(bert, monkeypatch, convert):
    served, inputs = tw.load_model(bert.served.path, threads=1), bert.inputs(2, 5)
    ids, mask = map(convert, inputs.values())
    first = served(ids, mask)
    with pytest.raises(tw.InputError, match="out of range"):
        served(ids + 60, mask)
    with pytest.raises(tw.InputError, match="must be int64"):
        served(convert(inputs["input_ids"].astype(np.float64)), mask)
    with pytest.raises(tw.InputError, match="saved without mask"):
        served(ids, mask=mask)
    np.testing.assert_array_equal(served(convert(np.asfortranarray(inputs["input_ids"])), mask)[0], first[0])
    monkeypatch.setattr(served, "run", None)
    for again in (served(ids, mask), served(attention_mask=mask, input_ids=ids), served(ids, attention_mask=mask)):
        assert type(again) is type(first) and type(again[0]) is type(ids) and again.attentions is None
        np.testing.assert_array_equal(again.pooler_output, first.pooler_output)
        assert not np.shares_memory(again[0], first[0])
    for sizes in [(3, 7), (1, 9), (2, 1)]:  # new shapes are native too
        other = bert.inputs(*sizes)
        np.testing.assert_allclose(served(*map(convert, other.values()))[0], bert.served(**other)[0], atol=1e-5)
