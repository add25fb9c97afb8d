"""Write a tiny sentence model and a tiny language model into the current folder, with torch's answers for them."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "the", "a", "cat", "dog", "sleeps", "runs", "on", "mat", "far", "away"]
TEXTS = ["the cat sleeps on a mat", "a dog runs", "away"]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.5,
}


def word_tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")


def write_encoder(folder, tokenizer):
    """Write a BERT with mean pooling, as sentence-transformers does, and return its vectors for the texts."""
    model = transformers.BertModel(transformers.BertConfig(**SIZES)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    pooling = {"word_embedding_dimension": SIZES["hidden_size"], "pooling_mode_mean_tokens": True}
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).tolist() for text in TEXTS]


def write_decoder(folder, tokenizer):
    """Write a Llama, and return a prompt and its greedy continuation."""
    config = transformers.LlamaConfig(**SIZES, bos_token_id=None, eos_token_id=None, pad_token_id=0)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    prompt = tokenizer(TEXTS[0], return_tensors="pt").input_ids
    return prompt.tolist(), model.generate(prompt, max_new_tokens=8).tolist()


print("torch", torch.__version__, "and transformers", transformers.__version__)
torch.manual_seed(0)
torch.set_grad_enabled(False)
vectors = write_encoder(Path("encoder"), word_tokenizer())
prompt, sequences = write_decoder(Path("decoder"), word_tokenizer())
expected = {"texts": TEXTS, "vectors": vectors, "prompt": prompt, "sequences": sequences}
Path("expected.json").write_text(json.dumps(expected))
