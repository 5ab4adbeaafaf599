"""The networks: an encoder, prediction heads, and the distributions that they output."""
