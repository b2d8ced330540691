"""One module for each option of the `task` group."""
