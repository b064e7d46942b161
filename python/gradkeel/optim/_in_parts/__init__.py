"""Steps that are taken a few parameters at a time: in the backward pass, or by DeepSpeed."""
