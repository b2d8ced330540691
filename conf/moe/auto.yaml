# The first of these that supports the model and the device.
prefer: [triton, torch, flashinfer_cutlass]
