"""A model's architecture: a list of layers, each a tuple of residual blocks.

A spec holds everything that a program depends on but the weights' layouts. Manifests store it by its field
names, so a field is never renamed, and a new one needs a default.
"""

from spurdog.core.spec.attention import Attention, LatentAttention, QkNorm, QueryScale, RelativeBias, Rope
from spurdog.core.spec.mlp import Activation, ClampedSwiglu, Experts, Mlp, PerLayerInput, Router
from spurdog.core.spec.model import (
    Block,
    Branch,
    CacheGroup,
    Embedding,
    Layer,
    LmHead,
    ModelSpec,
    Parallel,
    PerLayerEmbedding,
)
from spurdog.core.spec.norm import Norm
from spurdog.core.spec.pooler import Dense, DenseActivation, Pooler, PoolingMode
from spurdog.core.spec.recurrent import Conv, GatedDeltaNet, Mamba2, Recurrent, ShortConv
from spurdog.core.spec.vision import ImageInputs, Projector

__all__ = [
    "Activation",
    "Attention",
    "Block",
    "Branch",
    "CacheGroup",
    "ClampedSwiglu",
    "Conv",
    "Dense",
    "DenseActivation",
    "Embedding",
    "Experts",
    "GatedDeltaNet",
    "ImageInputs",
    "LatentAttention",
    "Layer",
    "LmHead",
    "Mamba2",
    "Mlp",
    "ModelSpec",
    "Norm",
    "Parallel",
    "PerLayerEmbedding",
    "PerLayerInput",
    "Pooler",
    "PoolingMode",
    "Projector",
    "QkNorm",
    "QueryScale",
    "Recurrent",
    "RelativeBias",
    "Rope",
    "Router",
    "ShortConv",
]
