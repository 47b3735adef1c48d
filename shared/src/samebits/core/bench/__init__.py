"""Times an operator's backends beside eager PyTorch, compiled PyTorch and installed peers."""
