"""Tiny language models, and their files as the gguf package writes them."""

import copy

import gguf
import numpy as np
import tokenizers
import torch
import transformers

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 300, "num_hidden_layers": 2, "max_position_embeddings": 400, "initializer_range": 0.2}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


def tiny(name="LlamaForCausalLM", **settings):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**copy.deepcopy(SIZES | settings))).eval()
    with torch.no_grad():
        for each in (each for each in model.parameters() if each.ndim == 1):
            each += torch.randn_like(each) / 10
    return model


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: number for number, letter in enumerate([*alphabet, "ab"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>")
    made.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}answer:"
    return made


def random_blocks(kind, n, k):
    """The package cannot quantise to every type. Any bytes are a block, if its halves are finite."""
    kind = gguf.GGMLQuantizationType[kind]
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (n * k // count, size), dtype=torch.uint8).numpy()
    ends = {"Q2_K": slice(-4, None), "Q3_K": slice(-2, None), "Q6_K": slice(-2, None)}
    halves = blocks[:, ends.get(kind.name, slice(4 if kind.name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K") else 2))]
    halves[:] = torch.randn(len(blocks), halves.shape[1] // 2).half().numpy().view(np.uint8)
    factor = 0.1 / gguf.dequantize(blocks, kind).std()
    halves[:] = (halves.copy().view(np.float16) * np.float16(factor)).view(np.uint8)
    return blocks.reshape(n, -1), kind


def add_keys(writer, keys):
    for key, value in keys.items():
        if value is not None:
            is_long = type(value) is int and value >= 2**31
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT64 if is_long else gguf.GGUFValueType.get_type(value)
            )


def write_gguf(path, model, architecture, kind_of, changes=None, extra=None, keys=None):
    """The model gets the weights that the file means. `kind_of` gives each matrix's type from its name in the file.
    `changes` are keys under the architecture's name, and `keys` have their whole names."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary = getattr(config, "rope_parameters", {})
    values = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": None if architecture == "gpt2" else config.num_key_value_heads,
        "attention.key_length": depth,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_epsilon", None),
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": rotary.get("full_attention", rotary).get("rope_theta"),
    }
    add_keys(writer, {f"{architecture}.{key}": value for key, value in (values | (changes or {})).items()})
    add_keys(writer, keys or {})
    tokenizer = byte_tokenizer()
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([1] * (len(tokenizer) - 1) + [3])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], config.num_hidden_layers)
    for own, parameter in model.named_parameters():
        name = names.get_name(own.removeprefix("transformer.") if architecture == "gpt2" else own, (".weight", ".bias"))
        name = name.replace("post_attention_norm", "ffn_norm") if architecture != "gemma3" else name
        name = (
            name.replace("ffn_norm", "post_attention_norm") if architecture == "gemma3" and "post_att" in own else name
        )
        weight = (
            parameter.detach().T
            if architecture == "gpt2" and ".h." in own and parameter.ndim == 2
            else parameter.detach()
        )
        rows = torch.arange(len(weight))
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            rows = rows.view(-1, 2, depth // 2).mT.flatten()
        if weight.ndim == 1 or "position" in name or kind_of(name) == "F32":
            writer.add_tensor(name, weight[rows].numpy() + (architecture == "gemma3" and "norm" in name))
        elif kind_of(name) == "F16":
            writer.add_tensor(name, weight.copy_(weight.half())[rows].half().numpy())
        else:
            blocks, kind = random_blocks(kind_of(name), *weight.shape)
            weight[rows] = torch.from_numpy(gguf.dequantize(blocks, kind))
            writer.add_tensor(name, blocks, raw_dtype=kind)
    for name, (tensor, kind) in (extra or {}).items():
        writer.add_tensor(name, tensor, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
