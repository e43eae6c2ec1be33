"""The operator layer: distributed tensors, layout rules and dispatch."""

# Whichever part is imported first, DTensor gets its dispatcher and the registry its rules.
import hyper_parallel.core.shard._op_dispatch  # noqa: F401
