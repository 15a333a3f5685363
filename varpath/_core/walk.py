"""The one recursive walk over a tree. A subclass says what to make of what it meets."""

from varpath._core.nodes import Level, open_node
from varpath._core.spelling import escape
from varpath._core.types import Tree


class Walk:
    """Visits every node with its path, children first. As it stands, it rebuilds the tree.

    It is a class, not a nested function, since a function that calls itself is a reference
    cycle, and would keep the tree's arrays alive until the garbage collector ran.
    """

    def visit(self, node: Tree, path: str = "", depth: int = 0) -> Tree:
        """Return the result for a node."""
        level = self.open(node, path, depth)
        if level is None:
            return self.leaf(node, path)
        if level.is_box:
            return self.box(node, path, level, self.visit(level.children[0], path, depth))
        names, is_done = level.names(path), self.is_done
        results = [
            child if is_done(child) else self.visit(child, f"{path}/{escape(name)}", depth + 1)
            for name, child in zip(names, level.children, strict=True)
        ]
        return self.branch(node, path, level, results)

    def is_done(self, child: Tree) -> bool:
        """Tell whether a child is its own result, and needs neither a path nor a visit."""
        return False

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        """Return a node's children, or `None` to treat it as a leaf."""
        return open_node(node, path)

    def leaf(self, node: Tree, path: str) -> Tree:
        """Return the result for a leaf."""
        return node

    def box(self, node: Tree, path: str, level: Level, result: Tree) -> Tree:
        """Return the result for a box, given that for what it holds."""
        return self.branch(node, path, level, [result])

    def branch(self, node: Tree, path: str, level: Level, results: list[Tree]) -> Tree:
        """Return the result for a container, given those for its children."""
        return level.rebuild(results)
