"""Mutable references that are read and written whole, as the newest scans keep their carry."""

from varpath._trace.analysis.lineages import use_all
from varpath._trace.analysis.primitives import Category, primitive
from varpath._trace.dimensions.operation import Operation, UnknownFormError
from varpath._trace.dimensions.values import Dims


@primitive("new_ref", "kind memory_space pin", lineages=use_all, category=Category.STATE)
def _new(op: Operation) -> list[Dims]:
    """Give each axis a dimension, since what is written later may not be constant."""
    return [op.joiner.merge([op.inputs[0], op.joiner.stand_ins(op.shape())])]


@primitive("get swap", "tree", lineages=use_all, category=Category.STATE)
def _read_or_write(op: Operation) -> list[Dims]:
    """Join a reference with what is written to it."""
    if op.params["tree"].num_nodes > 1:  # It holds an index.
        raise UnknownFormError
    return [op.joiner.merge(op.inputs)]
