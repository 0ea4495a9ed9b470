"""Post-training quantization: the parts behind `sonnx_q.quantize`."""
