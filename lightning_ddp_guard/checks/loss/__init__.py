"""What the loss is made of on each rank."""
