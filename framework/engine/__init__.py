"""The step loop, its sockets and the supervision of ranks."""
