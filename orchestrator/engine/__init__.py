"""The built-in engine: continuous batching over a KV cache that is sharded by token."""
