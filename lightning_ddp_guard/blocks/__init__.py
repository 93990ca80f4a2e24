"""What the fixes tell users to call. Blocks are part of training and use its process group."""
