"""Expert-parallel load balancing (EPLB): moving and copying hot experts between steps."""
