"""GEMMs on Hopper, with their pipelines written out in Triton's Gluon."""
