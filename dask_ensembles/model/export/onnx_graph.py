"""Export to ONNX as one float64 TreeEnsemble. Converters from LightGBM's format round thresholds to float32."""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from dask_ensembles.dataset.targets import BASE_MARGIN, EXPOSURE
from dask_ensembles.errors import InputError
from dask_ensembles.model.ensemble import Aggregator, Ensemble
from dask_ensembles.model.export.raw_trees import iter_raw_trees
from dask_ensembles.model.tree_structure import SplitCondition
from dask_ensembles.model.trees import SPLIT_FEATURE

OPSETS, IR_VERSION = {"": 21, "ai.onnx.ml": 5}, 10
_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6  # values of `nodes_modes`
_MAX_LEAVES = 40_000_000  # a protobuf message holds 2 GB


def serialize_onnx_model(ensemble: Ensemble) -> bytes:
    """Return an additive `ensemble` as the content of an ONNX file."""
    aggregator, n_outputs = ensemble.aggregator, len(ensemble.aggregator.baseline)
    if (n_leaves := sum(chunk.values.size for chunk in ensemble.tree_chunks)) > _MAX_LEAVES:
        raise InputError(f"an ONNX file holds about {_MAX_LEAVES:,} leaves, but this model has {n_leaves:,}")
    graph = _GraphBuilder()
    raw = graph.add_node("TreeEnsemble", "X", domain="ai.onnx.ml", n_targets=n_outputs, **_build_attributes(ensemble))
    widths = {"X": len(aggregator.schema.features)}
    if EXPOSURE in aggregator.offsets:
        raw, widths[EXPOSURE] = graph.add_node("Add", raw, graph.add_node("Log", EXPOSURE)), 1
    if BASE_MARGIN in aggregator.offsets:
        raw, widths[BASE_MARGIN] = graph.add_node("Add", raw, BASE_MARGIN), n_outputs
    name, width = ("prediction", 1) if aggregator.classes is None else ("probabilities", len(aggregator.classes))
    graph.nodes.append(helper.make_node("Identity", [_add_inverse_link(graph, aggregator, raw)], [name]))
    inputs = [helper.make_tensor_value_info(key, TensorProto.DOUBLE, ["rows", size]) for key, size in widths.items()]
    outputs = [helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["rows", width])]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "trees", inputs, outputs),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="dask-ensembles",
    )
    return bytes(model.SerializeToString())


class _GraphBuilder:
    """A list of ONNX nodes. Each method adds a node and returns the name of its output."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name := f"step_{len(self.nodes)}"], **attributes))
        return name

    def add_constant(self, *values: float) -> str:
        return self.add_node("Constant", value=numpy_helper.from_array(np.array(values, np.float64)))


def _add_inverse_link(graph: _GraphBuilder, aggregator: Aggregator, raw: str) -> str:
    """Add the nodes that convert the tensor `raw` to predictions, and return the name of the result."""
    if aggregator.classes is None:
        return graph.add_node("Exp", raw) if aggregator.link == "log" else raw
    is_binary = len(aggregator.classes) == 2
    if aggregator.link == "logit":
        scores = graph.add_node("Mul", raw, graph.add_constant(0, 1)) if is_binary else raw
        return graph.add_node("Softmax", scores, axis=1)
    if is_binary:
        signed = graph.add_node("Mul", raw, graph.add_constant(-1, 1))
        return graph.add_node("Add", signed, graph.add_constant(1, 0))
    return graph.add_node("Div", raw, graph.add_node("ReduceSum", raw, graph.add_node("Constant", value_ints=[1])))


def _build_attributes(ensemble: Ensemble) -> dict[str, object]:
    """Return the attributes of the TreeEnsemble operator."""
    lists: dict[str, list[float]] = defaultdict(list)
    for raw in iter_raw_trees(ensemble):
        first_node, first_leaf = len(lists["nodes_modes"]), len(lists["leaf_weights"])
        lists["tree_roots"].append(first_node)
        lists["leaf_weights"] += raw.values.tolist()
        lists["leaf_targetids"] += [raw.output] * len(raw.values)
        # A tree of one leaf is a split with that leaf on both sides.
        lists["nodes_featureids"] += raw.tree.splits[:, SPLIT_FEATURE].tolist() or [0]
        for side, references in (("true", raw.true_children), ("false", raw.false_children)):
            children = references if raw.conditions else np.array([~0])
            lists[f"nodes_{side}leafs"] += (children < 0).astype(int).tolist()
            node_ids = np.where(children < 0, first_leaf + ~children, first_node + children)
            lists[f"nodes_{side}nodeids"] += node_ids.tolist()
        for condition in raw.conditions or [SplitCondition(0.0, None, False, True)]:
            codes = condition.category_codes
            lists["nodes_modes"].append(_BRANCH_LEQ if codes is None else _BRANCH_MEMBER)
            lists["nodes_splits"].append(condition.threshold if codes is None else 0.0)
            lists["nodes_missing_value_tracks_true"].append(int(condition.missing_is_true))
            if codes is not None:
                lists["membership_values"] += [*codes.tolist(), np.nan]
    dtypes = dict.fromkeys(["nodes_splits", "leaf_weights", "membership_values"], "float64") | {"nodes_modes": "uint8"}
    return {
        name: numpy_helper.from_array(np.array(values, dtypes[name])) if name in dtypes else values
        for name, values in lists.items()
    }
