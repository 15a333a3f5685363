"""A view's attributes as plain data, so that a pickle does not depend on our private classes."""

import pickle
from typing import Any

import jax
import jax.numpy as jnp

from varpath._core.tree.cache import same_structure
from varpath._core.tree.index import Index, Node
from varpath._core.types import Tree, TreeDef
from varpath._vector.packing import LeafSlice, Packing

ViewState = dict[str, Any]


def to_plain(view: ViewState) -> ViewState:
    """Describe a view. Its shardings are left out, since devices belong to one process."""
    packing: Packing = view["_packing"]
    index: Index = view["_index"]
    containers = None
    if view["_treedef"] is not None:
        containers = (_skeleton(view["_treedef"]), list(map(tuple, index.nodes)))
        try:
            pickle.dumps(containers)
        except (pickle.PicklingError, AttributeError, TypeError):
            containers = None  # They hold closures, as a TrainState does, or local classes.
    return {
        "paths": index.paths,
        "containers": containers,
        "stretches": [tuple(s._replace(dtype=s.dtype.name)) for s in packing.leaf_slices],
        "owners": packing.owners,
        "dtype": packing.dtype.name,
        "chosen": view["_chosen"],
        "skipped": view["_skipped"],
        "is_whole": view["_is_whole"],
        "aliases": dict(view["_shared_nodes"]),
    }


def _skeleton(treedef: TreeDef) -> Tree:
    """Return the containers around zeros, which outlast a JAX version as a treedef may not."""
    try:
        skeleton = treedef.unflatten([0] * treedef.num_leaves)
    except (TypeError, ValueError, AttributeError):  # A container that checks its contents.
        return treedef
    return skeleton if same_structure(jax.tree.structure(skeleton), treedef) else treedef


def from_plain(state: ViewState) -> ViewState:
    """Turn a view's description back into its attributes."""
    treedef, nodes = state["containers"] or (None, ())
    if state["containers"] and not isinstance(treedef, jax.tree_util.PyTreeDef):
        treedef = jax.tree.structure(treedef)
    leaf_slices = [LeafSlice(*fields) for fields in state["stretches"]]
    typed = tuple(
        leaf_slice._replace(dtype=jnp.dtype(leaf_slice.dtype)) for leaf_slice in leaf_slices
    )
    return {
        "_packing": Packing(typed, tuple(state["owners"]), jnp.dtype(state["dtype"])),
        "_index": Index(state["paths"], [Node(*fields) for fields in nodes]),
        "_treedef": treedef,
        "_chosen": state["chosen"],
        "_skipped": state["skipped"],
        "_is_whole": state["is_whole"],
        "_shared_nodes": state["aliases"],
        "_shardings": None,
    }
