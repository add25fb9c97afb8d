"""A GPTQ folder whose zero points may have two meanings is refused until its settings say which."""

import pytest
import torch
from quantized_folders import edit_config, write_checkpoint
from safetensors.torch import load_file, save_file

import tilewright as tw


def write_with_zeros(folder, word):
    """Write a version 1 folder in which every word of zero points is this one."""
    torch.manual_seed(0)
    write_checkpoint(folder, "gptq")
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        zeros = {name: torch.full(x.shape, word).int() for name, x in tensors.items() if name.endswith("qzeros")}
        save_file(tensors | zeros, path)


def loaded_zeros(folder):
    return tw.load_quantized(folder).model.layers[0].mlp.up_proj.weight.zeros[:8, 0].tolist()


def test_a_mislabelled_symmetric_folder_loads_once_its_format_is_corrected(tmp_path):
    write_with_zeros(tmp_path, 0x88888888)
    with pytest.raises(tw.InputError, match=r'_proj.*symmetric version 2.*checkpoint_format to "gptq_v2"'):
        tw.load_quantized(tmp_path)
    edit_config(tmp_path, checkpoint_format="gptq_v2")
    assert loaded_zeros(tmp_path) == [8] * 8


@pytest.mark.parametrize("quantizer", ["gptqmodel:7.7.0", ["optimum:2.0.0", "gptqmodel:7.7.0"]])
def test_words_that_end_in_ones_load_only_from_gptqmodel(tmp_path, quantizer):
    write_with_zeros(tmp_path, 0xFFFFFFF2)
    edit_config(tmp_path, meta={"quantizer": ["optimum:2.0.0"]})
    with pytest.raises(tw.InputError, match=r"_proj.*If AutoGPTQ wrote them"):
        tw.load_quantized(tmp_path)
    edit_config(tmp_path, meta={"quantizer": quantizer})
    assert loaded_zeros(tmp_path) == [3, 0, 1, 1, 1, 1, 1, 1]
