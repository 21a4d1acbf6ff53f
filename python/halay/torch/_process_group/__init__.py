"""The "halay" back end of torch.distributed."""
