"""The corpus of `pretrain`: structures, their xTB targets, and cached shards of both. Nothing here imports torch."""
