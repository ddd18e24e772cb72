"""torch._dynamo: concurrent compiles, resets and stances."""
