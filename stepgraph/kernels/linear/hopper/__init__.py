"""The GEMMs for Hopper, in Gluon. Triton's interpreter cannot run it, so only a GPU tests them."""
