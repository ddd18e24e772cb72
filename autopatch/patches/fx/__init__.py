"""torch.fx: traces beside other threads."""
