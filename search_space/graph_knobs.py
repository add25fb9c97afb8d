"""The choices that the passes over a model's graph make."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GraphKnobs:
    """Switches and thresholds for the graph's passes. They change a model's speed, and its results only by rounding.

    Attributes:
        name_activations: Replace a GELU or a SiLU that the model spells out with the one operator.
        narrow_early: Move a cast or a rounding that feeds a layer up to the kernel that computes its tensor.
        fold_biases: Make a vector that is added to a layer's result the layer's bias.
        fold_batch_norms: Fold a batch norm into the convolution before it.
        fold_gains: Fold a factor of an int8 layer's result into the layer's scales.
        narrow_attention: Run attention in bfloat16 where it lies between int8 layers.
        merge_projections: Compute layers that read the same input, such as Q, K and V, as one wider layer.
        activation_epilogues: Apply an activation in the kernel of the layer before it.
        residual_epilogues: Add a residual in the kernel of the layer before it.
        rounding_epilogues: Let an int8 layer round its result to the codes that the next layer reads.
        narrow_shortcuts: Store in bfloat16 what one int8 layer computes only as the residual of another.
        max_group_nodes: The most operators in one fused group.
        max_group_operands: The most inputs and outputs of one fused group, taken together.
    """

    name_activations: bool = True
    narrow_early: bool = True
    fold_biases: bool = True
    fold_batch_norms: bool = True
    fold_gains: bool = True
    narrow_attention: bool = True
    merge_projections: bool = True
    activation_epilogues: bool = True
    residual_epilogues: bool = True
    rounding_epilogues: bool = True
    narrow_shortcuts: bool = True
    max_group_nodes: int = 48
    max_group_operands: int = 24


DEFAULT_KNOBS = GraphKnobs()
