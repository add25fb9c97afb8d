"""Small models with the structures that calibration must handle, each with a maker of its inputs."""

import torch
import transformers
from torch import nn


def with_statistics(model):
    """Batch norms that are not the identity."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_var, module.weight.data):
                tensor.uniform_(0.5, 1.5)
            for tensor in (module.running_mean, module.bias.data):
                tensor.normal_(0, 0.2)
    return model.eval()


def images(batch=1, height=32, width=32):
    return {"pixel_values": torch.randn(batch, 3, height, width)}


def tokens(batch=2, length=20, _=None):
    mask = torch.arange(length) < torch.randint(length // 2 + 1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(60, (batch, length)), "attention_mask": mask.long()}


def bert():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=60, max_position_embeddings=64, initializer_range=0.1, **sizes)
    return transformers.BertModel(config).eval(), tokens


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[2], num_labels=24)
    return with_statistics(transformers.ResNetForImageClassification(config)), images


def convnext():
    config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[16], depths=[1], layer_scale_init_value=0.5)
    config.initializer_range = 0.2
    return transformers.ConvNextModel(config).eval(), images


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(3, 16, 5, stride=2, padding=2), nn.GELU(), nn.Conv1d(16, 16, 3, groups=16), nn.ReLU6()
        )

    def forward(self, sound):
        return (self.layers(sound),)


def speech():
    return Speech().eval(), lambda batch=1, length=90, _=None: {"sound": torch.randn(batch, 3, length)}


NETWORKS = {make.__name__: make for make in (bert, resnet, convnext, speech)}


def change(found, expected):
    found, expected = torch.as_tensor(found).double(), expected.double()
    return float((found - expected).norm() / expected.norm())
