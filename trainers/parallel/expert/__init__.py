"""Mixtures of experts: tokens travel to the ranks that hold their experts, and the routers are watched."""
