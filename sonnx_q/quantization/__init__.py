"""Tools that turn a model into a quantized one."""
