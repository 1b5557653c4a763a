"""Operations that have a plain PyTorch form and, on some devices, a fused one that is checked against it."""
