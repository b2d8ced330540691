"""SGLang's native wire formats."""
