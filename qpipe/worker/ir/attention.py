"""Decomposes `scaled_dot_product_attention`, so that passes can reach its mask and its softmax."""

import math

import torch
from torch.fx import Node

from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten


def spell_out(node: Node) -> None:
    given, build = graphs.arguments(node), Builder(node)
    mask, query = given["attn_mask"], given["query"]
    if given["enable_gqa"] or given["dropout_p"]:
        return
    query = build(aten.mul.Tensor, query, given["scale"] or graphs.shape(query)[-1] ** -0.5)
    scores = build(aten.matmul.default, query, build(aten.transpose.int, given["key"], -2, -1))
    if given["is_causal"]:
        mask = build.constant(torch.full(graphs.shape(scores)[-2:], -math.inf).triu(1))
    if graphs.is_float(mask):
        scores = build(aten.add.Tensor, scores, mask)
    elif mask:
        scores = build(aten.masked_fill.Scalar, scores, build(aten.logical_not.default, mask), -math.inf)
    build.replace(build(aten.matmul.default, build(aten.softmax.int, scores, -1), given["value"]))
