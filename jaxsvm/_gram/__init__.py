"""Kernel blocks and kernel-times-vector products, in bounded memory."""
