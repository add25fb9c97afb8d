import types
import warnings

import pytest
import torch
import transformers

import tilewright as tw


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Save on default schedules, which spares the tuning, and load."""

    def saved(model, *args, dynamic=None, path=None, **kwargs):
        path = path or tmp_path_factory.mktemp("saved") / "model"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*default schedules")
            warnings.filterwarnings("error", ".*needs torch,")
            tw.save_model(model, path, args, kwargs, path.parent / "none.db", dynamic=dynamic)
        return tw.load_model(path)

    return saved


@pytest.fixture(scope="session")
def bert(save):
    """It is saved from one unpadded row of the greatest length."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=60, max_position_embeddings=24, **sizes)).eval()

    def inputs(batch, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        return {"input_ids": torch.randint(60, (batch, length)).numpy(), "attention_mask": mask.long().numpy()}

    ids = torch.randint(60, (1, 24))
    served = save(model, input_ids=ids, attention_mask=torch.ones_like(ids))
    return types.SimpleNamespace(model=model, served=served, inputs=inputs)
