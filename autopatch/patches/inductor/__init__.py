"""torch._inductor: direct calls, its autotuner, and the choices that it makes by timing."""
