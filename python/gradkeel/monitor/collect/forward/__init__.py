"""What the forward pass shows: the loss, and the activations."""
