"""Small checkpoints, as GPTQ and AWQ write them."""

import json

import torch
import transformers
from safetensors.torch import save_file
from torch import nn

IDS = torch.arange(12).view(2, 6)


def llama(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, architectures=["LlamaForCausalLM"], **options)
    return transformers.LlamaForCausalLM(config).eval()


def words(codes):
    """Eight 4-bit codes of the last axis to a word, the first lowest."""
    return (codes.unflatten(-1, (-1, 8)).long() << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def write_checkpoint(folder, method):
    """Returns the float model that the folder means."""
    model = llama(tie_word_embeddings=True)
    tensors = {name: tensor.half() for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    model.load_state_dict(tensors, strict=False)
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            codes, zeros, scales = (
                torch.randint(16, (64, 64)),
                torch.randint(1, 16, (2, 64)),
                torch.rand(2, 64).half() / 50,
            )
            groups = torch.arange(64) // 32
            if method == "gptq":
                groups = groups[torch.randperm(64)]
                own = {"qweight": words(codes.T).T, "qzeros": words(zeros - 1), "g_idx": groups.int()}
                own["bias"] = torch.zeros(64).half()
            else:
                order = (torch.arange(0, 64, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
                own = {"qweight": words(codes[:, order]), "qzeros": words(zeros[:, order])}
            layer.weight.copy_(((codes - zeros[groups]) * scales[groups].float()).T)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": value.contiguous() for key, value in {**own, "scales": scales}.items()}
    settings = {"quant_method": method, "bits": 4, "group_size": 32}
    (folder / "config.json").write_text(json.dumps({**model.config.to_dict(), "quantization_config": settings}))
    for shard in range(2):
        save_file(dict(list(tensors.items())[shard::2]), folder / f"model-{shard}.safetensors")
    return model


def edit_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
