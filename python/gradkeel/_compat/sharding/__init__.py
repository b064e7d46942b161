"""The insides of DDP, FSDP2 and DTensor, and of the operators for collectives."""
