"""What happens to the weights: their updates and rates, and their replicas."""
