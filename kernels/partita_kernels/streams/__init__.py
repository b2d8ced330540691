"""Several residual streams, which learned gates mix around each block."""
