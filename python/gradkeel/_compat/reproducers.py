"""The private name of torch's that the auditor's reproducers import."""

# Torch has no public way to list the tensors in a nested output.
IMPORT_TREE_LEAVES = "from torch.utils._pytree import tree_leaves"
