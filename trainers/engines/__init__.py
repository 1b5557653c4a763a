"""The two implementations of `Engine`, behind one training loop."""
