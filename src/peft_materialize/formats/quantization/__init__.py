"""Which floats a quantized checkpoint's bytes stand for. Each format has one file."""
