"""Use each part of the package with nothing but its runtime dependencies, and no warning."""

import importlib.resources
import sys
import tempfile
import warnings

import jax.numpy as jnp

warnings.filterwarnings("error", module="varpath")
sys.modules.update(dict.fromkeys(["equinox", "fsspec", "matplotlib", "pandas", "safetensors"]))

import varpath as vp  # noqa: E402

assert importlib.resources.files(vp).joinpath("py.typed").is_file()
tree = {"body": jnp.full(4, 2.0), "head": jnp.ones(2, jnp.bfloat16)}
assert float(vp.group_norms(tree, 1)["/body"]) == 4
assert vp.diff(tree, vp.reset(tree, "body", {"body": jnp.zeros(4)})).value == ("/body",)
vector, restructure = vp.destructure(tree)
with tempfile.TemporaryDirectory() as folder:
    vp.write_json(f"{folder}/tree.json", restructure(vector))
    assert not vp.diff(vp.read_json(f"{folder}/tree.json", tree), tree)
    vp.append_jsonl(f"{folder}/log.jsonl", vp.group_stats(tree, 1))
    assert vp.read_columns(f"{folder}/log.jsonl")["/body/norm"].tolist() == [4]
conversion = vp.Conversion([("body.{i}", "/body"), ("head", "/head")])
vp.assert_close(conversion.load(tree, conversion.export(tree)), tree)
assert "flax" not in sys.modules, "Flax is slow to import, and only var_util needs it"
assert not vp.diff(vp.var_util.parse_pytree_json(vp.var_util.dump_pytree_json(tree), tree), tree)
print("ok")
