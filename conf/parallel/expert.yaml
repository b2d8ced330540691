# Attention is split by head, and each rank holds whole experts.
