"""hvd.Checkpoints. The library saves a fused optimizer's shards, and all else as attachments."""
