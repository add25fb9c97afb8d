"""One recipe describes a quantisation to Python, to the command line and to a saved model."""

import json

import pytest

import tilewright as tw
from tilewright.cli.sources import recipe_of
from tilewright.quantization.recipe import FIXED_STEPS, Recipe


def test_only_calibrated_int8_without_groups_fixes_the_steps():
    assert Recipe.of("int8", activations="int8", calibrated=True).has_fixed_steps
    assert not Recipe.of("int8", activations="int8").has_fixed_steps
    assert not Recipe.of("int8", 32, activations="int8", calibrated=True).has_fixed_steps
    assert not Recipe.of("int8", calibrated=True).has_fixed_steps


def test_a_recipe_survives_json():
    weights = tw.WeightFormat("uint4", 64, scale_dtype="float16")
    recipe = Recipe.of(weights, activations="int8", embeddings="int8", skip="*.head", calibrated=True, max_error=0.02)
    assert recipe.embeddings == tw.WeightFormat("int8", 64, scale_dtype="float16")
    assert Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe


def test_the_command_line_gives_calibrated_int8_weights_int8_activations():
    assert recipe_of("int8", None, None, "texts.txt") == FIXED_STEPS
    assert recipe_of("int8", None, "float32", "texts.txt").activations == "float32"
    assert recipe_of("int4", 32, None, embeddings=None) == Recipe.of("int4", 32, embeddings="int8")
    assert recipe_of(None, None, "int8") is None
    with pytest.raises(tw.InputError, match="--group-size needs --quantize"):
        recipe_of(None, 32, None)
