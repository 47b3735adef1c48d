"""Softmax attention whose decode has the bits of training."""
