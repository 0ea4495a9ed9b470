"""The functions on Tensors that `autograd` offers, and that layers are made of."""
