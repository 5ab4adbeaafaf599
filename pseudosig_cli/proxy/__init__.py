"""Proxy labels: the low-cost properties on which an encoder is pretrained."""
