"""A Llama-family decoder made of public operator calls. It needs the `models` extra, not torch."""
