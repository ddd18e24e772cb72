"""torch.distributed: what AUTOPATCH_RANKS changes."""
