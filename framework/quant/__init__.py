"""Weight formats: their layout in memory and conversion between them."""
